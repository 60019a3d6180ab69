"""The scripts that we are measured against. Each takes a job from `speed.py` and prints JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

Job = dict[str, Any]


class Stopwatch(TrainerCallback):
    """Measures the time inside optimizer steps, as the runner does for its own steps."""

    def __init__(self) -> None:
        self.seconds, self.losses = 0.0, []

    def on_step_begin(self, *unused: Any, **more: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *unused: Any, **more: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self.began

    def on_log(self, *unused: Any, logs: dict[str, float], **more: Any) -> None:
        self.losses += [logs["loss"]] if "loss" in logs else []


def build_model(job: Job) -> Any:
    from peft import LoraConfig, get_peft_model

    dtype = torch.bfloat16 if job["arguments"]["bf16"] and job["lora"] else torch.float32
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    torch.manual_seed(job["arguments"]["seed"])
    return (
        get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **job["lora"]))
        if job["lora"]
        else model
    )


def pad(rows: list[dict[str, list[int]]]) -> dict[str, Any]:
    def column(lists: list[list[int]], value: int) -> Any:
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lists)), True, value)

    return {
        "input_ids": column([row["input_ids"] for row in rows], 0),
        "labels": column([row["labels"] for row in rows], -100),
        "attention_mask": column([[1] * len(row["labels"]) for row in rows], 0),
    }


def padded_trainer(job: Job, watch: Stopwatch) -> None:
    arguments = TrainingArguments(**job["arguments"], train_sampling_strategy="sequential")
    Trainer(build_model(job), arguments, pad, job["rows"], callbacks=[watch]).train()


def trl(job: Job, watch: Stopwatch) -> None:
    """Trains with TRL at its fastest on a CPU: one row at a time, so that nothing is padded."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    arguments = job["arguments"] | {"train_sampling_strategy": "sequential", "max_length": None}
    if arguments["use_cpu"]:
        rows = arguments["per_device_train_batch_size"]
        arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": rows}
    config = SFTConfig(**arguments, dataset_kwargs={"skip_prepare_dataset": True})
    SFTTrainer(
        build_model(job), config, pad, Dataset.from_list(job["rows"]), callbacks=[watch]
    ).train()


def llama_factory(job: Job, watch: Stopwatch) -> None:
    """Trains with LLaMA-Factory at its fastest: two packs of 512 tokens a step."""
    from llamafactory.train.tuner import run_exp

    folder = Path(job["arguments"]["output_dir"])
    tags = {
        "role_tag": "role",
        "content_tag": "content",
        "user_tag": "user",
        "assistant_tag": "assistant",
    }
    source = {
        "file_name": job["data"],
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": tags,
    }
    (folder / "dataset_info.json").write_text(json.dumps({"bench": source}))
    settings = job["arguments"] | {
        **{"stage": "sft", "do_train": True, "finetuning_type": "lora", "lora_target": "all"},
        **{"model_name_or_path": job["model"], "template": "smollm2", "overwrite_output_dir": True},
        **{"dataset": "bench", "dataset_dir": str(folder), "cutoff_len": 512, "neat_packing": True},
        **{"lora_rank": job["lora"]["r"], "lora_alpha": job["lora"]["lora_alpha"]},
        **{"per_device_train_batch_size": 2, "max_steps": -1, "num_train_epochs": 1},
        "disable_gradient_checkpointing": True,
    }
    run_exp(settings, callbacks=[watch])
    watch.losses.clear()


if __name__ == "__main__":
    stopwatch = Stopwatch()
    script = {"padded Trainer": padded_trainer, "TRL": trl, "LLaMA-Factory": llama_factory}[
        sys.argv[1]
    ]
    script(json.loads(Path(sys.argv[2]).read_text()), stopwatch)
    on_gpu = torch.cuda.max_memory_reserved() / 2**30 if torch.cuda.is_initialized() else None
    print(
        "\n"
        + json.dumps({"seconds": stopwatch.seconds, "losses": stopwatch.losses, "gpu_gb": on_gpu})
    )
