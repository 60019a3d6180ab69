"""Builds a run's optimizer and its learning-rate schedule."""

import copy
import math
from typing import Any

import torch
from transformers import Trainer

from runner.config.groups import Prodigy
from runner.config.schema import Recipe, Train
from runner.model.plan import trainable
from runner.model.traits import CausalLM, embedding_and_head


def _parameter_groups(model: CausalLM, recipe: Recipe) -> list[dict[str, Any]]:
    """Groups the trainable parameters by their learning rate and their weight decay."""
    decayed_names = set(Trainer.get_decay_parameter_names(None, model))
    token_layers = embedding_and_head(model)
    token_parameters = {id(parameter) for layer in token_layers for parameter in layer.parameters()}
    groups: dict[tuple[float, float], list[Any]] = {}
    for name, parameter in trainable(model).items():
        # Weight decay would move the frozen rows of a layer in which only some rows are trained.
        is_decayed = name in decayed_names and not hasattr(parameter, "trained_rows")
        decay = recipe.optimizer.weight_decay if is_decayed else 0.0
        ratio = recipe.vocab.rate_ratio if id(parameter) in token_parameters else 1
        if ".lora_B." in name or ".lora_embedding_B." in name:
            ratio *= getattr(recipe.adapter, "loraplus_lr_ratio", 1)
        groups.setdefault((ratio, decay), []).append(parameter)
    # The first group's rate is the one that is logged, so groups at the recipe's rate come first.
    order = sorted(groups, key=lambda ratio_and_decay: ratio_and_decay[0] != 1)
    rate = recipe.train.learning_rate
    return [
        {"params": groups[ratio, decay], "lr": ratio * rate, "weight_decay": decay}
        for ratio, decay in order
    ]


def build_optimizer(model: CausalLM, recipe: Recipe) -> torch.optim.Optimizer:
    """Returns the recipe's optimizer (AdamW, 8-bit AdamW or Prodigy) for the trainable weights."""
    settings = recipe.optimizer
    groups = _parameter_groups(model, recipe)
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
        # The shared manager would apply earlier runs' overrides, by a weight's position or address.
        optimizer.mng = copy.copy(optimizer.mng)
        optimizer.mng.initialize()
        # Embeddings keep 32-bit state, as in Trainer, because rare rows are unstable in 8 bits.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Embedding) and layer.weight.requires_grad:
                optimizer.mng.register_module_override(layer, "weight", {"optim_bits": 32})
        return optimizer
    return torch.optim.AdamW(groups, fused=True, **shared)


def build_schedule(optimizer: torch.optim.Optimizer, train: Train, steps: int) -> Any:
    """Returns the learning-rate scheduler: a linear warm-up, then linear, cosine or no decay.

    The curves are those of transformers, but decay ends at `train.floor_ratio` of the peak rate.
    """
    warmup = math.ceil(steps * train.warmup_ratio)

    def share_of_peak(step: int) -> float:
        if step < warmup:
            return step / warmup
        progress = (step - warmup) / max(1, steps - warmup)
        if train.schedule == "linear":
            remaining = 1 - progress
        elif train.schedule == "cosine":
            remaining = (1 + math.cos(math.pi * progress)) / 2
        else:
            remaining = 1
        return train.floor_ratio + (1 - train.floor_ratio) * remaining

    return torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)


def current_rates(optimizer: torch.optim.Optimizer) -> dict[str, float]:
    """Returns the learning rate to log and, for the Prodigy optimizer, the effective rate too.

    The effective rate is the learning rate times the factor `d` that Prodigy estimates.
    """
    group = optimizer.param_groups[0]
    rates = {"learning_rate": group["lr"]}
    if "d" in group:  # Prodigy multiplies the rate by its estimate `d`.
        rates["effective_learning_rate"] = float(group["d"] * group["lr"])
    return rates
