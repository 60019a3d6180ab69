"""Times the answers of `eval --exact-match` against a commit, on a ticket classifier.

    python benchmarks/generation.py intents_train.csv intents_test.csv 30ad813

The files have the columns `text` and `category`. The commit trains the run, which both then score.
The answers' time is that of `eval --exact-match` less that of `eval`, with no answer cached.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
from pathlib import Path

from measuring import ROOT, code_at, measure

TASK = ["model=smollm2_instruct", "adapter=all_linear", "train.learning_rate=1e-3", "tracker=none"]
TASK += ["data.columns.prompt=text", "data.columns.completion=category", "train.epochs=3"]


def command(code: Path, *arguments: object) -> tuple[float, dict]:
    os.environ["PYTHONPATH"] = str(code)
    shutil.rmtree("outputs/.cache/answers", ignore_errors=True)
    done = measure("-m", "runner", *arguments, "--json")
    return done.seconds, json.loads(done.output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        old = code_at(options.commit, Path(folder))
        run = command(old, *TASK, f"data.train={options.train}", f"data.eval={options.test}")[1][
            "id"
        ]
        cases = {
            options.commit: (old, []),
            "now": (ROOT, []),
            "now, with choices": (ROOT, ["data.choices=auto"]),
        }
        seconds, accuracy = {name: [] for name in cases}, {}
        for code in (old, ROOT):  # Fills the token caches.
            command(code, "eval", run)
        for _ in range(options.rounds):
            without = {code: command(code, "eval", run)[0] for code in (old, ROOT)}
            for name, (code, settings) in cases.items():
                spent, rows = command(code, "eval", run, "--exact-match", *settings)
                seconds[name].append(spent - without[code])
                accuracy[name] = rows[-1]["exact_match"]
    print("| Code | Seconds | Times as fast | Each round | exact_match |\n|---|---|---|---|---|")
    for name, spent in seconds.items():
        ratios = [before / now for before, now in zip(seconds[options.commit], spent, strict=True)]
        rounds = ", ".join(f"{ratio:.1f}" for ratio in ratios)
        medians = " | ".join(f"{statistics.median(each):.1f}" for each in (spent, ratios))
        print(f"| {name} | {medians} | {rounds} | {accuracy[name]:.4f} |")


if __name__ == "__main__":
    main()
