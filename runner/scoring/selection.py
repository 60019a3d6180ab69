"""Corrects tests and intervals for the fact that the best of many was picked by its score."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from runner.scoring.comparison import (
    Measurement,
    Verdict,
    compare,
    shared_groups,
    verdict_by_noise,
)
from runner.scoring.intervals import SIGNIFICANT, Interval, interval, scores_left_out
from runner.scoring.metrics import Metric

_QUANTILES = 300


def compare_with_best(metric: Metric, ranked: Sequence[Measurement]) -> list[Verdict]:
    """Compares the first of these recipes with each later one. They must be sorted, best first.

    If all are equally good, the best passes the plain test against every other in at most 5% of
    cases, however many there are. If it does not pass them all, a single rival counts as worse only
    by a gap that allows for every pair that could have been compared (Bonferroni).
    """
    best, *rivals = ranked
    # Each rival's seeds are pooled only with better recipes', as one that diverges would swamp all.
    pools = [ranked[: place + 2] for place in range(len(rivals))]
    # Many single models get only the stricter test, which spares a permutation test for each.
    test_alone = len(rivals) == 1 or len(best.scores) > 1
    verdicts = [
        compare(metric, best, rival, test_gap=test_alone, peers=pool).verdict
        for rival, pool in zip(rivals, pools, strict=True)
    ]
    if len(rivals) == 1 or set(verdicts) == {Verdict.BETTER}:
        return verdicts
    significance = SIGNIFICANT / math.comb(len(ranked), 2)
    return [
        verdict_by_noise(metric, best, rival, pool, significance)
        if verdict in (Verdict.BETTER, Verdict.UNTESTED)
        else verdict
        for rival, pool, verdict in zip(rivals, pools, verdicts, strict=True)
    ]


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
