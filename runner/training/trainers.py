"""Trainer or SFTTrainer, running the runner's step: one loader item is one optimizer step."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

from runner.config.schema import Recipe
from runner.errors import UserError, did_you_mean
from runner.model.base import blaming
from runner.model.plan import RunPlan, trainable
from runner.training.optimizers import build_optimizer, build_schedule


class _RunsOurStep:
    steps_left: range
    run_step: Callable[[int, Any], float]

    def get_train_dataloader(self) -> Any:
        # Not prepared by accelerate: every rank sees each step, and takes its share of the rows.
        steps = self.steps_left
        return torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=lambda n: {"step": n})

    def training_step(
        self: Any, model: Any, inputs: dict[str, int], *unused: Any, **more: Any
    ) -> Any:
        return torch.tensor(
            self.run_step(inputs["step"], self.accelerator), device=self.args.device
        )


class RecipeTrainer(_RunsOurStep, Trainer):
    pass


def _arguments_class(recipe: Recipe) -> Any:
    if recipe.trainer.kind == "hf":
        return TrainingArguments
    from trl import SFTConfig

    return SFTConfig


def check_extra_arguments(recipe: Recipe) -> None:
    if recipe.train.args:
        known = [field.name for field in dataclasses.fields(_arguments_class(recipe))]
        for name in sorted(recipe.train.args.keys() - known):
            raise UserError(f"train.args.{name}: unknown key.{did_you_mean(name, known)}")


def _arguments(recipe: Recipe, steps: int, folder: str) -> Any:
    hardware = recipe.hardware
    ours = {
        "output_dir": folder,
        "seed": recipe.seed,
        "max_steps": steps,
        "learning_rate": recipe.train.learning_rate,
        "per_device_train_batch_size": recipe.train.batch_size,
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
        # The session logs, evaluates and saves.
        "logging_strategy": "no",
        "eval_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if recipe.trainer.kind == "sft":
        ours |= {"dataset_kwargs": {"skip_prepare_dataset": True}, "max_length": None}
        ours |= {"packing": False, "padding_free": False}
    with blaming("train.args"):
        arguments = _arguments_class(recipe)(**(ours | recipe.train.args))
    # Seeing several GPUs, Trainer would use DataParallel, and it has no setting against that.
    arguments._n_gpu = min(arguments.n_gpu, 1)
    return arguments


def _sft_trainer(plan: RunPlan, **parts: Any) -> Any:
    from datasets import Dataset
    from trl import SFTTrainer

    class RecipeSFTTrainer(_RunsOurStep, SFTTrainer):
        pass

    model, rows = (
        parts["model"],
        Dataset(plan.data.train.table, fingerprint=plan.data.key),
    )
    weights = {parameter: parameter.data for parameter in trainable(model).values()}
    config = model.config.get_text_config()
    expert_loss = getattr(config, "output_router_logits", None)
    trainer = RecipeSFTTrainer(
        train_dataset=rows, processing_class=plan.vocabulary.tokenizer, **parts
    )
    # SFTTrainer rounds a 4-bit model's adapter to bf16 and switches on the experts' loss;
    # both trainers are to train the same thing.
    for parameter, data in weights.items():
        parameter.data = data
    if expert_loss is not None:
        config.output_router_logits = expert_loss
    return trainer


def build_trainer(plan: RunPlan, model: Any, folder: str, callback: Any) -> Any:
    recipe, steps = plan.recipe, plan.batches.steps
    optimizer = build_optimizer(model, recipe)
    parts = {
        "model": model,
        "args": _arguments(recipe, steps, folder),
        "data_collator": list,
        "optimizers": (optimizer, build_schedule(optimizer, recipe.train, steps)),
        "callbacks": [callback],
    }
    if recipe.trainer.kind == "sft":
        trainer = _sft_trainer(plan, **parts)
    else:
        trainer = RecipeTrainer(train_dataset=plan.data.train, **parts)
    trainer.remove_callback(PrinterCallback)
    return trainer
