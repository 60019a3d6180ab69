"""Finds the regular step between a series' times, to locate missing dates and name future ones."""

from calendar import monthrange
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

from runner.series.dates import Time

_MICROSECOND = timedelta(microseconds=1)
_DATES_TO_INFER_WEEKDAYS = 15
"""A series needs at least this many dates before a weekday that never occurs counts as closed."""

_Numbering = tuple[list[int], Callable[[int], Time]]
"""Times as integers in some unit, and the function that turns such an integer back into a time."""


@dataclass(frozen=True)
class Calendar:
    """The evenly spaced grid of times that the values of a series lie on."""

    positions: list[int]
    """The index on the grid of each time in the series. The first time has index 0."""
    time_at: Callable[[int], Time]
    """Returns the time at an index on the grid, which may lie past the end of the series."""


def calendar_of(times: Sequence[Time]) -> Calendar | None:
    """Returns the evenly spaced grid that sorted times lie on.

    Returns None if there are fewer than two times, if one repeats, if their spacing is uneven, or
    if more than half of the grid would be missing.
    """
    if len(times) < 2:
        return None
    numbers, to_time = _in_largest_unit(list(times))
    differences = {after - before for before, after in pairwise(numbers)}
    step = min(differences)
    if step == 0 or any(difference % step for difference in differences):
        return None
    positions = [(number - numbers[0]) // step for number in numbers]
    if positions[-1] >= 2 * len(positions):
        return None
    return Calendar(positions, lambda position: to_time(numbers[0] + position * step))


def _in_largest_unit(times: list[Any]) -> _Numbering:
    """Converts times to integers in the largest unit that fits: months, days or microseconds."""
    if isinstance(times[0], int):
        return times, int
    if len({time.time() for time in times}) > 1:
        return _in_microseconds(times)
    day = max(time.day for time in times)
    if all(time.day == _day_in_month(time.year, time.month, day) for time in times):
        return _in_months(times, day)
    return _in_open_days(times)


def _day_in_month(year: int, month: int, day: int) -> int:
    """Returns `day`, or the month's last day if the month is shorter than that."""
    return min(day, monthrange(year, month)[1])


def _in_microseconds(times: list[datetime]) -> _Numbering:
    first, last = times[0], times[-1]

    def to_time(number: int) -> datetime:
        # Counting from the last time gives future times its offset from UTC.
        return last + (number * _MICROSECOND - (last - first))

    return [(time - first) // _MICROSECOND for time in times], to_time


def _in_months(times: list[datetime], day: int) -> _Numbering:
    def to_time(number: int) -> datetime:
        year = number // 12
        month = number % 12 + 1
        return times[-1].replace(year=year, month=month, day=_day_in_month(year, month, day))

    return [12 * time.year + time.month - 1 for time in times], to_time


def _in_open_days(times: list[datetime]) -> _Numbering:
    """Numbers dates by day, skipping the weekdays that never occur among them.

    A market or a shop is closed on some weekdays, and those days are not missing values.
    """
    import numpy as np

    days = [time.date() for time in times]
    if len(days) < _DATES_TO_INFER_WEEKDAYS:
        is_open = [True] * 7
    else:
        weekdays = {day.weekday() for day in days}
        is_open = [weekday in weekdays for weekday in range(7)]

    def to_time(number: int) -> datetime:
        day: Any = np.busday_offset(days[0], number, weekmask=is_open).item()
        return datetime.combine(day, times[-1].timetz())

    return np.busday_count(days[0], days, weekmask=is_open).tolist(), to_time
