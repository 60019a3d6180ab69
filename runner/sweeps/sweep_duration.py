"""Estimates how long a sweep takes on GPUs, by laying out its trials' jobs over its workers."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise

from runner.config.groups import Auto, Halving, Sweep, Tpe
from runner.sweeps.confirm import most_further_trials
from runner.sweeps.workers import needs_own_process
from runner.training.duration import RunDuration

# A job does these however few its steps are. Only the winner is merged, after all trials.
_OF_EACH_JOB = ("loading", "compiling")
_OF_FIRST_JOB = ("reference",)
_OF_LAST_JOB = ("scoring",)
_OF_WINNER = "merging"


@dataclass(frozen=True)
class _Job:
    """The part of a trial from one share of its steps to another."""

    trial: RunDuration
    start: float = 0
    end: float = 1

    def parts(self, is_worker_ready: bool = True) -> dict[str, float]:
        shares: dict[str, float] = dict.fromkeys(_OF_EACH_JOB, 1) | {_OF_WINNER: 0}
        if self.trial.plan.recipe.objective.reads == "pairs":  # GRPO's reference runs in each step.
            shares |= dict.fromkeys(_OF_FIRST_JOB, 0 if self.start else 1)
        shares |= dict.fromkeys(_OF_LAST_JOB, 1 if self.end == 1 else 0)
        # At best, a worker still has the libraries, the base and the kernels from its last job.
        reuses = self.trial.pace.is_fast and not needs_own_process(self.trial.plan.recipe)
        if reuses and is_worker_ready:
            shares |= dict.fromkeys(_OF_EACH_JOB, 0)
        return {
            name: seconds * shares.get(name, self.end - self.start)
            for name, seconds in self.trial.parts.items()
        }

    @property
    def seconds(self) -> float:
        return sum(self.parts().values())


Round = list[_Job]
"""Jobs that are launched together. The next round starts when all of them have ended."""


def _halving_rounds(
    seeds: list[list[RunDuration]], settings: Halving, adds_finalist: bool
) -> Iterator[Round]:
    """Yields a round for each rung, in which the first of the settings in `seeds` survive."""
    active = seeds
    for start, end in pairwise([0, *sorted(settings.rungs), 1]):
        jobs = [_Job(trial, start, end) for trial in chain(*active)]
        if end == 1 and adds_finalist and len(active) < len(seeds):
            jobs += [_Job(trial, min(settings.rungs, default=0)) for trial in seeds[len(active)]]
        yield jobs
        active = active[: math.ceil(len(active) / settings.reduction)]


def _tpe_rounds(trial: RunDuration, settings: Tpe, workers: int) -> Iterator[Round]:
    """At the fast pace, each batch after the first is pruned at once. At the slow one, none is."""
    for done in range(0, settings.trials, workers):
        stretches = list(pairwise([0, *sorted(settings.rungs), 1]))
        if done and trial.pace.is_fast:
            stretches = stretches[:1]
        for start, end in stretches:
            yield [_Job(trial, start, end)] * min(workers, settings.trials - done)


def _auto_rounds(seeds: list[list[RunDuration]], settings: Auto) -> Iterator[Round]:
    """The search finishes at least one run of each setting, and at most uses up its budget."""
    for trials in seeds:
        yield [_Job(trial) for trial in trials]
        if not trials[0].pace.is_fast:
            # The rest of the budget is taken to go into probes of a quarter of a run, one by one.
            for _ in range(math.ceil(4 * (settings.budget - 1))):
                yield [_Job(trial, 0.75) for trial in trials]


def _rounds(
    seeds: list[list[RunDuration]], settings: Sweep, sweeps_rate: bool, workers: int
) -> Iterator[Round]:
    is_fast = seeds[0][0].pace.is_fast
    # The quickest settings turn out the best at the fast pace, and the slowest at the slow one.
    seeds = sorted(seeds, key=lambda trials: _Job(trials[0]).seconds, reverse=not is_fast)
    leader = seeds[0][0]
    if isinstance(settings, Halving):
        adds_finalist = settings.try_higher_rate and sweeps_rate and not is_fast
        yield from _halving_rounds(seeds, settings, adds_finalist)
    elif isinstance(settings, Tpe):
        yield from _tpe_rounds(leader, settings, workers)
    elif isinstance(settings, Auto):
        yield from _auto_rounds(seeds, settings)
    else:
        yield [_Job(trial) for trial in chain(*seeds)]
    further = most_further_trials(
        settings, None if isinstance(settings, Auto | Tpe) else len(seeds)
    )
    if further and settings.kind != "grid" and not is_fast:  # Paused finalists are finished too.
        further += (further // settings.confirm - 1) * len(seeds[0])
    if further:
        yield [_Job(leader)] * further


def sweep_parts(
    seeds: list[list[RunDuration]], settings: Sweep, sweeps_rate: bool, workers: int
) -> dict[str, float]:
    """Returns the seconds of each part of a sweep, along the worker that ends each round last.

    `seeds` groups the trials that differ only in their seed. As in a real sweep, the longest job
    that is left goes to the first worker that is free.
    """
    total: defaultdict[str, float] = defaultdict(float)
    ready = 0
    for jobs in _rounds(seeds, settings, sweeps_rate, workers):
        loads = [0.0] * min(workers, len(jobs))
        done: list[list[tuple[str, float]]] = [[] for _ in loads]
        for job in sorted(jobs, key=lambda job: job.seconds, reverse=True):
            slot = loads.index(min(loads))
            parts = job.parts(is_worker_ready=slot < ready)
            loads[slot] += sum(parts.values())
            done[slot] += parts.items()
            ready = max(ready, slot + 1)
        for name, seconds in done[loads.index(max(loads))]:
            total[name] += seconds
    total[_OF_WINNER] = seeds[0][0].parts.get(_OF_WINNER, 0)
    return {name: seconds for name, seconds in total.items() if seconds}
