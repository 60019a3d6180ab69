"""The `TrainingArguments` of a run. Callbacks and trackers read them, so they are kept true."""

import math
from typing import Any

from transformers import TrainingArguments

from runner.config.schema import Recipe
from runner.engine.ranks import ProcessGroup
from runner.model.base import as_config_error
from runner.model.plan import RunPlan
from runner.scoring.metrics import metric_named


def _arguments_class(recipe: Recipe) -> Any:
    if recipe.trainer.kind == "hf":
        return TrainingArguments
    from trl import SFTConfig

    return SFTConfig


def training_arguments(plan: RunPlan, resumed: bool) -> TrainingArguments:
    recipe, run, steps = plan.recipe, plan.resolved.run, plan.batches.steps
    hardware, train, optimizer = recipe.hardware, recipe.train, recipe.optimizer
    ours = {
        "output_dir": str(run.path / "checkpoints"),
        "run_name": run.path.name,
        "seed": recipe.seed,
        "max_steps": steps,
        "num_train_epochs": steps / plan.batches.steps_per_epoch,
        "per_device_train_batch_size": math.ceil(train.batch_size / ProcessGroup.current().size),
        # These describe the optimizer and the schedule, which the trainer is given ready-made.
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": train.schedule,
        "warmup_steps": math.ceil(steps * train.warmup_ratio),
        "weight_decay": optimizer.weight_decay,
        "adam_beta1": optimizer.betas[0],
        "adam_beta2": optimizer.betas[1],
        "adam_epsilon": optimizer.epsilon,
        # Unsloth changes the defaults, so each that we rely on is stated.
        "gradient_accumulation_steps": 1,
        "auto_find_batch_size": False,
        "neftune_noise_alpha": None,
        "max_grad_norm": recipe.train.max_grad_norm,
        "use_cpu": hardware.device == "cpu",
        "bf16": hardware.precision == "bf16",
        "fp16": hardware.precision == "fp16",
        # Unsloth's loader has switched on its own.
        "gradient_checkpointing": hardware.gradient_checkpointing and hardware.backend != "unsloth",
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "logging_strategy": "steps",
        "logging_steps": train.log_every,
        "eval_strategy": "steps" if len(plan.data.eval) else "no",
        "eval_steps": train.eval_every,
        "eval_on_start": not resumed,
        "save_strategy": "steps",
        "save_steps": train.save_every,
        "metric_for_best_model": recipe.best_by,
        "greater_is_better": not metric_named(recipe.best_by, recipe.scorers).lower_is_better,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if recipe.trainer.kind == "sft":
        ours |= {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}
        ours |= {"packing": False, "padding_free": False}
    with as_config_error("train.args"):
        arguments = _arguments_class(recipe)(**(ours | train.args))
    # Seeing several GPUs, Trainer would use DataParallel, and it has no setting against that.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments
