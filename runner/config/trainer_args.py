"""The fields of `TrainingArguments` that a recipe may not set under `train.args`."""

from fnmatch import fnmatch

OWNED = {
    "output_dir": "output_dir",
    "run_name": "name",
    "seed data_seed train_sampling_strategy group_by_length dataloader_drop_last": "seed",
    "learning_rate": "train.learning_rate",
    "per_device_*_batch_size gradient_accumulation_steps": "train.batch_size",
    "auto_find_batch_size eval_accumulation_steps": "hardware.tokens_per_pass",
    "max_steps": "train.max_steps",
    "num_train_epochs": "train.epochs",
    "lr_scheduler_*": "train.schedule",
    "warmup_*": "train.warmup_ratio",
    "max_grad_norm": "train.max_grad_norm",
    "neftune_noise_alpha": "train.neftune_alpha",
    "logging_* disable_tqdm": "train.log_every",
    "eval_strategy eval_steps eval_on_start eval_delay do_eval": "train.eval_every",
    "save_total_limit": "train.keep_checkpoints",
    "save_* enable_jit_checkpoint": "train.save_every",
    "load_best_model_at_end metric_for_best_model greater_is_better": "train.keep_best",
    "resume_from_checkpoint ignore_data_skip": "train.init_from",
    "optim optim_*": "optimizer",
    "weight_decay": "optimizer.weight_decay",
    "adam_beta?": "optimizer.betas",
    "adam_epsilon": "optimizer.epsilon",
    "fp16* bf16*": "hardware.precision",
    "tf32": "hardware.matmul_precision",
    "use_cpu": "hardware.device",
    "gradient_checkpointing": "hardware.gradient_checkpointing",
    "packing* padding_free use_cache": "hardware.padded",
    "report_to project trackio_*": "tracker",
    "max_length": "data.max_length",
    "completion_only_loss assistant_only_loss": "data.loss_on",
}
UNSUPPORTED = {
    "fsdp* deepspeed parallelism_config": "sharding a model is not supported; hardware.devices "
    "trains a whole copy on each device",
    "label_smoothing_factor loss_type use_liger_kernel liger_* torch_compile*": "the runner's "
    "training step would ignore it",
    "dataloader_* dataset_* remove_unused_columns": "the runner loads rows itself",
    "push_to_hub hub_*": "upload the run's model/ or adapter/ folder instead",
}


def _look_up(name: str, table: dict[str, str]) -> str | None:
    for patterns, value in table.items():
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return value
    return None


def refusal(name: str) -> str | None:
    if key := _look_up(name, OWNED):
        return f"{name} is set by the runner; use {key}"
    reason = _look_up(name, UNSUPPORTED)
    return reason and f"{name}: {reason}"
