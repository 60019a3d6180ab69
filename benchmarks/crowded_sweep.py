"""What it costs that each trial has the threads of its recipe run alone.

    python benchmarks/crowded_sweep.py intents_train.csv

With a worker for each core, every core carries as many threads as one trial has. So a small
machine can show the switching of a large one, though not what its further cores gain.
"""

import argparse
import os
from pathlib import Path
from statistics import median

from measuring import ROOT
from warm_sweep import run


def seconds_in_steps(data: Path, threads: int) -> float:
    os.environ["OMP_NUM_THREADS"] = str(threads)
    return run(ROOT, data)["Trials' seconds in steps"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=lambda path: Path(path).absolute())
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 8, 16])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    counts = [1, *options.threads]
    rounds = [
        {n: seconds_in_steps(options.train, n) for n in counts} for _ in range(options.rounds)
    ]
    print("| Threads of a trial | Seconds in steps | Times one thread's |\n|---|---|---|")
    for threads in counts:
        seconds = median(each[threads] for each in rounds)
        ratio = median(each[threads] / each[1] for each in rounds)
        print(f"| {threads} | {seconds:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
