"""How a recipe names its scores: metrics, rewards, further sets, and the answers to choose from."""

import json
import math
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator, BeforeValidator, Field

from runner.config.section import OneOrMore
from runner.errors import did_you_mean

LOSSES = ("eval_loss", "eval_bits_per_byte")
PREFERENCE_ACCURACY, REWARD = "preference_accuracy", "reward"
OF_LOG_PROBS = (*LOSSES, PREFERENCE_ACCURACY)
"""They need no generated answer, and training takes them."""
OF_TEXT = ("exact_match", "macro_f1", "token_f1", "rouge_l", "chrf", "number_match", "valid_json")
FORECAST_ERROR = "forecast_error"
BESIDE_FORECAST = ("last_value_error", "seasonal_error", "band_coverage")
"""They come with `forecast_error`, to read it by. No run is better or worse in them."""
BUILT_IN = (*OF_TEXT, FORECAST_ERROR)
MOST_CHOICES = 1000
Entry = str | dict[str, Any]
"""A built-in metric's name, or a user's function. A reward may be either, with a `weight`."""
_NAME = r"\w[\w-]*"
_ENTRY_KEYS = {"_target_": str, "name": str, "lower_is_better": bool}
_HOW = "write your own as {_target_: module.function}"


class ScoreName(NamedTuple):
    """The two parts of a score's name, which users write as `general/eval_loss`."""

    held_out_set: str
    """A name from `data.also_eval`. It is empty for the run's own held-out rows."""
    metric: str

    @classmethod
    def parse(cls, text: str) -> "ScoreName":
        held_out_set, _, metric = text.rpartition("/")
        return cls(held_out_set, metric)

    def __str__(self) -> str:
        return f"{self.held_out_set}/{self.metric}" if self.held_out_set else self.metric


def name_of(entry: Entry) -> str:
    if isinstance(entry, str):
        return entry
    return entry["name"] if "name" in entry else entry["_target_"].split(".")[-1]


def targets_of(entries: Iterable[Entry]) -> list[str]:
    """The functions and classes that the entries name."""
    return [each["_target_"] for each in entries if isinstance(each, dict) and "_target_" in each]


def has_target(entry: dict[str, Any]) -> bool:
    parts = str(entry.get("_target_")).split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts))


def _check_function(entry: dict[str, Any]) -> None:
    if not has_target(entry):
        raise ValueError(f"{_HOW}, without a folder or .py")
    for key, value in entry.items():
        if key not in _ENTRY_KEYS:
            raise ValueError(f"{key} is no key of a metric.{did_you_mean(key, _ENTRY_KEYS)}")
        if not isinstance(value, _ENTRY_KEYS[key]):
            raise ValueError(f"{key} is {'text' if key == 'name' else 'true or false'}")
    if not re.fullmatch(_NAME, name_of(entry)):
        raise ValueError("a metric's name is letters, digits, _ and -")


def _require_distinct(entries: Iterable[Entry]) -> None:
    names = list(map(name_of, entries))
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two metrics are called {twice[0]}; a function takes another `name`")


def _checked_entries(entries: list[Entry]) -> list[Entry]:
    for entry in entries:
        if isinstance(entry, dict):
            _check_function(entry)
        elif entry not in (*BUILT_IN, *OF_LOG_PROBS):
            hint = did_you_mean({"accuracy": "exact_match"}.get(entry, entry.lower()), BUILT_IN)
            raise ValueError(f"{entry} is unknown. Take {', '.join(BUILT_IN)}, or {_HOW}.{hint}")
    _require_distinct(entries)
    return [entry for entry in entries if entry not in LOSSES]  # Those are always scored.


def _as_reward(entry: Entry) -> dict[str, Any]:
    """One spelling, with its weight, so that the others get the same id."""
    own = {"name": entry} if isinstance(entry, str) else dict(entry)
    weight: Any = own.pop("weight", 1)
    if type(weight) not in (int, float) or not math.isfinite(weight):
        raise ValueError("weight is a number")
    if has_target(own):
        _check_function(own)
        return own | {"weight": float(weight)}
    # Macro F1 is a score of a whole set, so one answer has none.
    known = [name for name in OF_TEXT if name != "macro_f1"]
    name = own.get("_target_", own.get("name"))
    if name not in known or len(own) > 1:
        raise ValueError(
            f"take {', '.join(known)}, with a weight as {{name: exact_match, weight: 2}}, or "
            f"{_HOW}.{did_you_mean(str(name), known) * (name not in known)}"
        )
    return {"name": name, "weight": float(weight)}


def _checked_rewards(entries: list[Entry]) -> list[Entry]:
    rewards = list(map(_as_reward, entries))
    for each in rewards:
        is_the_sum = len(rewards) == each["weight"] == 1 and not each.get("lower_is_better")
        if name_of(each) == REWARD and not is_the_sum:  # The weighted sum has that name.
            each["name"] = each["_target_"].replace(".", "_")
    _require_distinct(rewards)
    return [*rewards]


def _as_choices(value: Any) -> Any:
    """Labels are text, spelt as a file's numbers and truth values are read."""
    if value in (None, "auto"):
        return value
    if not isinstance(value, list) or not all(isinstance(x, str | int | float) for x in value):
        raise ValueError("write auto, or a list such as [yes, no]")
    choices = dict.fromkeys(x.strip() if isinstance(x, str) else json.dumps(x) for x in value)
    if not 0 < len(choices) <= MOST_CHOICES or "" in choices:
        raise ValueError(f"list 1 to {MOST_CHOICES:,} answers, none of them empty")
    return list(choices)


Metrics = Annotated[list[Entry], OneOrMore, AfterValidator(_checked_entries)]
Rewards = Annotated[list[Entry], OneOrMore, AfterValidator(_checked_rewards)]
Choices = Annotated[Literal["auto"] | list[str] | None, BeforeValidator(_as_choices)]
SetName = Annotated[str, Field(pattern=f"^{_NAME}$")]


def unknown_score(name: str, own: Iterable[str], sets: Collection[str]) -> str:
    """Why no score has this name, or nothing if one has. `own` are the recipe's own scores."""
    scores = list(dict.fromkeys([*own, *BUILT_IN]))
    known = [*scores, *(f"{each}/{score}" for each in sets for score in (*LOSSES, *scores))]
    if name in known:
        return ""
    if "/" in name and (held_out := name.rpartition("/")[0]) not in sets:
        return f"data.also_eval has no set {held_out}.{did_you_mean(held_out, sets)}"
    hint = did_you_mean(name, known) or f" Take one of {', '.join(scores)}."
    return f"no score is called {name}.{hint}"
