"""Finds a table's dates and reads them as numbers on a calendar, which can go on past its end."""

import re
import warnings
from calendar import monthrange
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from functools import partial
from itertools import pairwise
from typing import Any

from runner.data.files.records import plain_name
from runner.series.numerals import is_gap, is_number

Fields = dict[str, Any]
Time = datetime | int
"""A date, or a count such as a year or the 12 of `day 12`."""
_COUNTERS = {"year", "quarter", "month", "week", "day", "hour", "date", "time", "timestamp",
             "period", "step", "t", "ds"}  # fmt: skip
# Those that pandas does not guess. %q stands for a quarter.
_FORMATS = ("%Y-%m", "%Y-%b", "%Y-%B", "%Y %b", "%b %Y", "%B %Y", "%b-%Y", "%b-%y", "%b %y",
            "%d-%b-%y", "%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%m/%d/%y %H:%M", "%d/%m/%y %H:%M",
            "%Y/%m", "%m/%Y", "%m.%Y", "%m-%Y", "%YM%m", "%Y%m", "%G-W%V",
            "%Y-Q%q", "%YQ%q", "%Y Q%q", "Q%q %Y", "Q%q-%Y")  # fmt: skip
_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class Spelling:
    """How a file writes its times."""

    columns: tuple[str, ...]
    format: str
    """As for `strptime`, `iso`, or for a count the text before it and `%n`."""

    def text(self, fields: Fields) -> str:
        cells = [fields.get(name) for name in self.columns]
        first, *rest = ("" if is_gap(cell) else " ".join(str(cell).split()) for cell in cells)
        for name, cell in zip(map(plain_name, self.columns[1:]), rest, strict=True):
            if name in ("time", "hour"):
                first += f" {cell:0>2}:00" if cell.isdigit() else f" {cell}"
            else:
                first += f"-Q{cell.upper().lstrip('Q')}" if name == "quarter" else f"-{cell:0>2}"
        return first

    def read(self, text: str) -> Time | None:
        format = self.format
        if format.endswith("%n"):
            found = re.fullmatch(re.escape(format[:-2]) + r"(\d{1,18})(\.0)?", text)
            return int(found[1]) if found else None
        if "%q" in format:
            text = re.sub(r"Q([1-4])\b", lambda found: f"Q{3 * int(found[1]) - 2}", text)
        elif "%V" in format:
            text, format = text + " 1", format + " %u"
        with suppress(ValueError):
            if format == "iso":
                return datetime.fromisoformat(text) if text[4:5] == "-" == text[7:8] else None
            found_date = datetime.strptime(text, format.replace("%q", "%m"))
            # Without separators, a count such as 20111 would pass for January 2011.
            return None if text.isdigit() and found_date.strftime(format) != text else found_date
        return None

    def write(self, time: Time, like: str) -> str:
        """`like` is one of the file's own cells."""
        if isinstance(time, int):
            return f"{self.format[:-2]}{time}"
        if self.format != "iso":
            return time.strftime(self.format.replace("%q", str((time.month + 2) // 3)))
        text = time.isoformat(like[10:11] or " ", "minutes" if like[16:17] != ":" else "auto")
        text = text.replace("+00:00", "Z") if like.endswith("Z") else text
        return text if like[10:] else text[:10]

    def times(self, rows: Sequence[Fields]) -> list[Time | None]:
        times = [self.read(self.text(fields)) for fields in rows]
        dates = [each for each in times if isinstance(each, datetime)]
        if len({each.tzinfo is None for each in dates}) > 1:  # The two cannot be compared.
            return [
                each.replace(tzinfo=None) if isinstance(each, datetime) else None for each in times
            ]
        if "%y" not in self.format or not dates:
            return times
        import numpy as np

        # A year of two digits lies in the century that keeps it near the row before.
        years = np.unwrap([each.year for each in dates], period=100)
        fixed = iter((years - (years.max() > 2068) * 100).tolist())
        return [
            _in_year(each, next(fixed)) if isinstance(each, datetime) else None for each in times
        ]


def _in_year(day: datetime, year: int) -> datetime:
    return day.replace(year=year, day=min(day.day, monthrange(year, day.month)[1]))


@dataclass(frozen=True)
class Calendar:
    places: list[int]
    """Where each time lies, in even steps from the first."""
    time_at: Callable[[int], Time]


def _month(last: datetime, day: int, number: int) -> datetime:
    year, month = number // 12, number % 12 + 1
    return last.replace(year=year, month=month, day=min(day, monthrange(year, month)[1]))


def _numbered(times: list[Any]) -> tuple[list[int], Callable[[int], Time]]:
    """Each time in the largest unit that fits them all, and the way back."""
    first, last = times[0], times[-1]
    if isinstance(first, int):
        return times, int
    if len({each.time() for each in times}) > 1:
        return [
            (each - first) // _TICK for each in times
        ], lambda ticks: last + (ticks * _TICK - (last - first))
    day = max(each.day for each in times)
    if all(each.day == min(day, monthrange(each.year, each.month)[1]) for each in times):
        return [12 * each.year + each.month - 1 for each in times], partial(_month, last, day)
    import numpy as np

    # A market or a shop is closed on some weekdays, and those are no gaps.
    seen, days = {each.weekday() for each in times}, [each.date() for each in times]
    week = [weekday in seen or len(times) < 15 for weekday in range(7)]

    def nth_day(number: int) -> datetime:
        found: date = np.busday_offset(days[0], number, weekmask=week).item()
        return datetime.combine(found, last.timetz())

    return np.busday_count(days[0], days, weekmask=week).tolist(), nth_day


def calendar_of(times: Sequence[Time]) -> Calendar | None:
    """For rising times that are evenly spaced, with no more missing than there are."""
    if len(times) < 2:
        return None
    numbers, time_of = _numbered(list(times))
    steps = Counter(after - before for before, after in pairwise(numbers))
    step = min(steps)
    if not step or any(each % step for each in steps):
        return None
    places = [(number - numbers[0]) // step for number in numbers]
    if places[-1] >= 2 * len(places):
        return None
    return Calendar(places, lambda place: time_of(numbers[0] + place * step))


def _formats(text: str, name: str) -> Iterator[str]:
    yield "iso"
    if Spelling((), "iso").read(text):
        return
    if len(text) > 4 and not (is_number(text) and name not in _COUNTERS):
        from pandas.tseries.api import guess_datetime_format

        with warnings.catch_warnings(action="ignore"):
            guesses = [guess_datetime_format(text, dayfirst) for dayfirst in (False, True)]
        yield from (each for each in guesses if each and not re.match("%Y.?%d", each))
        yield from _FORMATS
    # Six digits may be a year and its week, which skip from 52 to 101.
    if name in _COUNTERS and (found := re.fullmatch(r"(\D*)(\d{1,5}|\d{9,18})(\.0)?", text)):
        yield f"{found[1]}%n"


def _column_sets(columns: list[str]) -> Iterator[tuple[str, ...]]:
    """A date may be spread over several columns. Those come first."""
    named = {plain_name(each): each for each in columns}
    for parts in (("year", "month", "day", "hour"), ("year", "month", "day"), ("year", "month"),
                  ("year", "quarter"), ("date", "time"), ("date", "hour")):  # fmt: skip
        if named.keys() >= set(parts):
            yield tuple(named[part] for part in parts)
    yield from ((each,) for each in columns)


def find_spellings(rows: list[Fields], taken: Sequence[str | None]) -> list[Spelling]:
    """The ways to read the first column of dates, or else of counts. `rows` are a sample."""
    counters = []
    columns = [each for each in dict.fromkeys(n for row in rows for n in row) if each not in taken]
    for names in _column_sets(columns[:50]):
        texts = [Spelling(names, "").text(row)[:60] for row in rows[:: len(rows) // 40 + 1]]
        tried = (each for text in texts[:2] for each in _formats(text, plain_name(names[0])))
        spellings = [Spelling(names, format) for format in dict.fromkeys(tried)]
        found = [
            each for each in spellings if 2 * [*map(each.read, texts)].count(None) < len(texts)
        ]
        if dates := [each for each in found if not each.format.endswith("%n")]:
            return dates
        counters += found
    return counters[:1]
