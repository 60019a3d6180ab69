"""Finds the columns that hold a table's dates, and parses and formats dates as the table does."""

import re
import warnings
from calendar import monthrange
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from runner.data.files.cells import is_gap, is_number
from runner.data.files.records import normalize_name

Fields = dict[str, Any]
Time = datetime | int
"""The time of a value in a series: a date, or a counter such as a year or the 12 of "day 12"."""
_TIME_COLUMNS = {"year", "quarter", "month", "week", "day", "hour", "date", "time", "timestamp",
                 "period", "step", "t", "ds"}  # fmt: skip
"""The names of the columns in which a plain number may be a date or a counter."""
_EXTRA_FORMATS = ("%Y-%m", "%Y-%b", "%Y-%B", "%Y %b", "%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%b %y",
                  "%d-%b-%y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%m/%d/%y %H:%M",
                  "%d/%m/%y %H:%M", "%Y/%m", "%m/%Y", "%m.%Y", "%m-%Y", "%YM%m", "%Y%m", "%G-W%V",
                  "%Y-Q%q", "%YQ%q", "%Y Q%q", "Q%q %Y", "Q%q-%Y")  # fmt: skip
"""The date formats to try in addition to those that pandas guesses. `%q` stands for a quarter."""
_COLUMN_COMBINATIONS = (
    ("year", "month", "day", "hour"),
    ("year", "month", "day"),
    ("year", "month"),
    ("year", "quarter"),
    ("date", "time"),
    ("date", "hour"),
)
_LAST_TWO_DIGIT_YEAR = 2068
"""The latest year that `strptime` gives for a year of two digits."""


@dataclass(frozen=True)
class DateFormat:
    """Says which columns of a table hold each row's time, and in what format."""

    columns: tuple[str, ...]
    pattern: str
    """A `strptime` format (with `%q` for a quarter), "iso" for ISO 8601, or a counter's prefix
    followed by `%n`, as in "day %n"."""

    @property
    def is_counter(self) -> bool:
        """Whether the times are plain integers, such as years or step numbers, and not dates."""
        return self.pattern.endswith("%n")

    def text(self, fields: Fields) -> str:
        """Returns a row's time as text, joining separate columns such as a year and a month."""
        return _time_text(fields, self.columns)

    def parse(self, text: str) -> Time | None:
        """Returns the date, or integer time such as a year, in `text`. None if it does not fit."""
        pattern = self.pattern
        if self.is_counter:
            match = re.fullmatch(re.escape(pattern.removesuffix("%n")) + r"(\d{1,18})(\.0)?", text)
            return int(match[1]) if match else None
        if pattern == "iso":
            return _parse_iso(text)
        if "%q" in pattern:  # A quarter is parsed as its first month.
            text = re.sub(r"Q([1-4])\b", lambda match: f"Q{3 * int(match[1]) - 2}", text)
        elif "%V" in pattern:  # A week is parsed as its Monday.
            text += " 1"
            pattern += " %u"
        with suppress(ValueError):
            date = datetime.strptime(text, pattern.replace("%q", "%m"))
            # Without separators, a counter such as 20111 would pass for January 2011.
            if not text.isdigit() or date.strftime(pattern) == text:
                return date
        return None

    def format(self, time: Time, example: str) -> str:
        """Returns a time as text in this format.

        `example` is a time from the file, whose precision and separators an ISO date copies.
        """
        if isinstance(time, int):
            return f"{self.pattern.removesuffix('%n')}{time}"
        if self.pattern == "iso":
            return _format_iso(time, example)
        quarter = (time.month + 2) // 3
        return time.strftime(self.pattern.replace("%q", str(quarter)))

    def times(self, rows: Sequence[Fields]) -> list[Time | None]:
        """Returns the time of each row, with None for a row whose time does not fit the format."""
        times = [self.parse(self.text(fields)) for fields in rows]
        dates = [time for time in times if isinstance(time, datetime)]
        if len({date.tzinfo is None for date in dates}) > 1:
            # Dates with and without a time zone cannot be compared, so the zones are dropped.
            corrected = iter([date.replace(tzinfo=None) for date in dates])
        elif dates and "%y" in self.pattern:
            corrected = _with_inferred_centuries(dates)
        else:
            return times
        return [None if time is None else next(corrected) for time in times]


