"""`sweep=auto`: finds the rate with short probes, then the rank, then finishes the likeliest runs.

A probe is a trial that pauses early, so finishing it costs only its remaining steps. Each choice
follows from stored scores, so replaying the search continues an interrupted sweep.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from statistics import fmean
from typing import Any, NamedTuple

from runner.config.groups import Auto, Lora
from runner.runs.request import pause_step
from runner.scoring.metrics import metric_named
from runner.sweeps.space import RANK, RATE
from runner.sweeps.strategies import by_setting, scores_at
from runner.sweeps.trials import Entry, Trials
from runner.system.console import log

_PROBE, _PAST_WARM_UP, _LONGEST_PROBE = 0.1, 0.05, 0.25
_WIDEST_STRIDE, _MOST_DOUBLINGS, _RANK_FACTOR = 4, 16, 4
# Shares of the gain over the base: what rates far apart have in common on a plateau, what two
# runs may differ by and still be level, and the least that is taken for more than noise.
_NEARLY_ALL, _LEVEL, _NOTICEABLE = 0.8, 0.02, 0.01


class Cell(NamedTuple):
    doublings: float
    """Of the recipe's own rate."""
    rank: int
    """0 where the rank is not searched."""

    def moved(self, doublings: float) -> "Cell":
        return Cell(self.doublings + doublings, self.rank)


def _searched_rank(trials: Trials, start: Entry) -> int:
    train, adapter = start.recipe.train, start.recipe.adapter
    is_fixed = train.init_from or any(axis.key == RANK for axis in trials.space.axes)
    return adapter.rank if isinstance(adapter, Lora) and not is_fixed else 0


def at_highest_rank(trials: Trials, settings: Auto, starts: list[Entry]) -> list[Entry]:
    """The largest trials that the search may come to, for the check of memory."""
    may_rise = (each for each in starts if 0 < _searched_rank(trials, each) < settings.max_rank)
    return trials.prepare([(*each.point, f"{RANK}={settings.max_rank}") for each in may_rise])


