"""Scores from their rows, with 95% intervals, and whether two runs can be told apart."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

from runner.config.scores import OF_TEXT, PREFERENCE_ACCURACY, Entry
from runner.runs.summary import Rows
from runner.scoring.metrics import BITS_PER_BYTE, LOSS, Metric, metric_named

SIGNIFICANT = 0.05
_RESAMPLES = 2000
_Z = 1.96
Interval = tuple[float, float]


def _statistic(metric: Metric, rows: np.ndarray) -> Callable[[np.ndarray], float]:
    """The score as a function of how much each row counts, which is all that resampling changes."""
    if metric.kind != "macro_f1":
        return lambda weights: float(weights @ rows[:, 0] / (weights @ rows[:, 1] or 1))
    # As scikit-learn's, over every class that is answered or wanted. That one is too slow to
    # resample, and once it is installed, transformers imports it at each start.
    classes, numbers = np.unique(rows, return_inverse=True)
    answered, wanted = numbers.reshape(-1, 2).T

    def macro_f1(weights: np.ndarray) -> float:
        hits = np.bincount(wanted, weights * (answered == wanted), len(classes))
        both = np.bincount(wanted, weights, len(classes)) + np.bincount(
            answered, weights, len(classes)
        )
        return float(np.mean(2 * hits[both > 0] / both[both > 0]))

    return macro_f1


def score(metric: Metric, rows: ArrayLike) -> float:
    values = np.asarray(rows, float)
    return _statistic(metric, values)(np.ones(len(values)))


def row_scores(metric: Metric, rows: ArrayLike) -> np.ndarray:
    """Each row's own score. NaN for a row that was too long to have a loss."""
    first, second = np.asarray(rows, float).T
    with np.errstate(invalid="ignore", divide="ignore"):
        return 1.0 * (first == second) if metric.kind == "macro_f1" else first / second


def _wilson(share: float, rows: int) -> Interval:
    middle, scale = share + _Z**2 / (2 * rows), 1 + _Z**2 / rows
    reach = _Z * math.sqrt(share * (1 - share) / rows + (_Z / (2 * rows)) ** 2)
    return max(0, min(share, (middle - reach) / scale)), min(
        1, max(share, (middle + reach) / scale)
    )


def interval(metric: Metric, rows: ArrayLike) -> Interval | None:
    """Wilson's for a share of hits, and otherwise by the Bayesian bootstrap.

    Its weights, unlike drawn rows, leave no class out. For few rows, it widens as Student's t does.
    """
    values = np.asarray(rows, float)
    values = values[values[:, 1] != 0]
    if (size := len(values)) < 2:
        return None
    statistic, each = _statistic(metric, values), row_scores(metric, values)
    value, top = statistic(np.ones(size)), 100 if metric.kind == "chrf" else 1
    is_share = np.isin(each, (0, top)).all() and (values[:, 1] == 1).all()
    if is_share or (metric.kind == "macro_f1" and value in (0, 1)):
        low, high = _wilson(value / top, size)
        return low * top, high * top
    random = np.random.RandomState(0)
    resampled = [statistic(random.standard_exponential(size)) for _ in range(_RESAMPLES)]
    low, middle, high = np.quantile(resampled, [SIGNIFICANT / 2, 0.5, 1 - SIGNIFICANT / 2]).tolist()
    t = _Z + 2.4 / (size - 1) + 3.2 / (size - 1) ** 2
    wider = t / _Z * math.sqrt((size + 1) / (size - 1))
    floor, ceiling = (
        0 if each.min() >= 0 else -math.inf,
        top if metric.kind in (*OF_TEXT, "band_coverage", PREFERENCE_ACCURACY) else math.inf,
    )
    return max(floor, value - wider * (middle - low)), min(ceiling, value + wider * (high - middle))


def scores_of(rows: Rows, entries: Sequence[Entry]) -> dict[str, float]:
    return {name: score(metric_named(name, entries), each) for name, each in rows.items()}


def intervals_of(rows: Rows, entries: Sequence[Entry]) -> dict[str, Interval]:
    found = {name: interval(metric_named(name, entries), each) for name, each in rows.items()}
    return {name: each for name, each in found.items() if each}


def covers_the_same(metric: Metric, ours: list[list[float]], theirs: list[list[float]]) -> bool:
    """Another tokenizer, `data.loss_on` or `data.max_length` takes a loss over something else."""
    weights = [[weight for _, weight in rows] for rows in (ours, theirs)]
    if metric.kind == BITS_PER_BYTE.name:  # Tokenizers differ in the spaces that they spell.
        return math.isclose(*map(sum, weights), rel_tol=0.02)
    return metric.kind != LOSS.name or weights[0] == weights[1]


def too_few(rows: int) -> str:
    """Added to a tie where even a gap in every row would be one, as 2 in 2^rows is too likely."""
    return f" (too few rows: {rows})" if 2 / 2 ** min(rows, 64) >= SIGNIFICANT else ""


def p_value(metric: Metric, ours: Sequence[ArrayLike], theirs: Sequence[ArrayLike]) -> float:
    """How often a gap as large comes from swapping each row's two results at random.

    Each side has the rows of one run, or of several seeds, whose scores are averaged.
    """
    pairs = islice(zip(cycle(ours), cycle(theirs)), max(len(ours), len(theirs)))
    statistics = [_statistic(metric, np.concatenate(pair, dtype=float)) for pair in pairs]
    size, random = len(np.asarray(ours[0])), np.random.RandomState(0)

    def gap(swapped: np.ndarray) -> float:
        one = np.concatenate([1.0 - swapped, swapped])
        return abs(fmean(statistic(one) - statistic(1 - one) for statistic in statistics))

    seen = gap(np.zeros(size)) * (1 - 1e-9) - 1e-12  # The same gap may be rounded otherwise.
    as_large = sum(gap(random.randint(2, size=size)) >= seen for _ in range(_RESAMPLES))
    return (as_large + 1) / (_RESAMPLES + 1)
