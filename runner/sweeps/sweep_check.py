"""Checks every trial of a sweep without training, and counts the steps of the whole sweep."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from runner import inspection
from runner.config.cards import Rental
from runner.config.groups import Auto, Halving, Tpe
from runner.config.machine import planned_rental
from runner.config.schema import Recipe
from runner.errors import UserError
from runner.inspection import Check
from runner.model.roofline import FAST, SLOW
from runner.planning import CardPlan, Planned, card_plan
from runner.resolve import PendingStage
from runner.runs.identity import ResolvedRecipe
from runner.runs.request import pause_step
from runner.sweeps.auto import points_at_highest_rank
from runner.sweeps.confirm import most_further_trials
from runner.sweeps.space import RATE, Point, Space
from runner.sweeps.strategies import require_comparable_recipes
from runner.sweeps.sweep_duration import sweep_parts
from runner.sweeps.trials import Entry
from runner.sweeps.workers import default_workers
from runner.training.duration import RunDuration

T = TypeVar("T")
_MEMORY_FIELDS = ("estimated_peak_memory_mb", "available_memory_mb", "fits", "can_fit", "memory_mb")


@dataclass(frozen=True, kw_only=True)
class SweepCheck(Check):
    """What a sweep would do. The inherited fields describe its first trial.

    Only the fields about memory differ, which describe the trial that needs the most. The advice on
    memory holds for all trials, and the time in `on` is that of the whole sweep.
    """

    sweep: str
    """The kind of sweep, such as `grid` or `halving`."""
    swept: dict[str, list[str]]
    """The values of each swept key, or the two ends of its interval."""
    trials: int | None
    """The number of trials with those of `sweep.confirm`, or None for `sweep=auto`."""
    total_steps: int
    """The most training steps that all trials take together, if none of them is stored yet."""


def _check_each(
    recipes: dict[Point, Recipe], config_dir: Path | None
) -> dict[Point, tuple[Check, Planned]]:
    """Checks the trials' recipes, but only one of those that differ just in their seed and rate."""
    by_kind: dict[str, tuple[Check, Planned]] = {}
    checks = {}
    for point, recipe in recipes.items():
        kind = recipe.replace(seed=0).replace("train", learning_rate=0).model_dump_json()
        if kind not in by_kind:
            by_kind[kind] = inspection.describe(recipe, config_dir)
        checks[point] = by_kind[kind]
    return checks


def _grouped_by_setting(values: dict[Point, T]) -> list[list[T]]:
    """Groups the values of trials that differ only in their seed."""
    by_setting: dict[Point, list[T]] = {}
    for point, value in values.items():
        setting = tuple(override for override in point if not override.startswith("seed="))
        by_setting.setdefault(setting, []).append(value)
    return list(by_setting.values())


def _by_setting(steps: dict[Point, int]) -> list[list[int]]:
    """Groups the steps of trials that differ only in their seed, with the longest group first."""
    return sorted(_grouped_by_setting(steps), key=sum, reverse=True)


def _steps_of_halving(active: list[list[int]], settings: Halving, sweeps_rate: bool) -> int:
    """Returns the steps that successive halving takes if the longest trials turn out the best."""
    total = 0
    most_left = 0
    for rung in sorted(settings.rungs):
        survivors = math.ceil(len(active) / settings.reduction)
        for seeds in active[survivors:]:
            taken = sum(pause_step(planned, rung) or 0 for planned in seeds)
            total += taken
            most_left = max(most_left, sum(seeds) - taken)
        active = active[:survivors]
    if settings.try_higher_rate and sweeps_rate:
        total += most_left
    return total + sum(map(sum, active))


def _size_of_search(space: Space, steps: dict[Point, int]) -> tuple[int | None, int]:
    """Returns the number of a search's trials, if it is known, and the most steps they take."""
    settings = space.first.recipe.sweep
    if isinstance(settings, Auto):
        return None, math.floor(settings.budget * sum(steps.values()))
    if isinstance(settings, Tpe):
        return settings.trials, settings.trials * max(steps.values())
    if isinstance(settings, Halving):
        return len(steps), _steps_of_halving(_by_setting(steps), settings, RATE in space.keys)
    return len(steps), sum(steps.values())


