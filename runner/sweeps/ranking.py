"""Ranks trials by a metric, and says how far the winner's lead can be trusted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from runner.config.scores import ScoreName
from runner.runs.summary import Summary
from runner.scoring.comparison import Verdict
from runner.scoring.intervals import SIGNIFICANT
from runner.scoring.metrics import BITS_PER_BYTE, LOSS_METRICS, Metric, interval_cell
from runner.scoring.noise import seed_noise
from runner.scoring.selection import compare_with_best, interval_of_best
from runner.sweeps import formatting
from runner.sweeps.comparability import choose_metric, has_many_tokenizers, why_not_ranked
from runner.sweeps.data_caveats import max_rows_notes, overlap_notes, unlabelled_inputs
from runner.sweeps.ordering import assign_places, group_seeds, progress, why_nothing_to_rank
from runner.sweeps.trial_results import (
    MAX_ROWS,
    Group,
    Trial,
    apart_from_seed,
    canonical,
    differing_keys,
    distinguishing_keys,
    is_number,
    kinds_first,
)
from runner.system.console import count

_FEW_EXAMPLES = 10
_MOST_TIES_NAMED = 8


@dataclass
class Ranking:
    """Trials in order of one metric, with a winner or the reason why there is none."""

    metric: Metric
    groups: list[Group]
    """The trials, best first, in groups whose members differ only in their seed."""
    refusal: str | None
    """The message that says why there is no winner, or None if there is one."""
    given: Sequence[Trial]
    """The trials in the order in which the sweep or the user listed them."""
    swept: Sequence[str] = ()
    """The sweep's axes, which are recipe keys or config groups."""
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
        """Returns the keys to label trials with: the axes, and recipe keys that tell more apart.

        Not every differing key is used, because swapping a Hydra config group changes many.
        """
        axes = [key for key in self.swept if key != "seed" and len(self.values_of(key)) > 1]
        keys = kinds_first(key for key in self.differing if key != "seed")
        return list(dict.fromkeys(axes + distinguishing_keys(self.trials, axes + keys)))

    def unlabelled_inputs(self, trials: Sequence[Trial]) -> dict[str, list[str]]:
        """Returns these trials' data and base models, if they differ and no label shows that.

        In a sweep, they differ only as its axes say.
        """
        return {} if self.swept else unlabelled_inputs(trials, self.label_keys)

    def values_of(self, key: str) -> list[Any]:
        """Returns the distinct values of an axis or a key: numbers rising, then others as given."""
        values = {canonical(trial.value(key)): trial.value(key) for trial in self.given}
        return sorted(values.values(), key=lambda value: value if is_number(value) else math.inf)

    def in_order_of(self, keys: Sequence[str]) -> list[Group]:
        """Returns the finished settings, sorted by their values of these keys and not by score."""
        orders = {key: list(map(canonical, self.values_of(key))) for key in keys}

        def position(group: Group) -> list[int]:
            return [order.index(canonical(group.best.value(key))) for key, order in orders.items()]

        return sorted((group for group in self.groups if group.status == "finished"), key=position)

    def label(self, trial: Trial) -> str:
        return formatting.label(trial, self.label_keys)

    @cached_property
    def rivals(self) -> list[Group]:
        """Returns the finished, scored settings other than the winner's, each with its seeds.

        Paused trials are left out, because they were scored before the end of training.
        """
        others = [] if self.refusal else self.groups[1:]
        return [group for group in others if group.status == "finished" and group.scores]

    @cached_property
    def outcomes(self) -> list[tuple[Group, Verdict]]:
        """Returns each rival with how the winner compares to it, allowing for their number."""
        if not self.rivals:
            return []
        ranked = [group.measurement(self.metric) for group in [self.groups[0], *self.rivals]]
        return list(zip(self.rivals, compare_with_best(self.metric, ranked), strict=True))

    @property
    def _has_several_seeds(self) -> bool:
        return len(self.groups[0].trials) > 1

    @cached_property
    def ties(self) -> list[tuple[Group, bool | None]]:
        """Returns each rival with whether its settings tie with the winner's, or None if unknown.

        With one seed, a model that is worse on the rows may only have been unlucky in training.
        """
        is_tied = dict.fromkeys([Verdict.TIED, Verdict.SEED_ONLY, Verdict.WORSE], True)
        if self.rivals and self._has_several_seeds:
            is_tied[Verdict.BETTER] = False
        return [(rival, is_tied.get(verdict)) for rival, verdict in self.outcomes]

    @cached_property
    def unfinished_seeds(self) -> int:
        """Returns the number of trials that have the winner's settings but did not finish."""
        setting = apart_from_seed(self.groups[0].best)
        unfinished = [trial for trial in self.trials if trial.summary.status != "finished"]
        return sum(apart_from_seed(trial) == setting for trial in unfinished)

    @property
    def confirmed(self) -> bool:
        """Returns whether the winner's settings are shown to beat those of all finished trials."""
        if not self.rivals or self.unfinished_seeds:
            return False
        return all(is_tied is False for _, is_tied in self.ties)

    @cached_property
    def _tied_by_trial(self) -> dict[int, bool | None]:
        groups = [(self.groups[0], True), *self.ties] if self.winner else []
        return {id(trial): tied for group, tied in groups for trial in group.trials}

    def is_tied(self, trial: Trial) -> bool | None:
        """Returns whether the trial cannot be told apart from the winner, or None if unknown.

        The winner itself and its other seeds count as tied.
        """
        return self._tied_by_trial.get(id(trial))

    def standing(self, trial: Trial) -> dict[str, bool | None]:
        """Returns the fields that the sweep's JSON and its leaderboard add to a trial's summary."""
        return {
            "tied_with_winner": self.is_tied(trial),
            "confirmed": trial is self.winner and self.confirmed,
        }

    @cached_property
    def _interval_of_winner(self) -> tuple[float, float]:
        close = [rival for rival, verdict in self.outcomes if verdict is not Verdict.BETTER]
        trials = [trial for group in [self.groups[0], *close] for trial in group.trials]
        winner, *others = (trial.measurement(self.metric) for trial in trials)
        plain = trials[0].summary.intervals[self.metric.name]
        if not winner.rows:
            return plain
        contenders = [winner, *(other for other in others if other.rows)]
        return interval_of_best(self.metric, contenders, plain)

    def summary(self, trial: Trial) -> Summary:
        """Returns the summary to show, in which the winner's interval allows for its selection."""
        stored = trial.summary
        if trial is not self.winner or self.metric.name not in stored.intervals:
            return stored
        intervals = stored.intervals | {self.metric.name: self._interval_of_winner}
        return stored.model_copy(update={"intervals": intervals})

    @property
    def is_interval_widened(self) -> bool:
        winner = self.winner
        return bool(winner and self.summary(winner).intervals != winner.summary.intervals)

    def interval_text(self, trial: Trial) -> str:
        """Returns the trial's 95% interval in the ranking's metric, or why it has none."""
        return interval_cell(self.summary(trial), self.metric.name)

    @property
    def verdict(self) -> str:
        """Returns the text that names the winner and what it has shown, or why there is none."""
        if self.refusal:
            return f"No winner. {self.refusal}"
        sentences = [self._winner_sentence(), self._ties_sentence(), self._settings_sentence()]
        return " ".join(filter(None, sentences))

    def _winner_sentence(self) -> str:
        group = self.groups[0]
        summary = group.best.summary
        text = "Best: " if len(self.groups) > 1 else ""
        text += f"{self.label(group.best)} ({summary.id}), with "
        text += f"{self.metric.title} {formatting.mean_text(group)}"
        if self._has_several_seeds:
            text += f" over {len(group.trials)} seeds"
        elif interval := self.interval_text(group.best):
            text += f" (95%: {interval})"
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
        if len(self.groups) == 1 and self._has_several_seeds:
            return "The runs differ only in their seed, so they cannot be told apart."
        return ""

    def _settings_sentence(self) -> str:
        """Returns what the ranking shows about the winner's settings, and how to show more."""
        settings = sum(bool(group.scores) for group in self.groups)
        if settings < 2:
            return ""
        if self.confirmed:
            return (
                "Its settings are confirmed: they are better than those of every other finished "
                "run, by more than other seeds and other rows would explain."
            )
        if self._has_several_seeds:
            seeds = "Further seeds (sweep.confirm)" if self.swept else "Further seeds"
            return f"Its settings are not confirmed. {seeds} or more held-out rows may settle it."
        return (
            "With one seed, this is only the best model of those tried, and another seed may "
            f"favour other settings. To test the settings, {self._how_to_get_seeds()}."
        )

    def _how_to_get_seeds(self) -> str:
        if self.swept and self.groups[0].best.is_of_earlier_release:
            return "run the sweep anew with sweep.confirm=2 and without training_revision"
        # If `seed` is an axis and there is still only one, `sweep.confirm` has been tried in vain.
        if self.swept and "seed" not in self.swept:
            return "add sweep.confirm=2 to the command"
        return "train more seeds"


