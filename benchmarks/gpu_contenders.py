"""One contender of `gpu.py`. It imports its libraries, reads a job, and prints JSON.

The job comes from the file in the second argument, or else from stdin.
"""

import gc
import importlib
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

Job = dict[str, Any]
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA = {"r": 16, "lora_alpha": 32, "target_modules": TARGETS}
WARM_UP_STEPS = 2
OURS, PLAIN, TRANSFORMERS = "Recipe Runner", "Recipe Runner, not compiled", "transformers"
# Unsloth must come before transformers.
IMPORTS = {
    OURS: ["runner.system.preload"],
    PLAIN: ["runner.system.preload"],
    "Unsloth": ["unsloth", "trl.trainer.sft_trainer"],
    "TRL": ["trl.trainer.sft_trainer"],
    TRANSFORMERS: ["transformers.trainer", "peft"],
}


def ours(name: str, job: Job) -> Job:
    from runner import experiment
    from runner.config.compose import compose
    from runner.runs.request import Request

    # Paused before its last step, so that no time goes into an export.
    request = Request(fresh=True, pause_at=job["steps"] / (job["steps"] + 1))
    run = experiment.run(compose(job["overrides"]).recipe, request)
    assert not run.summary.padded_because, run.summary.padded_because
    result = {"first_loss": run.metrics[0]["loss"], "tokens_per_pass": run.summary.tokens_per_pass}
    if name == OURS and not run.summary.torch_compiled:
        result["note"] = f"not compiled, as {run.summary.not_compiled_because}"
    return result


def load(name: str, job: Job) -> tuple[Any, Any]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from runner.model.base import four_bits
    from runner.model.runtime import DTYPES

    dtype = DTYPES[job["precision"]]
    options = {"dtype": dtype} | ({"quantization_config": four_bits(dtype)} if job["nf4"] else {})
    if name == "Unsloth":
        from unsloth import FastLanguageModel

        saving = {"use_gradient_checkpointing": job["checkpointing"] and "unsloth"}
        model, tokenizer = FastLanguageModel.from_pretrained(
            job["model"], job["row_length"], load_in_4bit=job["nf4"], **options, **saving
        )
        assert getattr(model, "is_loaded_in_4bit", False) == job["nf4"], "It did not load in 4 bits"
        return FastLanguageModel.get_peft_model(model, **LORA, **saving), tokenizer
    model = AutoModelForCausalLM.from_pretrained(job["model"], device_map="cuda", **options)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **LORA))
    return model, AutoTokenizer.from_pretrained(job["model"])


def build_trainer(name: str, job: Job, model: Any, tokenizer: Any, rows_per_pass: int) -> Any:
    from baselines import pad
    from transformers import Trainer, TrainingArguments

    arguments = {
        **{"output_dir": "trainer", "max_steps": job["steps"], job["precision"]: True},
        "per_device_train_batch_size": rows_per_pass,
        "gradient_accumulation_steps": job["batch_size"] // rows_per_pass,
        **{"gradient_checkpointing": job["checkpointing"], "optim": "adamw_torch_fused"},
        **{"train_sampling_strategy": "sequential", "logging_steps": 1, "disable_tqdm": True},
        **{"save_strategy": "no", "report_to": "none"},
    }
    if name == TRANSFORMERS:
        return Trainer(model, TrainingArguments(**arguments), pad, job["rows"])
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    prepared = {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}
    return SFTTrainer(
        model=model,
        args=SFTConfig(**arguments, **prepared),
        data_collator=pad,
        train_dataset=Dataset.from_list(job["rows"]),
        processing_class=tokenizer,
    )


def length_of(row: dict[str, list[int]]) -> int:
    return len(row["input_ids"])


