"""Numeric series as tokens, and their training and held-out windows."""

import json
from math import inf, nan

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.sources import Series
from runner.errors import UserError
from runner.series.codec import Scale, SeriesCodec, series_rows

from support.series_files import near, saved

CODEC = SeriesCodec(Series())
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize(
    ("values", "history", "spellings", "mapped_back"),
    [
        (
            [0, 7, 1, 3, nan, 6],
            6,
            "-0.5001 0.4999 -0.3571 -0.0715 Nan 0.3571",
            [-0.0007, 6.9993, 1.0003, 2.9995, nan, 5.9997],
        ),
        (
            [0, 7, 1, 3, 9, 20, -9],
            4,
            "-0.5001 0.4999 -0.3571 -0.0715 0.7857 0.9999 -0.9999",
            [-0.0007, 6.9993, 1.0003, 2.9995, 8.9999, 10.4993, -3.4993],
        ),
    ],
)
def test_reference_examples(values, history, spellings, mapped_back):
    scale = CODEC.scale(values[:history])
    tokens = CODEC.to_tokens(values, scale)
    assert tokens == [f"###{spelling}###" for spelling in spellings.split()]
    assert CODEC.to_values([*map(CODEC.tokens.index, tokens)], scale) == near(mapped_back)


def test_a_constant_history_has_range_one_and_infinity_is_an_error():
    assert CODEC.scale([3, nan, 3]) == Scale(3, 1)
    with pytest.raises(UserError, match="infinite"):
        CODEC.to_tokens([inf], Scale(0, 1))


def test_every_bin_is_closed_on_the_right():
    edges = [-0.5 + index / 5000 for index in range(1, 10_001)]
    assert CODEC.to_tokens(edges, Scale(0, 1)) == CODEC.tokens[:-1]


@seeded
@given(st.lists(st.floats(-1e6, 1e6), min_size=1))
def test_values_come_back_within_half_a_bin(values):
    scale = CODEC.scale(values)
    back = CODEC.to_values([*map(CODEC.tokens.index, CODEC.to_tokens(values, scale))], scale)
    assert back == pytest.approx(values, abs=scale.span * 1.001e-4 + 1e-9)


def test_each_list_is_a_series_and_unusable_ones_are_reported(tmp_path):
    lists = [[0, 7, 3], [1], [None, None, 1]]
    source = saved(tmp_path / "a.jsonl", "\n".join(map(json.dumps, lists)))
    found = series_rows(source, Series(history=2, horizon=1, flag="", separator="|"), 0)
    good, short, gaps = [row for row, _ in found]
    assert (good.format, good.text) == ("series", "-0.5001|0.4999|-0.0715")
    assert "a window needs 3" in short.reason
    assert "only gaps" in gaps.reason


@seeded
@given(st.integers(7, 60), st.integers(1, 9), st.sampled_from([0, 0.001, 0.2, 0.99]))
def test_no_training_window_sees_a_held_out_horizon(tmp_path_factory, length, stride, holdout):
    path = tmp_path_factory.getbasetemp() / "series.csv"
    source = saved(path, "\n".join(map(str, range(length))))
    windows = Series(history=4, horizon=3, stride=stride, bins=10)
    starts = {False: [], True: []}
    for row, held_out in series_rows(source, windows, holdout):
        assert len(row.text.split()) == 7
        starts[held_out].append(int(row.source.rpartition(":")[2]) - 1)
    assert starts[False][0] == 0
    assert bool(starts[True]) == (holdout > 0 and length >= 10)
    if starts[True]:
        assert starts[False][-1] + 7 <= starts[True][0] + 4
        assert starts[True][-1] + 7 == length


def test_windows_in_a_long_gap_are_left_out_and_counted(tmp_path):
    source = saved(tmp_path / "a.json", json.dumps([1, 2, None, None, None, 3, 4, 5]))
    rows = [row for row, _ in series_rows(source, Series(history=2, horizon=1, stride=1), 0)]
    assert [row.window.start for row in rows] == [2, 3, 6, 7]
    assert "2 windows left out" in rows[0].notes[0]


@seeded
@given(st.integers(1, 150))
def test_a_limit_on_held_out_windows_spreads_them_over_series_and_phases(tmp_path_factory, most):
    path = tmp_path_factory.getbasetemp() / "two.jsonl"
    source = saved(path, f"{[*range(120)]}\n{[*range(120, 240)]}")
    settings = Series(history=2, horizon=1, stride=1, bins=4, most_held_out=most)
    found = [row.window for row, held_out in series_rows(source, settings, 0.5) if held_out]
    ends = np.array([each.values[each.start] for each in found])
    assert (len(ends), ends[-1]) == (min(most, 120), 239)
    assert abs((ends < 120).sum() - len(ends) / 2) <= 1
    assert most < 3 or len(set(ends % 12)) > 1