def rank(trials: Sequence[Trial], metric: str = "auto", swept: Sequence[str] = ()) -> Ranking:
    """Ranks the trials by the named metric. `swept` are the axes of their sweep, if any.

    If the scores cannot be compared, there is no winner and trials are ordered by progress only.
    """
    chosen = choose_metric(trials, metric)
    obstacle = why_not_ranked(trials, chosen)
    groups = group_seeds(trials, chosen)
    if obstacle:
        groups.sort(key=lambda group: (progress(group.best), not group.scores))
    else:
        assign_places(groups, chosen)
    refusal = obstacle or why_nothing_to_rank(groups, chosen)
    ranking = Ranking(chosen, groups, refusal, trials, swept)
    if not obstacle and chosen is BITS_PER_BYTE and has_many_tokenizers(trials):
        ranking.notes.append("The tokenizers differ, so the scores are bits per byte.")
    if ranking.winner:
        ranking.notes += [*_edge_notes(ranking), *_noise_notes(ranking), *_limit_notes(ranking)]
    ranking.notes += _data_notes(ranking)
    return ranking


def _edge_notes(ranking: Ranking) -> Iterator[str]:
    """Yields a note for each swept key whose best value is the smallest or the largest tried."""
    for key in ranking.swept:
        # Failed trials count, because a learning rate that diverged has been tried.
        tried = set(filter(is_number, ranking.values_of(key)))
        value = ranking.groups[0].best.value(key)
        if key == MAX_ROWS and ranking.groups[0].best.has_idle_max_rows:
            continue  # A larger value would train on the same rows.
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
    winner, runner_up = ranking.groups[0], ranking.rivals[0]
    lead = abs(runner_up.mean - winner.mean)
    both = [winner.scores, runner_up.scores]
    noise = seed_noise(winner.scores, runner_up.scores, both).margin(SIGNIFICANT)
    if noise and lead <= noise:
        yield (
            f"The winner is within the seeds' noise of the runner-up, "
            f"{ranking.label(runner_up.best)}: it leads by {lead:.4f}, and the noise is "
            f"{noise:.4f}."
        )