class Search:
    """For one setting of the other keys. Its seeds go together, and count by their mean."""

    def __init__(self, trials: Trials, settings: Auto, seeds: list[Entry]) -> None:
        self._trials, self._settings, self._seeds = trials, settings, seeds
        train, self._rank = seeds[0].recipe.train, _searched_rank(trials, seeds[0])
        # A rate that is too high shows only once the warm-up has reached it.
        self._share = min(max(_PROBE, train.warmup_ratio + _PAST_WARM_UP), _LONGEST_PROBE)
        self._probe_cost = Fraction(1)
        """In full runs. It is known once a trial has said how many steps it has."""
        self._guide = metric_named(seeds[0].recipe.objective.scores[0])
        """The held-out loss, or the reward. Below, the loss stands for the cost of either."""
        self._base_loss = math.nan
        self._probes: dict[Cell, float] = {}
        self._finals: dict[Cell, tuple[float, float]] = {}
        """The cost of `sweep.metric`, and the loss."""

    def run(self) -> str | None:
        """Returns a note if the budget ran out before the best rate was enclosed."""
        start = Cell(0, self._rank)
        self._probe([start, start.moved(-_WIDEST_STRIDE)])
        entries = [entry for cell in self._probes for entry in self._entries(cell)]
        if all(entry.error and not entry.diverged for entry in entries):
            return None  # No other rate would help.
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
            needed = self._open_rates(best)
            if not self._finish([*needed, *self._neighbours(best)][:1]):
                break
        if not needed:
            return None
        return (
            f"The budget ran out first: {self._label(needed[0])} may be better than "
            f"{self._label(best)}. With a larger sweep.budget, the search goes on from here."
        )

    @property
    def _leader(self) -> Cell:
        """Of rates too low to differ, the highest leads; of those that diverged, the lowest."""

        def order(cell: Cell) -> tuple[float, float]:
            loss = self._probes[cell]
            return round(loss, 4), cell.doublings * (1 if math.isinf(loss) else -1)

        return min((cell for cell in self._probes if cell.rank == self._rank), key=order)

    def _gain(self, cell: Cell) -> float:
        return self._base_loss - self._probes[cell]

    def _find_rate(self, stride: int) -> None:
        """Moves outward until the rates on both sides of the leader are worse."""
        while True:
            leader, lowest = self._leader, min(self._probes)
            cells = [leader.moved(-stride), leader.moved(stride)]
            # Rates far too high all wreck the model alike, and one of them leads by chance.
            is_flat = self._gain(lowest) >= _NEARLY_ALL * self._gain(leader) > 1e-3
            if stride == _WIDEST_STRIDE and is_flat:
                cells = [lowest.moved(-stride)] if lowest.doublings > -_MOST_DOUBLINGS else cells
            if not self._probe([cell for cell in cells if abs(cell.doublings) <= _MOST_DOUBLINGS]):
                return

    def _higher_rank(self, cell: Cell) -> list[Cell]:
        rank = min(cell.rank * _RANK_FACTOR, self._settings.max_rank)
        return [Cell(cell.doublings, rank)] * (rank > cell.rank)

    def _find_rank(self) -> None:
        """Only upward: a rank that is too low may fall behind later than any probe."""
        while self._probe(higher := self._higher_rank(leader := self._leader)):
            if not self._gain(higher[0]) - self._gain(leader) > _NOTICEABLE * self._gain(leader):
                return
            self._rank = higher[0].rank

    def _is_hopeless(self, cell: Cell) -> bool:
        """Its probe lost more against the base than the leader's gained."""
        return cell in self._probes and -self._gain(cell) > abs(self._gain(self._leader))

    def _overfits(self, cell: Cell) -> bool:
        """Whether it ended above a held-out loss that it had reached before, or failed."""
        if cell not in self._finals:
            return False
        curves = (entry.as_trial().metrics for entry in self._entries(cell))
        lowest = fmean(min(self._losses(rows), default=math.inf) for rows in curves)
        return not self._finals[cell][1] - lowest <= _NOTICEABLE * (self._base_loss - lowest)

    def _losses(self, scores: Iterable[dict[str, Any]]) -> list[float]:
        name = self._guide.name
        return [self._guide.cost(each[name]) for each in scores if name in each]

    def _level_with(self, best: Cell) -> list[Cell]:
        """The finished rates next to `best` that end so close to it that the peak lies between."""
        loss = self._finals[best][1] if best in self._finals else math.nan
        return [
            cell
            for cell in (best.moved(-1), best.moved(1))
            if cell in self._finals
            and abs(self._finals[cell][1] - loss) < _LEVEL * min(abs(loss), self._base_loss - loss)
        ]

    def _open_rates(self, best: Cell) -> list[Cell]:
        """The rates next to `best` that nothing has ruled out yet, at any rank."""
        finished = [best.doublings, *(cell.doublings for cell in self._finals)]
        leader, overfits = self._leader, self._overfits(best)
        # Probes favour low rates, so one that trailed there stays behind unless runs overfit.
        trailed = best.doublings >= leader.doublings and leader.moved(-1) in self._probes
        is_lowest, is_highest = (best.doublings == end(finished) for end in (min, max))
        higher = [best.moved(1)] * (is_highest and not self._level_with(best))
        lower = [best.moved(-2 if overfits else -1)] * (is_lowest and (overfits or not trailed))
        cells = [*lower, *higher] if overfits else [*higher, *lower]
        return [cell for cell in cells if not self._is_hopeless(cell)]

    def _neighbours(self, best: Cell) -> list[Cell]:
        """What a budget that is left goes to, the likeliest first."""
        between = [best.moved((c.doublings - best.doublings) / 2) for c in self._level_with(best)]
        larger = [each for cell in [*between, best] for each in self._higher_rank(cell)]
        smaller = [Cell(best.doublings, max(1, best.rank // _RANK_FACTOR))] * (best.rank > 1)
        cells = [*larger, *between, best.moved(-1), best.moved(1), *smaller]
        return [cell for cell in cells if cell not in self._finals and not self._is_hopeless(cell)]

    @property
    def _left(self) -> Fraction:
        """Stored runs are paid for like new ones, so that a replay makes the same choices."""
        spent = self._probe_cost * len(self._probes) + (1 - self._probe_cost) * len(self._finals)
        return Fraction(str(self._settings.budget)) - spent

    def _probe(self, cells: list[Cell]) -> bool:
        """As many as leave the steps to finish one. False if there was none to probe."""
        room = (self._left - (1 - self._probe_cost)) // self._probe_cost
        cells = [cell for cell in cells if cell not in self._probes][: max(0, room)]
        self._probes |= self._train(cells, self._share, self._guide.name)
        summaries = [entry.as_trial().summary for cell in cells for entry in self._entries(cell)]
        if planned := max((summary.planned_steps or 0 for summary in summaries), default=0):
            self._probe_cost = Fraction(pause_step(planned, self._share) or planned, planned)
        if losses := self._losses(each.initial_scores for each in summaries):
            self._base_loss = fmean(losses)
        return bool(cells)

    def _finish(self, cells: list[Cell]) -> bool:
        """As many as the budget allows. False if it allowed no step."""
        probed = self._probe(cells)
        cells = [cell for cell in cells if cell in self._probes and not self._is_hopeless(cell)]
        if rest := 1 - self._probe_cost:
            cells = cells[: self._left // rest]
        costs, losses = (
            self._train(cells, None, name) for name in (self._settings.metric, self._guide.name)
        )
        self._finals |= {cell: (costs[cell], losses[cell]) for cell in cells}
        return probed or bool(cells)

    def _lines(self, cell: Cell, nudge: float = 1) -> list[str]:
        rate = self._seeds[0].recipe.train.learning_rate
        if (factor := 2**cell.doublings * nudge) != 1:
            rate = float(f"{rate * factor:.3g}")
        return [*[f"{RANK}={cell.rank}"] * bool(cell.rank), f"{RATE}={rate}"]

    def _label(self, cell: Cell) -> str:
        return " ".join([*self._seeds[0].setting("seed"), *self._lines(cell)])

    def _entry(self, seed: Entry, cell: Cell, nudge: float = 1) -> Entry:
        point = (*seed.point, *self._lines(cell, nudge))
        return self._trials.enter(self._trials.prepare([point]))[0]

    def _entries(self, cell: Cell) -> list[Entry]:
        return [self._entry(seed, cell) for seed in self._seeds]

    def _costs(self, entries: list[Entry], share: float | None, score: str) -> dict[Entry, float]:
        self._trials.advance(entries, share)
        failed = {entry: math.inf for entry in entries if entry.error}
        return scores_at(self._trials, entries, share, score) | failed

    def _train(self, cells: list[Cell], share: float | None, score: str) -> dict[Cell, float]:
        """Each cell's mean cost at that share, which is infinite if a trial has none."""
        seeds = {cell: self._entries(cell) for cell in cells}
        costs = self._costs([entry for group in seeds.values() for entry in group], share, score)
        # A stored run may have passed this step unscored. One at nearly its rate stands in.
        stand_ins = {
            entry: self._entry(seed, cell, nudge=1.01)
            for cell, group in seeds.items()
            for seed, entry in zip(self._seeds, group, strict=True)
            if share and entry not in costs
        }
        if stand_ins:
            log.info("A stored run has no score at this step; one at a 1% higher rate stands in.")
        costs |= self._costs(list(stand_ins.values()), share, score)
        return {
            cell: fmean(costs.get(stand_ins.get(entry, entry), math.inf) for entry in group)
            for cell, group in seeds.items()
        }


def search(trials: Trials, settings: Auto, starts: list[Entry]) -> list[str]:
    """Searches from each start within a budget of its own, and returns the notes."""
    notes = (Search(trials, settings, seeds).run() for seeds in by_setting(starts))
    return [note for note in notes if note]
