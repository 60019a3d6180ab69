"""Intervals and p-values against known truths."""

import importlib
import itertools
import math

import numpy as np
import pytest
from scipy import stats

from runner.scoring.intervals import interval, p_value, score, scores_left_out, why_no_interval
from runner.scoring.metrics import LOSS, metric_named

from support.metric_rows import EXACT, F1, rows_for
from support.paths import ROOT


def hits(right, rows):
    return [[1, 1]] * right + [[0, 1]] * (rows - right)


@pytest.mark.parametrize(("right", "rows"), [(104, 120), (0, 10), (20, 20)])
def test_a_share_has_wilsons_interval(right, rows):
    expected = stats.binomtest(right, rows).proportion_ci(method="wilson")
    assert interval(EXACT, hits(right, rows)) == pytest.approx(tuple(expected), abs=1e-4)


def test_one_row_has_no_interval_and_a_perfect_f1_has_a_real_one():
    assert interval(LOSS, [[3.0, 2], [0, 0]]) is None
    assert interval(F1, rows_for("macro_f1", ["aa", "bb"] * 10)) == pytest.approx(
        (0.839, 1), abs=1e-3
    )


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("interval_coverage")


@pytest.mark.parametrize(
    ("kind", "layout", "size"),
    [
        ("share", "5 copies", 100),
        ("share", "groups of 20", 200),
        ("share", "unequal groups", 100),
        ("bounded mean", "independent rows", 10),
        ("bounded mean", "groups of 20", 200),
        ("JSON F1", "independent rows", 40),
        ("JSON F1", "unequal groups", 100),
        ("loss", "independent rows", 10),
        ("loss", "independent rows", 40),
        ("loss", "5 copies", 50),
        ("skewed mean", "unequal groups", 100),
        ("macro F1, 3 labels", "groups of 20", 300),
        ("macro F1, 10 labels", "independent rows", 300),
        ("forecast_error", "series", 100),
        ("band_coverage", "series", 300),
        ("eval_loss", "series", 300),
    ],
)
def test_an_interval_holds_the_truth_19_times_in_20(simulation, kind, layout, size):
    held = simulation.coverage(kind, layout, size, 800)
    assert len(held) > 760
    assert 0.92 <= np.mean(held) <= 0.99


@pytest.mark.parametrize(
    ("kind", "layout"), [("share", "groups of 20"), ("forecast_error", "series")]
)
def test_equally_good_models_are_seldom_told_apart(simulation, kind, layout):
    assert simulation.false_positives(kind, layout, 140, 300) < 0.08


@pytest.mark.parametrize(("labels", "size"), [(77, 100), (77, 300), (300, 1000)])
def test_macro_f1_over_rare_labels_has_a_reason_in_place_of_an_interval(labels, size):
    rows = np.random.default_rng(0).integers(labels, size=(size, 2))
    assert interval(F1, rows) is None
    assert "labels have under 5 independent rows" in why_no_interval(F1, rows)


@pytest.mark.parametrize("name", ["exact_match", "token_f1", "eval_loss", "macro_f1"])
def test_copies_of_rows_change_neither_the_interval_nor_the_test(name):
    metric, random = metric_named(name), np.random.default_rng(0)
    ours, theirs = {
        "exact_match": random.integers((0, 1), 2, (2, 40, 2)),
        "token_f1": random.uniform((0, 1), 1, (2, 40, 2)),
        "eval_loss": random.uniform(1, 9, (2, 40, 2)),
        "macro_f1": random.integers(3, size=(2, 40, 2)),
    }[name]
    copies = np.tile(range(40), 5)
    assert interval(metric, ours[copies], copies) == pytest.approx(interval(metric, ours))
    assert p_value(metric, [ours[copies]], [theirs[copies]], copies) == pytest.approx(
        p_value(metric, [ours], [theirs])
    )


@pytest.mark.parametrize("level", [0.8, 0.95, 0.999])
def test_a_symmetric_mean_has_students_interval(level):
    values = np.linspace(-3, 5, 12)
    rows = np.stack([values, np.ones(12)], 1)
    expected = stats.ttest_1samp(values, 0).confidence_interval(level)
    assert interval(LOSS, rows, level=level) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("metric", [F1, LOSS])
def test_the_jackknife_equals_scoring_again_without_each_group(metric):
    random = np.random.default_rng(0)
    rows, groups = random.integers(1, 25, (40, 2)), np.arange(40) % 9
    expected = [score(metric, rows[groups != group]) for group in range(9)]
    assert scores_left_out(metric, rows, groups) == pytest.approx(expected)


def test_macro_f1s_p_value_is_the_share_of_all_swaps_with_as_large_a_gap():
    ours, theirs = np.random.default_rng(0).integers(9, size=(2, 21, 2))
    theirs[:, 1] = ours[:, 1]
    groups = np.arange(21) // 3
    gaps = []
    for swaps in itertools.product([False, True], repeat=7):
        swapped = np.array(swaps)[groups, None]
        first, second = np.where(swapped, theirs, ours), np.where(swapped, ours, theirs)
        gaps.append(abs(score(F1, first) - score(F1, second)))
    expected = np.mean(np.array(gaps) >= gaps[0] - 1e-12)
    assert p_value(F1, [ours], [theirs], groups) == pytest.approx(expected)


def test_many_rows_are_tested_with_about_the_t_tests_result():
    ours, theirs = np.random.default_rng(0).uniform((0, 1), 1, (2, 5000, 2))
    theirs[:, 0] += (ours - theirs)[:, 0].mean() + 0.012
    expected = stats.ttest_rel(ours[:, 0], theirs[:, 0]).pvalue
    assert expected / 2 < p_value(LOSS, [ours], [theirs]) < expected * 2


def test_a_few_large_groups_get_the_t_test_but_a_few_copied_rows_prove_nothing():
    ours, theirs = np.random.default_rng(0).uniform((0, 1), 1, (2, 80, 2))
    theirs[:, 0] += 0.5
    groups = np.arange(80) // 20
    means = [rows[:, 0].reshape(4, 20).mean(1) for rows in (ours, theirs)]
    assert p_value(LOSS, [ours], [theirs], groups) == pytest.approx(stats.ttest_rel(*means).pvalue)
    assert p_value(EXACT, [hits(80, 80)], [hits(0, 80)], groups) == 2 / 2**4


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
