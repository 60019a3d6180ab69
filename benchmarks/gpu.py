"""LoRA and generation on random Llamas, against Unsloth, TRL and plain transformers.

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
from dataclasses import asdict
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1"}

from gpu_contenders import IMPORTS, OURS, PLAIN, TRANSFORMERS, Job
from gpu_jobs import GENERATION, LONG_ROWS, SHORT_CHATS, Case, plan_job
from random_models import SHAPES, write_llama

Result = dict[str, Any]
CONTENDERS = Path(__file__).with_name("gpu_contenders.py")
# NVIDIA reports the target for NeMo AutoModel, on the 8B in bf16 with rows of 4,096 on one H100.
TARGET, GOAL = 12_473, 15_000
# Importing takes longer than the timed steps, so the next contenders do it meanwhile.
_STARTED_AHEAD = 3
_SECONDS_TO_COMPILE = 120


def cases_by_importance(shapes: list[str]) -> list[Case]:
    """Lists the cases so that, if time runs out, those that matter least are the ones missing."""
    small, large = shapes[0], shapes[-1]
    cases = [Case(LONG_ROWS, large, OURS)]
    cases += [Case(LONG_ROWS, small, name) for name in (OURS, "Unsloth")]
    cases += [Case(SHORT_CHATS, small, name) for name in (OURS, "TRL")]
    cases += [Case(LONG_ROWS, large, PLAIN), Case(LONG_ROWS, small, PLAIN)]
    cases += [Case(GENERATION, small, name) for name in (OURS, TRANSFORMERS)]
    cases += [Case(SHORT_CHATS, small, PLAIN)]
    for names in ((OURS, "Unsloth"), ("TRL", TRANSFORMERS)):
        for quantization in ("none", "nf4"):
            cases += [
                Case(LONG_ROWS, each, name, quantization) for each in shapes for name in names
            ]
    return list(dict.fromkeys(cases))


def obstacle(case: Case, deadline: float) -> str | None:
    if case.name == "Unsloth" and not importlib.util.find_spec("unsloth"):
        return "not installed"
    if case.name == "Unsloth" and case.quantization == "nf4" and "SIMULATED_GPU" in os.environ:
        return "needs a real GPU"
    return "out of time" if time.time() > deadline else None


def start(name: str, folder: Path, job_file: Path | None = None) -> subprocess.Popen[str]:
    """Starts a contender, which waits for its job on stdin unless it is given a file."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, CONTENDERS, name, *([job_file] if job_file else [])]
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


