"""Decides which `TrainingArguments` fields `train.args` accepts, and explains each refusal."""

from fnmatch import fnmatch

from runner.errors import did_you_mean

# The fields that the runner sets itself, each with the recipe key to use instead.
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
    "torch_compile*": "hardware.compile",
    "max_length": "data.max_length",
    "completion_only_loss assistant_only_loss": "data.loss_on",
}
# The fields for features that the runner does not have, each with the reason.
UNSUPPORTED = {
    "fsdp* deepspeed parallelism_config": "use hardware=fsdp with hardware.devices; the runner "
    "shards the model itself",
    "label_smoothing_factor loss_type use_liger_kernel liger_*": "the runner's "
    "training step would ignore it",
    "dataloader_* dataset_* remove_unused_columns": "the runner loads rows itself",
    "push_to_hub hub_*": "upload the run's model/ or adapter/ folder instead",
}
# The fields that have an effect in every run.
_EFFECTIVE = ("full_determinism", "log_level", "log_level_replica", "log_on_each_node", "debug")
# The fields that only add figures to the logs that callbacks receive.
_LOGGED_TO_CALLBACKS = ("include_num_input_tokens_seen", "skip_memory_metrics")
# What to use instead of a field that would have no effect.
_INSTEAD = {
    "chat_template_path eos_token": "use data.template",
    "pad_token pad_to_multiple_of": "use hardware.padded; padding is never attended to or trained",
    "truncation_mode": "use data.too_long",
    "shuffle_dataset length_column_name": "use seed, which orders the rows",
    "activation_offloading gradient_checkpointing_*": "use hardware.gradient_checkpointing=true",
    "torch_empty_cache_steps": "use hardware.tokens_per_pass to save memory",
    "trust_remote_code": "use model.trust_remote_code",
    "model_init_kwargs": "use the keys under model and hardware",
    "router_aux_loss_coef": "use model.architecture, or the base's config.json",
    "include_num_input_tokens_seen skip_memory_metrics": "use train.callbacks to read these logs; "
    "summary.json has tokens_seen and peak_memory_mb",
    "label_names": "use data.columns and data.loss_on",
    "ddp_* local_rank average_tokens_across_devices accelerator_config": "use hardware.devices; "
    "the runner sums gradients itself, and averages the loss over all devices",
    "restore_callback_states_from_checkpoint": "use train.callbacks, which are always restored",
    "eval_* *_metrics prediction_loss_only do_predict": "use train.eval_every, or the eval command",
    "do_train": "use the check command to stop short of training",
}


def look_up(name: str, table: dict[str, str]) -> str | None:
    """Returns the value whose key in `table` matches `name`. Each key is space-separated globs."""
    for patterns, value in table.items():
        if any(fnmatch(name, pattern) for pattern in patterns.split()):
            return value
    return None


def refusal(name: str) -> str | None:
    """Returns why a field is never allowed in `train.args`, or None if there is no such reason."""
    if key := look_up(name, OWNED):
        return f"{name} is set by the runner; use {key}"
    reason = look_up(name, UNSUPPORTED)
    return reason and f"{name}: {reason}"


def has_effect(
    name: str, checkpointing: bool, callbacks: bool, backend: str | None = "transformers"
) -> bool:
    """Returns whether a field of `TrainingArguments` changes anything in a run.

    The other arguments say whether the run has gradient checkpointing and callbacks, and give its
    `hardware.backend`.
    """
    if name in _LOGGED_TO_CALLBACKS:
        return callbacks
    if name == "gradient_checkpointing_kwargs":
        # Unsloth's loader switches on its own checkpointing, which does not read these options.
        return checkpointing and backend != "unsloth"
    return name in _EFFECTIVE


def no_effect_message(name: str) -> str:
    """Returns the error message for a `train.args` field that is unknown or has no effect."""
    if advice := look_up(name, _INSTEAD):
        return f"has no effect here, so leave it out; {advice}"
    hint = did_you_mean(name, _EFFECTIVE) or " `recipes --keys` lists the runner's own keys."
    return f"is unknown or has no effect here, so leave it out.{hint}"
