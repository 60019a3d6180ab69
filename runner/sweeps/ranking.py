"""Which trial is best, and how far that answer can be trusted."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runner.config.objective_settings import scores_that_differ
from runner.config.scores import REWARD, name_of
from runner.errors import UserError
from runner.runs.summary import Lineage
from runner.scoring.intervals import SIGNIFICANT, p_value
from runner.scoring.metrics import (
    ACCURACY,
    BITS_PER_BYTE,
    LOSS,
    LOSS_METRICS,
    Metric,
    interval_text,
    metric_named,
)
from runner.sweeps import formatting
from runner.sweeps.trial_results import (
    Group,
    Trial,
    apart_from_seed,
    differing_keys,
    is_number,
    telling_keys,
)
from runner.system.console import count

_FEW_EXAMPLES, _MOST_NAMED = 10, 8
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
        return formatting.label(trial, self.label_keys)

    @cached_property
    def rivals(self) -> list[Group]:
        """The other finished groups. A paused trial was scored at an earlier step."""
        others = [] if self.refusal else self.groups[1:]
        return [group for group in others if group.status == "finished" and group.scores]

    def _rows(self, group: Group) -> list[Any]:
        rows = [trial.row_scores.rows.get(self.metric.name) for trial in group.trials]
        return rows if all(rows) else []

    @cached_property
    def ties(self) -> list[tuple[Group, bool | None]]:
        """For each rival, whether it cannot be told from the winner; None where that is unknown.

        To be told apart, their gap has to stand out from both the rows' and the seeds' noise.
        """
        found: list[tuple[Group, bool | None]] = []
        for group in self.rivals:
            top, rows = self.groups[0], self._rows(group)
            if abs(group.mean - top.mean) <= _seed_noise(top, group):
                found.append((group, True))
            elif rows and (own := self._rows(top)) and len(own[0]) == len(rows[0]):
                found.append((group, p_value(self.metric, own, rows) >= SIGNIFICANT))
            else:
                found.append((group, None))
        return found

    def is_tied(self, trial: Trial) -> bool | None:
        """Whether it cannot be told from the winner, as the winner and its other seeds cannot."""
        known = [(self.groups[0], True), *self.ties] if self.winner else []
        return next((tied for group, tied in known if any(trial is t for t in group.trials)), None)

    @property
    def verdict(self) -> str:
        if self.refusal:
            return f"No winner. {self.refusal}"
        group = self.groups[0]
        best, seeds = group.best, len(group.trials)
        opening = "Best: " if len(self.groups) > 1 else ""
        text = f"{opening}{self.label(best)} ({best.summary.id}), with "
        text += f"{self.metric.title} {formatting.mean_text(group)}"
        if seeds > 1:
            text += f" over {seeds} seeds"
        elif interval := best.summary.intervals.get(self.metric.name):
            text += f" (95%: {interval_text(interval)})"
        if is_number(initial := best.summary.initial_scores.get(self.metric.name)):
            text += f", from {formatting.score_text(initial)} before training"
        if tied := [self.label(group.best) for group, is_tied in self.ties if is_tied]:
            more = f"; and {len(tied) - _MOST_NAMED} more" * (len(tied) > _MOST_NAMED)
            text += f". It cannot be told apart from {'; '.join(tied[:_MOST_NAMED])}{more}"
        elif self.ties and all(is_tied is False for _, is_tied in self.ties):
            text += ". Row by row, it is better than every other finished run"
        elif seeds > 1 and len(self.groups) == 1:
            text += ". The runs differ only in their seed, so they cannot be told apart"
        return text + "."


def _lineages(trials: Sequence[Trial]) -> list[Lineage]:
    scored = [each.summary for each in trials if each.summary.status in ("finished", "paused")]
    return [summary.lineage for summary in scored if summary.lineage and summary.scores]


def _has_many_tokenizers(trials: Sequence[Trial]) -> bool:
    return len({lineage.tokenizer_hash for lineage in _lineages(trials)}) > 1


def _scored_on(trials: Sequence[Trial], metric: Metric) -> set[Any]:
    """One value for each set of rows, or for a loss of tokens, that the trials were scored on."""
    if metric.name in LOSS_METRICS:
        return {lineage.held_out_hash for lineage in _lineages(trials)}
    name, is_loss = metric.name.rpartition("/")[0], metric.kind in LOSS_METRICS
    return {
        (trial.row_scores.sets[name], is_loss and trial.settings.get("data.loss_on"))
        for trial in trials
        if name in trial.row_scores.sets
    }


def _objectives(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    own = (
        [(k, x) for k, x in each.settings.items() if k.startswith("objective.")] for each in trials
    )
    return [{key.removeprefix("objective."): x for key, x in each} for each in own if each]


def _usual_metric(trials: Sequence[Trial]) -> Metric:
    objectives, many_tokenizers = _objectives(trials), _has_many_tokenizers(trials)
    kinds = {each["kind"] for each in objectives}
    if kinds == {"grpo"}:
        return metric_named(REWARD)
    on_pairs = kinds and not kinds & {"sft", "grpo"}
    if on_pairs and (many_tokenizers or scores_that_differ(objectives)):
        return ACCURACY
    return BITS_PER_BYTE if many_tokenizers else LOSS


def choose_metric(trials: Sequence[Trial], name: str) -> Metric:
    if name == "auto":
        return _usual_metric(trials)
    keys = ("objective.rewards", "metrics")
    entries = [entry for trial in trials for key in keys for entry in trial.settings.get(key) or []]
    known = dict.fromkeys(
        [*LOSS_METRICS, *map(name_of, entries), *(n for t in trials for n in t.summary.scores)]
    )
    if name not in known and name.rpartition("/")[2] not in known:
        raise UserError(f"Cannot rank by {name}; choose auto, {' or '.join(known)}.")
    return metric_named(name, entries)


def rank(trials: Sequence[Trial], metric: str = "auto", swept: Sequence[str] = ()) -> Ranking:
    chosen, many_tokenizers = choose_metric(trials, metric), _has_many_tokenizers(trials)
    obstacle = None
    if len(_scored_on(trials, chosen)) > 1:
        obstacle = (
            "The runs were scored on different held-out data, so their scores cannot be compared. "
            "Give them the same data.eval and data.loss_on."
        )
    elif many_tokenizers and chosen.kind == LOSS.name:
        obstacle = (
            "The runs use different tokenizers, so their losses per token cannot be compared. "
            f"Rank them by {BITS_PER_BYTE.name}."
        )
    elif chosen.name in scores_that_differ(_objectives(trials)):
        obstacle = (
            f"The runs' objectives give {chosen.name} different meanings. Rank them by a metric"
            + f", or by {ACCURACY.name}" * (chosen is LOSS)
            + "."
        )
    groups = _ordered_groups(trials, chosen, by_score=obstacle is None)
    ranking = Ranking(chosen, groups, obstacle or _nothing_to_rank(groups, chosen), swept)
    if many_tokenizers and chosen is BITS_PER_BYTE and not obstacle:
        ranking.notes.append("The tokenizers differ, so the scores are bits per byte.")
    if not ranking.refusal:
        ranking.notes += [*_edge_notes(ranking), *_noise_notes(ranking), *_gap_notes(ranking)]
    return ranking


def _progress(trial: Trial) -> tuple[int, int]:
    """Sorts finished trials first, then paused ones from the furthest back."""
    summary = trial.summary
    return STATUS_ORDER.index(summary.status), -summary.steps if summary.status == "paused" else 0


def _ordered_groups(trials: Sequence[Trial], metric: Metric, by_score: bool) -> list[Group]:
    members: dict[Any, list[Trial]] = {}
    repeats: Counter[Any] = Counter()
    for trial in trials:
        experiment = apart_from_seed(trial), _progress(trial)
        # The same seed twice says nothing about noise, so a repeat starts another group.
        repeats[seeded := (experiment, trial.settings.get("seed"))] += 1
        key = id(trial) if trial.score(metric) is None else (experiment, repeats[seeded])
        members.setdefault(key, []).append(trial)
    groups = []
    for seeds in members.values():
        seeds.sort(key=lambda trial: metric.cost(trial.score(metric) or 0))
        groups.append(Group(seeds, [x for each in seeds if (x := each.score(metric)) is not None]))
    groups.sort(
        key=lambda group: (
            _progress(group.best),
            not group.scores,
            by_score and metric.cost(group.mean),
            by_score and _mean_loss(group),  # Shares of hits are often equal.
        )
    )
    if by_score:
        for place, group in enumerate((group for group in groups if group.scores), start=1):
            group.place = place
    return groups


def _mean_loss(group: Group) -> float:
    return statistics.fmean(each.summary.scores.get(LOSS.name, math.inf) for each in group.trials)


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
                f"The winner lies on the edge of the grid: {key}={formatting.value_text(value)} "
                f"is the {end} value tried."
            )


def _seed_noise(*pair: Group) -> float:
    """Two standard errors of the gap between the means, or 0 if neither has several seeds."""
    variances = [group.spread**2 for group in pair if group.spread is not None] or [0]
    return 2 * math.sqrt(statistics.fmean(variances) * sum(1 / len(each.scores) for each in pair))


def _noise_notes(ranking: Ranking) -> Iterator[str]:
    top = ranking.groups[0]
    for second in ranking.rivals[:1]:
        if (noise := _seed_noise(top, second)) and (lead := abs(second.mean - top.mean)) <= noise:
            yield (
                f"The winner is within the seeds' noise of the runner-up, "
                f"{ranking.label(second.best)}: it leads by {lead:.4f}, and the noise is "
                f"{noise:.4f}."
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
    if unknown := sum(
        tied is None and bool(group.best.summary.path) for group, tied in ranking.ties
    ):
        yield (
            f"{count(unknown, 'run')} could not be compared with the winner row by row, for want "
            "of stored scores for each row. `eval RUN RUN` compares any runs."
        )
    task = [
        name for name in top.best.summary.scores if name not in LOSS_METRICS and "/" not in name
    ]
    if task and ranking.rivals and ranking.metric.name in LOSS_METRICS:
        yield f"The ranking is by loss. sweep.metric={task[0]} or report --metric changes that."
    if unscored := sum(group.status == "finished" and not group.scores for group in ranking.groups):
        yield f"Not ranked, for want of a held-out score: {count(unscored, 'finished run')}."