def finish(process: subprocess.Popen[str], job: Job | None, deadline: float) -> Result:
    seconds = None if math.isinf(deadline) else max(1, deadline - time.time())
    try:
        output, errors = process.communicate(job and json.dumps(job), seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        return {"note": "out of time"}
    if process.returncode:
        last_line = (errors.strip() or f"exit status {process.returncode}").splitlines()[-1]
        return {"note": f"failed: {last_line[:200]}", "errors": errors}
    return json.loads(output.splitlines()[-1])


def start_compiling(options: argparse.Namespace, shape: str, folder: Path) -> subprocess.Popen[str]:
    """Starts to train two layers of a shape, which puts all its kernels in Inductor's cache."""
    write_llama(model := folder / f"{shape}-two-layers", shape, layers=2)
    job_file = folder / f"{shape}-two-layers.json"
    job_file.write_text(json.dumps(plan_job(options, Case(LONG_ROWS, shape, OURS), model)))
    return start(OURS, folder, job_file)


def _comparison(result: Result) -> tuple[str, ...]:
    return result["task"], result["shape"], result["weights"]


def _figures(result: Result, own_speed: float | None) -> list[str]:
    if not (speed := result.get("tokens_per_second")):
        return [""] * 5
    is_estimated = result["name"] in (OURS, PLAIN) and result["task"] != GENERATION
    return [
        f"{speed:,.0f}",
        f"{own_speed / speed:.2f} times" if own_speed and result["name"] != OURS else "",
        f"{result['peak_bytes'] / 2**30:.1f}",
        f"{result['estimate_bytes'] / result['peak_bytes'] - 1:+.0%}" if is_estimated else "",
        f"{result['first_loss']:.3f}" if "first_loss" in result else "",
    ]


def table(results: list[Result]) -> str:
    """Returns the results in Markdown, with those that are compared with each other together."""
    columns = ["Task", "Model", "Weights", "", "Tokens/s", "Ours is", "Peak GB"]
    columns += ["Estimate's error", "First loss", "Note"]
    rows = [columns, ["---"] * len(columns)]
    ours = {_comparison(each): each for each in results if each["name"] == OURS}
    order = list(map(_comparison, results))
    for each in sorted(results, key=lambda each: order.index(_comparison(each))):
        own_speed = ours.get(_comparison(each), {}).get("tokens_per_second")
        figures = _figures(each, own_speed)
        rows.append([*_comparison(each), each["name"], *figures, each.get("note", "")])
    text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    if speed := ours.get((LONG_ROWS, "8b", "bf16"), {}).get("tokens_per_second"):
        text += f"\nThe 8B in bf16 makes {speed / TARGET:.0%} of the target of {TARGET:,} tokens a "
        text += f"second and {speed / GOAL:.0%} of the goal of {GOAL:,}, "
        text += "which are for an H100 and rows of 4,096 tokens.\n"
    return text


def title(options: argparse.Namespace, compiled: dict[str, Result]) -> str:
    import torch

    text = f"{torch.cuda.get_device_name()}, torch {torch.__version__}. A step of long rows has "
    text += f"{options.batch_size} rows of {options.row_length:,} tokens.\n\n"
    for shape, result in compiled.items():
        outcome = result.get("note") or f"{result['seconds_to_first_step']:.0f} s"
        text += f"Loading two layers of the {shape}, compiling and a first step: {outcome}.\n\n"
    return text


def compete(jobs: dict[Case, Job], folder: Path, heading: str, options: argparse.Namespace) -> bool:
    """Writes the results after each contender, so that a stop loses none. False if one failed."""
    cases = list(jobs)
    started: dict[Case, subprocess.Popen[str]] = {}
    results = []
    for number, (case, job) in enumerate(jobs.items()):
        for ahead in cases[number:][:_STARTED_AHEAD]:
            if ahead not in started and not obstacle(ahead, options.deadline):
                started[ahead] = start(ahead.name, folder)
        if case in started:
            result = finish(started[case], job, options.deadline)
        else:
            result = {"note": obstacle(case, options.deadline)}
        result |= asdict(case) | {"estimate_bytes": job["estimate_bytes"]}
        results.append(result | {"weights": "nf4" if job["nf4"] else job["precision"]})
        (options.out / "benchmark.json").write_text(json.dumps(results, indent=2))
        (options.out / "benchmark.md").write_text(heading + table(results))
    print(heading + table(results))
    return not any("errors" in result for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=["1b", "8b"], help="the smallest first"
    )
    parser.add_argument("--contenders", nargs="+", choices=IMPORTS, default=list(IMPORTS))
    parser.add_argument("--row-length", type=int, default=4096)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--chat-batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=5, help="the first two are not timed")
    parser.add_argument("--checkpointing", action="store_true", help="for a card under 80 GB")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu"))
    parser.add_argument("--deadline", type=float, default=math.inf, help="in Unix time")
    parser.add_argument("--wait", action="store_true", help="prepare, then wait for stdin to end")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    cases = [
        each for each in cases_by_importance(options.shapes) if each.name in options.contenders
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # The kernels are built while the models are written and the bundle's tests run.
        shapes_to_compile = options.shapes if OURS in options.contenders else []
        compiling = {shape: start_compiling(options, shape, folder) for shape in shapes_to_compile}
        compiled_by = min(options.deadline, time.time() + _SECONDS_TO_COMPILE)
        for shape in options.shapes:
            write_llama(folder / shape, shape)
        jobs = {case: plan_job(options, case, folder / case.shape) for case in cases}
        if options.wait:
            sys.stdin.read()
        compiled = {shape: finish(each, None, compiled_by) for shape, each in compiling.items()}
        sys.exit(not compete(jobs, folder, title(options, compiled), options))


if __name__ == "__main__":
    main()
