"""Computes a score from its held-out rows, its 95% interval, and the p-value of a paired test.

Rows that are not independent, such as copies, share a number in `groups`. Intervals and tests take
each group as one observation. Without `groups`, each row is a group of its own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from runner.config.judge_entries import JUDGE
from runner.config.scores import PREFERENCE_ACCURACY, REWARD, TEXT_METRICS, Entry
from runner.runs.summary import Rows, RowScores, Summary
from runner.scoring import macro_f1
from runner.scoring.metrics import Metric, metric_named
from runner.system.console import count

SIGNIFICANT = 0.05
Interval = tuple[float, float]

_BOUNDED = (*TEXT_METRICS, JUDGE, "band_coverage", PREFERENCE_ACCURACY)
_FEWEST_GROUPS_FOR_SHARE = 5
_PERMUTATIONS = 9999
# Macro F1 with this many counts, two for each label, gets fewer permutations to stay fast.
_MANY_COUNTS = 10_000
# The paired test merges more groups than this, which keeps it exact and costs hardly any power.
_MOST_GROUPS_SWAPPED = 200
_SUMS_AT_A_TIME = 2_000_000
# With fewer groups, even one model winning them all has a permutation p-value above 5%.
_FEWEST_GROUPS_SWAPPED = 6
# A mean of this many different values is taken to be normally distributed.
_VALUES_FOR_NORMAL_MEAN = 10


def score(metric: Metric, rows: ArrayLike) -> float:
    """Returns the metric's score on a whole held-out set.

    Each of `rows` is a sum and its weight or, for `macro_f1`, the predicted and the true class.
    """
    values = np.asarray(rows, float)
    if metric.kind == "macro_f1":
        return macro_f1.score(values)
    return float(_ratio(values.sum(0)))


def _ratio(sums: np.ndarray) -> np.ndarray:
    """Divides sums by their weights, which stand side by side on the last axis."""
    return sums[..., 0] / np.where(sums[..., 1], sums[..., 1], 1)


def row_scores(metric: Metric, rows: ArrayLike) -> np.ndarray:
    """Returns the score of each single row. A row that was too long to have a loss gets NaN."""
    first, second = np.asarray(rows, float).T
    if metric.kind == "macro_f1":
        return (first == second).astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        return first / second


def has_score(metric: Metric, rows: ArrayLike) -> bool:
    """Returns False if a user's function, or every reward, has returned None for all rows."""
    return metric.kind not in (None, REWARD) or bool(np.asarray(rows)[:, 1].any())


def scores_of(rows: Rows, entries: Sequence[Entry]) -> dict[str, float]:
    """Returns each metric's score on the whole held-out set, by name, from its per-row scores.

    `entries` are the items of the recipe's `metrics` and `objective.rewards`.
    """
    metrics = {name: metric_named(name, entries) for name in rows}
    return {
        name: score(metric, rows[name])
        for name, metric in metrics.items()
        if has_score(metric, rows[name])
    }


