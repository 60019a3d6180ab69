"""One contender of `gpu.py`. It imports its libraries, reads a job from stdin, and prints JSON."""

import gc
import importlib
import json
import sys
import time
from typing import Any

Job = dict[str, Any]
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA = {"r": 16, "lora_alpha": 32, "target_modules": TARGETS}
WARM_UP_STEPS = 2
# Unsloth must come before transformers.
IMPORTS = {
    "Recipe Runner": ["runner.system.preload"],
    "Unsloth": ["unsloth", "trl.trainer.sft_trainer"],
    "TRL": ["trl.trainer.sft_trainer"],
    "padded Trainer": ["transformers.trainer", "peft"],
}


def ours(job: Job) -> Job:
    from runner import experiment
    from runner.config.compose import compose
    from runner.runs.request import Request

    # Paused before its last step, so that no time goes into an export.
    request = Request(pause_at=job["steps"] / (job["steps"] + 1))
    run = experiment.run(compose(job["overrides"]).recipe, request)
    assert not run.summary.padded_because, run.summary.padded_because
    return {"first_loss": run.metrics[0]["loss"], "tokens_per_pass": run.summary.tokens_per_pass}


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
    if name == "padded Trainer":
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


def baseline(name: str, job: Job) -> Job:
    """Trains a baseline with the largest micro-batches that fit."""
    import torch

    model, tokenizer = load(name, job)
    for rows_per_pass in (n for n in range(job["batch_size"], 0, -1) if not job["batch_size"] % n):
        trainer = build_trainer(name, job, model, tokenizer, rows_per_pass)
        try:
            trainer.train()
            first_loss = trainer.state.log_history[0]["loss"]
            return {"first_loss": first_loss, "tokens_per_pass": rows_per_pass * job["row_length"]}
        except torch.OutOfMemoryError:
            trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        del trainer
        model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return {"note": "out of memory"}


def timed(name: str, job: Job) -> Job:
    """Times any contender alike, from the end of one optimizer step to the end of a later one."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    ends = []

    def note_end(*unused: Any) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_end)
    result = ours(job) if name == "Recipe Runner" else baseline(name, job)
    if "note" in result:
        return result
    steps = job["steps"] - WARM_UP_STEPS
    speed = steps * job["batch_size"] * job["row_length"] / (ends[-1] - ends[-1 - steps])
    return result | {"tokens_per_second": speed, "peak_bytes": torch.cuda.max_memory_reserved()}


if __name__ == "__main__":
    for module in IMPORTS[sys.argv[1]]:
        importlib.import_module(module)
    print("\n" + json.dumps(timed(sys.argv[1], json.load(sys.stdin))))
