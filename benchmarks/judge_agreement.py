"""How often a judge gives the chosen answer of a labelled pair the higher score.

python benchmarks/judge_agreement.py pairs.jsonl MODEL [--endpoint URL] [--rubric TEXT]

Each row has the texts `prompt`, `chosen` and `rejected`. The judge scores each answer by itself.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from runner import api
from runner.endpoints.api_keys import allow_key_for
from runner.runs.pinning import pin_judges
from runner.scoring.metrics import metrics_of
from runner.scoring.scored_answer import Prediction

RUBRIC = "The answer does exactly what the prompt asks, and is correct."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("model")
    parser.add_argument("--endpoint")
    parser.add_argument("--rubric", default=RUBRIC)
    options = parser.parse_args()
    entry = {"rubric": options.rubric, "model": options.model, "endpoint": options.endpoint}
    recipe = pin_judges(api.compose(None, {"metrics": [entry]}).recipe)
    if options.endpoint:
        allow_key_for(options.endpoint)
    pairs = list(map(json.loads, options.pairs.read_text(encoding="utf-8").splitlines()))
    answers = [
        Prediction(f"{options.pairs}:{line}", pair, pair["prompt"], "", pair[side])
        for line, pair in enumerate(pairs, 1)
        for side in ("chosen", "rejected")
    ]
    start = time.perf_counter()
    (judge,) = metrics_of(recipe.metrics)
    scores = judge.score_rows(answers, recipe=recipe)
    chosen, rejected = np.reshape([score.value for score in scores], (-1, 2)).T
    agreed, tied = int((chosen > rejected).sum()), int((chosen == rejected).sum())
    low, high = binomtest(agreed, len(pairs)).proportion_ci(method="wilson")
    print(f"agrees on {agreed} of {len(pairs)} pairs: {agreed / len(pairs):.1%}")
    print(f"95% interval {low:.1%} to {high:.1%}; {tied} ties, which count as disagreeing")
    print(f"mean score: chosen {chosen.mean():.3f}, rejected {rejected.mean():.3f}")
    print(f"{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
