"""Defines `Metric`: a score's name, whether lower is better, and how it scores one answer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from runner.config.judge_entries import JUDGE, by_content, is_judge
from runner.config.schema import Recipe
from runner.config.scores import (
    FORECAST_COMPANIONS,
    FORECAST_ERROR,
    JSON_F1,
    PREFERENCE_ACCURACY,
    REWARD,
    Entry,
    ScoreName,
    args_of,
    name_of,
)
from runner.errors import prefix_errors
from runner.runs.cache import digest_value
from runner.runs.summary import Summary
from runner.scoring import text_metrics
from runner.scoring.json_fields import FieldCounts
from runner.scoring.scored_answer import Prediction
from runner.scoring.user_functions import AFTER_TRAINING, TrainingProgress, UserFunction

if TYPE_CHECKING:
    from runner.scoring.judge import Judge

# Raise a built-in metric's revision when it scores any answer differently. The others are at 1.
_REVISIONS: dict[str | None, int] = {"number_match": 2, "token_f1": 2}


class RowScore(NamedTuple):
    """What one answer scored in one metric."""

    value: float | None
    """The row's own score, or None if the metric does not apply to the row."""
    sums: list[float]
    """The row's two numbers in the score of its whole set, as `Metric` describes them."""
    reason: str | None = None
    """Why a judge gave this score. Other metrics give no reason."""

    @classmethod
    def of(cls, value: float | None) -> "RowScore":
        """Returns a row's score in a metric that is a mean over the rows that it applies to."""
        return cls(value, [0, 0] if value is None else [value, 1])


@dataclass(frozen=True)
class Metric:
    """One score of a run, such as a loss, a built-in text metric or a user's function.

    Each held-out row gives two numbers, from which `intervals.py` computes the set's score. They
    are a sum and its weight or, for `macro_f1`, the classes of the answer and of the reference.
    """

    name: str
    """The score's full name, such as `general/eval_loss` on the `data.also_eval` set `general`."""
    title: str
    """The name to show to a user, such as "held-out loss" for `eval_loss`."""
    lower_is_better: bool = False
    target: str | None = None
    """The import path of the user's metric function, or None for a built-in metric."""
    weight: float | None = None
    """The metric's weight in GRPO's total reward, or None if the metric is not a reward."""
    args: dict[str, Any] = field(default_factory=dict, hash=False)
    """The keyword arguments for the metric's function. For a judge, they are its recipe entry."""

    @property
    def is_judge(self) -> bool:
        return not self.target and is_judge(self.args)

    @property
    def needs_reference(self) -> bool:
        """Whether the metric is known to compare each answer with the row's own."""
        return self.kind not in (None, JUDGE, REWARD, "valid_json")

    @property
    def kind(self) -> str | None:
        """The built-in metric's name without any set's prefix, or None for a user's function."""
        if self.is_judge:
            return JUDGE
        return None if self.target else ScoreName.parse(self.name).metric

    @property
    def held_out_set(self) -> str:
        """The name of the held-out set that this metric scores; empty for the run's main set."""
        return ScoreName.parse(self.name).held_out_set

    @property
    def forecasts(self) -> bool:
        """Whether this metric is `forecast_error`, which scores forecasts of numeric series."""
        return self.kind == FORECAST_ERROR

    @property
    def ranks_runs(self) -> bool:
        """Whether runs can be ranked by this metric, which is true of nearly all metrics.

        The exceptions only help to interpret `forecast_error`: the errors of naive forecasts, and
        `band_coverage`, the share of true values inside the 80% prediction interval.
        """
        return self.kind not in FORECAST_COMPANIONS

    @property
    def heading(self) -> str:
        """The metric's title for a heading, capitalized unless it is just the score's name."""
        return self.title if self.title == self.name else self.title.capitalize()

    def cost(self, score: float) -> float:
        """Returns the score, negated if higher is better, so that the best one sorts first."""
        return score if self.lower_is_better else -score

    @property
    def recipe_key(self) -> str:
        """The recipe key that lists this metric, for error messages."""
        return "metrics" if self.weight is None else "objective.rewards"

    @property
    def definition(self) -> str:
        """A digest of the metric's revision and `args`, or empty if it has the first and none.

        Two scores of one name can be compared only if their definitions are equal.
        """
        revision = _REVISIONS.get(self.kind, 1)
        args = by_content(self.args) if self.is_judge else self.args
        return digest_value([revision, args])[:16] if revision > 1 or args else ""

    @cached_property
    def function(self) -> UserFunction:
        """The user's metric function, which is imported and checked on first use."""
        return UserFunction(str(self.target), self.args, self.recipe_key)

    @cached_property
    def _judge(self) -> "Judge":
        from runner.scoring.judge import Judge

        return Judge(self.args)

    def score_rows(
        self,
        rows: Sequence[Prediction],
        progress: TrainingProgress = AFTER_TRAINING,
        recipe: Recipe | None = None,
    ) -> list[RowScore]:
        """Scores each generated answer. `progress` is passed to functions with TRL's signature.

        A judge needs the `recipe`, for its cache and its device.
        """
        if self.is_judge:
            assert recipe
            title = self.name if progress is AFTER_TRAINING else ""
            verdicts = self._judge.verdicts(rows, recipe, title)
            return [RowScore(score, [score, 1], reason) for score, reason in verdicts]
        if self.target:
            return list(map(RowScore.of, self.function.scores(rows, progress)))
        return [self._built_in_score(row) for row in rows]

    def _built_in_score(self, row: Prediction) -> RowScore:
        answer, reference = row.answer, row.reference
        if self.kind == "macro_f1":
            classes: list[float] = [
                int(digest_value(text)[:12], 16) for text in (answer, reference)
            ]
            return RowScore(float(answer == reference), classes)
        if self.kind == JSON_F1:
            counts = FieldCounts()
            with prefix_errors(f"{row.source}: the row's answer is not JSON", ValueError):
                counts.add(answer, reference, **self.args)
            return RowScore(counts.f1, counts.sums)
        return RowScore.of(text_metrics.BY_NAME[str(self.kind)](answer, reference, **self.args))


