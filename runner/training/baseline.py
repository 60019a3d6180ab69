"""A new adapter changes nothing yet, so runs on one base share its first evaluation."""

from collections.abc import Callable
from typing import Any

from runner.runs.cache import cache_of
from runner.runs.identity import ResolvedRecipe
from runner.training.process_group import ProcessGroup

Remember = Callable[[Any, Callable[[], Any]], Any]
"""Takes a key for what is asked, and a function that gives the answer if none was kept."""


def afresh(asked: Any, compute: Callable[[], Any]) -> Any:
    return compute()


def baseline_memory(resolved: ResolvedRecipe, data_key: str, team: ProcessGroup) -> Remember:
    recipe = resolved.recipe
    if team.size > 1 or not recipe.model.source or recipe.adds_tokens or recipe.train.init_from:
        return afresh
    base = [resolved.only("model.", "hardware.", "corrections"), recipe.hardware.device]
    key = [*base, data_key, recipe.adapter.kind == "none"]
    return lambda asked, compute: cache_of(recipe).value("baseline", [key, asked], compute)
