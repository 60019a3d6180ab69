"""Puts the values of a table's column in time order, with NaN wherever a date has no row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from runner.data.files.records import normalize_name
from runner.errors import UserError
from runner.series.calendars import Calendar, calendar_of
from runner.series.dates import DateFormat, Fields
from runner.system.console import count


@dataclass(slots=True)
class Entry:
    """One table row of a time series that is stored as one value per row."""

    place: str
    """The place that the row was read from, as "path:line"."""
    fields: Fields
    """All fields of the row. The dict is empty if the entry stands for a bad or a missing row."""
    cell: Any
    """The row's cell in the column of values, before it is converted to a number."""
    value: float = math.nan


@dataclass(slots=True)
class NumberSeries:
    """One numeric time series that was read from a file."""

    source: str
    """The place where the series starts, as "path:line"."""
    values: list[float]
    """The values in time order, with NaN for each missing one."""
    name: str = ""
    places: list[str] | None = None
    """The "path:line" of each value, or None if the whole series was a list in one row."""
    date_at: Callable[[int], str] | None = None
    """Returns the date of the value at an index, which may lie past the end of the series. The
    field is None if the series has no evenly spaced dates."""
    notes: list[str] = field(default_factory=list)
    """Messages for the user about how the series was read."""


def in_time_order(
    entries: list[Entry], date_formats: list[DateFormat], taken: list[str | None]
) -> NumberSeries:
    """Returns the rows of one series as a `NumberSeries`, sorted by date if their dates are clear.

    `date_formats` are the possible ways to read the dates. `taken` are the columns that hold the
    values and the series' names.
    """
    start = entries[0].place
    readable = [entry for entry in entries if entry.fields]
    # If bad rows leave fewer than three dates, those do not show the step between two rows.
    if not date_formats or len(readable) < min(3, len(entries)):
        return _series(start, entries)
    (date_format, times), *rivals = _best_readings(readable, date_formats)
    rises, falls = _count_rises_and_falls(times)
    oldest_first = entries[::-1] if falls > rises else entries
    is_year = date_format.is_counter and normalize_name(date_format.columns[0]) == "year"
    # One series may have many rows in a year. Only years that start again suggest several series.
    if not is_year or (rises and falls):
        _refuse_mixed_series(readable, times, [*taken, *date_format.columns])
    is_strictly_monotonic = len(readable) - 1 in (rises, falls)
    if date_format.is_counter and not is_strictly_monotonic:
        # A counter that repeats or starts again, as the weeks of a year do, cannot sort the rows.
        return _series(start, oldest_first if is_year else entries)
    if None in times:
        odd = readable[times.index(None)]
        doubt = f"{odd.place}: {date_format.text(odd.fields)!r:.40} is no date like the others"
    elif rivals:
        rival, _ = rivals[0]
        doubt = f"{readable[0].place}: the dates could be {date_format.pattern} or {rival.pattern}"
    else:
        return _sorted_by_date(entries, list(zip(times, readable, strict=True)), date_format)
    direction = "bottom up" if falls > rises else "top down"
    note = f"{doubt}, so the rows are taken {direction}, without dates."
    return _series(start, oldest_first, [note])


def _series(source: str, entries: Sequence[Entry], notes: Sequence[str] = ()) -> NumberSeries:
    values = [entry.value for entry in entries]
    places = [entry.place for entry in entries]
    return NumberSeries(source, values, places=places, notes=list(notes))


def _count_rises_and_falls(times: Sequence[Any]) -> tuple[int, int]:
    """Returns how often the time rises from one row to the next, and how often it falls."""
    neighbours = list(pairwise(time for time in times if time is not None))
    rises = sum(before < after for before, after in neighbours)
    falls = sum(before > after for before, after in neighbours)
    return rises, falls


