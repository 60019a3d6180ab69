"""Ranks trials by a metric, and says how far the winner's lead can be trusted."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runner.config.scores import ScoreName
from runner.scoring.comparison import Comparison, Verdict, compare
from runner.scoring.metrics import BITS_PER_BYTE, LOSS, LOSS_METRICS, Metric, interval_text
from runner.sweeps import formatting
from runner.sweeps.comparability import (
    choose_metric,
    has_many_tokenizers,
    obstacle_to_ranking,
    why_not_ranked,
)
from runner.sweeps.trial_results import (
    Group,
    Trial,
    apart_from_seed,
    differing_keys,
    distinguishing_keys,
    is_number,
)
from runner.system.console import count

_FEW_EXAMPLES = 10
_MOST_TIES_NAMED = 8
STATUS_ORDER = ("finished", "paused", "running", "interrupted", "failed")
_IS_TIED = {Verdict.TIED: True, Verdict.SEED_ONLY: True, Verdict.BETTER: False}


@dataclass
class Ranking:
    """Trials in order of one metric, with a winner or the reason why there is none."""

    metric: Metric
    groups: list[Group]
    """The trials, best first, in groups whose members differ only in their seed."""
    refusal: str | None
    """The message that says why there is no winner, or None if there is one."""
    swept: Sequence[str] = ()
    """The keys that the sweep varied."""
    notes: list[str] = field(default_factory=list)
    """Caveats on the ranking, such as that the winner has the largest learning rate tried."""

    @property
    def trials(self) -> list[Trial]:
        return [trial for group in self.groups for trial in group.trials]

    @property
    def winner(self) -> Trial | None:
        return None if self.refusal else self.groups[0].best

    @cached_property
    def differing(self) -> list[str]:
        """Returns the recipe keys that affect results and differ between the trials."""
        return differing_keys(self.trials)

    @cached_property
    def label_keys(self) -> list[str]:
        """Returns the recipe keys to label trials with: swept ones, and any that tell more apart.

        Not every differing key is used, because swapping a Hydra config group changes many.
        """
        keys = [key for key in self.differing if key != "seed"]
        kinds_first = sorted(keys, key=lambda key: not key.endswith(".kind"))
        swept = [key for key in self.swept if key in keys]
        return list(dict.fromkeys(swept + distinguishing_keys(self.trials, swept + kinds_first)))

    def label(self, trial: Trial) -> str:
        return formatting.label(trial, self.label_keys)

    @cached_property
    def rivals(self) -> list[Group]:
        """Returns the finished, scored configurations other than the winner, each with its seeds.

        Paused trials are left out, because they were scored before the end of training.
        """
        others = [] if self.refusal else self.groups[1:]
        return [group for group in others if group.status == "finished" and group.scores]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """Returns the winner's significance test against each other finished configuration.

        The tests are in the order of `rivals`.
        """
        if not self.rivals:
            return []
        winner = self.groups[0].measurement(self.metric)
        return [
            compare(self.metric, winner, rival.measurement(self.metric)) for rival in self.rivals
        ]

    @cached_property
    def ties(self) -> list[tuple[Group, bool | None]]:
        """Returns each other finished configuration with whether it ties with the winner.

        That is None where it cannot be tested.

        Two configurations tie unless their gap in score exceeds both the sampling noise of the
        held-out rows and the variation between seeds.
        """
        return [
            (rival, _IS_TIED.get(comparison.verdict))
            for rival, comparison in zip(self.rivals, self.comparisons, strict=True)
        ]

    @cached_property
    def _tied_by_trial(self) -> dict[int, bool | None]:
        groups = [(self.groups[0], True), *self.ties] if self.winner else []
        return {id(trial): tied for group, tied in groups for trial in group.trials}

    def is_tied(self, trial: Trial) -> bool | None:
        """Returns whether the trial cannot be told apart from the winner, or None if unknown.

        The winner itself and its other seeds count as tied.
        """
        return self._tied_by_trial.get(id(trial))

    @property
    def verdict(self) -> str:
        """Returns the text that names the winner and its ties, or says why there is no winner."""
        if self.refusal:
            return f"No winner. {self.refusal}"
        return " ".join(filter(None, [self._winner_sentence(), self._ties_sentence()]))

    def _winner_sentence(self) -> str:
        group = self.groups[0]
        summary = group.best.summary
        text = "Best: " if len(self.groups) > 1 else ""
        text += f"{self.label(group.best)} ({summary.id}), with "
        text += f"{self.metric.title} {formatting.mean_text(group)}"
        if len(group.trials) > 1:
            text += f" over {len(group.trials)} seeds"
        elif interval := summary.intervals.get(self.metric.name):
            text += f" (95%: {interval_text(interval)})"
        initial = summary.initial_scores.get(self.metric.name)
        if is_number(initial):
            text += f", from {formatting.score_text(initial)} before training"
        return text + "."

    def _ties_sentence(self) -> str:
        tied = [self.label(group.best) for group, is_tied in self.ties if is_tied]
        if len(tied) > _MOST_TIES_NAMED:
            tied[_MOST_TIES_NAMED:] = [f"and {len(tied) - _MOST_TIES_NAMED} more"]
        if tied:
            return f"It cannot be told apart from {'; '.join(tied)}."
        if self.ties and all(is_tied is False for _, is_tied in self.ties):
            return "Row by row, it is better than every other finished run."
        if len(self.groups) == 1 and len(self.groups[0].trials) > 1:
            return "The runs differ only in their seed, so they cannot be told apart."
        return ""


def rank(trials: Sequence[Trial], metric: str = "auto", swept: Sequence[str] = ()) -> Ranking:
    """Ranks the trials by the named metric. `swept` are the keys that a sweep varied.

    If the scores cannot be compared, there is no winner and trials are ordered by progress only.
    """
    chosen = choose_metric(trials, metric)
    obstacle = why_not_ranked(trials, chosen)
    groups = _group_seeds(trials, chosen)
    if obstacle:
        groups.sort(key=lambda group: (_progress(group.best), not group.scores))
        return Ranking(chosen, groups, obstacle, swept)

    _assign_places(groups, chosen)
    ranking = Ranking(chosen, groups, _why_nothing_to_rank(groups, chosen), swept)
    if chosen is BITS_PER_BYTE and has_many_tokenizers(trials):
        ranking.notes.append("The tokenizers differ, so the scores are bits per byte.")
    if ranking.winner:
        ranking.notes += [*_edge_notes(ranking), *_noise_notes(ranking), *_limit_notes(ranking)]
    return ranking


def _progress(trial: Trial) -> tuple[int, int]:
    """Returns a sort key that puts finished trials first, then paused ones with the most steps."""
    summary = trial.summary
    return STATUS_ORDER.index(summary.status), -summary.steps if summary.status == "paused" else 0


def _group_seeds(trials: Sequence[Trial], metric: Metric) -> list[Group]:
    """Groups the trials that differ only in their seed. A trial without a score stays alone."""
    members: dict[Any, list[Trial]] = {}
    repeats: Counter[Any] = Counter()
    for trial in trials:
        setting = apart_from_seed(trial), trial.experiment, _progress(trial)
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


def _assign_places(groups: list[Group], metric: Metric) -> None:
    """Sorts the groups of seeds by how far they trained, then by score, and sets their `place`.

    The list is sorted in place, and a group without a score gets no place.
    """
    # Accuracies are often equal. The loss then decides, if it can be compared.
    trials = [trial for group in groups for trial in group.trials]
    loss_breaks_ties = metric is LOSS or not obstacle_to_ranking(trials, LOSS)

    def order(group: Group) -> tuple[Any, ...]:
        tie_break = _mean_loss(group) if loss_breaks_ties else 0
        return _progress(group.best), not group.scores, metric.cost(group.mean), tie_break

    groups.sort(key=order)
    for place, group in enumerate((group for group in groups if group.scores), start=1):
        group.place = place


def _mean_loss(group: Group) -> float:
    return statistics.fmean(trial.summary.scores.get(LOSS.name, math.inf) for trial in group.trials)


def _why_nothing_to_rank(groups: list[Group], metric: Metric) -> str | None:
    """Returns why there is no winner if no trial has finished with a score, or else None.

    `groups` must already be sorted, best first.
    """
    if not groups or groups[0].status != "finished":
        all_failed = groups and all(group.status == "failed" for group in groups)
        return "Every run failed." if all_failed else "No run has finished."
    if groups[0].scores:
        return None
    evaluated = any(group.best.summary.eval_examples for group in groups)
    advice = "" if evaluated else " Set data.eval or data.holdout to get one."
    return f"No finished run has a held-out score ({metric.name}).{advice}"


def _edge_notes(ranking: Ranking) -> Iterator[str]:
    """Yields a note for each swept key whose best value is the smallest or the largest tried."""
    for key in ranking.swept:
        # Failed trials count, because a learning rate that diverged has been tried.
        tried = set(filter(is_number, (trial.settings.get(key) for trial in ranking.trials)))
        value = ranking.groups[0].best.settings.get(key)
        if key != "seed" and len(tried) >= 3 and value in (min(tried), max(tried)):
            end = "smallest" if value == min(tried) else "largest"
            yield (
                f"The winner lies on the edge of the grid: {key}={formatting.value_text(value)} "
                f"is the {end} value tried."
            )


def _noise_notes(ranking: Ranking) -> Iterator[str]:
    """Yields a note if the winner's lead over the runner-up is within the noise between seeds."""
    if not ranking.rivals:
        return
    runner_up = ranking.rivals[0]
    lead = abs(runner_up.mean - ranking.groups[0].mean)
    noise = ranking.comparisons[0].seed_noise
    if noise and lead <= noise:
        yield (
            f"The winner is within the seeds' noise of the runner-up, "
            f"{ranking.label(runner_up.best)}: it leads by {lead:.4f}, and the noise is "
            f"{noise:.4f}."
        )


