"""Trains the same tiny runs at two commits, and compares their ids, metrics and weights.

    python benchmarks/compare_commits.py 30ad813          # against the working tree
    python benchmarks/compare_commits.py HEAD~1 HEAD --tolerance 1e-6

A refactoring should give no difference at all. The tolerance applies to figures and weights alike.
Only the documented API is used, so any two commits will do that have all the cases' keys.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import ROOT, code_at

SHARED = [
    *(f"model.source={ROOT}/tests/fixtures/format_1/base", "data.train=sample:instructions.jsonl"),
    *("data.holdout=0.05", "data.template=plain", "hardware=cpu", "hardware.threads=1"),
    *("hardware.tokens_per_pass=300", "tracker=none", "train.batch_size=6", "train.max_steps=7"),
    *("train.learning_rate=3e-3", "train.log_every=2", "train.eval_every=3", "train.save_every=3"),
    "train.keep_checkpoints=3",
]
ADAPTERS = {
    "none": ["adapter=none"],
    "lora": ["adapter=lora"],
    "all_linear": ["adapter=all_linear"],
    "dora": ["adapter=dora"],
    "lokr": ["adapter=lokr", "adapter.factor=4"],
    "vocab_extension": ["adapter=vocab_extension", "vocab.tokens=[wolf]"],
}
NOISY = ["adapter=all_linear", "adapter.dropout=0.1", "train.neftune_alpha=5"]
PAIRS = ["data.train=sample:preferences.jsonl", "data.holdout=0.2"]
ANSWERED = ["metrics=[chrf]", "data.max_new_tokens=6"]
GRPO = ["objective=grpo", "objective.rewards=[chrf]", "objective.samples=3"]
GRPO += ["objective.max_new_tokens=6", "data.max_new_tokens=6"]
SERIES = ["data.train=sample:series.csv", "data.format=series", "data.holdout=0.2"]
SERIES += ["adapter=vocab_extension", "vocab.tokens=series", "metrics=[forecast_error]"]
SERIES += ["data.series.bins=50", "data.series.history=8", "data.series.horizon=4"]
CASES = {
    **{
        f"{name}, {trainer}": [*settings, f"trainer={trainer}"]
        for name, settings in ADAPTERS.items()
        for trainer in ("hf", "sft")
    },
    "padded": [*NOISY, "hardware.padded=true", "hardware.gradient_checkpointing=true"],
    "bf16": ["hardware.precision=bf16"],
    "8-bit AdamW": ["optimizer=adamw_8bit", "adapter=none", "train.warmup_ratio=0.3"],
    "Prodigy": ["optimizer=prodigy", "train.learning_rate=1", "train.schedule=cosine"],
    "best weights": ["train.keep_best=true", "train.patience=1", "train.learning_rate=0.5"],
    "samples": ["samples.prompts=[fox]", "samples.max_new_tokens=4"],
    "three epochs": ["data.holdout=0.9", "train.batch_size=16"],
    "resumed, hf": [*NOISY, "trainer=hf"],
    "resumed, sft": [*NOISY, "trainer=sft"],
    "two ranks, hf": [*NOISY, "hardware.devices=2", "trainer=hf"],
    "two ranks, sft, resumed": ["adapter=none", "hardware.devices=2", "trainer=sft"],
    "DPO": [*PAIRS, "objective=dpo", *ANSWERED],
    "DPO, full tuning, two ranks": [*PAIRS, "objective=dpo", "adapter=none", "hardware.devices=2"],
    "ORPO": [*PAIRS, "objective=orpo"],
    "SimPO": [*PAIRS, "objective=simpo"],
    "GRPO": GRPO,
    "GRPO with a KL term, two ranks": [*GRPO, "objective.beta=0.1", "hardware.devices=2"],
    "best by a metric": [*ANSWERED, "train.best_by=chrf", "train.keep_best=true"],
    "a further set": [*ANSWERED, "data.also_eval.chats=sample:chats.jsonl"],
    "forecasts": SERIES,
}


def train_all(folder: Path) -> None:
    """Trains and evaluates every case. It runs in a process with one commit's code on the path."""
    import runner

    for name, settings in CASES.items():
        overrides = [*SHARED, *settings, f"output_dir={folder / str(list(CASES).index(name))}"]
        run = runner.run(None, overrides)
        if "resumed" in name:
            for later in [*run.path.glob("checkpoints/*-[67]"), run.adapter_dir, run.model_dir]:
                shutil.rmtree(later, ignore_errors=True)
            assert runner.run(None, overrides).summary.resumed_from == 3
        (run.path / "eval.json").write_text(json.dumps(runner.evaluate(run).scores))


