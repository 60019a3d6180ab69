"""Translates the keys of other fine-tuning tools into recipe keys, for use in error messages.

The tools are Axolotl, LLaMA-Factory, TRL, PEFT, Unsloth, torchtune and ms-swift.
"""

from runner.config.trainer_args import OWNED, UNSUPPORTED, look_up

# Other trainers' keys, separated by spaces, with what to write in a recipe instead.
EQUIVALENT_KEYS = {
    "base_model model_name model_name_or_path model_id": "model.source",
    "model_revision revision_of_model": "model.revision",
    "dataset datasets dataset_name dataset_dir dataset_path train_file train_dataset data_files "
    "data_path": "data.train",
    "eval_dataset test_datasets val_dataset validation_file": "data.eval",
    "val_set_size val_size test_size split_dataset_ratio": "data.holdout",
    "dataset_text_field": "data.columns.text",
    "max_samples": "data.max_rows",
    "cutoff_len sequence_len max_seq_length max_seq_len max_length model_max_length block_size "
    "seq_length": "data.max_length",
    "chat_template chat_template_jinja chat_template_path": "data.template",
    "system_prompt default_system": "data.system",
    "enable_thinking chat_template_kwargs": "data.template_args",
    "train_on_inputs train_on_input train_on_prompt mask_history roles_to_train": "data.loss_on",
    "r lora_r lora_rank": "adapter.rank",
    "lora_alpha": "adapter.alpha",
    "lora_dropout": "adapter.dropout",
    "target_modules lora_target lora_target_modules lora_attn_modules": "adapter.targets",
    "lora_target_linear": "adapter=all_linear",
    "finetuning_type train_type tuner_type use_peft": "adapter=all_linear, or adapter=none",
    "use_dora peft_use_dora": "adapter.dora",
    "use_rslora peft_use_rslora": "adapter.rslora",
    "loraplus_lr_ratio lorap_lr_ratio": "adapter.loraplus_lr_ratio",
    "modules_to_save lora_modules_to_save additional_target": "adapter.modules_to_save",
    "add_tokens add_special_tokens new_special_tokens special_tokens": "vocab.tokens",
    "load_in_4bit quantization_bit quant_bits": "hardware.quantization=nf4",
    "torch_dtype dtype": "hardware.precision",
    "fsdp_config fsdp_version": "hardware=fsdp",
    "torch_compile": "hardware.compile",
    "use_unsloth": "hardware=unsloth",
    "use_gradient_checkpointing enable_activation_checkpointing": "hardware.gradient_checkpointing",
    "lr": "train.learning_rate",
    "num_epochs n_epochs": "train.epochs",
    "steps": "train.max_steps",
    "micro_batch_size per_device_train_batch_size gradient_accumulation_steps": "train.batch_size, "
    "which counts all the rows of a step, on all devices",
    "lr_scheduler": "train.schedule",
    "early_stopping_patience early_stopping_steps": "train.patience",
    "evaluation_strategy evals_per_epoch": "train.eval_every",
    "saves_per_epoch": "train.save_every",
    "random_state": "seed",
    "stage rl rlhf_type": "objective=sft, dpo, orpo, simpo or grpo",
    "pref_beta dpo_beta rl_beta orpo_alpha": "objective.beta",
    "simpo_gamma": "objective.gamma",
    "num_generations": "objective.samples",
    "max_completion_length": "objective.max_new_tokens",
    "reward_funcs": "objective.rewards",
    "use_wandb": "tracker=wandb",
    "wandb_project": "tracker.project",
    "overwrite_output_dir": "--fresh",
}
# Other trainers' keys that a recipe does not need, each with the reason.
_NOT_NEEDED = {
    "packing sample_packing neat_packing padding_free pad_to_sequence_len flash_attention "
    "flash_attn": "rows are always packed, without padding, where the model allows it",
    "resume_from_checkpoint auto_resume_from_checkpoints": "the same command resumes a run, and "
    "train.init_from starts a new one from its weights",
    "do_train": "a recipe trains, and `check` stops short of that",
}


def advice(key: str) -> str | None:
    """Returns a sentence on what to write instead of another trainer's key, or None if unknown.

    Only the last part of a dotted key is looked up.
    """
    name = key.rpartition(".")[2]
    if reason := look_up(name, _NOT_NEEDED):
        return f"Leave it out: {reason}."
    if equivalent := look_up(name, EQUIVALENT_KEYS) or look_up(name, OWNED):
        return f"Did you mean {equivalent}?"
    reason = look_up(name, UNSUPPORTED)
    return reason and f"Leave it out: {reason}."
