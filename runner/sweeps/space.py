"""Reads the keys and values that a sweep varies, from the command line and from the recipe."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.compose import Composed, Composer
from runner.config.hydra_settings import has_own_sweeper
from runner.config.interpolation import Interpolator
from runner.config.library import Library
from runner.config.overrides import (
    override_value_text,
    parse_override,
    parse_overrides,
    require_few_enough_trials,
    spell,
    spell_for,
    sweep_values,
)
from runner.config.yaml_files import escape
from runner.errors import UserError, prefix_errors
from runner.system.console import without_repeats

T = TypeVar("T")
RATE = "train.learning_rate"
RANK = "adapter.rank"
Point = tuple[str, ...]
"""The swept values of one trial, as one `key=value` override for each swept key."""


def _key_of(override: Override) -> str:
    """Returns the override's key or config group, with any package but without `+` or `~`."""
    return override.get_key_element().lstrip("+~")


@dataclass(frozen=True)
class Axis:
    """One swept key, with the values that it takes."""

    key: str
    values: list[str]
    """The values to choose from, as text. For an interval, these are its two ends."""
    interval: IntervalSweep | None = None

    @classmethod
    def of(cls, override: Override, library: Library) -> "Axis":
        key = _key_of(override)
        sweep = override.value()
        if isinstance(sweep, IntervalSweep):
            return cls(key, [str(sweep.start), str(sweep.end)], sweep)
        if not override.is_sweep_override():
            return cls(key, [override_value_text(override)])
        text = override_value_text(override)
        if library.is_group(override.key_or_group) and re.fullmatch(r"[\w.,-]+", text):
            # Hydra would respell an option whose name looks like a number, such as `1e-4`.
            return cls(key, list(dict.fromkeys(text.split(","))))
        return cls(key, sweep_values(override, library.options(override.key_or_group)))

    def overrides(self) -> list[str]:
        return [f"{self.key}={value}" for value in self.values]


@dataclass(frozen=True)
class Space:
    """All the recipes that a sweep can try."""

    fixed: list[str]
    """The command-line overrides that all trials share."""
    axes: list[Axis]
    first: Composed
    """The recipe at each swept key's first value. Its `sweep` and `hydra` apply to all trials."""
    compose: Callable[[Sequence[str]], Composed]
    """Composes a trial from the shared overrides and its own, which may come in any order."""

    @property
    def keys(self) -> list[str]:
        """Returns the keys that vary between trials, including those that `sweep=auto` searches."""
        keys = [axis.key for axis in self.axes]
        if self.first.recipe.sweep.kind == "auto":
            keys += [RANK, RATE]
        return list(dict.fromkeys(keys))

    def grid(self) -> list[Point]:
        """Returns every combination of the swept values. Refuses a continuous `interval()`."""
        if ranges := [axis.key for axis in self.axes if axis.interval]:
            raise UserError(f"{ranges[0]}: an interval needs sweep=tpe.")
        return list(itertools.product(*(axis.overrides() for axis in self.axes)))

    def for_each_trial(
        self, points: Iterable[Point], prepare: Callable[[Composed], T]
    ) -> dict[Point, T]:
        """Composes each trial and returns what `prepare` makes of it. Errors come together."""
        prepared = {}
        problems: dict[str, str] = {}
        with without_repeats():
            for point in points:
                try:
                    prepared[point] = prepare(self.compose([*self.fixed, *point]))
                except UserError as error:
                    problems.setdefault(str(error), " ".join(point))
        if problems:
            raise UserError("\n".join(f"{where}: {problem}" for problem, where in problems.items()))
        return prepared

    def known_points(self) -> list[Point]:
        """Returns the trials that can be checked before the sweep starts."""
        return self.corners() if self.first.recipe.sweep.kind == "tpe" else self.grid()

    def corners(self) -> list[Point]:
        """Returns a trial's overrides for each swept value and interval end, one key at a time.

        The other keys stay at their first values. A TPE sweep checks these trials before it starts,
        as it cannot know its real ones in advance.
        """
        start = [axis.overrides()[0] for axis in self.axes]
        points = [
            (*start[:number], override, *start[number + 1 :])
            for number, axis in enumerate(self.axes)
            for override in axis.overrides()
        ]
        return list(dict.fromkeys(points)) or [()]


def _refuse_unsweepable(swept_keys: list[str]) -> None:
    for key in swept_keys:
        if re.split("[./]", key)[0] in ("sweep", "output_dir", "hydra"):
            raise UserError(f"{key}: a sweep takes one value of it.")


