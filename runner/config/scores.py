"""The names of scores, and the validation of a recipe's metrics, rewards and answer choices."""

import math
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from runner.config.judge_entries import JUDGE, JUDGE_HINT, checked_judge, is_judge
from runner.config.section import OneOrMore
from runner.errors import did_you_mean

LOSSES = ("eval_loss", "eval_bits_per_byte")
PREFERENCE_ACCURACY = "preference_accuracy"
REWARD = "reward"
LOG_PROB_METRICS = (*LOSSES, PREFERENCE_ACCURACY)
"""The scores that training computes from log-probabilities, without generating an answer."""
JSON_F1 = "json_f1"
TEXT_METRICS = (
    "exact_match",
    "macro_f1",
    "token_f1",
    "rouge_l",
    "chrf",
    "number_match",
    "valid_json",
    JSON_F1,
)
"""The built-in metrics that score the text of a generated answer."""
BUILT_IN_ARGS: dict[str, dict[str, bool | float]] = {
    "exact_match": {"ignore_case": False},
    "number_match": {"tolerance": 0.0, "decimal_comma": False},
    JSON_F1: {"ordered_lists": False, "ignore_null": False},
}
"""The `args` that built-in metrics take, with their defaults."""
FORECAST_ERROR = "forecast_error"
FORECAST_COMPANIONS = ("last_value_error", "seasonal_error", "band_coverage")
"""The scores reported beside `forecast_error` to put it in context. They never rank runs.

They are the errors of two naive forecasts, and the coverage of the 80% prediction interval.
"""
BUILT_IN = (*TEXT_METRICS, FORECAST_ERROR)
MOST_CHOICES = 1000
Entry = str | dict[str, Any]
"""One metric or reward in a recipe: a built-in metric's name, or a dict that names a function.

A dict may name a built-in metric or describe a judge instead. A function and a built-in metric may
have `args`, and a reward has a `weight`.
"""
_NAME_PATTERN = r"\w[\w-]*"
_ENTRY_KEYS = {
    "_target_": (str, "text"),
    "name": (str, "text"),
    "lower_is_better": (bool, "true or false"),
    "args": (dict, "a section of keyword arguments, as in {limit: 5}"),
}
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


def args_of(entry: Entry) -> dict[str, Any]:
    """Returns the keyword arguments that a recipe gives to a metric's or a reward's function."""
    return entry.get("args", {}) if isinstance(entry, dict) else {}


def has_target(entry: dict[str, Any]) -> bool:
    """Returns whether a metric, reward or callback has a `_target_` such as `module.function`."""
    parts = str(entry.get("_target_")).split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts))


def _checked_function(entry: dict[str, Any]) -> dict[str, Any]:
    """Validates an item of `metrics` that names a user's own function, and drops empty `args`."""
    if not has_target(entry):
        raise ValueError(f"{_FUNCTION_HINT}, without a folder or .py")
    _check_keys(entry)
    if not re.fullmatch(_NAME_PATTERN, name_of(entry)):
        raise ValueError("a metric's name is letters, digits, _ and -")
    return {key: value for key, value in entry.items() if value != {}}


def _as_judge(entry: Entry) -> dict[str, Any] | None:
    """Validates a metric or a reward that is a judge, and returns None for any other."""
    if entry == JUDGE:
        raise ValueError(JUDGE_HINT)
    if not is_judge(entry):
        return None
    judge = checked_judge(entry)
    if not re.fullmatch(_NAME_PATTERN, judge["name"]):
        raise ValueError("a metric's name is letters, digits, _ and -")
    if judge["name"] in (*BUILT_IN, *LOG_PROB_METRICS, REWARD):
        raise ValueError(f"{judge['name']} is built in, so a judge needs another name")
    return judge


def _check_keys(entry: dict[str, Any]) -> None:
    for key, value in entry.items():
        if key not in _ENTRY_KEYS:
            hint = did_you_mean(key, _ENTRY_KEYS) or " A function's own arguments go under `args`."
            raise ValueError(f"{key} is no key of a metric.{hint}")
        kind, description = _ENTRY_KEYS[key]
        if not isinstance(value, kind):
            raise ValueError(f"{key} is {description}")
    if not all(isinstance(name, str) for name in entry.get("args", {})):
        raise ValueError("the keys of args are the names of the function's parameters")


