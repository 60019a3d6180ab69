"""Corrects tests and intervals for the fact that the best of many was picked by its score."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import NormalDist

import numpy as np

from runner.scoring.comparison import (
    Comparison,
    Measurement,
    Verdict,
    compare,
    exceeds_noise,
    shared_groups,
)
from runner.scoring.intervals import SIGNIFICANT, Interval, interval, scores_left_out
from runner.scoring.metrics import Metric

_QUANTILES = 300


def compare_with_best(metric: Metric, ranked: Sequence[Measurement]) -> list[Comparison]:
    """Compares the first of these recipes with each later one. They must be sorted, best first.

    If all are equally good, the best passes the plain test against every other in at most 5% of
    cases, however many there are (Bofinger, 1991). If it does not pass them all, a single rival
    counts as worse only by a gap that allows for every pair that could have been compared.
    """
    best, *rivals = ranked
    pair_count = math.comb(len(ranked), 2)

    def peers(place: int) -> Sequence[Measurement]:
        # The recipes below a rival are left out, because one that diverges would swamp the rest.
        return ranked[: place + 1]

    @cache
    def alone(place: int) -> Comparison:
        return compare(metric, best, ranked[place], peers=peers(place))

    def among_all(place: int) -> Comparison:
        rival = ranked[place]
        untested = compare(metric, best, rival, test_gap=False)
        if untested.verdict is not Verdict.UNTESTED or not (best.rows and rival.rows):
            return alone(place)
        if exceeds_noise(metric, best, rival, peers(place), SIGNIFICANT / pair_count):
            return alone(place)
        return replace(untested, verdict=Verdict.TIED)

    places = range(1, len(ranked))
    if len(rivals) == 1 or all(alone(place).verdict is Verdict.BETTER for place in places):
        return [alone(place) for place in places]
    return [among_all(place) for place in places]


def interval_of_best(
    metric: Metric, contenders: Sequence[Measurement], plain: Interval
) -> Interval:
    """Returns the 95% interval of the first of these models, which won by its score on these rows.

    A winner has probably been lucky, so its `plain` interval is widened on the side of worse
    scores, until it would cover 95% if all contenders were equally good.
    """
    if len(contenders) < 2:
        return plain
    best = contenders[0]
    groups = shared_groups(contenders)
    left_out = np.array([scores_left_out(metric, side.rows[0], groups) for side in contenders])
    level = _level_for_best(len(contenders), _correlation(left_out))
    low, high = interval(metric, best.rows[0], groups, level) or plain
    if metric.lower_is_better:
        return plain[0], max(plain[1], high)
    return min(plain[0], low), plain[1]


def _correlation(left_out: np.ndarray) -> float:
    """Returns how alike the models' luck with the rows is, from their jackknife scores.

    It is 1 if the same rows favour all models, and 0 if their errors are independent.
    """
    errors = left_out - left_out.mean(1, keepdims=True)
    total = float((errors**2).mean())
    own = float(errors.var(0, ddof=1).mean())
    return max(0.0, 1 - own / total) if total else 1.0


def _level_for_best(size: int, correlation: float) -> float:
    """Returns the level of an interval whose pessimistic end allows for picking the best of `size`.

    The best model's error is a part that all share, plus the largest of their own parts.
    """
    from scipy.special import ndtri

    shares = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    shared = math.sqrt(correlation) * ndtri(shares)
    largest_own = math.sqrt(1 - correlation) * ndtri(shares ** (1 / size))
    errors = np.add.outer(shared, largest_own)
    unlucky = float((errors < ndtri(SIGNIFICANT / 2)).mean())
    reach = float(np.quantile(errors, min(1.0, unlucky + 1 - SIGNIFICANT)))
    return max(1 - SIGNIFICANT, 2 * NormalDist().cdf(reach) - 1)
