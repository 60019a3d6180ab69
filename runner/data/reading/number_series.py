"""Reads numeric series: a column of a file, or a list in each row."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from runner.config.sources import Source
from runner.data.reading.files import read_files
from runner.data.reading.numerals import decimal_mark, is_gap, is_number, to_number
from runner.data.reading.records import (
    Record,
    RowError,
    find_column,
    list_names,
    no_such_column,
    plain_name,
)
from runner.data.reading.values import kind_of, unpacked
from runner.data.rows import BadRow
from runner.errors import UserError

SAMPLE_ROWS = 1000
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")


@dataclass(slots=True)
class NumberSeries:
    source: str
    values: list[float]
    """NaN marks a gap."""
    places: list[str] | None = None
    """Where each value lies, for a series that runs down a column."""


def read_series(source: Source) -> Iterator[NumberSeries | BadRow]:
    """A source's series. A bad cell in a column is reported, and leaves a gap in its series."""
    named = (source.columns or {}).get("values")
    names = frozenset([plain_name(named or "values")])
    for path, found in read_files(source.model_copy(update={"format": "series"}), names):
        records = map(_with_fields, found)
        head = list(islice(records, SAMPLE_ROWS))
        if not (rows := [record[1] for record in head if not isinstance(record, BadRow)]):
            yield from (record for record in head if isinstance(record, BadRow))
            if len(head) < SAMPLE_ROWS:
                continue
            raise UserError(f"{path} has no readable row among its first {SAMPLE_ROWS:,}.")
        column = _choose_column(path, rows, named)
        cells = (_cell(record, column) for record in chain(head, records))
        if any(_is_list(row.get(column)) for row in rows):
            yield from map(_row_series, cells)
        else:
            yield from _column_series(cells)


def _with_fields(record: Record | BadRow) -> Record | BadRow:
    if isinstance(record, BadRow) or isinstance(record[1], dict):
        return record
    return record[0], {"values": record[1]}


def _cell(record: Record | BadRow, column: str) -> Record | BadRow:
    if isinstance(record, BadRow):
        return record
    place, fields = record
    label = next(iter(fields.values()), None)
    if isinstance(label, str) and label.strip(" :").lower() in TOTALS:
        return BadRow(place, f"the row {label!r} sums up the others; remove it")
    if column in fields:
        return place, fields[column]
    if found := find_column(column, fields):
        return place, fields[found[0]]
    return BadRow(place, f"there is no field {column!r}; write a gap as null")


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("["))


def _choose_column(path: str, rows: list[dict[str, Any]], named: str | None) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    if found := find_column(named or "values", columns):
        return found[0]
    if named:
        raise no_such_column(path, "values", named, columns)
    lists = [name for name in columns if _mostly_numbers(_items(rows, name))]
    # A column without a name is the row index that pandas writes.
    numeric = lists or [
        name for name in columns if name and _mostly_numbers(row.get(name) for row in rows)
    ]
    if len(numeric) == 1:
        return numeric[0]
    raise UserError(
        f"{path} has {'several numeric columns:' if numeric else 'no numeric column among'} "
        f"{list_names(numeric or columns)}. Name the series in data.columns.values."
    )


def _items(rows: list[dict[str, Any]], column: str) -> Iterator[Any]:
    for row in rows:
        if _is_list(cell := row.get(column, "")):
            yield from cell[:20] if isinstance(cell, list) else cell.strip("[] ").split(",")[:20]


def _mostly_numbers(cells: Iterable[Any]) -> bool:
    """Not all of them: one typo must be reported, not make another column the series."""
    numbers = [is_number(cell) for cell in cells if not is_gap(cell)]
    return any(numbers) and sum(numbers) * 2 >= len(numbers)


def _row_series(cell: Record | BadRow) -> NumberSeries | BadRow:
    if isinstance(cell, BadRow):
        return cell
    place, value = cell
    try:
        if not isinstance(items := unpacked(value, "the series"), list):
            raise RowError(f"the series is {kind_of(items)}, not a list of numbers")
        mark = decimal_mark((place, item) for item in items)
        return NumberSeries(place, [to_number(item, mark) for item in items])
    except RowError as error:
        return BadRow(place, str(error))


def _column_series(records: Iterable[Record | BadRow]) -> Iterator[NumberSeries | BadRow]:
    cells: list[Record] = []
    for record in records:
        if isinstance(record, BadRow):
            yield record
        cells.append((record.source, None) if isinstance(record, BadRow) else record)
    mark = decimal_mark(cells)
    values = []
    for place, cell in cells:
        try:
            values.append(to_number(cell, mark))
        except RowError as error:
            yield BadRow(place, str(error))
            values.append(math.nan)
    yield NumberSeries(cells[0][0], values, [place for place, _ in cells])
