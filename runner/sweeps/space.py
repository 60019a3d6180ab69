"""What a sweep varies: axes from the command line and from the recipe."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.types import IntervalSweep, Override

from runner.config.compose import Composed, compose
from runner.config.overrides import parse_override, parse_overrides, spell, typed_value
from runner.errors import UserError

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
        listed = override.is_choice_sweep() or override.is_range_sweep()
        if listed and (values := list(dict.fromkeys(override.sweep_string_iterator()))):
            return cls(key, values)
        raise UserError(f"{override.input_line}: list the values to sweep, as in {key}=a,b.")

    def lines(self) -> list[str]:
        return [f"{self.key}={value}" for value in self.values]


@dataclass(frozen=True)
class Space:
    fixed: list[str]
    axes: list[Axis]
    first: Composed
    """One point of the sweep, whose `sweep` and `hydra` settings stand for all."""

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
    first = compose([*fixed, *(axis.lines()[0] for axis in axes)], config_dir)
    in_recipe = dict(first.hydra.sweeper.get("params") or {}) | first.recipe.sweep.over
    for key, values in in_recipe.items():
        if key.lstrip("+") not in {each.key_or_group for each in typed}:
            text = f"choice({','.join(map(spell, values))})" if isinstance(values, list) else values
            axes.append(Axis.of(parse_override(f"{key}={text}")))
    if own := [axis.key for axis in axes if axis.key.split(".")[0] in ("sweep", "output_dir")]:
        raise UserError(f"{own[0]}: a sweep takes one value of it.")
    return Space(fixed, axes, first)
