"""A DPO epoch or some GRPO steps against TRL's, each in its own process, on the same rows.

python benchmarks/objectives.py dpo data.train=preferences.jsonl
python benchmarks/objectives.py grpo data.train=preferences.jsonl --micro-batch 1 4 8

TRL runs once for each micro-batch size, with no gradient checkpointing. The time is that inside
optimizer steps and, for DPO, that of the reference. GRPO's reward is chrF against `chosen`.
"""

import argparse
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from measuring import ROOT, measure

SHARED = ["model=smollm2", "adapter=all_linear", "hardware=cpu", "data.holdout=0", "merge=false"]
SHARED += ["tracker=none", "train.log_every=1", "train.learning_rate=1e-4"]
SETTINGS = {
    "dpo": ["objective=dpo", "train.batch_size=8"],
    "grpo": [
        *("objective=grpo", "objective.rewards=[chrf]", "data.columns.completion=chosen"),
        *("objective.max_new_tokens=64", "train.batch_size=4", "train.max_steps=4"),
    ],
}
Result = dict[str, Any]


def ours(overrides: list[str]) -> Result:
    import runner
    from runner.scoring.reference import ReferenceModel

    take_sums, seconds = ReferenceModel.sums, []

    def timed(*arguments: Any) -> Any:
        start, sums = time.perf_counter(), take_sums(*arguments)
        seconds.append(time.perf_counter() - start)
        return sums

    ReferenceModel.sums = timed
    with tempfile.TemporaryDirectory() as folder:  # So that no reference is cached.
        run = runner.run(None, [*overrides, f"output_dir={folder}"])
        return {
            "seconds": run.summary.training_seconds + sum(seconds),
            "reference": sum(seconds),
            "losses": [row["loss"] for row in run.metrics],
            "lengths": [row["answer_tokens"] for row in run.metrics if "answer_tokens" in row],
        }


def write_job(overrides: list[str], file: Path) -> None:
    """Prepares the runner's rows in its own order, and its settings under TRL's names."""
    from runner import inspection
    from runner.config.compose import compose
    from runner.model.targets import find_targets
    from runner.runs import hub

    plan, _ = inspection.plan_ahead(compose([*overrides, f"output_dir={file.parent}"]).recipe)
    recipe, data, read = plan.recipe, plan.data.train, [row for _, row, _ in plan.scan.rows()]
    rows, numbers = [], data.row_numbers()
    for index in (each for step in range(plan.batches.steps) for each in plan.batches.rows(step)):
        (group,) = data.groups([index])
        chosen, *others = group.rows
        prompt = chosen.input_ids[: len(chosen) - len(chosen.targets)].tolist()
        if others:
            answers = {"chosen_ids": chosen.targets, "rejected_ids": others[0].targets}
            rows.append({"prompt_ids": prompt} | {k: x.tolist() for k, x in answers.items()})
        else:
            wanted = read[numbers[index]].messages[-1]["content"]
            rows.append({"prompt": plan.vocabulary.tokenizer.decode(prompt), "wanted": wanted})
    adapter = recipe.adapter
    hub.fetch_weights(recipe.model)
    job = {
        "model": str(hub.folder_of(recipe.model.source[0], recipe.model.revision)),
        "lora": {"r": adapter.rank, "lora_alpha": int(adapter.alpha)}
        | {"target_modules": find_targets(plan.bare_model(), recipe).names},
        "arguments": {
            **{"output_dir": str(file.parent), "seed": recipe.seed, "logging_steps": 1},
            **{"max_steps": plan.batches.steps, "learning_rate": recipe.train.learning_rate},
            **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False},
            **{"save_strategy": "no", "report_to": "none", "disable_tqdm": True},
        },
        "objective": recipe.objective.model_dump(),
        "batch_size": recipe.train.batch_size,
        "rows": rows,
    }
    file.write_text(json.dumps(job))


