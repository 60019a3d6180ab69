"""Which trial is best, and how far that answer can be trusted."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runner.console import count
from runner.errors import UserError
from runner.evaluation.metrics import BITS_PER_BYTE, LOSS, METRICS, Metric
from runner.sweeps import wording
from runner.sweeps.comparison import (
    Group,
    Trial,
    apart_from_seed,
    differing_keys,
    is_number,
    telling_keys,
)

_FEW_EXAMPLES = 10
STATUS_ORDER = ("finished", "paused", "running", "interrupted", "failed")


@dataclass
class Ranking:
    metric: Metric
    groups: list[Group]
    """Best first."""
    refusal: str | None
    """Why there is no winner."""
    swept: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group.trials]

    @property
    def winner(self) -> Trial | None:
        return None if self.refusal else self.groups[0].best

    @cached_property
    def differing(self) -> list[str]:
        return differing_keys(self.trials)

    @cached_property
    def label_keys(self) -> list[str]:
        """The fewest keys that tell the trials apart, as swapping a group changes many."""
        keys = [key for key in self.differing if key != "seed"]
        others = sorted(keys, key=lambda key: not key.endswith(".kind"))
        typed = [key for key in self.swept if key in keys]
        return list(dict.fromkeys(typed + telling_keys(self.trials, typed + others)))

    def label(self, trial: Trial) -> str:
        return wording.label(trial, self.label_keys)

    @property
    def verdict(self) -> str:
        if self.refusal:
            return f"No winner. {self.refusal}"
        group = self.groups[0]
        best, seeds = group.best, len(group.trials)
        opening = "Best: " if len(self.groups) > 1 else ""
        text = f"{opening}{self.label(best)} ({best.summary.id}), with "
        text += f"{self.metric.title} {wording.mean_text(group)}"
        if seeds > 1:
            text += f" over {seeds} seeds"
        if is_number(initial := best.summary.initial_scores.get(self.metric.name)):
            text += f", from {wording.score_text(initial)} before training"
        return text + "."


def rank(trials: Sequence[Trial], metric: str = "auto", swept: Sequence[str] = ()) -> Ranking:
    scored = [
        trial for trial in trials if any(trial.score(each) is not None for each in METRICS.values())
    ]
    lineages = [trial.summary.lineage for trial in scored if trial.summary.lineage]
    many_tokenizers = len({lineage.tokenizer_hash for lineage in lineages}) > 1
    chosen = _choose_metric(metric, many_tokenizers)

    obstacle = None
    if len({lineage.held_out_hash for lineage in lineages}) > 1:
        obstacle = (
            "The runs were scored on different held-out data, so their scores cannot be compared. "
            "Give them the same data.eval and data.loss_on."
        )
    elif many_tokenizers and chosen is LOSS:
        obstacle = (
            "The runs use different tokenizers, so their losses per token cannot be compared. "
            f"Rank them by {BITS_PER_BYTE.name}."
        )
    groups = _ordered_groups(trials, chosen, by_score=obstacle is None)
    ranking = Ranking(chosen, groups, obstacle or _nothing_to_rank(groups, chosen), swept)
    if many_tokenizers and chosen is BITS_PER_BYTE and not obstacle:
        ranking.notes.append("The tokenizers differ, so the scores are bits per byte.")
    if not ranking.refusal:
        ranking.notes += [*_edge_notes(ranking), *_noise_notes(ranking), *_gap_notes(ranking)]
    return ranking


def _choose_metric(metric: str, many_tokenizers: bool) -> Metric:
    if metric == "auto":
        return BITS_PER_BYTE if many_tokenizers else LOSS
    if metric not in METRICS:
        raise UserError(f"Cannot rank by {metric}; choose auto, {' or '.join(METRICS)}.")
    return METRICS[metric]


def _progress(trial: Trial) -> tuple[int, int]:
    """Sorts finished trials first, then paused ones from the furthest back."""
    summary = trial.summary
    return STATUS_ORDER.index(summary.status), -summary.steps if summary.status == "paused" else 0


def _ordered_groups(trials: Sequence[Trial], metric: Metric, by_score: bool) -> list[Group]:
    members: dict[Any, list[tuple[float, Trial]]] = {}
    repeats: Counter[Any] = Counter()
    groups = []
    for trial in trials:
        if (score := trial.score(metric)) is None:
            groups.append(Group([trial], []))
            continue
        experiment = apart_from_seed(trial), _progress(trial)
        # The same seed twice says nothing about noise, so a repeat starts another group.
        seeded = experiment, trial.settings.get("seed")
        repeats[seeded] += 1
        members.setdefault((experiment, repeats[seeded]), []).append((score, trial))
    for pairs in members.values():
        pairs.sort(key=lambda pair: metric.cost(pair[0]))
        groups.append(Group([trial for _, trial in pairs], [score for score, _ in pairs]))

    arrival = {id(trial): index for index, trial in enumerate(trials)}
    groups.sort(key=lambda group: min(arrival[id(trial)] for trial in group.trials))
    groups.sort(
        key=lambda group: (
            _progress(group.best),
            not group.scores,
            by_score and metric.cost(group.mean),
        )
    )
    if by_score:
        for place, group in enumerate((group for group in groups if group.scores), start=1):
            group.place = place
    return groups


def _nothing_to_rank(groups: list[Group], metric: Metric) -> str | None:
    if not groups or groups[0].status != "finished":
        failed = groups and all(group.status == "failed" for group in groups)
        return "Every run failed." if failed else "No run has finished."
    if groups[0].scores:
        return None
    evaluated = any(group.best.summary.eval_examples for group in groups)
    advice = "" if evaluated else " Set data.eval or data.holdout to get one."
    return f"No finished run has a held-out score ({metric.name}).{advice}"


def _edge_notes(ranking: Ranking) -> Iterator[str]:
    for key in ranking.swept:
        # Failed trials count: a rate that diverged has been tried.
        tried = {value for trial in ranking.trials if is_number(value := trial.settings.get(key))}
        value = ranking.groups[0].best.settings.get(key)
        if key != "seed" and len(tried) >= 3 and value in (min(tried), max(tried)):
            end = "smallest" if value == min(tried) else "largest"
            yield (
                f"The winner lies on the edge of the grid: {key}={wording.value_text(value)} "
                f"is the {end} value tried."
            )


def _noise_notes(ranking: Ranking) -> Iterator[str]:
    # A paused trial is no runner-up: it was scored at an earlier step.
    pair = [group for group in ranking.groups[:2] if group.status == "finished" and group.scores]
    variances = [group.spread**2 for group in pair if group.spread is not None]
    if len(pair) < 2 or not variances:
        return
    # Two standard errors of the difference between the means.
    noise = 2 * math.sqrt(statistics.fmean(variances) * sum(1 / len(each.scores) for each in pair))
    if (lead := abs(pair[1].mean - pair[0].mean)) <= noise:
        yield (
            f"The winner is within the seeds' noise of the runner-up, "
            f"{ranking.label(pair[1].best)}: it leads by {lead:.4f}, and the noise is {noise:.4f}."
        )


def _gap_notes(ranking: Ranking) -> Iterator[str]:
    """What the winner's score leaves out."""
    top = ranking.groups[0]
    experiment = apart_from_seed(top.best)
    if left_out := sum(
        apart_from_seed(trial) == experiment and group.status != "finished"
        for group in ranking.groups
        for trial in group.trials
    ):
        yield f"The winner's score leaves out {count(left_out, 'seed')} that did not finish."
    if 0 < (rows := top.best.summary.eval_examples or 0) < _FEW_EXAMPLES:
        yield f"The scores rest on only {count(rows, 'held-out example')}; data.eval can give more."
    if unscored := sum(group.status == "finished" and not group.scores for group in ranking.groups):
        yield f"Not ranked, for want of a held-out score: {count(unscored, 'finished run')}."
