"""What a sweep varies: axes from the command line and from the recipe."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.types import IntervalSweep, Override

from runner.config.compose import Composed, Composer
from runner.config.overrides import (
    parse_override,
    parse_overrides,
    require_few_enough,
    spell,
    sweep_values,
    typed_value,
)
from runner.errors import UserError

RATE, RANK = "train.learning_rate", "adapter.rank"
Point = tuple[str, ...]
"""One `key=value` for each axis."""


@dataclass(frozen=True)
class Axis:
    key: str
    values: list[str]
    """The choices, or the two ends of an interval."""
    interval: IntervalSweep | None = None

    @classmethod
    def of(cls, override: Override) -> "Axis":
        key, sweep = override.key_or_group, override.value()
        if isinstance(sweep, IntervalSweep):
            return cls(key, [str(sweep.start), str(sweep.end)], sweep)
        if not override.is_sweep_override():
            return cls(key, [typed_value(override)])
        return cls(key, sweep_values(override))

    def lines(self) -> list[str]:
        return [f"{self.key}={value}" for value in self.values]


@dataclass(frozen=True)
class Space:
    fixed: list[str]
    axes: list[Axis]
    first: Composed
    """One point of the sweep, whose `sweep` and `hydra` settings stand for all."""
    compose: Composer

    @property
    def keys(self) -> list[str]:
        searched = [RANK, RATE] * (self.first.recipe.sweep.kind == "auto")
        return list(dict.fromkeys([*(axis.key for axis in self.axes), *searched]))

    def grid(self) -> list[Point]:
        if ranges := [axis.key for axis in self.axes if axis.interval]:
            raise UserError(f"{ranges[0]}: an interval needs sweep=tpe.")
        return list(itertools.product(*(axis.lines() for axis in self.axes)))

    def corners(self) -> list[Point]:
        """Each choice and each end of an interval, once."""
        start = [axis.lines()[0] for axis in self.axes]
        points = [
            (*start[:number], line, *start[number + 1 :])
            for number, axis in enumerate(self.axes)
            for line in axis.lines()
        ]
        return list(dict.fromkeys(points)) or [()]


def read_space(arguments: Sequence[str], config_dir: Path | None) -> Space:
    typed = parse_overrides(arguments)
    fixed = [str(each.input_line) for each in typed if not each.is_sweep_override()]
    axes = [Axis.of(each) for each in typed if each.is_sweep_override()]
    compose = Composer(config_dir)
    first = compose([*fixed, *(axis.lines()[0] for axis in axes)])
    in_recipe = dict(first.hydra.sweeper.get("params") or {}) | first.recipe.sweep.over
    if first.recipe.sweep.kind == "auto":
        if any(axis.key == RATE for axis in axes):
            raise UserError(f"{RATE}: sweep=auto finds the rate. Type one to start from, or none.")
        if listed := [key for key in (RANK, RATE) if in_recipe.pop(key, None) is not None]:
            first.notices.append(
                f"sweep=auto replaces the recipe's list of {' and '.join(listed)}."
            )
    for key, values in in_recipe.items():
        if key.lstrip("+") not in {each.key_or_group for each in typed}:
            text = f"choice({','.join(map(spell, values))})" if isinstance(values, list) else values
            axes.append(Axis.of(parse_override(f"{key}={text}")))
    if own := [axis.key for axis in axes if axis.key.split(".")[0] in ("sweep", "output_dir")]:
        raise UserError(f"{own[0]}: a sweep takes one value of it.")
    is_ours_or_basic = first.hydra.sweeper._target_.endswith((".RecipeSweeper", ".BasicSweeper"))
    if is_ours_or_basic and first.recipe.sweep.kind != "tpe":  # The others only draw from it.
        require_few_enough(math.prod(len(axis.values) for axis in axes))
    return Space(fixed, axes, first, compose)
