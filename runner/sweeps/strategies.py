"""Successive halving and TPE, which pause trials at set steps (rungs) and stop the weak ones."""

import math
from collections.abc import Iterable
from itertools import chain
from statistics import fmean
from typing import Any

from runner.config.groups import Halving, Tpe
from runner.config.schema import Recipe
from runner.data.scan import scan_data
from runner.errors import UserError
from runner.runs.request import pause_step
from runner.scoring.comparison import Measurement, Obstacle, obstacle_among
from runner.scoring.metrics import ACCURACY, LOSS, Metric, metric_named
from runner.scoring.sets import held_out_sets
from runner.sweeps.comparability import (
    default_metric,
    explain,
    obstacle_to_ranking,
    why_not_ranked,
)
from runner.sweeps.space import RATE, Axis, Point
from runner.sweeps.trials import Entry, Trials
from runner.system.console import count, log


def _planned_measurement(recipe: Recipe, metric: Metric) -> Measurement:
    """Returns the held-out set, objective and `data.loss_on` that a trial will be scored under."""
    if metric.held_out_set:
        sets = {held_out.name: held_out for held_out in held_out_sets(recipe)}
        scan = sets[metric.held_out_set].scan
        digest: str | None = sets[metric.held_out_set].digest
    else:
        scan = scan_data(recipe)
        digest = scan.held_out_hash
    return Measurement(
        set_digest=digest,
        has_pairs=scan.kind == "pairs",
        objective=recipe.objective.model_dump(),
        definition=metric_named(metric.name, recipe.scorers).definition,
        loss_on=recipe.data.loss_on if scan.has_conversations else None,
    )


def require_comparable_recipes(entries: list[Entry]) -> None:
    """Refuses, before any training, trials whose recipes show that they cannot be compared.

    A difference that shows only after tokenizing, as from `data.max_length`, is found later, when
    the trials first pause to be compared.
    """
    first = entries[0].recipe
    if first.sweep.metric == "auto":
        metric = default_metric([entry.as_trial() for entry in entries])
    else:
        metric = metric_named(first.sweep.metric, first.scorers)
    planned = [_planned_measurement(entry.recipe, metric) for entry in entries]
    obstacle = obstacle_among(metric, planned)
    all_hold_out_rows = all(scan_data(entry.recipe).held_out_hash for entry in entries)
    if obstacle is Obstacle.OTHER_ROWS or not all_hold_out_rows:
        raise UserError(
            f"sweep={first.sweep.kind} compares trials, so they need the same held-out data. "
            "Set data.eval."
        )
    if obstacle:
        alternatives = [ACCURACY.name] if metric is LOSS and planned[0].has_pairs else []
        reason = explain(obstacle, metric, alternatives)
        raise UserError(f"sweep={first.sweep.kind} compares trials as they train. {reason}")


def _require_comparable_scores(trials: Trials, entries: list[Entry]) -> None:
    """Raises `UserError` if the trials' scores so far in `sweep.metric` cannot be compared."""
    settings = trials.space.first.recipe.sweep
    metric = _metric_for(trials, settings.metric)
    if reason := why_not_ranked([entry.as_trial() for entry in entries], metric):
        raise UserError(
            f"sweep={settings.kind} compares trials as they train. {reason} "
            "The trials are kept, and a sweep by another metric continues them."
        )


def _without_failed(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.error]


def _launched(trials: Trials) -> list[Entry]:
    """Returns the trials that this command has launched and that have not failed."""
    return _without_failed(entry for entry in trials.distinct if entry.launched)


def _metric_for(trials: Trials, name: str) -> Metric:
    """Returns the named metric, or for `auto` the one that suits the trials launched so far."""
    if name == "auto":
        return default_metric([entry.as_trial() for entry in _launched(trials)])
    return metric_named(name, trials.space.first.recipe.scorers)


def costs_at(
    trials: Trials, entries: list[Entry], share: float | None, name: str
) -> dict[Entry, float]:
    """Returns each trial's score in metric `name` at a share of its steps, with lower as better.

    A score in which higher is better is negated, and a `share` of None means the end. A trial that
    a previous command trained past that step without scoring it there is left out.
    """
    metric = _metric_for(trials, name)
    costs = {}
    for entry in entries:
        trial = entry.as_trial()
        step = pause_step(trial.summary.planned_steps or 0, share)
        at_rung = [row for row in trial.metrics if row["step"] == step and metric.name in row]
        if at_rung:
            costs[entry] = metric.cost(at_rung[0][metric.name])
        elif (step is None or trial.summary.steps < step) and metric.name in trial.summary.scores:
            costs[entry] = metric.cost(trial.summary.scores[metric.name])
    return costs


