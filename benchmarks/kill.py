"""Kills real training processes with SIGKILL at random moments; each run must end bit-identical.

    python benchmarks/kill.py --kills 100 --seed 0

Each process is forked after the imports, so that the kills land in the runner's own work.
"""

import argparse
import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import runner
from runner.runs.folder import Run, list_runs
from runner.system.console import screen
from runner.system.processes import Child, ChildDied, ended

SHARED = ["data.train=sample:instructions.jsonl", "hardware=cpu", "hardware.threads=1"]
SHARED += ["train.max_steps=12", "train.batch_size=4", "train.save_every=2", "train.eval_every=5"]
SHARED += ["train.log_every=3", "train.learning_rate=3e-3", "tracker=none", "data.holdout=0.03"]
BASE = [
    "model=snip",
    "adapter=none",
    "model.architecture.n_layer=1",
    "model.architecture.n_embd=64",
]
CASES = {
    "LoRA with dropout": ["adapter=all_linear", "adapter.dropout=0.1", "tracker=trackio"],
    "full training": ["adapter=none"],
    "Prodigy": ["optimizer=prodigy", "train.learning_rate=1"],
    "8-bit AdamW, SFTTrainer": ["adapter=none", "optimizer=adamw_8bit", "trainer=sft"],
    "LoRA with dropout, SFTTrainer": ["adapter.dropout=0.1", "trainer=sft"],
    "DPO": ["objective=dpo", "data.train=sample:preferences.jsonl", "adapter=none"],
    "GRPO": [
        *("objective=grpo", "objective.rewards=[chrf]", "objective.max_new_tokens=6"),
        *("objective.samples=4", "objective.beta=0.1", "data.train=sample:questions.jsonl"),
    ],
}
PHASES = ("preparation", "steps", "saves", "merging")


def train(overrides: list[str], output_dir: Path) -> Run:
    screen.setLevel(logging.ERROR)
    return runner.run(None, [*SHARED, *overrides, f"output_dir={output_dir}"])


def phase_of(output_dir: Path) -> str:
    """Returns the phase that the training process is in, as far as its files tell."""
    folders = [path.parent for path in output_dir.glob("*/*/metrics.jsonl")]
    if not folders or not (folders[0] / "metrics.jsonl").stat().st_size:
        return "preparation"
    if any(folders[0].glob("checkpoints/.unfinished-*")):
        return "saves"
    return "merging" if (folders[0] / "checkpoints/checkpoint-12").exists() else "steps"


def kill_once(job: partial[Run], output_dir: Path, phase: str, delay: float) -> str | None:
    """Kills `delay` seconds into `phase`; returns the phase that it hit, if it was in time."""
    child = Child(job, share_imports=True)
    while phase_of(output_dir) != phase and not ended([child], 0.001):
        pass
    time.sleep(delay)
    child.signal(signal.SIGKILL)
    outcome = child.outcome()
    child.join()
    if isinstance(outcome, ChildDied):
        return phase_of(output_dir)
    if not isinstance(outcome, Run):
        raise outcome
    return None


def results(run: Run) -> tuple[object, ...]:
    files = sorted(run.path.glob("[am]*/*.safetensors"))
    return run.id, run.metrics, run.summary.tokens_seen, [file.read_bytes() for file in files]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()
    rng, hits, runs = random.Random(options.seed), Counter[str](), 0
    os.environ.pop("TRACKIO_DIR", None)
    with tempfile.TemporaryDirectory() as scratch:
        root, unbroken = Path(scratch), {}
        base = Child(partial(train, BASE, root / "base"), True).result()
        while hits.total() < options.kills:
            name, runs = options.cases[runs % len(options.cases)], runs + 1
            settings, output_dir = [f"model.source={base.path}", *CASES[name]], root / str(runs)
            if name not in unbroken:
                unbroken[name] = results(
                    Child(partial(train, settings, root / "unbroken"), True).result()
                )
            job = partial(train, settings, output_dir)
            for phase, longest in zip(PHASES, (0.8, 0.3, 0.002, 0.25), strict=True):
                finished = any(run.summary.status == "finished" for run in list_runs(output_dir))
                passed = phase_of(output_dir) == "merging" and phase != "merging"
                if hits.total() < options.kills and not finished and not passed:
                    hits.update(
                        filter(None, [kill_once(job, output_dir, phase, rng.uniform(0, longest))])
                    )
            if results(Child(job, True).result()) != unbroken[name]:
                print(f"Run {runs} ({name}) differs from the unbroken one.")
                return 1
    print(
        f"{hits.total()} kills in {runs} runs, all bit-identical to the unbroken run: {dict(hits)}"
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