def _counted(
    metric: Metric, tables: Sequence[ArrayLike], groups: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that count in any of `tables`, and their groups, numbered from 0."""
    values = np.asarray(tables, float)
    numbers = np.arange(values.shape[1]) if groups is None else np.asarray(groups)
    if metric.kind != "macro_f1":
        has_weight = values[..., 1].any(0)
        values, numbers = values[:, has_weight], numbers[has_weight]
    return values, np.unique(numbers, return_inverse=True)[1]


def _sums_by_group(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(groups, column) for column in rows.T], 1)


def effective_count(weights: np.ndarray) -> float:
    """Returns the number of equal weights whose mean is as precise as one with these (Kish's)."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _normal_quantile(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def _degrees_of_freedom(weights: np.ndarray) -> float:
    """Returns Student's degrees of freedom, which are few if a few groups weigh the most."""
    return max(1, effective_count(weights) - 1)


def _t_quantile(level: float, weights: np.ndarray) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(_degrees_of_freedom(weights), (1 + level) / 2))


def jackknife_error(left_out: np.ndarray) -> float:
    """Returns a score's standard error, from the scores with each group left out in turn."""
    return math.sqrt((len(left_out) - 1) * left_out.var())


def scores_left_out(metric: Metric, rows: ArrayLike, groups: np.ndarray) -> np.ndarray:
    """Returns the score with each group left out in turn. The groups are numbered from 0."""
    values = np.asarray(rows, float)
    if metric.kind == "macro_f1":
        return macro_f1.scores_left_out(values, groups)
    return _ratios_left_out(_sums_by_group(values, groups))


def _ratios_left_out(sums: np.ndarray) -> np.ndarray:
    return _ratio(sums.sum(0) - sums)


def _wilson(share: float, size: float, level: float) -> Interval:
    """Returns Wilson's interval for a share of `size` rows. scipy's takes only whole numbers."""
    z = _normal_quantile(level)
    middle = share + z**2 / (2 * size)
    scale = 1 + z**2 / size
    reach = z * math.sqrt(share * (1 - share) / size + (z / (2 * size)) ** 2)
    low = min(share, (middle - reach) / scale)
    high = max(share, (middle + reach) / scale)
    return max(0, low), min(1, high)


def _equivalent_rows(share: float, margin: float, level: float) -> float:
    """Returns how many independent right or wrong rows would give a share this margin of error.

    Rows that all have the same score say nothing about the margin, so the result is then 0.
    """
    if margin < 1e-9:
        return 0
    return share * (1 - share) * (_normal_quantile(level) / margin) ** 2


def _margins(sums: np.ndarray, level: float) -> tuple[float, float]:
    """Returns how far below and above a ratio of sums its interval reaches.

    Both are Student's t times the jackknife's standard error. A sample that lacks the rare rows of
    a long tail is both off the mark and too sure of itself, so the tail's side is made wider.
    """
    left_out = _ratios_left_out(sums)
    error = jackknife_error(left_out)
    if error < 1e-12:
        return 0, 0
    t = _t_quantile(level, sums[:, 1])
    influence = left_out.mean() - left_out
    skewness = float((influence**3).sum() / (influence**2).sum() ** 1.5)
    # This is the skewness term in the t statistic's Cornish-Fisher expansion (Johnson, 1978). It is
    # doubled, since a small sample understates the skewness.
    shift = 2 * skewness * (2 * _normal_quantile(level) ** 2 + 1) / 6
    return error * (t - min(shift, 0)), error * (t + max(shift, 0))


def _bounded_interval(sums: np.ndarray, level: float) -> Interval:
    """Returns the interval of a mean of scores from 0 to 1, as Korn and Graubard do for surveys.

    Each end is that of Wilson's interval for the number of rows that gives the same margin. For
    independent rows that are right or wrong, this is Wilson's interval itself.
    """
    mean = float(_ratio(sums.sum(0)))
    fewest = effective_count(sums[:, 1])  # At worst, each group is right or wrong as a whole.
    below, above = (_equivalent_rows(mean, margin, level) for margin in _margins(sums, level))
    return _wilson(mean, max(below, fewest), level)[0], _wilson(mean, max(above, fewest), level)[1]


def _unbounded_interval(sums: np.ndarray, level: float) -> Interval:
    mean = float(_ratio(sums.sum(0)))
    below, above = _margins(sums, level)
    floor = 0 if sums[:, 0].min() >= 0 else -math.inf
    return max(floor, mean - below), mean + above


def _macro_f1_interval(rows: np.ndarray, groups: np.ndarray, level: float) -> Interval:
    """Returns Wilson's interval for the jackknife's estimate of macro F1 and of its error."""
    value = macro_f1.score(rows)
    left_out = macro_f1.scores_left_out(rows, groups)
    bias = (len(left_out) - 1) * (float(left_out.mean()) - value)
    margin = _t_quantile(level, np.bincount(groups)) * jackknife_error(left_out)
    size = _equivalent_rows(value, margin, level)
    if not size:  # Each label weighs the same, so those with few rows limit the precision.
        per_label = macro_f1.groups_per_label(rows, groups).clip(min=1)
        size = len(per_label) ** 2 / float((1 / per_label).sum())
    low, high = _wilson(min(max(value - bias, 0), 1), size, level)
    return min(low, value), max(high, value)


def _is_share(rows: np.ndarray) -> bool:
    """Returns whether each row is simply right or wrong."""
    return bool(np.isin(rows[:, 0], (0, 1)).all() and (rows[:, 1] == 1).all())


def why_no_interval(metric: Metric, rows: ArrayLike, groups: ArrayLike | None = None) -> str | None:
    """Returns why no interval for this score would hold its level, or None if one does."""
    (values,), numbers = _counted(metric, [rows], groups)
    if len(values) < 2:
        return "there are too few rows"
    if metric.kind == "macro_f1":
        return macro_f1.why_too_rare(values, numbers)
    independent = numbers.max() + 1
    needed = _FEWEST_GROUPS_FOR_SHARE if _is_share(values) else 2
    if independent < min(needed, len(values)):
        return f"the rows form only {count(independent, 'independent group')}"
    return None


def interval(
    metric: Metric, rows: ArrayLike, groups: ArrayLike | None = None, level: float = 0.95
) -> Interval | None:
    """Returns the confidence interval of a score, or None for the reason in `why_no_interval`."""
    if why_no_interval(metric, rows, groups):
        return None
    (values,), numbers = _counted(metric, [rows], groups)
    if metric.kind == "macro_f1":
        return _macro_f1_interval(values, numbers, level)
    sums = _sums_by_group(values, numbers)
    if metric.kind in _BOUNDED or _is_share(values):
        top = 100 if metric.kind == "chrf" else 1
        low, high = _bounded_interval(sums / (top, 1), level)
        return low * top, high * top
    return _unbounded_interval(sums, level)


@dataclass
class Intervals:
    """The 95% intervals of one model's scores, and the reason for each score that has none."""

    bounds: dict[str, Interval] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Rows, entries: Sequence[Entry], grouping: RowScores) -> Self:
        """Returns the intervals of the scores in `rows`, whose groups are stored in `grouping`."""
        result = cls()
        for name, values in rows.items():
            metric = metric_named(name, entries)
            groups = grouping.groups_of(name)
            if bounds := interval(metric, values, groups):
                result.bounds[name] = bounds
            else:
                result.missing[name] = str(why_no_interval(metric, values, groups))
        return result


