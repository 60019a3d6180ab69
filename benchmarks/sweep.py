"""Times a halving sweep, the full grid, and a shell loop over a plain Trainer script.

    python benchmarks/sweep.py model.source=RUN data.train=fables.jsonl [--loop-cells 2]

It also tells how much of the best cell's improvement the halving winner keeps.
"""

import argparse
import itertools
import json
import tempfile
from functools import partial
from pathlib import Path

from measuring import measure
from speed import BASELINES, write_job

from runner.processes import Child

RANKS, RATES = [2, 4, 8, 16], [5e-4, 2e-3, 8e-3, 3.2e-2]


def loop_seconds(overrides: list[str], folder: Path, cells: int) -> float:
    """The script gets its rows ready-made, and neither evaluates nor saves."""
    Child(partial(write_job, overrides, folder, False), share_imports=False).result()
    job, seconds = json.loads((folder / "job.json").read_text()), 0.0
    grid = list(itertools.product(RANKS, RATES))
    for rank, rate in grid[len(grid) // cells // 2 :: len(grid) // cells][:cells]:
        job["lora"]["r"], job["arguments"]["learning_rate"] = rank, rate
        (folder / "cell.json").write_text(json.dumps(job))
        seconds += measure(BASELINES, "padded Trainer", folder / "cell.json").seconds
    return seconds * len(grid) / cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--loop-cells", type=int, default=16, choices=[0, 1, 2, 4, 8, 16],
                        help="time only so many cells of the loop, and scale up")  # fmt: skip
    parser.add_argument("--keep", type=Path, help="an empty folder to leave the runs in")
    options = parser.parse_args()
    overrides = ["recipe=snip_lora", *options.overrides]
    axes = [
        f"adapter.rank={','.join(map(str, RANKS))}",
        f"train.learning_rate={','.join(map(str, RATES))}",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder, seconds, trials = options.keep or Path(scratch), {}, {}
        for kind in ("halving", "grid"):
            own = [f"sweep={kind}", f"output_dir={folder / kind}", "--json"]
            measured = measure("-m", "runner", "-m", *overrides, *axes, *own)
            seconds[kind], trials[kind] = measured.seconds, json.loads(measured.output)
            best, steps = trials[kind][0], sum(trial["steps"] for trial in trials[kind])
            losses = f"{best['initial_eval_loss']:.4f} -> {best['eval_loss']:.4f}"
            winner = f"winner {Path(best['path']).name}, loss {losses}"
            print(f"{kind}: {seconds[kind]:.0f} s, {steps} steps, {winner}", flush=True)
        gains = [each[0]["initial_eval_loss"] - each[0]["eval_loss"] for each in trials.values()]
        print(
            f"The halving winner keeps {gains[0] / gains[1]:.1%} of the best improvement.",
            flush=True,
        )
        if options.loop_cells:
            loop = loop_seconds([*overrides, f"output_dir={folder}"], folder, options.loop_cells)
            ratios = ", ".join(
                f"{loop / each:.1f} times {kind}'s" for kind, each in seconds.items()
            )
            print(f"shell loop: {loop:.0f} s from {options.loop_cells} cells; {ratios}")


if __name__ == "__main__":
    main()
