"""Runs the runner and the baselines in turn, each in its own process, on the same batches.

python benchmarks/speed.py data.train=chats.jsonl --trl .venv-latest/bin/python
python benchmarks/speed.py data.train=chats.jsonl --random-1b
python benchmarks/speed.py recipe=snip_lora train.max_steps=40
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from measuring import measure

from runner.system.processes import Child

REFERENCE = ["model=smollm2_instruct", "adapter=all_linear", "train.batch_size=8", "train.epochs=1"]
QUIET = ["data.holdout=0", "merge=false", "tracker=none", "train.log_every=1", "samples.prompts=[]"]
BASELINES = Path(__file__).with_name("baselines.py")
ONE_BILLION = {
    **{"model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192},
    **{"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8},
}


def matrix_rate(device: str, dtype: Any) -> float:
    """Returns the FLOPS of large square matrix products, which no step can exceed."""
    import torch

    from runner.model.cpu import onednn

    size, times = (8192 if device == "cuda" else 2048), []
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    product = onednn.product if device == "cpu" and onednn.is_faster(matrix, matrix) else torch.mm
    for _ in range(9):
        start = time.perf_counter()
        float(product(matrix, matrix)[0, 0])
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def write_job(overrides: list[str], folder: Path, random_1b: bool) -> None:
    """Saves the base model and the runner's batches, for the baselines to train on."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from runner import experiment, inspection
    from runner.config.compose import compose
    from runner.model import base, runtime
    from runner.model.targets import find_targets
    from runner.resolve import PendingStage, resolve
    from runner.runs.request import Request

    recipe = compose(overrides).recipe
    if isinstance(pending := resolve(recipe), PendingStage):
        experiment.run(pending.stage, Request())
    plan, _ = inspection.plan_ahead(recipe)
    recipe, tokenizer = plan.recipe, plan.vocabulary.tokenizer
    dtype = runtime.DTYPES[recipe.hardware.precision]
    torch.manual_seed(recipe.seed)
    if random_1b:
        config = AutoConfig.for_model(**ONE_BILLION, vocab_size=len(tokenizer))
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        model = base.load_base(recipe, plan.config)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")

    train, adapter, batches = recipe.train, recipe.adapter, plan.batches
    rows = [plan.data.train[index] for step in range(batches.steps) for index in batches.rows(step)]
    lora = adapter.kind == "lora" and {
        **{"r": adapter.rank, "lora_alpha": int(adapter.alpha), "lora_dropout": adapter.dropout},
        "target_modules": find_targets(model, recipe).names,
    }
    arguments = {
        **{
            "output_dir": str(folder),
            "seed": recipe.seed,
            "max_steps": batches.steps,
            "logging_steps": 1,
        },
        **{"per_device_train_batch_size": train.batch_size, "learning_rate": train.learning_rate},
        **{"lr_scheduler_type": train.schedule, "warmup_steps": train.warmup_ratio},
        **{"weight_decay": recipe.optimizer.weight_decay, "gradient_checkpointing": False},
        **{"use_cpu": recipe.hardware.device == "cpu", "bf16": dtype == torch.bfloat16},
        **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }
    # Forward, and backward to the inputs; a trained weight costs a third product.
    head = model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True)
    if not model.config.tie_word_embeddings:
        body -= head
    work = sum(len(row) * body + len(row.targets) * head for row in rows) * (4 if lora else 6)
    job = {
        **{"model": str(folder / "base"), "data": str(recipe.data.train[0].files()[0])},
        **{"arguments": arguments, "lora": lora, "tokens": sum(map(len, rows))},
        "least_seconds": work / matrix_rate(recipe.hardware.device, dtype),
        # Nothing predicts a first token, yet for GPT-2 Trainer would count its label in the mean.
        "rows": [
            {"input_ids": row.input_ids.tolist(), "labels": [-100, *row.labels[1:].tolist()]}
            for row in rows
        ],
    }
    (folder / "job.json").write_text(json.dumps(job))


def run_ours(overrides: list[str], folder: Path) -> dict[str, Any]:
    own = [f"model.source={folder / 'base'}", f"output_dir={folder}"]
    measured = measure("-m", "runner", *overrides, *own, "--fresh", "--json")
    summary = json.loads(measured.output)
    metrics = map(json.loads, Path(summary["path"], "metrics.jsonl").read_text().splitlines())
    peak = summary["peak_memory_mb"] / 1024 if summary["peak_memory_percent"] else measured.peak_gb
    return {
        "seconds": summary["training_seconds"],
        "losses": [row["loss"] for row in metrics],
        "gb": peak,
    }


def run_baseline(name: str, folder: Path, python: str) -> dict[str, Any]:
    measured = measure(BASELINES, name, folder / "job.json", python=python)
    result = json.loads(measured.output.splitlines()[-1])
    return result | {"gb": result["gpu_gb"] or measured.peak_gb}


def print_table(results: dict[str, list[dict[str, Any]]], job: dict[str, Any]) -> None:
    print("| | Seconds | Times ours | Tokens/s | Peak GB | Of matrix rate | Loss differs by |")
    print("|---|---|---|---|---|---|---|")
    ours = results["Recipe Runner"]
    for name, rounds in results.items():
        seconds, peak = (median(each[key] for each in rounds) for key in ("seconds", "gb"))
        ratio = median(a["seconds"] / b["seconds"] for a, b in zip(rounds, ours, strict=True))
        gaps = [abs(a - b) for a, b in zip(rounds[0]["losses"], ours[0]["losses"], strict=False)]
        gap = f"{max(gaps):.1e}" if gaps else "other batches"
        print(
            f"| {name} | {seconds:.1f} | {ratio:.2f} | {job['tokens'] / seconds:,.0f} | {peak:.2f} "
            f"| {job['least_seconds'] / seconds:.0%} | {gap} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("overrides", nargs="+", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trl", metavar="PYTHON", help="the interpreter whose TRL to run")
    parser.add_argument("--llama-factory", metavar="PYTHON", help="the interpreter that has it")
    parser.add_argument("--random-1b", action="store_true", help="a random Llama of 1B parameters")
    options = parser.parse_args()
    has_recipe = any(each.startswith("recipe=") for each in options.overrides)
    overrides = [*([] if has_recipe else REFERENCE), *QUIET, *options.overrides]
    pythons = {"TRL": options.trl, "LLaMA-Factory": options.llama_factory}
    names = {name: each for name, each in pythons.items() if each} | {
        "padded Trainer": sys.executable
    }
    with tempfile.TemporaryDirectory() as scratch:
        # In a child, as a process inherits its parent's peak memory.
        folder = Path(scratch)
        Child(
            partial(write_job, overrides, folder, options.random_1b), share_imports=False
        ).result()
        results: dict[str, list[dict[str, Any]]] = {name: [] for name in ["Recipe Runner", *names]}
        for number in range(1, options.rounds + 1):
            results["Recipe Runner"].append(run_ours(overrides, folder))
            for name, python in names.items():
                results[name].append(run_baseline(name, folder, python))
                print(f"{name}: {results[name][-1]}", file=sys.stderr)
            print(f"\nMedians of {number} round{'s' if number > 1 else ''}:")
            print_table(results, json.loads((folder / "job.json").read_text()))


if __name__ == "__main__":
    main()
