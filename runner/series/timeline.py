"""Puts a column's values in time order, with a gap wherever a date is missing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from runner.data.files.records import plain_name
from runner.errors import UserError
from runner.series.dates import Fields, Spelling, calendar_of
from runner.system.console import count


@dataclass(slots=True)
class Entry:
    place: str
    fields: Fields
    """Empty for a bad row."""
    cell: Any
    value: float = math.nan


@dataclass(slots=True)
class NumberSeries:
    source: str
    values: list[float]
    """NaN marks a gap."""
    name: str = ""
    places: list[str] | None = None
    """Where each value lies, for a series that runs down a column."""
    date_at: Callable[[int], str] | None = None
    """The date of a value, by its index. It goes on past the last one."""
    notes: list[str] = field(default_factory=list)


def _series(entries: Sequence[Entry], original: Sequence[Entry], *notes: str) -> NumberSeries:
    values, places = [each.value for each in entries], [each.place for each in entries]
    return NumberSeries(original[0].place, values, "", places, notes=list(notes))


def _turns(times: Sequence[Any]) -> tuple[int, int]:
    """How often they rise from one row to the next, and how often they fall."""
    pairs = list(pairwise(each for each in times if each is not None))
    return sum(a < b for a, b in pairs), sum(a > b for a, b in pairs)


def _best_readings(
    entries: list[Entry], spellings: list[Spelling]
) -> list[tuple[Spelling, list[Any]]]:
    """01/02/2024 is read in the way that gives dates to most rows, and leaves the fewest gaps."""
    ranked: dict[tuple[float, ...], dict[tuple[Any, ...], Spelling]] = {}
    for spelling in spellings:
        times: list[Any] = spelling.times([each.fields for each in entries])
        calendar = calendar_of(sorted(set(times) - {None})) if spellings[1:] else None
        span = calendar.places[-1] if calendar else math.inf
        rank = (times.count(None), span, min(_turns(times)))
        ranked.setdefault(rank, {}).setdefault(tuple(times), spelling)
    return [(spelling, list(times)) for times, spelling in ranked[min(ranked)].items()]


def _refuse_many_series(entries: list[Entry], times: list[Any], taken: list[str | None]) -> None:
    """If another column tells the rows of one date apart, and each of its values has many dates."""
    if None in times or len(set(times)) > 0.9 * len(times):
        return
    for name in (each for each in entries[0].fields if each not in taken):
        keys = [str(entry.fields.get(name)) for entry in entries]
        if len(set(zip(keys, times, strict=True))) == len(keys) >= 3 * len(set(keys)):
            raise UserError(
                f"{entries[0].place.rpartition(':')[0]} has several rows for one date. If each "
                f"{name!r} has a series of its own, type data.columns.series={name}, or for "
                f"forecast --names={name}. If not, data.ignore={name}."
            )


def in_time_order(
    entries: list[Entry], spellings: list[Spelling], taken: list[str | None]
) -> NumberSeries:
    """`taken` are the columns of the values and of the series' names."""
    good = [each for each in entries if each.fields]
    if not spellings or len(good) < min(3, len(entries)):  # Two dates tell no step.
        return _series(entries, entries)
    (spelling, times), *rivals = _best_readings(good, spellings)
    rises, falls = _turns(times)
    is_count, oldest_first = spelling.format.endswith("%n"), entries[:: -1 if falls > rises else 1]
    is_year = is_count and plain_name(spelling.columns[0]) == "year"
    if not is_year or (rises and falls):  # A year has many rows, unless the years start again.
        _refuse_many_series(good, times, [*taken, *spelling.columns])
    if is_count and len(good) - 1 not in (rises, falls):
        # Counts that start again, as a year's weeks do, tell no order.
        return _series(oldest_first if is_year else entries, entries)
    if None in times:
        odd = good[times.index(None)]
        doubt = f"{odd.place}: {spelling.text(odd.fields)!r:.40} is no date like the others"
    elif rivals:
        doubt = f"{good[0].place}: the dates could be {spelling.format} or {rivals[0][0].format}"
    else:
        return _by_date(entries, list(zip(times, good, strict=True)), spelling)
    way = "bottom up" if falls > rises else "top down"
    return _series(oldest_first, entries, f"{doubt}, so the rows are taken {way}, without dates.")


def _by_date(
    entries: list[Entry], dated: list[tuple[Any, Entry]], spelling: Spelling
) -> NumberSeries:
    start, (rises, falls) = entries[0].place, _turns([time for time, _ in dated])
    # In a file with the newest first, so are the rows of one date.
    dated = sorted(dated[:: -1 if falls > rises else 1], key=lambda each: each[0])
    times, good = [time for time, _ in dated], [entry for _, entry in dated]
    notes = [f"{start}: the rows are put in time order."] * bool(falls)
    if not (calendar := calendar_of(times)):
        again = next((entry for (a, _), (b, entry) in pairwise(dated) if a == b), None)
        cause = f"{again.place}: a date stands twice" if again else f"{start}: the dates are uneven"
        notes += [f"{cause}, so each row counts as one step, without a date."] * (len(good) > 1)
        return _series(good if falls else entries, entries, *notes)
    by_place, filled = dict(zip(calendar.places, good, strict=True)), list[Entry]()
    for place in range(calendar.places[-1] + 1):
        filled.append(by_place.get(place) or Entry(filled[-1].place, {}, None))
    if missing := len(filled) - len(good):
        notes.append(f"{start}: gaps stand for {count(missing, 'date')} without a row.")
    series, like = _series(filled, entries, *notes), spelling.text(good[-1].fields)
    series.date_at = lambda index: spelling.write(calendar.time_at(index), like)
    return series
