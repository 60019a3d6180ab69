"""The optimizer and the learning-rate schedule."""

import math
from typing import Any

import torch
from transformers import Trainer

from runner.config.groups import Prodigy
from runner.config.schema import Recipe, Train
from runner.model.plan import trainable
from runner.model.traits import CausalLM


def _groups(model: CausalLM, recipe: Recipe) -> list[dict[str, Any]]:
    decayed = set(Trainer.get_decay_parameter_names(None, model))
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    of_tokens = {id(parameter) for layer in ends for parameter in layer.parameters()}
    groups: dict[tuple[float, float], list[Any]] = {}
    for name, parameter in trainable(model).items():
        # Decay would move the frozen rows of a layer that trains only some.
        decays = name in decayed and not hasattr(parameter, "trained_rows")
        ratio = recipe.vocab.rate_ratio if id(parameter) in of_tokens else 1
        if ".lora_B." in name or ".lora_embedding_B." in name:
            ratio *= getattr(recipe.adapter, "loraplus_lr_ratio", 1)
        groups.setdefault((ratio, recipe.optimizer.weight_decay * decays), []).append(parameter)
    return [
        {"params": members, "lr": ratio * recipe.train.learning_rate, "weight_decay": decay}
        # The first group's rate is the one that is logged.
        for (ratio, decay), members in sorted(groups.items(), key=lambda each: each[0][0] != 1)
    ]


def build_optimizer(model: CausalLM, recipe: Recipe) -> torch.optim.Optimizer:
    settings = recipe.optimizer
    groups = _groups(model, recipe)
    shared = {
        "lr": recipe.train.learning_rate,
        "betas": tuple(settings.betas),
        "eps": settings.epsilon,
    }
    if isinstance(settings, Prodigy):
        import prodigyopt

        return prodigyopt.Prodigy(
            groups,
            use_bias_correction=settings.bias_correction,
            decouple=settings.decouple,
            d0=settings.initial_step,
            **shared,
        )
    if settings.kind == "adamw_8bit":
        import bitsandbytes

        optimizer = bitsandbytes.optim.AdamW8bit(groups, **shared)
        # As Trainer does: an embedding's rare rows are unstable with 8-bit state.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Embedding) and layer.weight.requires_grad:
                optimizer.mng.register_module_override(layer, "weight", {"optim_bits": 32})
        return optimizer
    return torch.optim.AdamW(groups, fused=True, **shared)


def build_schedule(optimizer: torch.optim.Optimizer, train: Train, steps: int) -> Any:
    """The curves of transformers' schedules, each with a floor."""
    warmup = math.ceil(steps * train.warmup_ratio)

    def share_of_peak(step: int) -> float:
        if step < warmup:
            return step / warmup
        done = (step - warmup) / max(1, steps - warmup)
        left = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
        return train.floor_ratio + (1 - train.floor_ratio) * left[train.schedule]

    return torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)


def current_rates(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    group = optimizer.param_groups[0]
    effective = {"effective_learning_rate": float(group["d"] * group["lr"])} if "d" in group else {}
    return {"learning_rate": group["lr"], **effective}