def baseline(name: str, job: Job) -> Job:
    """Trains a baseline with the largest micro-batches that fit."""
    import torch

    # The timed rows are sorted by length, which leaves as little padding as any sampler could.
    untimed = WARM_UP_STEPS * job["batch_size"]
    job["rows"][untimed:] = sorted(job["rows"][untimed:], key=length_of, reverse=True)
    if len(set(map(length_of, job["rows"]))) > 1:
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length.
    model, tokenizer = load(name, job)
    for rows_per_pass in (n for n in range(job["batch_size"], 0, -1) if not job["batch_size"] % n):
        trainer = build_trainer(name, job, model, tokenizer, rows_per_pass)
        try:
            trainer.train()
            first_loss = trainer.state.log_history[0]["loss"]
            return {"first_loss": first_loss, "rows_per_pass": rows_per_pass}
        except torch.OutOfMemoryError:
            trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        del trainer
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return {"note": "out of memory"}


def timed_training(name: str, job: Job) -> Job:
    """Times any contender alike, from the end of one optimizer step to the end of a later one."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    began, ends = time.perf_counter(), []

    def note_end(*unused: Any) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_end)
    result = ours(name, job) if name in (OURS, PLAIN) else baseline(name, job)
    if "first_loss" not in result:
        return result
    steps = job["steps"] - WARM_UP_STEPS
    tokens = sum(map(length_of, job["rows"][WARM_UP_STEPS * job["batch_size"] :]))
    return result | {
        "tokens_per_second": tokens / (ends[-1] - ends[-1 - steps]),
        "seconds_to_first_step": ends[0] - began,
        "peak_bytes": torch.cuda.max_memory_reserved(),
    }


Generate = Callable[[list[list[int]], int], int]
"""Continues prompts greedily by at most so many tokens, and returns how many it wrote in all."""


def our_generator(model: Any, tokenizer: Any, job: Job, stack: ExitStack) -> Generate:
    from runner.config.schema import Hardware
    from runner.generation.decoding_settings import Sampling
    from runner.generation.generator import Generator
    from runner.model import runtime
    from runner.model.loader import LoadedModel

    hardware = Hardware(device="cuda", precision=job["precision"])
    stack.enter_context(runtime.configured(hardware))
    generator = Generator(LoadedModel(model, tokenizer, hardware, chat=False))

    def generate(prompts: list[list[int]], limit: int) -> int:
        return sum(map(len, generator.tokens(prompts, Sampling(limit, temperature=0))))

    return generate


def transformers_generator(model: Any, tokenizer: Any) -> Generate:
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length.
    tokenizer.pad_token = tokenizer.eos_token

    def generate(prompts: list[list[int]], limit: int) -> int:
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        lengths = {"min_new_tokens": limit, "max_new_tokens": limit}
        model.generate(**batch.to(model.device), do_sample=False, **lengths)
        return len(prompts) * limit

    return generate


def timed_generation(name: str, job: Job) -> Job:
    """Times the answers to two steps' prompts, from a model without an adapter."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from runner.model.runtime import DTYPES

    dtype = DTYPES[job["precision"]]
    model = AutoModelForCausalLM.from_pretrained(job["model"], device_map="cuda", dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    rows = job["rows"][: 2 * job["batch_size"]]
    prompts = [row["input_ids"][: row["labels"].count(-100)] for row in rows]
    with ExitStack() as stack:
        if name == OURS:
            generate = our_generator(model, tokenizer, job, stack)
        else:
            generate = transformers_generator(model, tokenizer)
        generate(prompts, WARM_UP_STEPS)
        torch.cuda.synchronize()
        began = time.perf_counter()
        tokens = generate(prompts, job["new_tokens"])
        torch.cuda.synchronize()
        speed = tokens / (time.perf_counter() - began)
    return {"tokens_per_second": speed, "peak_bytes": torch.cuda.max_memory_reserved()}


def main(name: str, job_file: str | None = None) -> None:
    for module in IMPORTS[name]:
        importlib.import_module(module)
    job = json.loads(Path(job_file).read_text() if job_file else sys.stdin.read())
    timed = timed_generation if job["generates"] else timed_training
    print("\n" + json.dumps(timed(name, job)))


if __name__ == "__main__":
    main(*sys.argv[1:])
