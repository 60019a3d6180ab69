"""Builds a run's `TrainingArguments`.

Callbacks and trackers read these arguments, so even those that our trainer ignores must describe
the run correctly.
"""

import math
from typing import Any

from transformers import TrainingArguments

from runner.config.schema import Recipe
from runner.distributed.ranks import ProcessGroup
from runner.model.base import as_config_error
from runner.model.plan import RunPlan
from runner.scoring.metrics import metric_named
from runner.training.evaluation_schedule import evaluation_schedule


def _arguments_class(recipe: Recipe) -> Any:
    if recipe.trainer.kind == "hf":
        return TrainingArguments
    from trl import SFTConfig

    return SFTConfig


def training_arguments(plan: RunPlan, resumed: bool) -> TrainingArguments:
    """Returns the run's `TrainingArguments`, or TRL's `SFTConfig`, with `train.args` applied.

    `resumed` says that the run continues from a checkpoint, which skips the initial evaluation.
    """
    recipe = plan.recipe
    run = plan.resolved.run
    steps = plan.batches.steps
    hardware, train, optimizer = recipe.hardware, recipe.train, recipe.optimizer
    settings = {
        "output_dir": str(run.path / "checkpoints"),
        "run_name": run.path.name,
        "seed": recipe.seed,
        "max_steps": steps,
        "num_train_epochs": steps / plan.batches.steps_per_epoch,
        "per_device_train_batch_size": math.ceil(train.batch_size / ProcessGroup.current().size),
        # The trainer is given a ready-made optimizer and schedule; these keys only describe them.
        "learning_rate": train.learning_rate,
        "lr_scheduler_type": train.schedule,
        "warmup_steps": math.ceil(steps * train.warmup_ratio),
        "weight_decay": optimizer.weight_decay,
        "adam_beta1": optimizer.betas[0],
        "adam_beta2": optimizer.betas[1],
        "adam_epsilon": optimizer.epsilon,
        # Unsloth changes the defaults, so every default that we rely on is stated.
        "gradient_accumulation_steps": 1,
        "auto_find_batch_size": False,
        "neftune_noise_alpha": None,
        "max_grad_norm": recipe.train.max_grad_norm,
        "use_cpu": hardware.device == "cpu",
        "bf16": hardware.precision == "bf16",
        "fp16": hardware.precision == "fp16",
        # Unsloth's loader has already switched on its own gradient checkpointing.
        "gradient_checkpointing": hardware.gradient_checkpointing and hardware.backend != "unsloth",
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "logging_strategy": "steps",
        # A loss that is not finite ends the run, so this filter would only wait for the GPU.
        "logging_nan_inf_filter": False,
        "logging_steps": train.log_every,
        "eval_strategy": "steps" if len(plan.data.eval) else "no",
        "eval_steps": evaluation_schedule(plan).every,
        "eval_on_start": not resumed,
        "save_strategy": "steps",
        "save_steps": train.save_every,
        "metric_for_best_model": recipe.best_by,
        "greater_is_better": not metric_named(recipe.best_by, recipe.scorers).lower_is_better,
        "report_to": "none",
        "disable_tqdm": True,
    }
    if recipe.trainer.kind == "sft":
        # The examples are already tokenized and are packed by our own code, so TRL does neither.
        settings |= {
            "dataset_kwargs": {"skip_prepare_dataset": True},
            "max_length": None,
            "packing": False,
            "padding_free": False,
        }
    with as_config_error("train.args"):
        arguments = _arguments_class(recipe)(**(settings | train.args))
    # Trainer uses DataParallel if it sees several GPUs, and has no public setting to prevent that.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments
