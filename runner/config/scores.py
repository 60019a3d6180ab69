"""The names of scores, and the validation of a recipe's metrics, rewards and answer choices."""

import json
import math
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from runner.config.section import OneOrMore
from runner.errors import did_you_mean

LOSSES = ("eval_loss", "eval_bits_per_byte")
PREFERENCE_ACCURACY = "preference_accuracy"
REWARD = "reward"
LOG_PROB_METRICS = (*LOSSES, PREFERENCE_ACCURACY)
"""The scores that training computes from log-probabilities, without generating an answer."""
TEXT_METRICS = (
    "exact_match",
    "macro_f1",
    "token_f1",
    "rouge_l",
    "chrf",
    "number_match",
    "valid_json",
)
"""The built-in metrics that score the text of a generated answer."""
FORECAST_ERROR = "forecast_error"
FORECAST_COMPANIONS = ("last_value_error", "seasonal_error", "band_coverage")
"""The scores reported beside `forecast_error` to put it in context. They never rank runs.

They are the errors of two naive forecasts, and the coverage of the 80% prediction interval.
"""
BUILT_IN = (*TEXT_METRICS, FORECAST_ERROR)
MOST_CHOICES = 1000
Entry = str | dict[str, Any]
"""One metric or reward in a recipe: a built-in metric's name, or a dict that names a function.

A reward's dict may name a built-in metric instead, and may have a `weight`.
"""
_NAME_PATTERN = r"\w[\w-]*"
_ENTRY_KEYS = {"_target_": str, "name": str, "lower_is_better": bool}
_FUNCTION_HINT = "write your own as {_target_: module.function}"


class ScoreName(NamedTuple):
    """A score's name, such as `general/eval_loss`, split into its held-out set and its metric."""

    held_out_set: str
    """The name of a set in `data.also_eval`, or empty for the run's own held-out rows."""
    metric: str

    @classmethod
    def parse(cls, text: str) -> "ScoreName":
        held_out_set, _, metric = text.rpartition("/")
        return cls(held_out_set, metric)

    def __str__(self) -> str:
        return f"{self.held_out_set}/{self.metric}" if self.held_out_set else self.metric


def name_of(entry: Entry) -> str:
    """Returns the name under which a metric or a reward is reported."""
    if isinstance(entry, str):
        return entry
    return entry["name"] if "name" in entry else entry["_target_"].split(".")[-1]


def targets_of(entries: Iterable[Entry]) -> list[str]:
    """Returns the `_target_` import paths of the metrics, rewards or callbacks that have one."""
    return [
        entry["_target_"] for entry in entries if isinstance(entry, dict) and "_target_" in entry
    ]


def has_target(entry: dict[str, Any]) -> bool:
    """Returns whether a metric, reward or callback has a `_target_` such as `module.function`."""
    parts = str(entry.get("_target_")).split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts))


def _check_function(entry: dict[str, Any]) -> None:
    """Raises a `ValueError` unless an item of `metrics` validly describes a user's own function."""
    if not has_target(entry):
        raise ValueError(f"{_FUNCTION_HINT}, without a folder or .py")
    for key, value in entry.items():
        if key not in _ENTRY_KEYS:
            raise ValueError(f"{key} is no key of a metric.{did_you_mean(key, _ENTRY_KEYS)}")
        if not isinstance(value, _ENTRY_KEYS[key]):
            raise ValueError(f"{key} is {'text' if key == 'name' else 'true or false'}")
    if not re.fullmatch(_NAME_PATTERN, name_of(entry)):
        raise ValueError("a metric's name is letters, digits, _ and -")


def _require_distinct(entries: Iterable[Entry]) -> None:
    names = list(map(name_of, entries))
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two metrics are called {twice[0]}; a function takes another `name`")


def _checked_entries(entries: list[Entry]) -> list[Entry]:
    """Validates the recipe's `metrics`, and drops the held-out losses, which are always scored."""
    for entry in entries:
        if isinstance(entry, dict):
            _check_function(entry)
        elif entry not in (*BUILT_IN, *LOG_PROB_METRICS):
            hint = did_you_mean({"accuracy": "exact_match"}.get(entry, entry.lower()), BUILT_IN)
            raise ValueError(
                f"{entry} is unknown. Take {', '.join(BUILT_IN)}, or {_FUNCTION_HINT}.{hint}"
            )
    _require_distinct(entries)
    return [entry for entry in entries if entry not in LOSSES]  # Losses are always scored.


def _as_reward(entry: Entry) -> dict[str, Any]:
    """Returns a reward as a dict with a weight, so that all ways to write it give one run id."""
    reward = {"name": entry} if isinstance(entry, str) else dict(entry)
    weight: Any = reward.pop("weight", 1)
    if type(weight) not in (int, float) or not math.isfinite(weight):
        raise ValueError("weight is a number")
    if has_target(reward):
        _check_function(reward)
        return reward | {"weight": float(weight)}
    # Macro F1 is a score of a whole set, so one answer has none.
    known = [name for name in TEXT_METRICS if name != "macro_f1"]
    name = reward.get("_target_", reward.get("name"))
    if name not in known or len(reward) > 1:
        hint = "" if name in known else did_you_mean(str(name), known)
        raise ValueError(
            f"take {', '.join(known)}, with a weight as {{name: exact_match, weight: 2}}, or "
            f"{_FUNCTION_HINT}.{hint}"
        )
    return {"name": name, "weight": float(weight)}


def _checked_rewards(entries: list[Entry]) -> list[Entry]:
    """Validates `objective.rewards`, and returns each reward as a dict with a weight."""
    rewards = list(map(_as_reward, entries))
    for reward in rewards:
        # The weighted sum is reported as `reward`, so a function of that name needs another one.
        equals_sum = (
            len(rewards) == 1 and reward["weight"] == 1 and not reward.get("lower_is_better")
        )
        if name_of(reward) == REWARD and not equals_sum:
            reward["name"] = reward["_target_"].replace(".", "_")
    _require_distinct(rewards)
    return [*rewards]


def _as_choices(value: Any) -> Any:
    """Validates `data.choices`, and turns numbers and booleans into text as the data readers do."""
    if value in (None, "auto"):
        return value
    is_flat_list = isinstance(value, list) and all(
        isinstance(item, str | int | float) for item in value
    )
    if not is_flat_list:
        raise ValueError("write auto, or a list such as [yes, no]")
    texts = [item.strip() if isinstance(item, str) else json.dumps(item) for item in value]
    choices = list(dict.fromkeys(texts))
    if not 0 < len(choices) <= MOST_CHOICES or "" in choices:
        raise ValueError(f"list 1 to {MOST_CHOICES:,} answers, none of them empty")
    return choices


Metrics = Annotated[list[Entry], OneOrMore, AfterValidator(_checked_entries)]
Rewards = Annotated[list[Entry], OneOrMore, AfterValidator(_checked_rewards)]
Choices = Annotated[Literal["auto"] | list[str] | None, BeforeValidator(_as_choices)]
SetName = Annotated[str, Field(pattern=f"^{_NAME_PATTERN}$")]


def unknown_score(name: str, recipe_scores: Iterable[str], sets: Collection[str]) -> str:
    """Returns an error message if no score has this name, and otherwise an empty string.

    A name may be built in or among `recipe_scores`, and may start with one of `sets`, the names of
    the held-out sets in `data.also_eval`, as `general/eval_loss` does.
    """
    scores = list(dict.fromkeys([*recipe_scores, *BUILT_IN]))
    known = list(scores)
    for set_name in sets:
        known += [str(ScoreName(set_name, score)) for score in (*LOSSES, *scores)]
    if name in known:
        return ""
    held_out_set = ScoreName.parse(name).held_out_set
    if held_out_set and held_out_set not in sets:
        return f"data.also_eval has no set {held_out_set}.{did_you_mean(held_out_set, sets)}"
    hint = did_you_mean(name, known) or f" Take one of {', '.join(scores)}."
    return f"no score is called {name}.{hint}"
