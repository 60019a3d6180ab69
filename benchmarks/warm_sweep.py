"""Times a halving sweep of SmolLM2 against a commit, on a ticket classifier.

    python benchmarks/warm_sweep.py intents_train.csv 30ad813

The file has the columns `text` and `category`. Each sweep starts in an empty folder.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from statistics import median

from measuring import ROOT, code_at, measure

SWEEP = ["model=smollm2_instruct", "adapter=all_linear", "train.epochs=3", "sweep=halving"]
SWEEP += ["data.columns.prompt=text", "data.columns.completion=category"]
SWEEP += ["adapter.rank=4,16", "train.learning_rate=1e-4,4e-4,1.6e-3,6.4e-3"]


def run(code: Path, data: Path) -> dict[str, float]:
    os.environ["PYTHONPATH"] = str(code)
    with tempfile.TemporaryDirectory() as folder:
        own = [f"data.train={data}", f"output_dir={folder}", "--json"]
        done = measure("-m", "runner", "-m", *SWEEP, *own)
        size = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
    trials = json.loads(done.output)
    steps, whole = (sum(t[key] for t in trials) for key in ("training_seconds", "elapsed_seconds"))
    return {
        "Seconds": done.seconds,
        "Trials' seconds in steps": steps,
        "Outside steps": whole - steps,
        "Percent in steps": 100 * steps / whole,
        "MB left": size / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=lambda path: Path(path).absolute())
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        codes = {options.commit: code_at(options.commit, Path(folder)), "now": ROOT}
        rounds = [[run(c, options.train) for c in codes.values()] for _ in range(options.rounds)]
    print(f"| Code | {' | '.join(rounds[0][0])} |\n{'|---' * 6}|")
    for name, results in zip(codes, zip(*rounds, strict=True), strict=True):
        medians = (f"{median(each[key] for each in results):.1f}" for key in results[0])
        print(f"| {name} | {' | '.join(medians)} |")
    pairs = [(before["Seconds"], now["Seconds"]) for before, now in rounds]
    each_round = ", ".join(
        f"{before:.1f} / {now:.1f} = {before / now:.2f}" for before, now in pairs
    )
    print(f"{median(before / now for before, now in pairs):.2f} times as fast ({each_round}).")


if __name__ == "__main__":
    main()