def _limit_notes(ranking: Ranking) -> Iterator[str]:
    """Yields notes on what the ranking leaves out, such as unfinished seeds and unscored runs."""
    winner = ranking.groups[0].best
    setting = apart_from_seed(winner)
    unfinished = [trial for trial in ranking.trials if trial.summary.status != "finished"]
    left_out = sum(apart_from_seed(trial) == setting for trial in unfinished)
    if left_out:
        yield f"The winner's score leaves out {count(left_out, 'seed')} that did not finish."

    examples = winner.summary.eval_examples or 0
    if 0 < examples < _FEW_EXAMPLES:
        few = count(examples, "held-out example")
        yield f"The scores rest on only {few}; data.eval can give more."

    untested = [group for group, tied in ranking.ties if tied is None and group.best.summary.path]
    if untested:
        yield (
            f"{count(len(untested), 'run')} could not be compared with the winner row by row, for "
            "want of stored scores for each row. `eval RUN RUN` compares any runs."
        )

    task_scores = [
        name
        for name in winner.summary.scores
        if name not in LOSS_METRICS and not ScoreName.parse(name).held_out_set
    ]
    if task_scores and ranking.rivals and ranking.metric.name in LOSS_METRICS:
        yield (
            f"The ranking is by loss. sweep.metric={task_scores[0]} or report --metric changes "
            "that."
        )

    unscored = sum(group.status == "finished" and not group.scores for group in ranking.groups)
    if unscored:
        yield f"Not ranked, for want of a held-out score: {count(unscored, 'finished run')}."
