"""What a score is: its name, its direction, and what it makes of one answer."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.config.scores import (
    BESIDE_FORECAST,
    FORECAST_ERROR,
    PREFERENCE_ACCURACY,
    Entry,
    ScoreName,
    name_of,
)
from runner.config.user_code import import_target
from runner.errors import UserError, as_sentence, first_line
from runner.runs.cache import digest_value
from runner.runs.summary import Summary
from runner.scoring import text_metrics
from runner.system.console import log


class MetricFailed(UserError):
    """A user's function gave no score for a row."""


@dataclass(frozen=True)
class Prediction:
    source: str
    fields: dict[str, Any]
    prompt: str
    reference: str
    answer: str


@dataclass(frozen=True)
class Metric:
    """Each held-out row gives two numbers, from which `intervals.py` makes the score.

    They are a sum and its weight, or for `macro_f1` the classes of the answer and the reference.
    """

    name: str
    """With its set before it, as in `general/eval_loss`."""
    title: str
    lower_is_better: bool = False
    target: str | None = None
    """The user's function, if it is one."""
    weight: float | None = None
    """Its part in the reward, if it is one."""

    @property
    def kind(self) -> str | None:
        """Its name among the built-in scores."""
        return None if self.target else ScoreName.parse(self.name).metric

    @property
    def held_out_set(self) -> str:
        """The name of the set that it is taken on, which is empty for the run's own."""
        return ScoreName.parse(self.name).held_out_set

    @property
    def forecasts(self) -> bool:
        return self.kind == FORECAST_ERROR

    @property
    def ranks_runs(self) -> bool:
        return self.kind not in BESIDE_FORECAST

    @property
    def heading(self) -> str:
        return self.title if self.title == self.name else self.title.capitalize()

    def cost(self, score: float) -> float:
        """Sorts the best score first, whatever the direction."""
        return score if self.lower_is_better else -score

    @cached_property
    def function(self) -> Callable[[str, dict[str, Any]], Any]:
        place = f"{'metrics' if self.weight is None else 'objective.rewards'}: {self.target}"
        with as_sentence(place):
            function = import_target(str(self.target))
        try:
            with suppress(ValueError):  # Some built-in functions have no signature.
                inspect.signature(function).bind("answer", {})
        except TypeError:
            raise UserError(f"{place} is no function of (answer, row).") from None
        return function

    def of_row(self, row: Prediction) -> list[float]:
        if self.kind == "macro_f1":
            return [int(digest_value(text)[:12], 16) for text in (row.answer, row.reference)]
        if self.kind:
            return [text_metrics.BY_NAME[self.kind](row.answer, row.reference), 1]
        role = "metric" if self.weight is None else "reward"
        function, place = self.function, f"{row.source}: the {role} {self.target}"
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
# Unlike a loss per token, it can be compared between tokenizers.
BITS_PER_BYTE = Metric("eval_bits_per_byte", "bits per byte", lower_is_better=True)
LOSS_METRICS = {metric.name: metric for metric in (LOSS, BITS_PER_BYTE)}
ACCURACY = Metric(PREFERENCE_ACCURACY, PREFERENCE_ACCURACY)


def metric_named(name: str, entries: Iterable[Entry] = ()) -> Metric:
    """Any score of a recipe whose `scorers` are `entries`."""
    own = ScoreName.parse(name).metric
    for entry in entries:
        if isinstance(entry, dict) and name_of(entry) == own:
            lower_is_better = entry.get("lower_is_better", False)
            return Metric(name, name, lower_is_better, entry.get("_target_"), entry.get("weight"))
    is_error = own in LOSS_METRICS or own in (FORECAST_ERROR, *BESIDE_FORECAST[:2])
    return LOSS_METRICS.get(name) or Metric(name, name, is_error)


def metrics_of(entries: Sequence[Entry], prefix: str = "") -> list[Metric]:
    """Those that score answers."""
    names = (name_of(entry) for entry in entries if entry != FORECAST_ERROR)
    return [metric_named(prefix + name, entries) for name in names]


def interval_text(interval: tuple[float, float] | None) -> str:
    return f"{interval[0]:.4f} to {interval[1]:.4f}" if interval else ""


def score_lines(summary: Summary) -> Iterator[tuple[str, str, str, str]]:
    """For each score: its heading, its value before and after, and the interval of the latter."""
    for name, score in summary.scores.items():
        before = f"{summary.initial_scores[name]:.4f}" if name in summary.initial_scores else ""
        yield (
            metric_named(name).heading,
            before,
            f"{score:.4f}",
            interval_text(summary.intervals.get(name)),
        )
