"""LoRA on random Llamas, in 16 bits and in nf4, against the padded Trainer, TRL and Unsloth.

python benchmarks/gpu.py --shapes 1b 8b --out results
"""

import argparse
import importlib.util
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1"}

from gpu_contenders import IMPORTS, Job
from random_models import SHAPES, write_llama

OURS = "Recipe Runner"
CONTENDERS = Path(__file__).with_name("gpu_contenders.py")
# Importing takes longer than the timed steps, so the next contenders do it meanwhile.
_STARTED_AHEAD = 3


def plan_job(options: argparse.Namespace, model: Path, quantization: str) -> Job:
    """The runner's own batches, for all to train on, and its estimate of the memory."""
    from runner import inspection
    from runner.config.compose import compose
    from runner.model.memory import MemoryEstimate

    overrides = [
        *(f"model.source={model}", f"output_dir={model.parent / 'outputs'}", "adapter=all_linear"),
        *("data.train=sample:stories.jsonl", "data.blocks=true", "data.holdout=0"),
        *(f"data.max_length={options.row_length}", f"train.batch_size={options.batch_size}"),
        *(f"train.max_steps={options.steps + 1}", "train.log_every=1", "tracker=none"),
        *("hardware.device=cuda", f"hardware.quantization={quantization}", "merge=false"),
        f"hardware.gradient_checkpointing={options.checkpointing}",
    ]
    plan, _ = inspection.plan_ahead(compose(overrides).recipe)
    rows = [
        plan.data.train[row] for step in range(options.steps) for row in plan.batches.rows(step)
    ]
    shared = ("steps", "batch_size", "row_length", "checkpointing")
    return {
        **{name: getattr(options, name) for name in shared},
        **{"model": str(model), "overrides": overrides, "nf4": quantization == "nf4"},
        "precision": plan.recipe.hardware.precision,
        "estimate_bytes": MemoryEstimate(plan).peak_bytes(),
        "rows": [dict.fromkeys(["input_ids", "labels"], row.input_ids.tolist()) for row in rows],
    }


def obstacle(name: str, job: Job) -> str | None:
    if name == "Unsloth" and not importlib.util.find_spec("unsloth"):
        return "not installed"
    if name == "Unsloth" and job["nf4"] and "SIMULATED_GPU" in os.environ:
        return "needs a real GPU"
    return None


def finish(process: subprocess.Popen[str], job: Job, deadline: float) -> dict[str, Any]:
    seconds = None if math.isinf(deadline) else deadline - time.time()
    try:
        output, errors = process.communicate(json.dumps(job), seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        return {"note": "out of time"}
    if process.returncode:
        return {"note": f"failed: {errors.strip().splitlines()[-1][:200]}", "errors": errors}
    return json.loads(output.splitlines()[-1])


def table(results: list[dict[str, Any]]) -> str:
    lines = [
        "| Model | Weights | | Tokens/s | Ours is | Peak GB | Estimate's error | First loss |",
        "|---" * 8 + "|",
    ]
    ours = {(each["shape"], each["weights"]): each for each in results if each["name"] == OURS}
    for each in sorted(results, key=lambda each: (each["shape"], each["weights"])):
        cells = [each.get("note"), "", "", "", ""]
        if speed := each.get("tokens_per_second"):
            own = ours.get((each["shape"], each["weights"]), {}).get("tokens_per_second")
            error = f"{each['estimate_bytes'] / each['peak_bytes'] - 1:+.0%}"
            cells = [f"{speed:,.0f}", f"{own / speed:.2f} times" if own else ""]
            cells += [f"{each['peak_bytes'] / 2**30:.1f}", error if each["name"] == OURS else ""]
            cells += [f"{each['first_loss']:.3f}"]
        lines.append(f"| {' | '.join([each['shape'], each['weights'], each['name'], *cells])} |")
    return "\n".join(lines) + "\n"


def compete(cells: list[tuple[str, str, Job]], folder: Path, options: argparse.Namespace) -> bool:
    """Writes the results after each contender, so that a stop loses none. False if one failed."""
    import torch

    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    started: dict[int, subprocess.Popen[str]] = {}
    results = []
    title = f"{torch.cuda.get_device_name()}, torch {torch.__version__}; {options.batch_size} rows"
    title += f" of {options.row_length:,} tokens a step.\n\n"
    for number, (name, shape, job) in enumerate(cells):
        for ahead, (other, _, its_job) in list(enumerate(cells))[number:][:_STARTED_AHEAD]:
            if ahead not in started and not obstacle(other, its_job):
                command = [sys.executable, CONTENDERS, other]
                started[ahead] = subprocess.Popen(command, cwd=folder, text=True, **pipes)
        note = obstacle(name, job)
        result = {"note": note} if note else finish(started[number], job, options.deadline)
        result |= {"name": name, "shape": shape, "estimate_bytes": job["estimate_bytes"]}
        results.append(result | {"weights": "nf4" if job["nf4"] else job["precision"]})
        (options.out / "benchmark.json").write_text(json.dumps(results, indent=2))
        (options.out / "benchmark.md").write_text(title + table(results))
    print(title + table(results))
    return not any("errors" in result for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"])
    parser.add_argument("--contenders", nargs="+", choices=IMPORTS, default=list(IMPORTS))
    parser.add_argument("--row-length", type=int, default=4096)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=5, help="the first two are not timed")
    parser.add_argument("--checkpointing", action="store_true", help="for a card under 80 GB")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu"))
    parser.add_argument("--deadline", type=float, default=math.inf, help="in Unix time")
    parser.add_argument("--wait", action="store_true", help="prepare, then wait for stdin to end")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {}
        for shape in options.shapes:
            write_llama(model := Path(scratch, shape), shape)
            jobs |= {(each, shape): plan_job(options, model, each) for each in ("none", "nf4")}
        if options.wait:
            sys.stdin.read()
        # If time runs out, the comparisons that matter least are the ones missing.
        pairs = [options.contenders[:2], options.contenders[2:]]
        cells = [
            (name, shape, jobs[quantization, shape])
            for pair, quantization, shape in product(pairs, ("none", "nf4"), options.shapes)
            for name in pair
        ]
        sys.exit(not compete(cells, Path(scratch), options))


if __name__ == "__main__":
    main()
