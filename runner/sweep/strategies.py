"""Which trials train how far: all of them, the best of each rung, or what Optuna proposes."""

import math
from statistics import fmean
from typing import Any

from runner.config.groups import Halving, Tpe
from runner.console import count, log
from runner.experiment import pause_step
from runner.report.ranking import rank
from runner.sweep.space import Axis
from runner.sweep.trials import Entry, Trials


def _scores_at(trials: Trials, entries: list[Entry], share: float | None) -> dict[Entry, float]:
    """Trials that passed the rung in another command, unscored there, are left out."""
    scored = [entry.as_trial() for entry in trials.distinct if entry.launched and not entry.error]
    ranking = rank(scored, trials.space.first.recipe.sweep.metric)
    scores = {}
    for entry in entries:
        trial = entry.as_trial()
        step = pause_step(trial.summary.planned_steps or 0, share)
        at_rung = [row for row in trial.metrics if row["step"] == step and ranking.metric in row]
        if at_rung:
            scores[entry] = at_rung[0][ranking.metric]
        elif step is None or trial.summary.steps < step:
            scores[entry] = getattr(trial.summary, ranking.metric)
    return scores


def _healthy(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if not entry.error]


def halving(trials: Trials, settings: Halving) -> None:
    going = trials.distinct
    for share in sorted(settings.rungs):
        trials.advance(going, share)
        going = _healthy(going)
        scores = _scores_at(trials, going, share)
        # Seeds of one setting stay together, and count by their mean.
        groups: dict[tuple[str, ...], list[Entry]] = {}
        for entry in scores:
            setting = tuple(line for line in entry.point if not line.startswith("seed="))
            groups.setdefault(setting, []).append(entry)
        ranked = sorted(groups.values(), key=lambda group: fmean(map(scores.__getitem__, group)))
        stopped = [
            each
            for group in ranked[math.ceil(len(ranked) / settings.reduction) :]
            for each in group
        ]
        going = [entry for entry in going if entry not in stopped]
        log.info(f"At {share:.0%} of the schedule, {count(len(going), 'trial')} left.")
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
        going = dict(zip(proposals, trials.add(points), strict=True))
        for rung, share in enumerate([*sorted(settings.rungs), None]):
            trials.advance(list(going.values()), share)
            scores = _scores_at(trials, _healthy(list(going.values())), share)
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
