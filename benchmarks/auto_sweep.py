"""How near `sweep=auto` comes to a grid's best cell, from a rate far too low and one far too high.

    python benchmarks/auto_sweep.py --rates 4e-3,8e-3,1.6e-2,3.2e-2 recipe=snip_lora [key=value ...]

The gain is the fall in held-out loss from the base's. Each search starts in an empty folder.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from measuring import measure

from runner.runs.folder import Run

STARTS = {"30 times too low": 1 / 30, "10 times too high": 10}
QUIET = ["merge=false", "tracker=none", "samples.prompts=[]", "train.eval_every=1000000"]


def sweep(overrides: list[str], folder: Path) -> list[dict[str, Any]]:
    command = ["-m", "runner", "-m", *QUIET, *overrides, f"output_dir={folder}", "--json"]
    return json.loads(measure(*command).output)


def winner(trials: list[dict[str, Any]]) -> tuple[float, float, str]:
    """Returns a trial's gain over its base, its learning rate, and a description of it."""
    best, recipe = trials[0], Run(Path(trials[0]["path"])).recipe
    rate, loss = recipe.train.learning_rate, best["eval_loss"]
    return best["initial_eval_loss"] - loss, rate, f"{recipe.adapter.rank}, {rate:g}: {loss:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", metavar="key=value")
    parser.add_argument("--rates", required=True, help="the grid's")
    parser.add_argument("--ranks", default="4,8,16,32", help="the grid's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the grids")
    options = parser.parse_args()
    grid = [f"adapter.rank={options.ranks}", f"train.learning_rate={options.rates}"]
    print("| Seed | Best cell | Start | Winner | Runs' steps | Of the best cell's gain |")
    print("|---|---|---|---|---|---|")
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            recipe = [*options.overrides, f"seed={seed}"]
            most, rate, best = winner(sweep([*recipe, *grid], options.keep or Path(scratch)))
            for name, factor in STARTS.items():
                start = ["sweep=auto", f"train.learning_rate={rate * factor:.3g}"]
                trials = sweep([*recipe, *start], Path(scratch, str(factor)))
                runs = sum(trial["steps"] for trial in trials) / trials[0]["planned_steps"]
                gain, _, found = winner(trials)
                cells = [seed, best, name, found, f"{runs:.1f}", f"{gain / most:.1%}"]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