def find_date_formats(rows: list[Fields], taken: Sequence[str | None]) -> list[DateFormat]:
    """Returns every format that fits the first column of dates in a sample of a table's rows.

    If no column holds dates, returns the format of the first column of integer times, such as years
    or step numbers, or an empty list. The columns in `taken` are not considered.
    """
    all_columns = dict.fromkeys(name for row in rows for name in row)
    free_columns = [name for name in all_columns if name not in taken]
    sample = rows[:: len(rows) // 40 + 1]
    counters = []
    for columns in _candidate_columns(free_columns[:50]):
        formats = _fitting_formats(columns, sample)
        if dates := [format for format in formats if not format.is_counter]:
            return dates
        counters += formats
    return counters[:1]


def _candidate_columns(columns: list[str]) -> Iterator[tuple[str, ...]]:
    """Yields the sets of columns that could hold a date: combinations first, then single ones."""
    by_plain_name = {normalize_name(column): column for column in columns}
    for parts in _COLUMN_COMBINATIONS:
        if by_plain_name.keys() >= set(parts):
            yield tuple(by_plain_name[part] for part in parts)
    for column in columns:
        yield (column,)


def _fitting_formats(columns: tuple[str, ...], rows: list[Fields]) -> list[DateFormat]:
    """Returns the date formats that parse these columns in more than half of the rows."""
    texts = [_time_text(row, columns)[:60] for row in rows]
    patterns: list[str] = []
    for text in texts[:2]:
        patterns += _candidate_patterns(text, normalize_name(columns[0]))
    fitting = []
    for pattern in dict.fromkeys(patterns):
        format = DateFormat(columns, pattern)
        failures = sum(format.parse(text) is None for text in texts)
        if 2 * failures < len(texts):
            fitting.append(format)
    return fitting


def _candidate_patterns(text: str, column: str) -> Iterator[str]:
    """Yields the patterns of dates or integer times worth trying on `text`, a cell of `column`."""
    yield "iso"
    if _parse_iso(text):
        return
    is_time_column = column in _TIME_COLUMNS
    if len(text) > 4 and (is_time_column or not is_number(text)):
        from pandas.tseries.api import guess_datetime_format

        with warnings.catch_warnings(action="ignore"):
            guesses = [guess_datetime_format(text, dayfirst) for dayfirst in (False, True)]
        # With `dayfirst`, pandas also guesses year-day-month, which is not a real format.
        yield from (guess for guess in guesses if guess and not re.match("%Y.?%d", guess))
        yield from _EXTRA_FORMATS
    # Six to eight digits are no counter, because a year and its week jump from 202052 to 202101.
    if is_time_column and (match := re.fullmatch(r"(\D*)(\d{1,5}|\d{9,18})(\.0)?", text)):
        yield f"{match[1]}%n"


def _time_text(fields: Fields, columns: tuple[str, ...]) -> str:
    """Joins a row's cells in the date columns into one text, such as "2024-03" or "2024-Q1"."""
    cells = [fields.get(name) for name in columns]
    text, *later_parts = ("" if is_gap(cell) else " ".join(str(cell).split()) for cell in cells)
    for name, part in zip(map(normalize_name, columns[1:]), later_parts, strict=True):
        if name in ("time", "hour"):
            text += f" {part:0>2}:00" if part.isdigit() else f" {part}"
        elif name == "quarter":
            text += f"-Q{part.upper().lstrip('Q')}"
        else:
            text += f"-{part:0>2}"
    return text


def _parse_iso(text: str) -> datetime | None:
    """Parses an ISO 8601 time that starts with YYYY-MM-DD. Returns None for any other text."""
    if text[4:5] == "-" and text[7:8] == "-":
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    return None


def _format_iso(time: datetime, example: str) -> str:
    """Formats a time in ISO 8601, with the same precision, separator and "Z" as `example`."""
    if len(example) <= len("YYYY-MM-DD"):
        return time.date().isoformat()
    has_seconds = example[16:17] == ":"
    text = time.isoformat(sep=example[10], timespec="auto" if has_seconds else "minutes")
    return text.replace("+00:00", "Z") if example.endswith("Z") else text


def _with_inferred_centuries(dates: list[datetime]) -> Iterator[datetime]:
    """Moves dates that had two-digit years into the century that keeps each near the one before."""
    import numpy as np

    years = np.unwrap([date.year for date in dates], period=100).astype(int)
    if years.max() > _LAST_TWO_DIGIT_YEAR:
        years -= 100
    for date, year in zip(dates, years.tolist(), strict=True):
        yield date.replace(year=year, day=min(date.day, monthrange(year, date.month)[1]))
