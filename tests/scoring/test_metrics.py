"""Each metric against its usual implementation, and intervals and comparisons against the truth."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.scoring import intervals
from runner.scoring.intervals import interval, p_value, score
from runner.scoring.metrics import LOSS, Prediction, metric_named

EXACT, F1 = metric_named("exact_match"), metric_named("macro_f1")


def reference_library(name):
    """The Makefile installs these beside the environment."""
    sys.path.append(str(Path(sys.prefix, "references")))
    try:
        return pytest.importorskip(name)
    finally:
        sys.path.pop()


def rows_for(name, pairs):
    return [
        metric_named(name).of_row(Prediction("f:1", {}, "", wanted, said)) for said, wanted in pairs
    ]


def of(name, answer, reference):
    return score(metric_named(name), rows_for(name, [(answer, reference)]))


@pytest.fixture(scope="module")
def sklearn():
    return reference_library("sklearn.metrics")


@pytest.fixture(scope="module")
def rouge():
    return reference_library("rouge_score.rouge_scorer").RougeScorer(["rougeL"])


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "b", "7", "007", ""]), st.sampled_from("abc7")), min_size=1
    )
)
def test_accuracy_and_macro_f1_are_scikit_learns(sklearn, pairs):
    said, wanted = zip(*pairs, strict=True)
    assert score(EXACT, rows_for("exact_match", pairs)) == pytest.approx(
        sklearn.accuracy_score(wanted, said)
    )
    assert score(F1, rows_for("macro_f1", pairs)) == pytest.approx(
        sklearn.f1_score(wanted, said, average="macro")
    )


@given(*[st.text("abAB1 _,.'-\n", max_size=30)] * 2)
def test_rouge_l_is_rouge_scores_on_ascii(rouge, answer, reference):
    assert of("rouge_l", answer, reference) == pytest.approx(
        rouge.score(reference, answer)["rougeL"].fmeasure
    )


@pytest.mark.parametrize(
    ("name", "answer", "reference", "expected"),
    [
        ("exact_match", "Paris", "paris", 0),
        ("token_f1", "The Eiffel Tower!", "eiffel tower", 1),
        ("token_f1", "red red fox", "a red owl", 0.4),
        ("token_f1", "don't", "dont", 1),
        ("token_f1", "", "fox", 0),
        ("token_f1", "北京大学", "北京", 2 / 3),
        ("rouge_l", "кот спит дома", "кот дома", 0.8),
        ("rouge_l", "नमस्ते दुनिया", "नमस्ते", 2 / 3),
        ("chrf", "the fox", "the fox", 100),
        ("chrf", "ab", "abc", 100 * 5 * (7 / 12) / (4 + 7 / 12)),
        ("number_match", "So 3 + 4 gives $1,234.50.", "blah\n#### 1234.5", 1),
        ("number_match", "It is 10-5", "5", 1),
        ("number_match", "It is -5", "5", 0),
        ("number_match", "−5 degrees", "-5", 1),
        ("number_match", "3/4", "0.75", 1),
        ("number_match", "about .5", "0.50", 1),
        ("number_match", "1,2,3", "3", 1),
        ("number_match", "none", "none", 0),
        ("number_match", "9" * 9000, "9", 0),
        ("valid_json", '{"a": [1, null]}', "", 1),
        ("valid_json", "{'a': 1}", "", 0),
        ("valid_json", "NaN", "", 0),
        ("valid_json", "[" * 100_000, "", 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_known_values(name, answer, reference, expected):
    assert of(name, answer, reference) == pytest.approx(expected)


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
def test_a_losses_interval_holds_the_truth_19_times_in_20(size, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
    random, held = np.random.RandomState(1), []
    for _ in range(200):
        tokens = random.randint(5, 50, size)
        low, high = interval(LOSS, np.stack([tokens * random.gamma(9, 1 / 3, size), tokens], 1))
        held.append(low <= 3 <= high)
    assert 0.9 <= np.mean(held) <= 0.99


def test_macro_f1s_interval_holds_the_truth_19_times_in_20(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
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
