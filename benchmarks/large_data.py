"""Measures what large data costs with default settings, on a tiny model and one thread.

    python benchmarks/large_data.py scoring --rows 100000 1000000 --steps 2000
    python benchmarks/large_data.py first-step --megabytes 1000

`scoring` compares the CPU time of all scoring with that of an epoch's steps. With `--steps`, only
so many are trained, and the epoch is projected from the mean times of a step and an evaluation.
`first-step` takes the time and memory of one step with `data.max_rows=10000` on a huge file.
"""

import argparse
import json
import math
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from measuring import ROOT, measure

WORDS = ["red", "green", "blue", "fox", "owl", "cat", "runs", "sees", "the", "big", "old", "and"]
SETTINGS = [f"model.source={ROOT}/tests/fixtures/revision_1/base", "hardware=cpu", "tracker=none"]
SETTINGS += ["hardware.threads=1"]


def sentences(words: int, seed: int = 0) -> Iterator[str]:
    """Yields sentences that all differ."""
    rng = random.Random(seed)
    endings = [" ".join(rng.choices(WORDS, k=words)) for _ in range(9973)]
    return (f"{seed}.{number} {endings[number % len(endings)]}" for number in count())


def json_lines(words: int, seed: int = 0) -> Iterator[str]:
    for prompt in sentences(words, seed):
        yield json.dumps({"prompt": prompt, "completion": prompt.rpartition(" ")[2]}) + "\n"


def write(file: Path, lines: Iterator[str]) -> Path:
    with file.open("w") as out:
        out.writelines(lines)
    return file


def timed_run(steps: int, overrides: list[str]) -> dict[str, Any]:
    """Trains a run in this process, and returns the CPU time of an epoch's steps and scoring."""
    import runner
    import runner.system.preload
    from runner import final_scores
    from runner.config.compose import compose
    from runner.inspection import plan_ahead
    from runner.training.evaluation_schedule import evaluation_schedule
    from runner.training.trainer import RecipeTrainer

    seconds: Counter[str] = Counter()

    def timing(name: str, owner: Any, method: str) -> Any:
        real = getattr(owner, method)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            start = time.process_time()
            result = real(*arguments, **keywords)
            seconds[name] += time.process_time() - start
            return result

        return patch.object(owner, method, timed)

    with (
        timing("steps", RecipeTrainer, "training_step"),
        timing("evaluations", RecipeTrainer, "evaluate"),
        timing("final", final_scores, "score"),
    ):
        run = runner.run(None, [*SETTINGS, *overrides, f"train.max_steps={steps or 'null'}"])
    epoch = evaluation_schedule(plan_ahead(compose([*SETTINGS, *overrides]).recipe)[0])
    evaluations = 1 + math.ceil(epoch.planned_steps / epoch.every)
    evaluation_seconds = seconds["evaluations"] / sum("eval_loss" in row for row in run.metrics)
    return {
        "rows": run.summary.eval_examples,
        "count": evaluations,
        "steps": seconds["steps"] * epoch.planned_steps / run.summary.steps,
        "scoring": evaluations * evaluation_seconds + seconds["final"],
    }


def scoring(sizes: list[int], cases: list[str], steps: int) -> None:
    print("| Rows | Settings | Held out | Evaluations | Steps, s | Scoring, s | Share |")
    print("|---|---|---|---|---|---|---|")
    for size in sizes:
        with tempfile.TemporaryDirectory() as scratch:
            train = write(Path(scratch, "train.jsonl"), islice(json_lines(4), size))
            test = write(Path(scratch, "test.jsonl"), islice(json_lines(4, seed=1), size // 10))
            further = {
                "defaults": [],
                "metrics": ["metrics=[exact_match]"],
                "eval": [f"data.eval={test}"],
                "eval+metrics": [f"data.eval={test}", "metrics=[exact_match]"],
            }
            for case in cases:
                overrides = [f"data.train={train}", f"output_dir={scratch}/{case}", *further[case]]
                found = json.loads(measure(__file__, "--timed", steps, *overrides).output)
                scored = found["scoring"]
                print(
                    f"| {size:,} | {case} | {found['rows']:,} | {found['count']} "
                    f"| {found['steps']:.1f} | {scored:.1f} | {scored / found['steps']:.1%} |",
                    flush=True,
                )


def first_step(megabytes: int) -> None:
    files = {
        "text.txt": (f"{line}\n" + "\n" * (n % 5 == 0) for n, line in enumerate(sentences(16))),
        "rows.jsonl": json_lines(12),
    }
    print("| File | Lines | Seconds | CPU seconds | Peak GB |\n|---|---|---|---|---|")
    for name, lines in files.items():
        with tempfile.TemporaryDirectory() as scratch:
            line_bytes = sum(map(len, islice(lines, 100_000))) / 100_000
            number = round(megabytes * 10**6 / line_bytes)
            file = write(Path(scratch, name), islice(lines, number))
            overrides = [f"data.train={file}", f"output_dir={scratch}", "data.max_rows=10000"]
            found = measure(__file__, "--until-step", *overrides)
        print(
            f"| {name} | {number:,} | {found.seconds:.0f} | {float(found.output):.0f} "
            f"| {found.peak_gb:.2f} |",
            flush=True,
        )


def run_until_first_step(overrides: list[str]) -> None:
    """Starts a run as the command line does, and exits with its CPU time when step 1 begins."""
    from runner.cli.main import main as command_line
    from runner.training.trainer import RecipeTrainer

    def leave(*unused: Any, **more: Any) -> None:
        print(time.process_time(), file=sys.__stdout__, flush=True)
        os._exit(0)

    # A run resets the process's peak memory before it loads the model, which would hide the data's.
    with (
        patch.object(RecipeTrainer, "training_step", leave),
        patch("runner.model.runtime.reset_peak_memory"),
    ):
        sys.exit(command_line([*SETTINGS, *overrides]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scoring", "first-step"])
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument(
        "--cases", nargs="+", default=["defaults", "metrics", "eval", "eval+metrics"]
    )
    parser.add_argument("--steps", type=int, default=0, help="by default, a whole epoch")
    parser.add_argument("--megabytes", type=int, default=1000)
    options = parser.parse_args()
    if options.what == "scoring":
        scoring(options.rows, options.cases, options.steps)
    else:
        first_step(options.megabytes)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--timed"]:
        print(json.dumps(timed_run(int(sys.argv[2]), sys.argv[3:])))
    elif sys.argv[1:2] == ["--until-step"]:
        run_until_first_step(sys.argv[2:])
    else:
        main()