def _built_in_entry(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    """Validates a built-in metric's dict, and leaves out `args` that are at their defaults."""
    _check_keys(entry)
    if "lower_is_better" in entry or {"name", "_target_"} <= entry.keys():
        raise ValueError(f"{name} is built in, so its name and its direction are fixed")
    defaults = BUILT_IN_ARGS.get(name, {})
    args = {}
    for key, value in entry.get("args", {}).items():
        if key not in defaults:
            takes = f"the args {' and '.join(defaults)}" if defaults else "no args"
            raise ValueError(f"{name} has no {key}, and takes {takes}")
        if isinstance(defaults[key], bool):
            if not isinstance(value, bool):
                raise ValueError(f"{key} of {name} is true or false")
        elif type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{key} of {name} is a number of at least 0")
        if value != defaults[key]:
            args[key] = type(defaults[key])(value)
    return {"name": name, "args": args} if args else {"name": name}


def _require_distinct(entries: Iterable[Entry]) -> None:
    names = list(map(name_of, entries))
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two metrics are called {twice[0]}; a function takes another `name`")


def _as_metric(entry: Entry) -> Entry:
    """Validates an item of `metrics`. A built-in metric without `args` becomes just its name."""
    if judge := _as_judge(entry):
        return judge
    if isinstance(entry, dict) and ("_target_" in entry or "name" not in entry):
        return _checked_function(entry)
    name = str(name_of(entry))
    if name not in (*BUILT_IN, *LOG_PROB_METRICS):
        known = (*BUILT_IN, JUDGE)
        hint = did_you_mean({"accuracy": "exact_match"}.get(name, name.lower()), known)
        raise ValueError(f"{name} is unknown. Take {', '.join(known)}, or {_FUNCTION_HINT}.{hint}")
    if isinstance(entry, str):
        return name
    built_in = _built_in_entry(name, entry)
    return built_in if "args" in built_in else name


def _checked_entries(entries: list[Entry]) -> list[Entry]:
    """Validates the recipe's `metrics`, and drops the held-out losses, which are always scored."""
    metrics = list(map(_as_metric, entries))
    _require_distinct(metrics)
    return [metric for metric in metrics if metric not in LOSSES]


def _as_reward(entry: Entry) -> dict[str, Any]:
    """Returns a reward as a dict with a weight, so that all ways to write it give one run id."""
    reward = {"name": entry} if isinstance(entry, str) else dict(entry)
    weight: Any = reward.pop("weight", 1)
    if type(weight) not in (int, float) or not math.isfinite(weight):
        raise ValueError("weight is a number")
    if judge := _as_judge(reward):
        return judge | {"weight": float(weight)}
    if has_target(reward):
        return _checked_function(reward) | {"weight": float(weight)}
    # Macro F1 is a score of a whole set, so one answer has none.
    known = [name for name in TEXT_METRICS if name != "macro_f1"]
    name = reward.get("_target_", reward.get("name"))
    if name not in known:
        hint = did_you_mean(str(name), known)
        raise ValueError(
            f"take {', '.join(known)}, with a weight as {{name: exact_match, weight: 2}}, or "
            f"{_FUNCTION_HINT}.{hint}"
        )
    return _built_in_entry(name, reward) | {"weight": float(weight)}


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
    """Validates `data.choices`, and turns integers into text.

    The readers of recipes and overrides keep these items as written. A float or a boolean has come
    another way, such as an interpolation, and its spelling is lost.
    """
    if value in (None, "auto"):
        return value
    is_flat_list = isinstance(value, list) and all(
        isinstance(item, str | int | float) for item in value
    )
    if not is_flat_list:
        raise ValueError("write auto, or a list such as [yes, no]")
    if any(isinstance(item, float | bool) for item in value):
        raise ValueError("put each answer in quotes, as in ['1.10', 'True'], to keep its spelling")
    texts = [str(item).strip() for item in value]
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
