"""Reading numeric series from files: their layouts, numbers and dates."""

from datetime import date, datetime, timedelta
from math import nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.sources import Source
from runner.errors import UserError
from runner.series.reader import read_series

from support.series_files import near, saved

seeded = settings(max_examples=60, deadline=None, derandomize=True, database=None)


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


def month(number):
    return datetime(1950 + number // 12, number % 12 + 1, 1)


MONTHS = [month(number) for number in range(300)]
DAYS = [datetime(2023, 12, 1) + timedelta(days) for days in range(120)]
HOURS = [datetime(2024, 2, 28) + timedelta(hours=hours) for hours in range(60)]
CALENDARS = [
    *[(MONTHS, f"{{:{each}}}") for each in ("%Y-%m", "%Y-%m-%d", "%b %Y", "%B %Y", "%b-%y")],
    *[(MONTHS, f"{{:{each}}}") for each in ("%m/%d/%Y", "%d/%m/%Y", "%Y%m", "%YM%m", "%m/%Y")],
    *[(DAYS, f"{{:{each}}}") for each in ("%d.%m.%Y", "%m/%d/%y", "%Y%m%d", "%d-%b-%Y")],
    *[(HOURS, f"{{:{each}}}") for each in ("%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ")],
    *[(HOURS, f"{{:{each}}}") for each in ("%Y-%m-%dT%H:%M:%S+02:00", "%d/%m/%Y %H:%M")],
    ([each - timedelta(1) for each in MONTHS], "{:%Y-%m-%d}"),
    ([each for each in DAYS if each.weekday() < 5][:-4], "{:%Y-%m-%d}"),
    (DAYS[::7], "{:%G-W%V}"),
    ([f"{each.year}-Q{each.month // 3 + 1}" for each in MONTHS[::3]], "{}"),
    (range(1900, 1960), "{}"),
    (range(1, 60), "day {}"),
    (range(1_700_000_000, 1_700_100_000, 3600), "{}"),
]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(("times", "spelling"), CALENDARS)
def test_dates_give_the_order_the_gaps_and_the_next_dates(tmp_path, times, spelling, step):
    dates = list(map(spelling.format, times))
    lines = [f"{each},{n}.5" for n, each in enumerate(dates[:-3]) if n not in (4, 5)][::step]
    footer = ["", "Average,12.5", "Source: a ministry, its office, 2024", "2024 is provisional"]
    text = "\n".join(["date,level", *lines, *footer])
    [series] = read_series(saved(tmp_path / "a.csv", text, columns={"values": "level"}))
    assert series.values == near([nan if n in (4, 5) else n + 0.5 for n in range(len(dates) - 3)])
    assert list(map(series.date_at, range(len(dates)))) == dates
    assert "a footer of 3 rows" in series.notes[-1]
    assert any("time order" in note for note in series.notes) == (step < 0)


@pytest.mark.parametrize(
    ("content", "values", "following"),
    [
        ("Year,Month,y\n2021,1,3\n2020,12,2\n2020,11,1\n", [1, 2, 3], "2021-02"),
        ("year,month,y\n2020,Nov,1\n2021,Jan,3\n", [1, 3], "2021-Mar"),
        ("year,quarter,y\n2021,Q1,3\n2020,Q4,2\n", [2, 3], "2021-Q2"),
        ("date,hour,y\n2020-01-01,22,1\n2020-01-01,23,2\n", [1, 2], "2020-01-02 00:00"),
        (
            "date,y\n3/9/2020,2\n3/8/2020,1\n3/13/2020,6\n3/10/2020,3\n",
            [1, 2, 3, nan, nan, 6],
            "03/14/2020",
        ),
        (
            "year,period,y\n" + "".join(f"{2020 - n // 2},{'ba'[n % 2]},{-n}\n" for n in range(8)),
            range(-7, 1),
            None,
        ),
        ("week,y\n51,1\n52,2\n1,3\n2,4\n", [1, 2, 3, 4], None),
        ("date,y\n2020-09-01,3\n2020-01-05,2\n2020-01-02,1\n", [1, 2, 3], None),
        ("date,y\n2020-01-02,3\n2020-01-01,2\n2020-01-01,1\n", [1, 2, 3], None),
        ("date,y\n2020-04,4\n2020-33,3\n2020-02,2\n2020-01,1\n", [1, 2, 3, 4], None),
        ("date,y\n01/02/2020,1\n01/03/2020,2\n", [1, 2], None),
        ("y\n1\n2\n\nSource: a ministry\n", [1, 2], None),
        (
            "at,y\n" + "".join(f"d{n},{n}\n" for n in range(5)) + "d5,\nTotal,10\nA note,\n",
            [*range(5), nan],
            None,
        ),
    ],
)
def test_other_ways_to_keep_time(tmp_path, content, values, following):
    [series] = read_series(saved(tmp_path / "a.csv", content, columns={"values": "y"}))
    assert series.values == near(list(values))
    assert (series.date_at and series.date_at(len(values))) == following


def test_parquet_dates_count_too(tmp_path):
    import pyarrow.parquet

    table = pyarrow.table({"day": [date(2024, 3, 1), date(2024, 2, 29)], "values": [2, 1]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    [series] = read_series(Source(path=str(tmp_path / "a.parquet")))
    assert (series.values, series.date_at(2)) == ([1, 2], "2024-03-02")


@seeded
@given(st.permutations([(shop, n) for shop in ("007", "b", "7") for n in range(9)]))
def test_many_series_in_one_file_in_any_order(tmp_path_factory, rows):
    first_value = {"b": 0, "7": 10, "007": 30}
    lines = (f"{month(n):%Y-%m},{shop},{first_value[shop] + n}" for shop, n in rows)
    path = tmp_path_factory.getbasetemp() / "many.csv"
    source = saved(path, "\n".join(["month,shop,sold", *lines]), columns={"series": "Shop"})
    found = {each.name: each.values for each in read_series(source)}
    assert found == {"b": [*range(9)], "7": [*range(10, 19)], "007": [*range(30, 39)]}
    unnamed = source.model_copy(update={"columns": {"values": "sold"}})
    with pytest.raises(UserError, match=r"data\.columns\.series=shop"):
        list(read_series(unnamed))
    assert len(next(read_series(unnamed, ignore=["shop"])).values) == 27


def test_a_column_without_numbers_gets_one_message(tmp_path):
    source = saved(tmp_path / "a.csv", "day,share\n1,5%\n2,6%\n", columns={"values": "share"})
    with pytest.raises(UserError, match=r"'share' .* holds no numbers, but such as '5%'"):
        list(read_series(source))