LOSS = Metric("eval_loss", "held-out loss", lower_is_better=True)
# Unlike a loss per token, bits per byte can be compared between tokenizers.
BITS_PER_BYTE = Metric("eval_bits_per_byte", "bits per byte", lower_is_better=True)
LOSS_METRICS = {metric.name: metric for metric in (LOSS, BITS_PER_BYTE)}
ACCURACY = Metric(PREFERENCE_ACCURACY, PREFERENCE_ACCURACY)
_LOSSES_AND_ERRORS = {*LOSS_METRICS, FORECAST_ERROR, "last_value_error", "seasonal_error"}


def metric_named(name: str, entries: Iterable[Entry] = ()) -> Metric:
    """Returns the `Metric` for a score's full name, such as `chrf` or `general/eval_loss`.

    Pass the recipe's metrics and rewards (`recipe.scorers`) as `entries`, so that rewards and a
    user's functions are recognized.
    """
    bare_name = ScoreName.parse(name).metric
    for entry in entries:
        if isinstance(entry, dict) and name_of(entry) == bare_name:
            lower_is_better = entry.get("lower_is_better", False)
            target, weight = entry.get("_target_"), entry.get("weight")
            args = args_of(entry)
            if is_judge(entry):
                args = {key: value for key, value in entry.items() if key != "weight"}
            return Metric(name, name, lower_is_better, target, weight, args)
    if name in LOSS_METRICS:
        return LOSS_METRICS[name]
    return Metric(name, name, lower_is_better=bare_name in _LOSSES_AND_ERRORS)


def metrics_of(entries: Sequence[Entry], prefix: str = "") -> list[Metric]:
    """Returns a `Metric` for each of a recipe's metrics or rewards that scores generated text.

    That excludes `forecast_error`. `prefix`, such as `general/`, is put before each name.
    """
    names = (name_of(entry) for entry in entries if entry != FORECAST_ERROR)
    return [metric_named(prefix + name, entries) for name in names]


def definitions_of(metrics: Sequence[Metric]) -> dict[str, str]:
    """Returns the `definition` of each of one set's metrics that has one, by the score's name.

    The definition of the total reward is made from those of its rewards.
    """
    defined = [metric for metric in metrics if metric.definition]
    definitions = {metric.name: metric.definition for metric in defined}
    if rewards := [metric for metric in defined if metric.weight is not None]:
        total = ScoreName(rewards[0].held_out_set, REWARD)
        definitions[str(total)] = " ".join(reward.definition for reward in rewards)
    return definitions


def interval_text(interval: tuple[float, float] | None, reason: str | None = None) -> str:
    """Returns an interval as text or, if there is none, the `reason` for that if it is known."""
    if interval:
        return f"{interval[0]:.4f} to {interval[1]:.4f}"
    return f"none, because {reason}" if reason else ""


def interval_cell(summary: Summary, name: str, initial: bool = False) -> str:
    """Returns the `interval_text` of a run's score, or with `initial` of that before training."""
    if initial:
        reasons = summary.initial_no_interval_because
        return interval_text(summary.initial_intervals.get(name), reasons.get(name))
    return interval_text(summary.intervals.get(name), summary.no_interval_because.get(name))


def score_lines(summary: Summary) -> Iterator[tuple[str, str, str, str]]:
    """Yields a table row of text for each of a run's scores.

    A row holds the heading, the value before training, the value after it, and the latter's 95%
    interval. A cell is empty if its value is not known.
    """
    for name, score in summary.scores.items():
        before = f"{summary.initial_scores[name]:.4f}" if name in summary.initial_scores else ""
        yield metric_named(name).heading, before, f"{score:.4f}", interval_cell(summary, name)