def train_at(commit: str | None, folder: Path) -> list[Path]:
    """Returns each case's run folder, as trained by this commit, or else by the working tree."""
    folder.mkdir()
    code = code_at(commit, folder) if commit else ROOT
    done = subprocess.run(
        [sys.executable, __file__, "--train-in", folder],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(code)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"Training at {commit or 'the working tree'} failed:\n{done.stderr[-3000:]}")
    return [next(folder.glob(f"{number}/run/*")) for number in range(len(CASES))]


def results_of(run: Path) -> tuple[dict[str, object], dict[str, object]]:
    from safetensors.torch import load_file

    summary = json.loads((run / "summary.json").read_text())
    names = ("id", "steps", "tokens_seen", "trained_tokens", "train_loss", "eval_loss", "best_step")
    figures = {name: summary[name] for name in names}
    figures |= {f"final {name}": value for name, value in summary["scores"].items()}
    evaluated = json.loads((run / "eval.json").read_text())
    figures |= {f"{name} from eval": value for name, value in evaluated.items()}
    for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        figures |= {f"{name} at step {row['step']}": value for name, value in row.items()}
    weights = {
        f"{file.parent.name}/{name}": tensor
        for file in run.glob("[am]*/*.safetensors")
        for name, tensor in load_file(file).items()
    }
    return figures, weights


def largest_difference(before: dict, after: dict) -> float:
    """Returns the largest gap, which is infinite for a missing name or for unequal text."""

    def difference(left: object, right: object) -> float:
        if hasattr(left, "shape") and left.shape == getattr(right, "shape", None):
            return float((left.double() - right.double()).abs().nan_to_num(float("inf")).max())
        if isinstance(left, float) and isinstance(right, float):
            return abs(left - right)
        return 0.0 if type(left) is type(right) and left == right else float("inf")

    return max(difference(before.get(name), after.get(name)) for name in before | after)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", nargs="?", default="HEAD")
    parser.add_argument("after", nargs="?", help="the working tree by default")
    parser.add_argument("--tolerance", type=float, default=0)
    parser.add_argument(
        "--added", nargs="+", default=[], metavar="NAME", help="figures that only `after` logs"
    )
    parser.add_argument("--train-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train_in:
        train_all(options.train_in)
        return 0
    worst = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        before = train_at(options.before, Path(scratch, "before"))
        after = train_at(options.after, Path(scratch, "after"))
        print("| Case | Metrics differ by | Weights differ by |\n|---|---|---|")
        for name, *pair in zip(CASES, before, after, strict=True):
            (old_figures, old_weights), (new_figures, new_weights) = map(results_of, pair)
            for key in new_figures.keys() - old_figures.keys():
                if key.split()[0] in options.added:
                    del new_figures[key]
            figures = largest_difference(old_figures, new_figures)
            weights = largest_difference(old_weights, new_weights)
            print(f"| {name} | {figures:.2g} | {weights:.2g} |")
            worst = max(worst, figures, weights)
    print(f"\nThe largest difference is {worst:.2g}." if worst else "\nAll are equal, bit for bit.")
    return int(worst > options.tolerance)


if __name__ == "__main__":
    sys.exit(main())