def by_setting(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Groups the trials that differ only in their seed."""
    groups: dict[Point, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(entry.point_without("seed"), []).append(entry)
    return list(groups.values())


def _share_to_pause_at(entries: list[Entry], rung: float) -> float:
    """Returns the share of their training steps at which to pause and compare the trials.

    That is the planned share, `rung`, unless a previous command paused a trial later, but less than
    twice as far. All trials then pause there, so that the stored one can compete.
    """
    shares = [rung]
    for entry in entries:
        if not (entry.run and entry.run.exists):
            continue
        summary = entry.run.summary
        if summary.status != "paused" or not summary.planned_steps:
            continue
        rung_step = pause_step(summary.planned_steps, rung) or 0
        name = entries[0].recipe.objective.scores[0]
        scored_steps = [row["step"] for row in entry.run.metrics if name in row]
        next_scored = min((step for step in scored_steps if step >= rung_step), default=0)
        if rung_step < next_scored < 2 * rung_step:
            shares.append(next_scored / summary.planned_steps)
    return max(shares)


def _rank_at_rung(
    trials: Trials, entries: list[Entry], share: float, name: str
) -> list[list[Entry]]:
    """Returns the trials that have a score at this share of their steps, best first.

    Trials that differ only in their seed form one inner list, and are ranked by their mean.
    """
    _require_comparable_scores(trials, entries)
    costs = costs_at(trials, entries, share, name)
    # Early on, many trials have the same accuracy. The loss then decides, if it can be compared.
    tie_breaks = {}
    if name != "auto":
        results = [entry.as_trial() for entry in entries]
        if not obstacle_to_ranking(results, _metric_for(trials, "auto")):
            tie_breaks = costs_at(trials, entries, share, "auto")

    def mean_costs(seeds: list[Entry]) -> tuple[float, float]:
        cost = fmean(costs[entry] for entry in seeds)
        return cost, fmean(tie_breaks.get(entry, math.inf) for entry in seeds)

    return sorted(by_setting(costs), key=mean_costs)


def _at_next_higher_rate(leader: Entry, entries: list[Entry]) -> list[Entry]:
    """Returns the trials of any seed that match `leader` but have the next learning rate up."""
    rates = {
        entry: entry.recipe.train.learning_rate
        for entry in entries
        if entry.point_without("seed", RATE) == leader.point_without("seed", RATE)
    }
    higher = min((rate for rate in rates.values() if rate > rates[leader]), default=None)
    return [entry for entry, rate in rates.items() if rate == higher]


def halving(trials: Trials, settings: Halving) -> None:
    """Runs successive halving: at each share of the steps in `sweep.rungs`, only the best go on."""
    active = trials.distinct
    leader = None
    for rung in sorted(settings.rungs):
        share = rung if trials.request.fresh else _share_to_pause_at(active, rung)
        trials.advance(active, share)
        active = _without_failed(active)
        ranked = _rank_at_rung(trials, active, share, settings.metric)
        if ranked:
            leader = ranked[0][0]
        survivors = math.ceil(len(ranked) / settings.reduction)
        stopped = set(chain(*ranked[survivors:]))
        active = [entry for entry in active if entry not in stopped]
        log.info(f"At {share:.0%} of the schedule, {count(len(active), 'trial')} left.")
    # A high rate's loss is noisy until the schedule lowers it, later than any affordable rung.
    if leader and settings.try_higher_rate:
        for entry in _without_failed(_at_next_higher_rate(leader, trials.distinct)):
            if entry not in active:
                log.info(f"Also finishing {entry.label}, as high rates look bad early.")
                active.insert(0, entry)
    trials.advance(active, None)


def _suggest(proposal: Any, axis: Axis) -> str:
    """Returns the `key=value` override that an Optuna trial proposes for one swept key."""
    interval = axis.interval
    if not interval:
        return f"{axis.key}={proposal.suggest_categorical(axis.key, axis.values)}"
    low, high = interval.start or 0, interval.end or 0
    logarithmic = "log" in interval.tags
    if isinstance(low, int) and isinstance(high, int):
        return f"{axis.key}={proposal.suggest_int(axis.key, low, high, log=logarithmic)}"
    value = proposal.suggest_float(axis.key, low, high, log=logarithmic)
    rounded = float(f"{value:.3g}")
    return f"{axis.key}={min(max(rounded, low), high)}"


def tpe(trials: Trials, settings: Tpe, at_a_time: int) -> None:
    """Trains the trials that Optuna's TPE sampler proposes, and prunes those worse than the median.

    Trials are compared at each share of their steps in `sweep.rungs`. The search is seeded and
    stored runs are reused, so repeating it continues an interrupted sweep.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warm_up = min(10, max(2, settings.trials // 3))
    study = optuna.create_study(
        sampler=optuna.samplers.TPESampler(seed=settings.seed, n_startup_trials=warm_up),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=min(warm_up, 3)),
    )
    states = optuna.trial.TrialState
    while len(study.trials) < settings.trials:
        batch_size = min(settings.trials - len(study.trials), at_a_time)
        proposals = [study.ask() for _ in range(batch_size)]
        axes = trials.space.axes
        points = [tuple(_suggest(proposal, axis) for axis in axes) for proposal in proposals]
        active = dict(zip(proposals, trials.register(trials.prepare(points)), strict=True))
        for rung, share in enumerate([*sorted(settings.rungs), None]):
            trials.advance(list(active.values()), share)
            entries = _without_failed(active.values())
            # The first trial stands for all earlier batches, which were compared with it.
            _require_comparable_scores(trials, [*_launched(trials)[:1], *entries])
            costs = costs_at(trials, entries, share, settings.metric)
            for proposal, entry in list(active.items()):
                if entry.error:
                    study.tell(proposal, state=states.FAIL)
                elif share is None:
                    study.tell(proposal, costs[entry])
                else:
                    if entry in costs:
                        proposal.report(costs[entry], rung)
                    if not proposal.should_prune():
                        continue
                    study.tell(proposal, state=states.PRUNED)
                del active[proposal]
