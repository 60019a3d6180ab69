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
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import runner
from runner.runs.summary import RowScores
from runner.scoring.intervals import interval, score
from runner.scoring.metrics import LOSS
from runner.sweeps.confirm import finalists_of
from runner.sweeps.ranking import Ranking, rank
from runner.sweeps.trial_results import Trial, trial_of

QUESTIONS = Path(runner.__file__).parent / "samples" / "questions.jsonl"
TRAINING_ROWS = 96
ORDERS, SLOW_ORDERS, SEEDS = 20, 7, 5
RATE = 1e-2
HELD_OUT_ROWS = 100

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


def on_rows(trial: Trial, numbers: list[int], confirms: bool) -> Trial:
    """Returns the trial as if it had been scored on these held-out rows."""
    stored = trial.row_scores.rows[LOSS.name]
    rows = [stored[number] for number in numbers]
    bounds = interval(LOSS, rows)
    changes = {"scores": {LOSS.name: score(LOSS, rows)}, "intervals": {LOSS.name: bounds}}
    drawn = Trial(trial.summary.model_copy(update=changes), trial.settings, [], confirms=confirms)
    drawn.row_scores = RowScores.model_construct(rows={LOSS.name: rows})
    drawn.experiment = trial.experiment
    return drawn


@dataclass(frozen=True)
class Design:
    """One kind of sweep to draw from the pool."""

    equal: int
    """The number of equally good settings."""
    slow: int
    """The number of settings whose learning rate is too low."""
    seeds: int
    confirm: int = 0

    def draw(self, equal: list[Setting], slow: list[Setting], rng: random.Random) -> Ranking:
        settings = rng.sample(equal, self.equal) + rng.sample(slow, self.slow)
        seeds = rng.sample(range(SEEDS), self.seeds + self.confirm)
        rows = rng.choices(range(len(equal[0][0].row_scores.rows[LOSS.name])), k=HELD_OUT_ROWS)
        first, further = seeds[: self.seeds], seeds[self.seeds :]
        trials = [on_rows(runs[seed], rows, False) for runs in settings for seed in first]
        if further:
            by_experiment = {runs[0].experiment: runs for runs in settings}
            for group in finalists_of(rank(trials)):
                runs = by_experiment[group.best.experiment]
                trials += [on_rows(runs[seed], rows, True) for seed in further]
        return rank(trials)


DESIGNS = [
    *(Design(equal, 0, seeds) for equal in (2, 16) for seeds in (1, 2, 3)),
    *(Design(equal, 0, 1, confirm=2) for equal in (2, 16)),
    Design(8, 0, 2, confirm=2),
    Design(1, 1, 1, confirm=2),
    Design(1, 7, 1, confirm=2),
]


def measure(design: Design, equal: list[Setting], slow: list[Setting], sweeps: int) -> list[str]:
    """Returns how often a winner is confirmed, a rival is called worse, and an interval holds."""
    truths = {run.summary.id: run.summary.eval_loss for runs in equal + slow for run in runs}
    good = {runs[0].experiment for runs in equal}
    rng = random.Random(0)
    times: Counter[str] = Counter()
    for _ in range(sweeps):
        ranking = design.draw(equal, slow, rng)
        winner = ranking.groups[0].best
        low, high = ranking.summary(winner).intervals[LOSS.name]
        times["confirmed"] += ranking.confirmed and winner.experiment in good
        times["worse"] += any(
            tied is False and rival.best.experiment in good for rival, tied in ranking.ties
        )
        times["covered"] += low <= truths[winner.summary.id] <= high
    return [f"{times[name] / sweeps:.1%}" for name in ("confirmed", "worse", "covered")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=1000, help="the sweeps of each kind")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the pool")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        equal, slow = train_pool(folder)
        titles = ["Equally good settings", "Rates too low", "Seeds", "`sweep.confirm`", "Confirmed"]
        titles += ["A good setting is called worse", "The winner's interval covers"]
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        for design in DESIGNS:
            cells = [
                *map(str, vars(design).values()),
                *measure(design, equal, slow, options.sweeps),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
