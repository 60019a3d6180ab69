"""Groups the trials that differ only in their seed, and sorts the groups by progress and score."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from runner.scoring.metrics import LOSS, Metric
from runner.sweeps.comparability import obstacle_to_ranking
from runner.sweeps.trial_results import Group, Trial, apart_from_seed

STATUS_ORDER = ("finished", "paused", "running", "interrupted", "failed")


def progress(trial: Trial) -> tuple[int, int]:
    """Returns a sort key that puts finished trials first, then paused ones with the most steps."""
    summary = trial.summary
    return STATUS_ORDER.index(summary.status), -summary.steps if summary.status == "paused" else 0


def group_seeds(trials: Sequence[Trial], metric: Metric) -> list[Group]:
    """Groups the trials that differ only in their seed. A trial without a score stays alone."""
    members: dict[Any, list[Trial]] = {}
    repeats: Counter[Any] = Counter()
    for trial in trials:
        setting = apart_from_seed(trial), trial.experiment, progress(trial)
        # The same seed twice says nothing about noise, so a repeat starts another group.
        with_seed = setting, trial.settings.get("seed")
        repeats[with_seed] += 1
        key = id(trial) if trial.score(metric) is None else (setting, repeats[with_seed])
        members.setdefault(key, []).append(trial)
    groups = []
    for seeds in members.values():
        seeds.sort(key=lambda trial: metric.cost(trial.score(metric) or 0))
        scores = [trial.score(metric) for trial in seeds]
        groups.append(Group(seeds, [score for score in scores if score is not None]))
    return groups


def assign_places(groups: list[Group], metric: Metric) -> None:
    """Sorts the groups of seeds by how far they trained, then by score, and sets their `place`.

    The list is sorted in place, and a group without a score gets no place. The finalists of
    `sweep.confirm` stay in front, where one lucky seed of another setting cannot overtake them.
    """
    # Accuracies are often equal. The loss then decides, if it can be compared.
    trials = [trial for group in groups for trial in group.trials]
    loss_breaks_ties = metric is LOSS or not obstacle_to_ranking(trials, LOSS)

    def order(group: Group) -> tuple[Any, ...]:
        tie_break = _mean_loss(group) if loss_breaks_ties else 0
        standing = progress(group.best), not group.scores, not group.is_finalist
        return standing, metric.cost(group.mean), tie_break

    groups.sort(key=order)
    for place, group in enumerate((group for group in groups if group.scores), start=1):
        group.place = place


def _mean_loss(group: Group) -> float:
    return statistics.fmean(trial.summary.scores.get(LOSS.name, math.inf) for trial in group.trials)


def why_nothing_to_rank(groups: list[Group], metric: Metric) -> str | None:
    """Returns why there is no winner if no trial has finished with a score, or else None.

    `groups` must already be sorted, best first.
    """
    if not groups or groups[0].status != "finished":
        all_failed = groups and all(group.status == "failed" for group in groups)
        return "Every run failed." if all_failed else "No run has finished."
    if groups[0].scores:
        return None
    refusal = f"No finished run has a held-out score ({metric.name})."
    if any(group.best.summary.eval_examples for group in groups):
        return refusal
    if all(group.best.settings.get("data.holdout") for group in groups):
        return f"{refusal} data.holdout found no rows to hold out, so set data.eval to get one."
    return f"{refusal} Set data.eval or data.holdout to get one."