def _size(space: Space, steps: dict[Point, int]) -> tuple[int | None, int]:
    """Returns the size of the search together with what `sweep.confirm` may add to it."""
    settings = space.first.recipe.sweep
    trials, total = _size_of_search(space, steps)
    by_setting = _by_setting(steps)
    combinations = None if isinstance(settings, Auto | Tpe) else len(by_setting)
    further = most_further_trials(settings, combinations)
    total += further * max(steps.values())
    if further and settings.kind != "grid":  # A finalist that was paused is trained to the end.
        total += (further // settings.confirm - 1) * sum(by_setting[0])
    return trials and trials + further, total


def _workers_on(rental: Rental, recipes: list[Recipe]) -> int:
    """Returns how many trials run at a time on the rental, each on cards of its own."""
    room = default_workers(recipes, bytes_per_trial=0)
    workers = recipes[0].sweep.workers or room
    if rental.count and workers > room:
        raise UserError(
            f"sweep.workers: {workers} trials at a time would share cards, which --on cannot plan. "
            f"Type sweep.workers={room}, or --on {rental.card.key} for as many cards as they need."
        )
    return workers


def _sweep_on(
    rental: Rental, space: Space, trials: dict[Point, Planned], larger: list[Planned], found: Check
) -> CardPlan:
    """Returns the sweep's time on the rental. `larger` are trials that count only for memory."""
    settings = space.first.recipe.sweep
    workers = _workers_on(rental, [trial.plan.recipe for trial in trials.values()])
    distinct = {id(trial): trial for trial in [*trials.values(), *larger]}
    parts_at = {}
    for pace in (FAST, SLOW):
        by_id = {key: RunDuration(each.plan, rental.card, pace) for key, each in distinct.items()}
        seeds = _grouped_by_setting({point: by_id[id(trial)] for point, trial in trials.items()})
        parts_at[pace] = sweep_parts(seeds, settings, RATE in space.keys, workers)
    return card_plan(
        list(distinct.values()),
        rental,
        parts_at,
        at_a_time=workers if isinstance(settings, Auto | Tpe) else min(workers, len(trials)),
        fits=found.fits,
        can_fit=found.can_fit,
    )


def check_sweep(
    space: Space, resolved: dict[Point, ResolvedRecipe | PendingStage], config_dir: Path | None
) -> SweepCheck:
    """Raises the errors that the start of a sweep would, and returns the size of the sweep.

    `resolved` holds each trial that is known before the sweep starts.
    """
    # Values that give the same run are one trial.
    distinct: dict[str, Point] = {}
    for point, trial in resolved.items():
        run = trial.id if isinstance(trial, ResolvedRecipe) else trial.recipe.model_dump_json()
        distinct.setdefault(run, point)
    recipes = {point: space.compose([*space.fixed, *point]).recipe for point in distinct.values()}
    settings = space.first.recipe.sweep
    entries = [
        Entry(point, trial, run=None)
        for point, trial in resolved.items()
        if isinstance(trial, ResolvedRecipe)
    ]
    if entries and settings.kind != "grid":
        require_comparable_recipes(entries)

    larger = points_at_highest_rank(space, settings, recipes) if isinstance(settings, Auto) else []
    larger_recipes = {point: space.compose([*space.fixed, *point]).recipe for point in larger}
    described = _check_each(recipes | larger_recipes, config_dir)
    checks = {point: check for point, (check, _) in described.items()}
    planned = {point: each for point, (_, each) in described.items()}
    trials, total_steps = _size(space, {point: checks[point].steps for point in recipes})
    largest = max(
        checks.values(), key=lambda check: (not check.fits, check.estimated_peak_memory_mb)
    )
    memory = {name: getattr(largest, name) for name in _MEMORY_FIELDS}
    first = replace(next(iter(checks.values())), **memory)
    plans = {id(each): each.plan for each in planned.values()}
    first = inspection.with_memory_advice(first, list(plans.values()))
    if rental := planned_rental():
        known = {point: planned[point] for point in recipes}
        on = _sweep_on(rental, space, known, [planned[point] for point in larger], first)
        first = replace(first, on=on)
    return SweepCheck(
        **vars(first),
        sweep=settings.kind,
        swept={axis.key: axis.values for axis in space.axes},
        trials=trials,
        total_steps=total_steps,
    )