def _best_readings(
    entries: list[Entry], date_formats: list[DateFormat]
) -> list[tuple[DateFormat, list[Any]]]:
    """Returns the date format that fits the rows best, with their times, or several in a tie.

    A date such as 01/02/2024 is ambiguous. The best format parses the most rows, then leaves the
    fewest missing dates, and then has the fewest rows out of order.
    """
    rows = [entry.fields for entry in entries]
    readings_by_rank: dict[tuple[float, ...], dict[tuple[Any, ...], DateFormat]] = {}
    for date_format in date_formats:
        times: list[Any] = date_format.times(rows)
        calendar = calendar_of(sorted(set(times) - {None})) if len(date_formats) > 1 else None
        span = calendar.positions[-1] if calendar else math.inf
        rank = (times.count(None), span, min(_count_rises_and_falls(times)))
        # Formats that give the same times count as one reading.
        readings_by_rank.setdefault(rank, {}).setdefault(tuple(times), date_format)
    best = readings_by_rank[min(readings_by_rank)]
    return [(date_format, list(times)) for times, date_format in best.items()]


def _refuse_mixed_series(entries: list[Entry], times: list[Any], taken: list[str | None]) -> None:
    """Raises `UserError` if the rows of one series look like several series, such as one per shop.

    That is so if dates repeat, another column tells the rows of a date apart, and that column's
    values have at least three rows each on average.
    """
    if None in times or len(set(times)) > 0.9 * len(times):
        return
    for name in entries[0].fields:
        if name in taken:
            continue
        keys = [str(entry.fields.get(name)) for entry in entries]
        tells_rows_apart = len(set(zip(keys, times, strict=True))) == len(keys)
        if tells_rows_apart and len(keys) >= 3 * len(set(keys)):
            raise UserError(
                f"{entries[0].place.rpartition(':')[0]} has several rows for one date. If each "
                f"{name!r} has a series of its own, type data.columns.series={name}, or for "
                f"forecast --names={name}. If not, data.ignore={name}."
            )


def _sorted_by_date(
    entries: list[Entry], dated: list[tuple[Any, Entry]], date_format: DateFormat
) -> NumberSeries:
    """Returns a series sorted by date. If the dates are evenly spaced, missing ones become NaN.

    `entries` are all rows in file order, and `dated` pairs each readable one with its time.
    """
    start = entries[0].place
    rises, falls = _count_rises_and_falls([time for time, _ in dated])
    if falls > rises:  # In a file that lists the newest date first, rows of one date do so too.
        dated = dated[::-1]
    dated = sorted(dated, key=lambda pair: pair[0])
    ordered = [entry for _, entry in dated]
    notes = []
    if falls:
        notes.append(f"{start}: the rows are put in time order.")
    calendar = calendar_of([time for time, _ in dated])
    if calendar is None:
        if len(dated) > 1:
            cause = _why_no_calendar(start, dated)
            notes.append(f"{cause}, so each row counts as one step, without a date.")
        return _series(start, ordered if falls else entries, notes)
    filled = _fill_missing_dates(ordered, calendar)
    if missing := len(filled) - len(ordered):
        notes.append(f"{start}: gaps stand for {count(missing, 'date')} without a row.")
    series = _series(start, filled, notes)
    example = date_format.text(ordered[-1].fields)
    series.date_at = lambda index: date_format.format(calendar.time_at(index), example)
    return series


def _why_no_calendar(start: str, dated: list[tuple[Any, Entry]]) -> str:
    for (previous_time, _), (time, entry) in pairwise(dated):
        if time == previous_time:
            return f"{entry.place}: a date stands twice"
    return f"{start}: the dates are uneven"


def _fill_missing_dates(entries: list[Entry], calendar: Calendar) -> list[Entry]:
    """Returns a series' rows in date order, with a NaN value inserted for each missing date."""
    by_position = dict(zip(calendar.positions, entries, strict=True))
    filled: list[Entry] = []
    for position in range(calendar.positions[-1] + 1):
        filled.append(by_position.get(position) or Entry(filled[-1].place, {}, None))
    return filled
