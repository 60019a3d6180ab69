"""`sweep=auto`: searches the learning rate and the LoRA rank, then finishes the best candidates.

A probe is a trial that pauses early, so finishing it costs only its remaining steps. Each choice
follows from stored scores, so repeating the search continues an interrupted sweep.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

from runner.config.groups import Auto, Lora
from runner.config.schema import Recipe
from runner.runs.request import pause_step
from runner.scoring.metrics import metric_named
from runner.sweeps.space import RANK, RATE, Point, Space
from runner.sweeps.strategies import by_setting, costs_at
from runner.sweeps.trials import Entry, Trials
from runner.system.console import log

# A probe's length, as shares of the schedule.
_SHORTEST_PROBE = 0.1
_LONGEST_PROBE = 0.25
_PAST_WARM_UP = 0.05
# Distances between learning rates, in doublings.
_WIDEST_STRIDE = 4
_MOST_DOUBLINGS = 16
_RANK_FACTOR = 4
# The following are shares of a run's gain, which is how far its loss lies below the base model's.
_PLATEAU = 0.8
"""The threshold at which the learning-rate search takes its results for a plateau.

It is the share of the best short trial's drop in loss, from the base model's, that the trial at the
lowest learning rate must reach.
"""
_LEVEL = 0.02
"""The gap in loss within which two runs tie, as a share of the drop from the base model's loss."""
_NOTICEABLE = 0.01
"""The smallest gap in loss that is not noise, as a share of the drop from the base model's loss."""


class Cell(NamedTuple):
    """One combination of a learning rate and a LoRA rank."""

    doublings: float
    """The base-2 logarithm of this learning rate divided by the recipe's."""
    rank: int
    """The LoRA rank, or 0 if the rank is not searched."""

    def moved(self, doublings: float) -> "Cell":
        """Returns the same LoRA rank with the learning rate multiplied by 2**doublings."""
        return Cell(self.doublings + doublings, self.rank)


class _Final(NamedTuple):
    """The result of training one learning rate and LoRA rank to the end.

    Both fields are means over the seeds, and lower is better in both.
    """

    cost: float
    """The score in `sweep.metric`, negated if higher is better."""
    loss: float


def _searched_rank(space: Space, start: Recipe) -> int:
    """Returns the LoRA rank that `sweep=auto` starts from, or 0 if the rank is not searched."""
    is_fixed = start.train.init_from or any(axis.key == RANK for axis in space.axes)
    return start.adapter.rank if isinstance(start.adapter, Lora) and not is_fixed else 0


def points_at_highest_rank(
    space: Space, settings: Auto, starts: dict[Point, Recipe]
) -> list[Point]:
    """Returns the overrides of `sweep=auto`'s first trials at LoRA rank `sweep.max_rank`."""
    return [
        (*point, f"{RANK}={settings.max_rank}")
        for point, recipe in starts.items()
        if 0 < _searched_rank(space, recipe) < settings.max_rank
    ]


def at_highest_rank(trials: Trials, settings: Auto, starts: list[Entry]) -> list[Entry]:
    """Returns `sweep=auto`'s first trials at LoRA rank `sweep.max_rank`, for a memory check."""
    recipes = {start.point: start.recipe for start in starts}
    return trials.prepare(points_at_highest_rank(trials.space, settings, recipes))


