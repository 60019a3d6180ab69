"""A trial's first gradients do not depend on its rate, so a sweep's worker computes them once."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from runner.model.loaded_base import LoadedBase
from runner.model.plan import RunPlan
from runner.training.step import StepResult

# The worker keeps a copy of each gradient.
_MOST_PARAMETERS = 32_000_000


def _is_shared(plan: RunPlan, number: int) -> bool:
    recipe = plan.recipe
    # A warm-up starts at a rate of 0, so the second step has the starting weights too.
    is_early = number == 0 or (number == 1 and recipe.train.warmup_ratio > 0)
    # A GPU's memory is too dear for it, and a reward may differ from one call to the next.
    suits = recipe.hardware.device == "cpu" and recipe.objective.kind != "grpo"
    return is_early and suits and plan.trainable_parameters <= _MOST_PARAMETERS


def gradients(
    plan: RunPlan, weights: dict[str, Tensor], number: int, compute: Callable[[], StepResult]
) -> tuple[StepResult, bool]:
    """What `compute` gives and leaves in `weights`, and whether another trial did the work."""
    if not (LoadedBase.is_lent() and _is_shared(plan, number)):
        return compute(), False
    is_borrowed = True

    def first_step() -> tuple[StepResult, dict[str, Tensor]]:
        nonlocal is_borrowed
        is_borrowed, result = False, compute()
        return result, {name: each.grad for name, each in weights.items() if each.grad is not None}

    key = plan.resolved.settings | {"train.learning_rate": None}, plan.recipe.hardware, number
    result, found = LoadedBase.remembered(key, first_step)
    for name, gradient in found.items():  # Clipping changes them in place.
        weights[name].grad = gradient.clone()
    return replace(result), is_borrowed
