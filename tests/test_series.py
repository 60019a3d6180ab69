"""Numeric series: reading them, their tokens, and their windows."""

import json
from math import inf, nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.sources import Series, Source
from runner.data.reading import read_series
from runner.data.series import Scale, SeriesCodec, series_rows
from runner.errors import UserError

CODEC = SeriesCodec(Series())
seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def saved(path, content, **keys):
    path.write_text(content, encoding="utf-8")
    return Source(path=str(path), **keys)


def near(values):
    return pytest.approx(values, abs=1e-9, nan_ok=True)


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


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "month,level\n2020-01,1.5\n2020-02,\n2020-03,-1200\n"),
        ("a.csv", "Levels, 2020\n\nmonth;level\nJan;1,5\nFeb;NA\nMar;-1.200\n"),
        ("a.csv", ',0\n0,1.5\n1,NaN\n2,"-1,200"\n'),
        ("a.csv", "Levels\nlevel\n1,5\n\n-1 200\n\n"),
        ("a.txt", "1.5\nnull\n-1.2e3\n"),
        ("a.jsonl", '{"y": 1.5}\n{"y": null}\n{"y": "-1200"}\n'),
        ("a.jsonl", '{"id": 7, "target": [1.5, NaN, -1200]}\n'),
        ("a.csv", 'id,target\n7,"[1.5, null, -1200]"\n'),
        ("a.json", "[1.5, null, -1200]"),
    ],
)
def test_a_series_reads_the_same_from_every_layout(tmp_path, name, content):
    [series] = read_series(saved(tmp_path / name, content))
    assert series.values == near([1.5, nan, -1200])


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("year,level\n2020,1\n", {}, "'year', 'level'.*data.columns.values"),
        ("year,level\n2020,1\n", {"columns": {"values": "levl"}}, "Did you mean level"),
        ("day;level\nMon;1,234\n", {}, ":2 has '1,234'.*decimals or thousands"),
        ("day;level\nMon;1,5\nTue;1.5\n", {}, "one decimal mark"),
        ("1,5\n2,5\n", {}, "no header"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, content, keys, message):
    with pytest.raises(UserError, match=message):
        list(read_series(saved(tmp_path / "a.csv", content, **keys)))


@pytest.mark.parametrize(
    ("row", "reason"), [("2,inf", "infinite"), ("2,x", "not a number"), ("Total,1", "sums up")]
)
def test_a_bad_cell_is_reported_and_moves_no_other_value(tmp_path, row, reason):
    source = saved(tmp_path / "a.csv", f"t,y\n1,1\n{row}\n3,3\n", columns={"values": "Y"})
    bad, series = read_series(source)
    assert (bad.source, series.values) == (f"{source.path}:3", near([1, nan, 3]))
    assert reason in bad.reason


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
