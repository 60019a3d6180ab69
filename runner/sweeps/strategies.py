"""Which trials train how far: all of them, the best of each rung, or what Optuna proposes."""

import math
from collections.abc import Iterable
from itertools import chain
from statistics import fmean
from typing import Any

from runner.config.groups import Halving, Tpe
from runner.runs.request import pause_step
from runner.scoring.metrics import metric_named
from runner.sweeps.ranking import choose_metric
from runner.sweeps.space import RATE, Axis, Point
from runner.sweeps.trials import Entry, Trials
from runner.system.console import count, log


def scores_at(
    trials: Trials, entries: list[Entry], share: float | None, name: str
) -> dict[Entry, float]:
    """Lower is better. A trial that an earlier command took past the rung unscored is left out."""
    scored = [entry.as_trial() for entry in trials.distinct if entry.launched and not entry.error]
    metric = (
        choose_metric(scored, name)
        if name == "auto"
        else metric_named(name, trials.space.first.recipe.scorers)
    )
    scores = {}
    for entry in entries:
        trial = entry.as_trial()
        step = pause_step(trial.summary.planned_steps or 0, share)
        at_rung = [row for row in trial.metrics if row["step"] == step and metric.name in row]
        if at_rung:
            scores[entry] = metric.cost(at_rung[0][metric.name])
        elif (step is None or trial.summary.steps < step) and metric.name in trial.summary.scores:
            scores[entry] = metric.cost(trial.summary.scores[metric.name])
    return scores


def _healthy(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.error]


def by_setting(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Seeds of one setting stay together, and count by their mean."""
    groups: dict[Point, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.setting("seed"), []).append(entry)
    return list(groups.values())


def _met_rung(entries: list[Entry], share: float) -> float:
    """The share to pause at: this rung, or just past it if earlier commands paused trials there."""
    shares = [share]
    name = entries[0].recipe.objective.scores[0] if entries else ""
    for run in (entry.run for entry in entries if entry.run and entry.run.exists):
        if (summary := run.summary).status == "paused" and (planned := summary.planned_steps):
            rung = pause_step(planned, share) or 0
            scored = [row["step"] for row in run.metrics if name in row]
            step = min((each for each in scored if each >= rung), default=0)
            if rung < step < 2 * rung:
                shares.append(step / planned)
    return max(shares)


def _at_next_higher_rate(leader: Entry, entries: list[Entry]) -> list[Entry]:
    """The leader's settings at that rate, with all their seeds."""
    rates = {
        entry: entry.recipe.train.learning_rate
        for entry in entries
        if entry.setting("seed", RATE) == leader.setting("seed", RATE)
    }
    higher = min((rate for rate in rates.values() if rate > rates[leader]), default=None)
    return [entry for entry, rate in rates.items() if rate == higher]


def halving(trials: Trials, settings: Halving) -> None:
    going, leader = trials.distinct, None
    for rung in sorted(settings.rungs):
        share = rung if trials.request.fresh else _met_rung(going, rung)
        trials.advance(going, share)
        going = _healthy(going)
        # Early on, many trials have the same share of hits. Their losses then decide.
        scores, losses = (
            scores_at(trials, going, share, name) for name in (settings.metric, "auto")
        )
        ranked = sorted(
            by_setting(scores),
            key=lambda group: [
                fmean(by.get(each, math.inf) for each in group) for by in (scores, losses)
            ],
        )
        leader = ranked[0][0] if ranked else leader
        stopped = list(chain(*ranked[math.ceil(len(ranked) / settings.reduction) :]))
        going = [entry for entry in going if entry not in stopped]
        log.info(f"At {share:.0%} of the schedule, {count(len(going), 'trial')} left.")
    # A high rate's loss is noisy until the schedule lowers it, later than any affordable rung.
    if leader and settings.try_higher_rate:
        for twin in _healthy(_at_next_higher_rate(leader, trials.distinct)):
            if twin not in going:
                log.info(f"Also finishing {twin.label}, as high rates look bad early.")
                going.insert(0, twin)
    trials.advance(going, None)


def _suggest(proposal: Any, axis: Axis) -> str:
    if interval := axis.interval:
        low, high, logarithmic = interval.start or 0, interval.end or 0, "log" in interval.tags
        if isinstance(low, int) and isinstance(high, int):
            return f"{axis.key}={proposal.suggest_int(axis.key, low, high, log=logarithmic)}"
        value = proposal.suggest_float(axis.key, low, high, log=logarithmic)
        return f"{axis.key}={min(max(float(f'{value:.3g}'), low), high)}"
    return f"{axis.key}={proposal.suggest_categorical(axis.key, axis.values)}"


def tpe(trials: Trials, settings: Tpe, at_a_time: int) -> None:
    """The search is seeded and runs are reused, so replaying it continues an interrupted sweep."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warm_up = min(10, max(2, settings.trials // 3))
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=settings.seed, n_startup_trials=warm_up),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=min(warm_up, 3)),
    )
    states = optuna.trial.TrialState
    while (left := settings.trials - len(study.trials)) > 0:
        proposals = [study.ask() for _ in range(min(left, at_a_time))]
        points = [tuple(_suggest(each, axis) for axis in trials.space.axes) for each in proposals]
        going = dict(zip(proposals, trials.enter(trials.prepare(points)), strict=True))
        for rung, share in enumerate([*sorted(settings.rungs), None]):
            trials.advance(list(going.values()), share)
            scores = scores_at(trials, _healthy(list(going.values())), share, settings.metric)
            for proposal, entry in list(going.items()):
                if entry.error:
                    study.tell(proposal, state=states.FAIL)
                elif share is None:
                    study.tell(proposal, scores[entry])
                else:
                    if entry in scores:
                        proposal.report(scores[entry], rung)
                    if not proposal.should_prune():
                        continue
                    study.tell(proposal, state=states.PRUNED)
                del going[proposal]
