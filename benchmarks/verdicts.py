"""How often a sweep's verdict is wrong, over sweeps drawn from a pool of real, tiny runs.

    python benchmarks/verdicts.py [--sweeps 1000] [--keep FOLDER]

The pool has one recipe on the same rows in many orders, which are equally good settings, and the
same recipe at a learning rate that is 30 times too low. Each sweep draws settings, seeds and 100
held-out rows from the pool, and is ranked by the runner's own code. A model's true score is its
loss on all held-out rows.
"""

import argparse
import random
import tempfile
from pathlib import Path

import runner
from runner.sweeps.trial_results import Trial, trial_of

QUESTIONS = Path(runner.__file__).parent / "samples" / "questions.jsonl"
TRAINING_ROWS = 96
ORDERS, SLOW_ORDERS, SEEDS = 20, 7, 5
RATE = 1e-2

Setting = list[Trial]
"""The runs of one recipe, one for each seed."""


def train_pool(folder: Path) -> tuple[list[Setting], list[Setting]]:
    """Returns the equally good settings, and those whose learning rate is too low."""
    quiet = {"output_dir": str(folder / "outputs"), "tracker": "none", "samples.prompts": []}
    base = runner.run("snip_pretrain", quiet | {"train.max_steps": 40})
    rows = QUESTIONS.read_text().splitlines(keepends=True)
    random.Random(0).shuffle(rows)
    (folder / "held_out.jsonl").write_text("".join(rows[TRAINING_ROWS:]))
    recipe = quiet | {
        "model.source": str(base.model_dir),
        "data.eval": str(folder / "held_out.jsonl"),
        "adapter": "all_linear",
        "train.max_steps": 12,
        "train.batch_size": 8,
        "hardware": "cpu",
        "merge": False,
    }

    def train(order: int, rate: float) -> Setting:
        file = folder / f"order_{order}.jsonl"
        file.write_text("".join(random.Random(order).sample(rows[:TRAINING_ROWS], TRAINING_ROWS)))
        settings = recipe | {"data.train": str(file), "train.learning_rate": rate}
        return [trial_of(runner.run(None, settings | {"seed": seed})) for seed in range(SEEDS)]

    equal = [train(order, RATE) for order in range(ORDERS)]
    return equal, [train(order, RATE / 30) for order in range(SLOW_ORDERS)]
