"""Defines `Metric`: a score's name, whether lower is better, and how it scores one answer."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.config.scores import (
    FORECAST_COMPANIONS,
    FORECAST_ERROR,
    PREFERENCE_ACCURACY,
    Entry,
    ScoreName,
    name_of,
)
from runner.config.user_code import import_target
from runner.errors import UserError, first_line, prefix_errors
from runner.runs.cache import digest_value
from runner.runs.summary import Summary
from runner.scoring import text_metrics
from runner.system.console import log


class MetricFailed(UserError):
    """Raised when a user's metric or reward function fails on a row or returns no finite number."""


@dataclass(frozen=True)
class Prediction:
    """A model's answer to one row of data, with everything that a metric needs to score it."""

    source: str
    """The row's place in the data, such as `test.csv:6`."""
    fields: dict[str, Any]
    """The row's original fields, which are passed to a user's metric function."""
    prompt: str
    reference: str
    """The correct answer, as the data gives it."""
    answer: str
    """The answer that the model generated."""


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

    @property
    def kind(self) -> str | None:
        """The built-in metric's name without any set's prefix, or None for a user's function."""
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

    @cached_property
    def function(self) -> Callable[[str, dict[str, Any]], Any]:
        """The user's metric function, imported on first use and checked to take (answer, row)."""
        place = f"{self.recipe_key}: {self.target}"
        with prefix_errors(place):
            function = import_target(str(self.target))
        try:
            with suppress(ValueError):  # Some built-in functions have no signature.
                inspect.signature(function).bind("answer", {})
        except TypeError:
            raise UserError(f"{place} is no function of (answer, row).") from None
        return function

    def score_row(self, row: Prediction) -> list[float]:
        """Scores one generated answer, and returns `[score, 1]`, where 1 is the row's weight.

        For `macro_f1`, it returns hashes of the answer and of the reference, as their class ids.
        """
        if self.kind == "macro_f1":
            return [int(digest_value(text)[:12], 16) for text in (row.answer, row.reference)]
        if self.kind:
            return [text_metrics.BY_NAME[self.kind](row.answer, row.reference), 1]
        role = "metric" if self.weight is None else "reward"
        place = f"{row.source}: the {role} {self.target}"
        function = self.function  # An error in importing it must not be blamed on this row.
        try:
            score = function(row.answer, copy.deepcopy(row.fields))
        except (Exception, SystemExit) as error:
            log.debug("The metric raised", exc_info=True)
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise MetricFailed(f"{place} raised {cause}, on {row.answer!r:.80}.") from error
        with suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if math.isfinite(score):
                return [float(score), 1]
        raise MetricFailed(f"{place} returned {score!r:.60}, no number, for {row.answer!r:.80}.")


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
            return Metric(name, name, lower_is_better, entry.get("_target_"), entry.get("weight"))
    if name in LOSS_METRICS:
        return LOSS_METRICS[name]
    return Metric(name, name, lower_is_better=bare_name in _LOSSES_AND_ERRORS)


def metrics_of(entries: Sequence[Entry], prefix: str = "") -> list[Metric]:
    """Returns a `Metric` for each of a recipe's metrics or rewards that scores generated text.

    That excludes `forecast_error`. `prefix`, such as `general/`, is put before each name.
    """
    names = (name_of(entry) for entry in entries if entry != FORECAST_ERROR)
    return [metric_named(prefix + name, entries) for name in names]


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