def set_intervals(summary: Summary, stored: RowScores, entries: Sequence[Entry]) -> None:
    """Puts the intervals of a run's scores, before and after training, into its summary."""
    after = Intervals.of(stored.rows, entries, stored)
    before = Intervals.of(stored.initial_rows, entries, stored)
    summary.intervals = after.bounds
    summary.no_interval_because = after.missing
    summary.initial_intervals = before.bounds
    summary.initial_no_interval_because = before.missing


def p_value(
    metric: Metric,
    ours: Sequence[ArrayLike],
    theirs: Sequence[ArrayLike],
    groups: ArrayLike | None = None,
) -> float:
    """Returns the p-value of a paired permutation test between two models' per-row scores.

    That is how often swapping each group's two results at random gives as large a gap in score.
    `ours` and `theirs` each hold the rows of one run, or of several seeds, whose scores are
    averaged. Fewer than six groups get the paired t-test, if each averages many different values.
    """
    pairs = list(islice(zip(cycle(ours), cycle(theirs)), max(len(ours), len(theirs))))
    values, numbers = _counted(metric, [rows for pair in pairs for rows in pair], groups)
    if not numbers.any():
        return 1.0
    by_seed = values.reshape(len(pairs), 2, -1, 2)
    if metric.kind != "macro_f1" and _has_few_large_groups(by_seed, numbers):
        return _t_test(metric, by_seed, numbers)
    return _permutation_test(metric, by_seed, numbers)


def _has_few_large_groups(by_seed: np.ndarray, groups: np.ndarray) -> bool:
    """Returns whether the groups are too few to permute but large, like a series' blocks."""
    group_count = groups.max() + 1
    if group_count >= _FEWEST_GROUPS_SWAPPED:
        return False
    gaps = (_ratio(by_seed[:, 0]) - _ratio(by_seed[:, 1])).mean(0).round(9)
    return all(
        len(np.unique(gaps[groups == group])) >= _VALUES_FOR_NORMAL_MEAN
        for group in range(group_count)
    )


def _t_test(metric: Metric, by_seed: np.ndarray, groups: np.ndarray) -> float:
    """Returns the p-value of the paired t-test, with the jackknife's standard error over groups."""
    from scipy.special import stdtr

    ours, theirs = _ratio(by_seed.sum(2)).mean(0)
    left_out = np.mean(
        [[scores_left_out(metric, rows, groups) for rows in pair] for pair in by_seed], 0
    )
    error = max(jackknife_error(left_out[0] - left_out[1]), 1e-12)
    degrees = _degrees_of_freedom(np.bincount(groups, by_seed[..., 1].sum((0, 1))))
    return float(2 * stdtr(degrees, -abs(ours - theirs) / error))


def _permutation_test(metric: Metric, by_seed: np.ndarray, groups: np.ndarray) -> float:
    from scipy.stats import permutation_test

    # Swapping a group on which the models agree changes nothing, so it does not count as one.
    differs = np.bincount(groups, (by_seed[:, 0] != by_seed[:, 1]).any((0, 2))) > 0
    group_count = min(int(differs.sum()), _MOST_GROUPS_SWAPPED)
    if group_count < 2:
        return 1.0
    groups = (differs.cumsum() % group_count)[groups]
    statistic: Callable[[np.ndarray], np.ndarray]
    if metric.kind == "macro_f1":
        sums = [macro_f1.paired_counts(pair, groups) for pair in by_seed]
        statistic = macro_f1.of_counts
    else:
        sums = [[_sums_by_group(rows, groups) for rows in pair] for pair in by_seed]
        statistic = _ratio
    halves = [((ours + theirs).sum(0) / 2, (ours - theirs) / 2) for ours, theirs in sums]

    def gap(signs: np.ndarray, axis: int) -> np.ndarray:
        gaps = []
        for middle, half_differences in halves:
            shift = signs @ half_differences
            gaps.append(statistic(middle + shift) - statistic(middle - shift))
        # Rounding lets an equal gap count as large enough, though it was summed in another order.
        return np.abs(np.mean(gaps, 0)).round(11)

    width = max(len(middle) for middle, _ in halves)
    result = permutation_test(
        [np.ones(group_count)],
        gap,
        permutation_type="samples",
        n_resamples=_PERMUTATIONS if width < _MANY_COUNTS else _PERMUTATIONS // 10,
        batch=max(1, _SUMS_AT_A_TIME // width),
        alternative="greater",
        rng=np.random.default_rng(0),
    )
    return float(result.pvalue)
