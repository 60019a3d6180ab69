"""Times a halving sweep, the full grid, and a shell loop over a plain Trainer script.

    python benchmarks/sweep.py model.source=RUN data.train=fables.jsonl [--no-loop]

It also tells how much of the best cell's improvement the halving winner keeps.
"""

import argparse
import itertools
import json
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from measuring import measure
from speed import BASELINES, write_job

from runner.system.processes import Child

RANKS, RATES = [2, 4, 8, 16], [5e-4, 2e-3, 8e-3, 3.2e-2]
RECIPE = ["recipe=snip_lora", "train.max_steps=50"]


def loop_seconds(overrides: list[str], folder: Path) -> float:
    """Times a plain Trainer script for each cell. It gets tokenized rows, and saves nothing."""
    Child(partial(write_job, overrides, folder, False), share_imports=False).result()
    job, seconds = json.loads((folder / "job.json").read_text()), 0.0
    for rank, rate in itertools.product(RANKS, RATES):
        job["lora"]["r"], job["arguments"]["learning_rate"] = rank, rate
        (folder / "cell.json").write_text(json.dumps(job))
        seconds += measure(BASELINES, "padded Trainer", folder / "cell.json").seconds
    return seconds


def one_round(overrides: list[str], folder: Path, with_loop: bool) -> dict[str, float]:
    axes = [
        f"adapter.rank={','.join(map(str, RANKS))}",
        f"train.learning_rate={','.join(map(str, RATES))}",
    ]
    seconds, gains = {}, []
    for kind in ("halving", "grid"):
        own = [f"sweep={kind}", f"output_dir={folder / kind}", "--json"]
        measured = measure("-m", "runner", "-m", *overrides, *axes, *own)
        seconds[kind], trials = measured.seconds, json.loads(measured.output)
        best, steps = trials[0], sum(trial["steps"] for trial in trials)
        gains.append(best["initial_eval_loss"] - best["eval_loss"])
        winner = f"winner {Path(best['path']).name}, loss {best['eval_loss']:.4f}"
        print(f"{kind}: {seconds[kind]:.0f} s, {steps} steps, {winner}", flush=True)
    print(f"The halving winner keeps {gains[0] / gains[1]:.1%} of the best improvement.")
    if with_loop:
        seconds["shell loop"] = loop_seconds([*overrides, f"output_dir={folder}"], folder)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-loop", action="store_true", help="compare with the grid instead")
    options = parser.parse_args()
    rounds = []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            overrides = [*RECIPE, *options.overrides]
            rounds.append(one_round(overrides, Path(folder), not options.no_loop))
    slowest = list(rounds[0])[-1]
    print(f"\n| | Seconds | Times as fast as the {slowest} |\n|---|---|---|")
    for name in rounds[0]:
        ratio = median(each[slowest] / each[name] for each in rounds)
        print(f"| {name} | {median(each[name] for each in rounds):.0f} | {ratio:.1f} |")


if __name__ == "__main__":
    main()