class Search:
    """The search for the best learning rate and LoRA rank, with all other swept keys held fixed.

    A cell is one pair of a learning rate and a rank. It is trained with every swept seed, and
    scored by their mean. A probe is a short trial of a cell, which pauses early. In this class,
    "loss" means the held-out loss, or under GRPO the negated reward.
    """

    def __init__(self, trials: Trials, settings: Auto, seeds: list[Entry]) -> None:
        recipe = seeds[0].recipe
        self._trials = trials
        self._settings = settings
        self._seeds = seeds
        self._rank = _searched_rank(trials.space, seeds[0].recipe)
        # A rate that is too high shows only once the warm-up has reached it.
        past_warm_up = recipe.train.warmup_ratio + _PAST_WARM_UP
        self._probe_share = min(max(_SHORTEST_PROBE, past_warm_up), _LONGEST_PROBE)
        self._probe_cost = Fraction(1)
        """A short trial's steps as a share of a full run's, or 1 until the steps are known."""
        self._loss_metric = metric_named(recipe.objective.scores[0])
        self._base_loss = math.nan
        self._probes: dict[Cell, float] = {}
        """The loss after a short trial of each learning rate and rank, or infinity on failure."""
        self._finals: dict[Cell, _Final] = {}

    def run(self) -> str | None:
        """Searches the learning rate and the LoRA rank.

        Returns a note for the report if `sweep.budget` ran out with a promising rate untried.
        """
        start = Cell(0, self._rank)
        self._probe([start, start.moved(-_WIDEST_STRIDE)])
        entries = [entry for cell in self._probes for entry in self._entries(cell)]
        if all(entry.error and not entry.diverged for entry in entries):
            return None  # The failures have another cause, so no other rate would help.
        self._find_rate(_WIDEST_STRIDE)
        if math.isinf(self._probes[self._leader]):
            return None
        self._find_rate(2)
        self._find_rank()
        self._find_rate(1)
        log.info(f"The probes favour {self._label(self._leader)}.")
        # A high rate looks bad until the schedule lowers it, so the next one up is finished too.
        self._finish([self._leader, *self._open_rates(self._leader)[:1]])
        while True:
            best = min(self._finals, key=self._finals.__getitem__)
            open_rates = self._open_rates(best)
            candidates = [*open_rates, *self._neighbours(best)]
            if not self._finish(candidates[:1]):
                break
        if not open_rates:
            return None
        return (
            f"The budget ran out first: {self._label(open_rates[0])} may be better than "
            f"{self._label(best)}. With a larger sweep.budget, the search goes on from here."
        )

    @property
    def _leader(self) -> Cell:
        """Returns the learning rate and rank of the best short trial at the current LoRA rank.

        Among rates too low to change the loss the highest wins, and among diverged ones the lowest.
        """

        def order(cell: Cell) -> tuple[float, float]:
            loss = self._probes[cell]
            return round(loss, 4), cell.doublings if math.isinf(loss) else -cell.doublings

        return min((cell for cell in self._probes if cell.rank == self._rank), key=order)

    def _gain(self, cell: Cell) -> float:
        """Returns how far a short trial at this rate and rank lowered the base model's loss."""
        return self._base_loss - self._probes[cell]

    def _find_rate(self, stride: int) -> None:
        """Runs short trials at 2**stride times above and below the best learning rate so far.

        This repeats until both of those rates are worse than the best.
        """
        while True:
            leader = self._leader
            lowest = min(self._probes)
            cells = [leader.moved(-stride), leader.moved(stride)]
            # Rates that are far too high all wreck the model alike, and one of them leads by
            # chance. On such a plateau, the search moves down from the lowest rate.
            is_flat = self._gain(lowest) >= _PLATEAU * self._gain(leader) > 1e-3
            if stride == _WIDEST_STRIDE and is_flat and lowest.doublings > -_MOST_DOUBLINGS:
                cells = [lowest.moved(-stride)]
            if not self._probe([cell for cell in cells if abs(cell.doublings) <= _MOST_DOUBLINGS]):
                return

    def _higher_rank(self, cell: Cell) -> list[Cell]:
        """Returns this learning rate with the next higher LoRA rank, as a list of one.

        The list is empty if the rank is already `sweep.max_rank`.
        """
        rank = min(cell.rank * _RANK_FACTOR, self._settings.max_rank)
        return [Cell(cell.doublings, rank)] if rank > cell.rank else []

    def _find_rank(self) -> None:
        """Raises the LoRA rank for as long as that noticeably lowers the loss of a short trial.

        Lower ranks are not tried, because a rank that is too low may fall behind only later.
        """
        while True:
            leader = self._leader
            higher = self._higher_rank(leader)
            if not self._probe(higher):
                return
            extra_gain = self._gain(higher[0]) - self._gain(leader)
            if not extra_gain > _NOTICEABLE * self._gain(leader):
                return
            self._rank = higher[0].rank

    def _is_hopeless(self, cell: Cell) -> bool:
        """Returns whether a short trial at this learning rate and rank did too badly to finish.

        That is so if it raised the base model's loss by more than the best short trial changed it.
        """
        return cell in self._probes and -self._gain(cell) > abs(self._gain(self._leader))

    def _overfits(self, cell: Cell) -> bool:
        """Returns whether the full run at this rate and rank failed, or its loss rose again.

        The loss counts as having risen if it ended noticeably above the run's own lowest.
        """
        if cell not in self._finals:
            return False
        curves = (entry.as_trial().metrics for entry in self._entries(cell))
        lowest = fmean(min(self._losses(rows), default=math.inf) for rows in curves)
        return not self._finals[cell].loss - lowest <= _NOTICEABLE * (self._base_loss - lowest)

    def _losses(self, rows: Iterable[dict[str, Any]]) -> list[float]:
        metric = self._loss_metric
        return [metric.cost(row[metric.name]) for row in rows if metric.name in row]

    def _level_with(self, best: Cell) -> list[Cell]:
        """Returns the full runs at half or twice the learning rate of `best` that nearly tie it.

        The best learning rate probably lies between that of `best` and that of such a run.
        """
        if best not in self._finals:
            return []
        loss = self._finals[best].loss
        tolerance = _LEVEL * min(abs(loss), self._base_loss - loss)
        return [
            cell
            for cell in (best.moved(-1), best.moved(1))
            if cell in self._finals and abs(self._finals[cell].loss - loss) < tolerance
        ]

    def _open_rates(self, best: Cell) -> list[Cell]:
        """Returns the learning rates next to `best` that no run at any LoRA rank has ruled out."""
        finished = [best.doublings, *(cell.doublings for cell in self._finals)]
        leader = self._leader
        overfits = self._overfits(best)
        # Probes favour low rates, so a lower rate that lost its probe stays behind, unless runs
        # overfit.
        lower_has_lost = best.doublings >= leader.doublings and leader.moved(-1) in self._probes
        cells = []
        if best.doublings == max(finished) and not self._level_with(best):
            cells.append(best.moved(1))
        if best.doublings == min(finished):
            if overfits:
                cells.insert(0, best.moved(-2))
            elif not lower_has_lost:
                cells.append(best.moved(-1))
        return [cell for cell in cells if not self._is_hopeless(cell)]

    def _neighbours(self, best: Cell) -> list[Cell]:
        """Returns the pairs of learning rate and LoRA rank near `best`, most promising first.

        They are tried with the training steps that are left of `sweep.budget`.
        """
        halfway = [
            best.moved((level.doublings - best.doublings) / 2) for level in self._level_with(best)
        ]
        cells = [higher for cell in [*halfway, best] for higher in self._higher_rank(cell)]
        cells += [*halfway, best.moved(-1), best.moved(1)]
        if best.rank > 1:
            cells.append(Cell(best.doublings, max(1, best.rank // _RANK_FACTOR)))
        return [cell for cell in cells if cell not in self._finals and not self._is_hopeless(cell)]

    @property
    def _budget_left(self) -> Fraction:
        """Returns the training steps left of `sweep.budget`, in units of one full run's steps.

        Reused runs count like new ones, so that a repeated search makes the same choices.
        """
        spent = self._probe_cost * len(self._probes) + (1 - self._probe_cost) * len(self._finals)
        return Fraction(str(self._settings.budget)) - spent

    def _probe(self, cells: list[Cell]) -> bool:
        """Runs a short trial of each new pair of learning rate and LoRA rank in `cells`.

        It runs only as many as leave enough of `sweep.budget` to finish one run, and returns
        whether it ran any.
        """
        affordable = (self._budget_left - (1 - self._probe_cost)) // self._probe_cost
        cells = [cell for cell in cells if cell not in self._probes][: max(0, affordable)]
        self._probes |= self._train(cells, self._probe_share, self._loss_metric.name)
        summaries = [entry.as_trial().summary for cell in cells for entry in self._entries(cell)]
        if planned := max((summary.planned_steps or 0 for summary in summaries), default=0):
            self._probe_cost = Fraction(pause_step(planned, self._probe_share) or planned, planned)
        if losses := self._losses(summary.initial_scores for summary in summaries):
            self._base_loss = fmean(losses)
        return bool(cells)

    def _finish(self, cells: list[Cell]) -> bool:
        """Gives each pair of learning rate and LoRA rank a short trial, then trains it to the end.

        Pairs whose short trial did far too badly, or that `sweep.budget` has no steps left for, are
        not finished. Returns whether any pair got a short trial or was finished.
        """
        probed = self._probe(cells)
        cells = [cell for cell in cells if cell in self._probes and not self._is_hopeless(cell)]
        if finishing_cost := 1 - self._probe_cost:
            cells = cells[: self._budget_left // finishing_cost]
        costs = self._train(cells, None, self._settings.metric)
        losses = self._train(cells, None, self._loss_metric.name)
        self._finals |= {cell: _Final(costs[cell], losses[cell]) for cell in cells}
        return probed or bool(cells)

    def _overrides(self, cell: Cell, nudge: float = 1) -> list[str]:
        """Returns the overrides that set this LoRA rank, and this learning rate times `nudge`."""
        rate = self._seeds[0].recipe.train.learning_rate
        factor = 2**cell.doublings * nudge
        if factor != 1:
            rate = float(f"{rate * factor:.3g}")
        if cell.rank:
            return [f"{RANK}={cell.rank}", f"{RATE}={rate}"]
        return [f"{RATE}={rate}"]

    def _label(self, cell: Cell) -> str:
        return " ".join([*self._seeds[0].point_without("seed"), *self._overrides(cell)])

    def _entry(self, seed: Entry, cell: Cell, nudge: float = 1) -> Entry:
        point = (*seed.point, *self._overrides(cell, nudge))
        return self._trials.register(self._trials.prepare([point]))[0]

    def _entries(self, cell: Cell) -> list[Entry]:
        return [self._entry(seed, cell) for seed in self._seeds]

    def _advance(self, entries: list[Entry], share: float | None, name: str) -> dict[Entry, float]:
        """Trains the trials to a share of their steps, and returns their scores in metric `name`.

        The scores are signed so that lower is better, and a failed trial's is infinite.
        """
        self._trials.advance(entries, share)
        failed = {entry: math.inf for entry in entries if entry.error}
        return costs_at(self._trials, entries, share, name) | failed

    def _train(self, cells: list[Cell], share: float | None, name: str) -> dict[Cell, float]:
        """Trains each pair of learning rate and LoRA rank to a share of its steps, or all if None.

        Returns each pair's mean score over the seeds in the metric `name`, signed so that lower is
        better. It is infinite if a seed has no score.
        """
        by_cell = {cell: self._entries(cell) for cell in cells}
        costs = self._advance(list(chain(*by_cell.values())), share, name)
        # A stored run may have passed this step unscored. A run at nearly its rate stands in.
        stand_ins = {
            entry: self._entry(seed, cell, nudge=1.01)
            for cell, entries in by_cell.items()
            for seed, entry in zip(self._seeds, entries, strict=True)
            if share and entry not in costs
        }
        if stand_ins:
            log.info("A stored run has no score at this step; one at a 1% higher rate stands in.")
        costs |= self._advance(list(stand_ins.values()), share, name)
        return {
            cell: fmean(costs.get(stand_ins.get(entry, entry), math.inf) for entry in entries)
            for cell, entries in by_cell.items()
        }


def search(trials: Trials, settings: Auto, starts: list[Entry]) -> list[str]:
    """Searches the learning rate and LoRA rank once for each combination of other swept values.

    Each search may train for the whole `sweep.budget`. Returns notes for the report.
    """
    notes = (Search(trials, settings, seeds).run() for seeds in by_setting(starts))
    return [note for note in notes if note]
