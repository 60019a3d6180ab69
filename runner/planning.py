"""What `check --on CARD` adds to a check: the time, and the other cards that would do."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from runner.config.cards import CARDS, Rental
from runner.config.machine import planning_on, resolve_hardware
from runner.config.schema import Hardware
from runner.config.scores import targets_of
from runner.distributed.ranks import rank_count
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan
from runner.model.roofline import FAST, SLOW, Pace
from runner.model.savings import MemoryAdvisor
from runner.runs.pinning import settle_precision
from runner.training.duration import RunDuration

Range = tuple[float, float]
"""The low and the high end of an estimate."""


@dataclass(frozen=True)
class Planned:
    """A recipe's plan, with the plans of the stages that have to be trained before it."""

    plan: RunPlan
    stages: dict[str, RunPlan]
    """The untrained stages by name, in the order in which they are trained."""
    requested: Hardware
    """The recipe's hardware before its `auto` settings were resolved."""


@dataclass(frozen=True)
class CardPlan:
    """How a run or a sweep would fare on the card of `check --on`. No figure is measured."""

    card: str
    name: str
    cards: int
    """The number of cards in use at a time."""
    seconds: Range
    """The time from start to end, if nothing is stored yet."""
    seconds_by_part: dict[str, Range]
    tokens_per_second: Range
    """The speed of the training steps of the run, or of a sweep's first trial."""
    fits_on: dict[str, list[str]]
    """If it does not fit, the larger cards that hold it, each with the overrides that it needs."""
    stages_that_do_not_fit: list[str]
    left_out: list[str]
    """The work that takes time and is not in the estimate."""


def _on_card(planned: Planned) -> RunPlan:
    """Returns the plan with its hardware resolved again, for the card that is now planned on."""
    recipe = planned.plan.recipe.replace(hardware=planned.requested)
    return planned.plan.with_recipe(settle_precision(resolve_hardware(recipe)))


def _larger_cards_that_fit(
    runs: Sequence[Planned], rental: Rental, can_fit: bool
) -> dict[str, list[str]]:
    """Returns the larger cards on which all runs fit as they are.

    If no overrides make them fit on the rented card, it adds the smallest card on which some do.
    """
    found: dict[str, list[str]] = {}
    advisor = MemoryAdvisor([])
    devices = max(run.requested.devices for run in runs)
    for card in CARDS.values():
        if card.memory <= rental.card.memory:
            continue
        with planning_on(Rental(card, rental.count or devices)):
            advisor = replace(advisor, plans=list(map(_on_card, runs)))
            if advisor.fits(card.memory):
                found[card.key] = []
            elif not (can_fit or found) and (advice := advisor.advice(card.memory)).is_enough:
                found[card.key] = advice.overrides
    return found


def _left_out(plans: Sequence[RunPlan]) -> Iterator[str]:
    yield "downloads"
    yield "preparing the data"
    recipes = [plan.recipe for plan in plans]
    if any(targets_of(recipe.scorers) or recipe.train.callbacks for recipe in recipes):
        yield "your own functions and callbacks"
    if any(recipe.data.has_series for recipe in recipes):
        yield "forecasts"
    if any(recipe.backup.dir for recipe in recipes):
        yield "backups"
    if any(recipe.train.patience for recipe in recipes):
        yield "what stopping early saves"


def card_plan(
    runs: Sequence[Planned],
    rental: Rental,
    parts_at: Mapping[Pace, dict[str, float]],
    *,
    at_a_time: int = 1,
    fits: bool,
    can_fit: bool,
) -> CardPlan:
    """Returns the plan of one run, or of a sweep's trials, of which `at_a_time` run together.

    `parts_at` has the seconds of their parts at each pace. The stages' times are added here.
    """
    card = rental.card
    stages = {name: stage for run in runs for name, stage in run.stages.items()}
    by_part: dict[str, Range] = {}
    for name, stage in stages.items():
        fast, slow = (sum(RunDuration(stage, card, pace).parts.values()) for pace in (FAST, SLOW))
        by_part[f"stage {name}"] = fast, slow
    for name in parts_at[SLOW]:
        by_part[name] = parts_at[FAST].get(name, 0), parts_at[SLOW][name]
    fast_parts, slow_parts = zip(*by_part.values(), strict=True)
    slow, fast = (RunDuration(runs[0].plan, card, pace).tokens_per_second for pace in (SLOW, FAST))
    plans = [run.plan for run in runs]
    ranks = max(rank_count(plan.recipe.hardware) for plan in plans)
    return CardPlan(
        card=card.key,
        name=card.name,
        cards=ranks * at_a_time,
        seconds=(round(sum(fast_parts), 1), round(sum(slow_parts), 1)),
        seconds_by_part={
            name: (round(low, 1), round(high, 1)) for name, (low, high) in by_part.items()
        },
        tokens_per_second=(round(min(slow, fast)), round(max(slow, fast))),
        fits_on={} if fits else _larger_cards_that_fit(runs, rental, can_fit),
        stages_that_do_not_fit=[
            name
            for name, stage in stages.items()
            if MemoryEstimate(stage).peak_bytes() > card.memory
        ],
        left_out=list(_left_out([*plans, *stages.values()])),
    )