def _limit_notes(ranking: Ranking) -> Iterator[str]:
    """Yields notes on what the ranking leaves out, such as unfinished seeds and unscored runs."""
    winner = ranking.groups[0].best
    if left_out := ranking.unfinished_seeds:
        yield f"The winner's score leaves out {count(left_out, 'seed')} that did not finish."

    paused = sum(trial.summary.status == "paused" for trial in ranking.trials)
    if paused and ranking.confirmed:
        yield f"The winner's settings were not tested against {count(paused, 'paused run')}."

    examples = winner.summary.eval_examples or 0
    if 0 < examples < _FEW_EXAMPLES:
        few = count(examples, "held-out example")
        yield f"The scores rest on only {few}; data.eval can give more."

    untested = [
        group
        for group, verdict in ranking.outcomes
        if verdict is Verdict.UNTESTED and group.best.summary.path
    ]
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


def _data_notes(ranking: Ranking) -> Iterator[str]:
    """Yields the notes on the runs' data, which hold whether or not there is a winner."""
    yield from overlap_notes(ranking.trials)
    yield from max_rows_notes(ranking.trials)
    if inputs := ranking.unlabelled_inputs(
        [trial for trial in ranking.trials if trial.summary.lineage]
    ):
        yield f"The runs also differ in their {' and their '.join(inputs)}; see `diff RUN RUN`."
