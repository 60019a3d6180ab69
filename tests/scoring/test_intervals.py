"""Intervals and p-values against known truths."""

import math

import numpy as np
import pytest

from runner.scoring.intervals import interval, p_value, score
from runner.scoring.metrics import LOSS

from support.metric_rows import EXACT, F1, reference_library, rows_for


def hits(right, rows):
    return [[1, 1]] * right + [[0, 1]] * (rows - right)


@pytest.mark.parametrize(("right", "rows"), [(104, 120), (0, 10), (20, 20)])
def test_a_share_has_wilsons_interval(right, rows):
    expected = (
        reference_library("scipy.stats").binomtest(right, rows).proportion_ci(method="wilson")
    )
    assert interval(EXACT, hits(right, rows)) == pytest.approx(tuple(expected), abs=1e-4)


def test_one_row_has_no_interval_and_a_perfect_f1_has_a_real_one():
    assert interval(LOSS, [[3.0, 2], [0, 0]]) is None
    assert interval(F1, rows_for("macro_f1", ["aa", "bb"] * 10)) == pytest.approx(
        (0.839, 1), abs=1e-3
    )


@pytest.mark.parametrize("size", [6, 60])
def test_a_losses_interval_holds_the_truth_19_times_in_20(size):
    random, held = np.random.RandomState(1), []
    for _ in range(200):
        tokens = random.randint(5, 50, size)
        low, high = interval(LOSS, np.stack([tokens * random.gamma(9, 1 / 3, size), tokens], 1))
        held.append(low <= 3 <= high)
    assert 0.9 <= np.mean(held) <= 0.99


def test_macro_f1s_interval_holds_the_truth_19_times_in_20():
    random, held = np.random.RandomState(1), []
    for _ in range(200):
        wanted = random.randint(6, size=120)
        said = (wanted + (random.random(120) > 0.8) * random.randint(1, 6, 120)) % 6
        low, high = interval(F1, np.stack([said, wanted], 1) + 1)
        held.append(low <= 0.8 <= high)
    assert 0.9 <= np.mean(held) <= 0.99


@pytest.mark.parametrize(("only_ours", "only_theirs"), [(0, 0), (4, 0), (7, 0), (15, 5), (9, 9)])
def test_comparing_hits_is_mcnemars_exact_test(only_ours, only_theirs):
    ours = hits(60 + only_ours, 120)
    theirs = hits(60, 60 + only_ours) + hits(only_theirs, 60 - only_ours)
    differing = only_ours + only_theirs
    tail = sum(math.comb(differing, n) for n in range(only_theirs + 1)) / 2**differing
    assert p_value(EXACT, [ours], [theirs]) == pytest.approx(min(1, 2 * tail), abs=0.015)


def test_pairing_sees_a_gap_that_the_intervals_hide():
    ours = np.stack([np.linspace(1, 9, 40), np.ones(40)], 1)
    theirs = ours + np.array([0.05, 0])
    assert interval(LOSS, ours)[1] > score(LOSS, theirs)
    assert p_value(LOSS, [ours], [theirs]) < 0.01
    assert p_value(LOSS, [ours - [0.1, 0], ours + np.array([0.2, 0])], [theirs]) == 1
