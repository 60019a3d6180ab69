"""Estimates how much a gap between two scores varies with the held-out rows and with the seed."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from runner.scoring.intervals import SIGNIFICANT, effective_count, jackknife_error, scores_left_out
from runner.scoring.metrics import Metric

SeedScores = Sequence[float]
"""The scores of one recipe, with one for each seed."""


class Noise(NamedTuple):
    """One source of variation in a gap: its estimated variance, and that estimate's precision."""

    variance: float = 0.0
    degrees_of_freedom: float = 1.0

    def margin(self, significance: float) -> float:
        """Returns the gap that this noise alone exceeds with that probability, by Student's t."""
        if not self.variance:
            return 0.0
        from scipy.special import stdtrit

        t = stdtrit(self.degrees_of_freedom, 1 - significance / 2)
        return float(t) * math.sqrt(self.variance)


def combined_margin(sources: Iterable[Noise], significance: float) -> float:
    """Returns the gap that independent sources of noise together exceed with that probability.

    Each source keeps its own t (Banerjee, 1961). With Satterthwaite's shared degrees of freedom,
    many rows would make two seeds that agree by chance look precise.
    """
    return math.hypot(*(source.margin(significance) for source in sources))


def seed_noise(ours: SeedScores, theirs: SeedScores, pool: Sequence[SeedScores]) -> Noise:
    """Returns the noise that seeds add to the gap between two recipes' mean scores.

    The variance between seeds is pooled over the recipes in `pool`, as in Student's t-test, unless
    the two recipes' own variances give more noise. It is 0 if no recipe has several seeds.
    """
    repeated = [scores for scores in pool if len(scores) > 1]
    if not repeated:
        return Noise()
    degrees = [len(scores) - 1 for scores in repeated]
    pooled = statistics.fmean([_variance(scores) for scores in repeated], degrees)
    by_pool = pooled / len(ours) + pooled / len(theirs)
    by_own = sum(
        _variance(scores) / len(scores) if len(scores) > 1 else pooled for scores in (ours, theirs)
    )
    return Noise(max(by_pool, by_own), sum(degrees))


def _variance(scores: SeedScores) -> float:
    return float(np.var(scores, ddof=1))


def numbered_groups(groups: Sequence[int] | None, row_count: int) -> np.ndarray:
    """Returns each row's group, numbered from 0. Without `groups`, each row is its own group."""
    return np.unique(groups, return_inverse=True)[1] if groups else np.arange(row_count)


def is_too_few(group_count: int) -> bool:
    """Returns whether one model could win all of these groups of rows by chance."""
    return 2 / 2 ** min(group_count, 64) >= SIGNIFICANT


def row_noise(
    metric: Metric,
    ours: Sequence[list[list[float]]],
    theirs: Sequence[list[list[float]]],
    groups: np.ndarray,
) -> Noise:
    """Returns the noise that the choice of held-out rows adds to a gap, by the paired jackknife.

    `ours` and `theirs` hold the rows of each seed, and the gap is that between their means.
    """
    if not groups.any():
        return Noise(math.inf)
    our_scores, their_scores = (
        np.mean([scores_left_out(metric, rows, groups) for rows in seeds], 0)
        for seeds in (ours, theirs)
    )
    error = jackknife_error(our_scores - their_scores)
    if math.isclose(error, 0, abs_tol=1e-9) and is_too_few(len(our_scores)):
        return Noise(math.inf)  # So few rows may all show the same gap by chance.
    return Noise(error**2, max(1, effective_count(np.bincount(groups)) - 1))