def theirs(job: dict[str, Any], micro_batch: int, precompute: bool) -> Result:
    sys.path.append(str(ROOT / "tests"))
    import trl
    from baselines import Stopwatch, build_model
    from datasets import Dataset
    from sacrebleu import sentence_chrf
    from transformers import AutoTokenizer

    from support import trl_on_cpu

    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: Any, *unused: Any) -> Any:
            return dataset

        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            start, found = time.perf_counter(), super()._precompute_ref_logps(*arguments)
            watch.seconds += time.perf_counter() - start
            return found

    def chrf(completions: list[str], wanted: list[str], **unused: Any) -> list[float]:
        return [sentence_chrf(a, [b]).score for a, b in zip(completions, wanted, strict=True)]

    trl_on_cpu.install()
    watch, objective = Stopwatch(), job["objective"]
    arguments = job["arguments"] | {
        "beta": objective["beta"],
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": job["batch_size"]
        * objective.get("samples", 1)
        // micro_batch,
    }
    tokenizer = AutoTokenizer.from_pretrained(job["model"], pad_token="<|endoftext|>")
    parts = {"train_dataset": Dataset.from_list(job["rows"]), "processing_class": tokenizer}
    if objective["kind"] == "dpo":
        arguments |= {"train_sampling_strategy": "sequential", "max_length": None}
        config = trl.DPOConfig(**arguments, precompute_ref_log_probs=precompute)
        trainer = OnTokens(build_model(job), args=config, callbacks=[watch], **parts)
    else:
        arguments |= {"num_generations": objective["samples"], "shuffle_dataset": False}
        config = trl.GRPOConfig(**arguments, max_completion_length=objective["max_new_tokens"])
        trainer = trl.GRPOTrainer(build_model(job), chrf, config, callbacks=[watch], **parts)
    trainer.train()
    lengths = [row.get("completions/mean_length") for row in trainer.state.log_history]
    return {"seconds": watch.seconds, "losses": watch.losses, "lengths": [*filter(None, lengths)]}


def run(*arguments: object, python: str = sys.executable) -> Result:
    measured = measure(__file__, "--contender", json.dumps(arguments), python=python)
    result = json.loads(measured.output.splitlines()[-1]) | {"gb": measured.peak_gb}
    print(arguments[0], {k: x for k, x in result.items() if k != "losses"}, file=sys.stderr)
    return result


def print_table(results: dict[str, list[Result]]) -> None:
    own = results["Recipe Runner"]
    last = "Tokens in an answer" if own[0]["lengths"] else "Loss differs by"
    print(f"| | Seconds | Times ours | Peak GB | {last} |\n|---|---|---|---|---|")
    for name, rounds in results.items():
        seconds, peak = (median(each[key] for each in rounds) for key in ("seconds", "gb"))
        ratio = median(a["seconds"] / b["seconds"] for a, b in zip(rounds, own, strict=True))
        gap = max(abs(a - b) for a, b in zip(rounds[0]["losses"], own[0]["losses"], strict=True))
        more = f"{fmean(rounds[0]['lengths']):.1f}" if own[0]["lengths"] else f"{gap:.1e}"
        print(f"| {name} | {seconds:.1f} | {ratio:.2f} | {peak:.2f} | {more} |", flush=True)


def main() -> None:
    from runner.system.processes import Child

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("objective", choices=SETTINGS)
    parser.add_argument("overrides", nargs="+", metavar="key=value")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--micro-batch", type=int, nargs="+", default=[1], help="TRL's")
    parser.add_argument("--precompute", action="store_true", help="TRL's reference, beforehand")
    parser.add_argument("--trl", default=sys.executable, metavar="PYTHON", help="whose TRL to run")
    options = parser.parse_args()
    overrides = [*SHARED, *SETTINGS[options.objective], *options.overrides]
    with tempfile.TemporaryDirectory() as scratch:
        # In a child, as a process inherits its parent's peak memory.
        job, results = Path(scratch, "job.json"), dict[str, list[Result]]()
        Child(partial(write_job, overrides, job), share_imports=False).result()
        for number in range(1, options.rounds + 1):
            results.setdefault("Recipe Runner", []).append(run("ours", overrides))
            for size in options.micro_batch:
                found = run("TRL", str(job), size, options.precompute, python=options.trl)
                results.setdefault(f"TRL, micro-batches of {size}", []).append(found)
            print(f"\nMedians of {number} round{'s' if number > 1 else ''}:")
            print_table(results)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--contender"]:
        who, first, *rest = json.loads(sys.argv[2])
        found = ours(first) if who == "ours" else theirs(json.loads(Path(first).read_text()), *rest)
        print("\n" + json.dumps(found))
    else:
        main()