def _refuse_what_other_sweepers_ignore(first: Composed) -> None:
    settings = first.recipe.sweep
    needs_own = settings.kind != "grid" or settings.over or settings.confirm
    if needs_own and not has_own_sweeper(first.hydra):
        raise UserError(
            "hydra/sweeper: sweep.over, sweep.confirm and any sweep but sweep=grid need the "
            "runner's own sweeper. For another, list the values under hydra.sweeper.params."
        )


def _in_command_line_order(
    composer: Composer, overrides: list[Override]
) -> Callable[[Sequence[str]], Composed]:
    """Returns a composer that first sorts a trial's overrides as the command line has their keys.

    The order matters where one key lies inside another, as in `data.train=a,b data.train.split=x`.
    A key that is not on the command line comes last, unless a key there lies inside it.
    """
    places = {_key_of(override): place for place, override in enumerate(overrides)}

    def place_of(argument: str) -> int:
        key = argument.lstrip("+~").partition("=")[0]
        if key in places:
            return places[key]
        return -1 if any(other.startswith(f"{key}.") for other in places) else len(overrides)

    return lambda arguments: composer(sorted(arguments, key=place_of))


def read_space(arguments: Sequence[str], config_dir: Path | None) -> Space:
    """Returns the search space that the command-line overrides and the recipe define together."""
    overrides = parse_overrides(arguments)
    fixed = [str(override.input_line) for override in overrides if not override.is_sweep_override()]
    swept = [override for override in overrides if override.is_sweep_override()]
    _refuse_unsweepable([override.key_or_group for override in swept])
    library = Library.for_command(config_dir, overrides)
    axes = [Axis.of(override, library) for override in swept]
    compose = _in_command_line_order(Composer(library), overrides)
    first = compose([*fixed, *(axis.overrides()[0] for axis in axes)])
    if first.recipe.sweep.kind == "auto" and any(axis.key == RATE for axis in axes):
        raise UserError(f"{RATE}: sweep=auto finds the rate. Type one to start from, or none.")
    _refuse_what_other_sweepers_ignore(first)
    axes += _recipe_axes(first, set(map(_key_of, overrides)))
    _refuse_unsweepable([axis.key for axis in axes])
    # Only a sweeper that tries every combination is limited. The others sample from the space.
    is_ours_or_basic = first.hydra.sweeper._target_.endswith((".RecipeSweeper", ".BasicSweeper"))
    if is_ours_or_basic and first.recipe.sweep.kind != "tpe":
        require_few_enough_trials(math.prod(len(axis.values) for axis in axes))
    return Space(fixed, axes, first, compose)


def _sweeper_params(composed: Composed) -> dict[str, Any]:
    """Returns `hydra.sweeper.params`, with interpolations that see the command line's overrides."""
    params = composed.hydra.sweeper.get("params")
    if not params:
        return {}
    settings = composed.uninterpolated | {"params": OmegaConf.to_container(params)}
    with prefix_errors("hydra.sweeper.params", OmegaConfBaseException):
        return Interpolator()(settings, {})["params"]


def _recipe_axes(composed: Composed, overridden_keys: set[str]) -> list[Axis]:
    """Returns the keys and values that the recipe sweeps, except keys set on the command line.

    Under `sweep=auto`, lists of learning rates and LoRA ranks are left out too, and a notice that
    says so is added to `composed`.
    """
    listed = _sweeper_params(composed) | composed.recipe.sweep.over
    if composed.recipe.sweep.kind == "auto":
        replaced = " and ".join(key for key in (RANK, RATE) if listed.get(key) is not None)
        if replaced:
            composed.notices.append(f"sweep=auto replaces the recipe's list of {replaced}.")
        listed = {key: values for key, values in listed.items() if key not in (RANK, RATE)}
    return [
        _listed_axis(key, values, composed.library)
        for key, values in listed.items()
        if key.lstrip("+") not in overridden_keys
    ]


def _listed_axis(key: str, values: Any, library: Library) -> Axis:
    """Returns the axis for an entry of `sweep.over`, which is a list or a sweep expression."""
    if not isinstance(values, list):
        text = values if isinstance(values, str) else spell(escape(values))
        return Axis.of(parse_override(f"{key}={text}"), library)
    if not values:
        raise UserError(f"{key}: the list of values to sweep is empty.")
    name = _key_of(parse_override(f"{key}=null"))
    # The recipe's interpolations are resolved already, so any `${` that is left is plain text.
    return Axis(name, list(dict.fromkeys(spell_for(name, escape(value)) for value in values)))
