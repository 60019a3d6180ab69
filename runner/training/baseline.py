"""A new adapter changes nothing yet, so runs on one base share its first evaluation."""

from collections.abc import Callable
from functools import partial

from runner.data.scoring import Scores
from runner.runs.cache import cache_of
from runner.runs.identity import Identity
from runner.training.team import Team

Remember = Callable[[Callable[[], Scores]], Scores]
"""Gives the scores that were kept, or takes them with the function that it is handed."""


def baseline_memory(identity: Identity, data_key: str, team: Team) -> Remember:
    recipe = identity.recipe
    if team.size > 1 or not recipe.model.source or recipe.adds_tokens or recipe.train.init_from:
        return lambda evaluate: evaluate()
    base = [identity.only("model.", "hardware."), recipe.hardware.device]
    key = [*base, data_key, recipe.adapter.kind == "none"]
    return partial(cache_of(recipe).value, "baseline", key)
