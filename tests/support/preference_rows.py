"""Preference pairs, and the overrides that train DPO on them."""

import random

from support import tiny

_rng = random.Random(0)
PAIRS = [
    {
        "prompt": f"{tiny.sentence(_rng, 2 + n % 9)} {n}",
        "chosen": "the red " + tiny.sentence(_rng, n % 5),
        "rejected": "old owl " + tiny.sentence(_rng, n % 7),
    }
    for n in range(25)
]
DPO = ["objective=dpo", "data.train=pairs.jsonl"]
