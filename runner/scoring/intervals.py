"""Computes a score from its held-out rows, its 95% interval, and the p-value of a paired test."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from runner.config.scores import PREFERENCE_ACCURACY, TEXT_METRICS, Entry
from runner.runs.summary import Rows
from runner.scoring.metrics import Metric, metric_named

SIGNIFICANT = 0.05
_RESAMPLES = 2000
_Z = 1.96
Interval = tuple[float, float]


def _statistic(metric: Metric, rows: np.ndarray) -> Callable[[np.ndarray], float]:
    """Returns a function that computes the metric's score from a weight for each held-out row.

    The bootstrap and the permutation test call it with different weights.
    """
    if metric.kind != "macro_f1":
        return lambda weights: float(weights @ rows[:, 0] / (weights @ rows[:, 1] or 1))
    # This equals scikit-learn's macro F1 over every predicted or true class. scikit-learn is too
    # slow to resample with, and once it is installed, transformers imports it at each start.
    classes, numbers = np.unique(rows, return_inverse=True)
    predicted, true = numbers.reshape(-1, 2).T

    def macro_f1(weights: np.ndarray) -> float:
        hits = np.bincount(true, weights * (predicted == true), len(classes))
        totals = np.bincount(true, weights, len(classes))
        totals += np.bincount(predicted, weights, len(classes))
        return float(np.mean(2 * hits[totals > 0] / totals[totals > 0]))

    return macro_f1


def score(metric: Metric, rows: ArrayLike) -> float:
    """Returns the metric's score on a whole held-out set.

    Each of `rows` is a sum and its weight or, for `macro_f1`, the predicted and the true class.
    """
    values = np.asarray(rows, float)
    return _statistic(metric, values)(np.ones(len(values)))


def row_scores(metric: Metric, rows: ArrayLike) -> np.ndarray:
    """Returns the score of each single row. A row that was too long to have a loss gets NaN."""
    first, second = np.asarray(rows, float).T
    if metric.kind == "macro_f1":
        return (first == second).astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        return first / second


def _wilson(share: float, rows: int) -> Interval:
    """Returns Wilson's 95% interval for a share of correct answers among this many rows."""
    middle = share + _Z**2 / (2 * rows)
    scale = 1 + _Z**2 / rows
    reach = _Z * math.sqrt(share * (1 - share) / rows + (_Z / (2 * rows)) ** 2)
    low = min(share, (middle - reach) / scale)
    high = max(share, (middle + reach) / scale)
    return max(0, low), min(1, high)


def interval(metric: Metric, rows: ArrayLike) -> Interval | None:
    """Returns the 95% interval of a score, or None if fewer than two rows count towards it.

    A share of correct answers gets Wilson's interval. Other scores get the Bayesian bootstrap,
    which, unlike resampling rows, never leaves a class out. That interval is widened for few rows,
    as Student's t is.
    """
    values = np.asarray(rows, float)
    values = values[values[:, 1] != 0]
    size = len(values)
    if size < 2:
        return None
    statistic = _statistic(metric, values)
    per_row = row_scores(metric, values)
    value = statistic(np.ones(size))
    top = 100 if metric.kind == "chrf" else 1
    is_share = np.isin(per_row, (0, top)).all() and (values[:, 1] == 1).all()
    if is_share or (metric.kind == "macro_f1" and value in (0, 1)):
        low, high = _wilson(value / top, size)
        return low * top, high * top

    random = np.random.RandomState(0)
    resampled = [statistic(random.standard_exponential(size)) for _ in range(_RESAMPLES)]
    low, middle, high = np.quantile(resampled, [SIGNIFICANT / 2, 0.5, 1 - SIGNIFICANT / 2]).tolist()
    t = _Z + 2.4 / (size - 1) + 3.2 / (size - 1) ** 2
    wider = t / _Z * math.sqrt((size + 1) / (size - 1))
    floor = 0 if per_row.min() >= 0 else -math.inf
    ceiling = (
        top if metric.kind in (*TEXT_METRICS, "band_coverage", PREFERENCE_ACCURACY) else math.inf
    )
    return max(floor, value - wider * (middle - low)), min(ceiling, value + wider * (high - middle))


def scores_of(rows: Rows, entries: Sequence[Entry]) -> dict[str, float]:
    """Returns each metric's score on the whole held-out set, by name, from its per-row scores.

    `entries` are the items of the recipe's `metrics` and `objective.rewards`.
    """
    return {name: score(metric_named(name, entries), values) for name, values in rows.items()}


def intervals_of(rows: Rows, entries: Sequence[Entry]) -> dict[str, Interval]:
    """Returns the 95% interval of each score that has one, by the score's name."""
    by_name = {name: interval(metric_named(name, entries), values) for name, values in rows.items()}
    return {name: bounds for name, bounds in by_name.items() if bounds}


def p_value(metric: Metric, ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> float:
    """Returns the p-value of a paired permutation test between two models' per-row scores.

    That is how often swapping each row's two results at random gives as large a gap in score.
    `ours` and `theirs` each hold the rows of one run, or of several seeds, whose scores are
    averaged.
    """
    pairs = islice(zip(cycle(ours), cycle(theirs)), max(len(ours), len(theirs)))
    statistics = [_statistic(metric, np.concatenate(pair, dtype=float)) for pair in pairs]
    size = len(np.asarray(ours[0]))
    random = np.random.RandomState(0)

    def gap(swapped: np.ndarray) -> float:
        weights = np.concatenate([1.0 - swapped, swapped])
        return abs(fmean(statistic(weights) - statistic(1 - weights) for statistic in statistics))

    # The margin lets an equal gap count as large enough, even if it was rounded differently.
    observed = gap(np.zeros(size)) * (1 - 1e-9) - 1e-12
    as_large = sum(gap(random.randint(2, size=size)) >= observed for _ in range(_RESAMPLES))
    return (as_large + 1) / (_RESAMPLES + 1)
