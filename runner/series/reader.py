"""Reads numeric series from data files: either down one column, or as a list in each row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from runner.config.sources import Column, Source
from runner.data.files.cells import is_gap, is_number
from runner.data.files.readers import read_files
from runner.data.files.records import (
    BadRow,
    Record,
    RowError,
    find_column,
    join_names,
    no_such_column,
    normalize_name,
)
from runner.data.rows.values import describe_type, parse_if_string
from runner.errors import UserError
from runner.series.dates import Fields, find_date_formats
from runner.series.footers import TOTALS, row_label, split_footer
from runner.series.numerals import decimal_mark, to_number
from runner.series.timeline import Entry, NumberSeries, in_time_order
from runner.system.console import count

SAMPLE_ROWS = 1000
"""How many records at the start of a file decide which columns hold the values and the dates."""


def read_series(
    source: Source, ignore: Sequence[str] = (), defaults: Mapping[Column, str] | None = None
) -> Iterator[NumberSeries | BadRow]:
    """Yields the numeric series in a data source, and a `BadRow` for each row that is unusable.

    A bad cell in a column of values becomes a missing value. `defaults` names the columns to use if
    the file has them and the source does not name its own.
    """
    user_columns = source.columns or {}
    value_column = user_columns.get("values", "values")
    names = frozenset(map(normalize_name, [value_column, *user_columns.values()]))
    ignored = frozenset(map(normalize_name, ignore))
    series_source = source.model_copy(update={"format": "series"})
    for path, file_records in read_files(series_source, names, every_field=True):
        records = (_with_visible_fields(record, ignored) for record in file_records)
        yield from _file_series(path, records, user_columns, defaults or {})


def _file_series(
    path: str,
    records: Iterator[Record | BadRow],
    user_columns: dict[Column, str],
    default_columns: Mapping[Column, str],
) -> Iterator[NumberSeries | BadRow]:
    head = list(islice(records, SAMPLE_ROWS))
    rows = [record[1] for record in head if not isinstance(record, BadRow)]
    if not rows:
        yield from (record for record in head if isinstance(record, BadRow))
        if len(head) == SAMPLE_ROWS:
            raise UserError(f"{path} has no readable row among its first {SAMPLE_ROWS:,}.")
        return
    columns = list(dict.fromkeys(name for row in rows for name in row))
    present = {field: name for field, name in default_columns.items() if find_column(name, columns)}
    value_column, name_column = _choose_columns(path, rows, columns, present | user_columns)
    if any(_is_list(row.get(value_column)) for row in rows):
        for record in chain(head, records):
            yield _series_in_row(record, value_column, name_column)
    else:
        yield from _series_in_column([*head, *records], value_column, name_column)


def _with_visible_fields(record: Record | BadRow, ignored: frozenset[str]) -> Record | BadRow:
    """Drops a row's fields in `data.ignore`. A bare number or list becomes the field `values`."""
    if isinstance(record, BadRow):
        return record
    place, value = record
    fields = value if isinstance(value, dict) else {"values": value}
    return place, {name: fields[name] for name in fields if normalize_name(name) not in ignored}


def _choose_columns(
    path: str, rows: list[Fields], columns: list[str], requested: Mapping[Column, str]
) -> tuple[str, str | None]:
    """Returns the column that holds the values, and the one that names each row's series, if any.

    If no column is requested for the values or is called `values`, the only numeric one is taken.
    """
    value_column = _requested_column(path, "values", columns, requested)
    name_column = _requested_column(path, "series", columns, requested)
    if not value_column:
        candidates = columns
        if "series" in requested:
            candidates = [name for name in columns if name != name_column]
        value_column = _only_numeric_column(path, rows, candidates)
    cells = [row.get(value_column) for row in rows if not is_gap(row.get(value_column))]
    if cells and not any(is_number(cell) or _is_list(cell) for cell in cells):
        raise UserError(
            f"The column {value_column!r} of {path} holds no numbers, but such as "
            f"{cells[0]!r:.40}. Name the series in data.columns.values, from {join_names(columns)}."
        )
    if name_column == value_column:
        name_column = None
    return value_column, name_column


def _requested_column(
    path: str, field: Column, columns: list[str], requested: Mapping[Column, str]
) -> str | None:
    """Returns the column that `data.columns` names for `field`, or else one called `field`."""
    column = next(iter(find_column(requested.get(field, field), columns)), None)
    if field in requested and not column:
        raise no_such_column(path, field, requested[field], columns)
    return column


def _only_numeric_column(path: str, rows: list[Fields], columns: list[str]) -> str:
    """Returns the table's only column of lists of numbers, or else its only column of numbers.

    Raises `UserError` if there is no such column, or if there are several.
    """
    numeric = [name for name in columns if _mostly_numbers(_list_items(rows, name))]
    if not numeric:
        # A column without a name is the row index that pandas writes.
        named = [name for name in columns if name]
        numeric = [name for name in named if _mostly_numbers(row.get(name) for row in rows)]
    if len(numeric) == 1:
        return numeric[0]
    problem = "several numeric columns:" if numeric else "no numeric column among"
    raise UserError(
        f"{path} has {problem} {join_names(numeric or columns)}. "
        "Name the series in data.columns.values."
    )


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("["))


def _list_items(rows: list[Fields], column: str) -> Iterator[Any]:
    """Yields the first few items of each list in a column, also of lists written as text."""
    for row in rows:
        cell = row.get(column, "")
        if isinstance(cell, list):
            yield from cell[:20]
        elif _is_list(cell):
            yield from cell.strip("[] ").split(",")[:20]


def _mostly_numbers(cells: Iterable[Any]) -> bool:
    """Returns whether at least half of the cells that are not missing are numbers.

    Half is enough, so that a typo is reported and does not cause another column to be read as the
    time series.
    """
    are_numbers = [is_number(cell) for cell in cells if not is_gap(cell)]
    return any(are_numbers) and sum(are_numbers) * 2 >= len(are_numbers)


def _cell(fields: Fields, column: str) -> Any:
    """Returns a row's cell in a column, whose name the row may spell in another letter case."""
    if column in fields:
        return fields[column]
    if matches := find_column(column, fields):
        return fields[matches[0]]
    raise RowError(f"there is no field {column!r}; write a gap as null")


def _series_name(fields: Fields, name_column: str | None) -> str:
    if name_column is None or fields.get(name_column) is None:
        return ""
    return str(fields[name_column]).strip()


def _series_in_row(
    record: Record | BadRow, value_column: str, name_column: str | None
) -> NumberSeries | BadRow:
    """Returns the series that one record holds as a list of numbers."""
    if isinstance(record, BadRow):
        return record
    place, fields = record
    try:
        items = parse_if_string(_cell(fields, value_column), "the series")
        if not isinstance(items, list):
            raise RowError(f"the series is {describe_type(items)}, not a list of numbers")
        mark = decimal_mark((place, item) for item in items)
        values = [to_number(item, mark) for item in items]
    except RowError as error:
        return BadRow(place, str(error))
    return NumberSeries(place, values, _series_name(fields, name_column))


def _series_in_column(
    records: list[Record | BadRow], value_column: str, name_column: str | None
) -> Iterator[NumberSeries | BadRow]:
    """Yields the bad rows of a table that has one value per row, and then its series.

    There is one series for each name in `name_column`, or a single series without that column.
    """
    readable = [record for record in records[:SAMPLE_ROWS] if not isinstance(record, BadRow)]
    sample = [record for record in readable if is_number(record[1].get(value_column))] or readable
    taken = [value_column, name_column]
    date_formats = find_date_formats([fields for _, fields in sample], taken)
    records, footer = split_footer(records, sample, value_column, date_formats)
    names_required = any(_series_name(fields, name_column) for _, fields in sample)

    entries = []
    for record in records:
        result = _read_entry(record, value_column, name_column, names_required)
        if isinstance(result, Entry):
            entries.append(result)
            continue
        yield result
        if not name_column:  # A missing value takes the bad row's place, so no other value moves.
            entries.append(Entry(result.source, {}, None))

    mark = decimal_mark((entry.place, entry.cell) for entry in entries)
    entries_by_name: dict[str, list[Entry]] = {}
    for entry in entries:
        try:
            entry.value = to_number(entry.cell, mark)
        except RowError as error:
            yield BadRow(entry.place, str(error))
        entries_by_name.setdefault(_series_name(entry.fields, name_column), []).append(entry)

    for number, (name, series_entries) in enumerate(entries_by_name.items()):
        series = in_time_order(series_entries, date_formats, taken)
        series.name = name
        if footer and number == 0:
            place = footer[0].source if isinstance(footer[0], BadRow) else footer[0][0]
            series.notes.append(f"{place}: a footer of {count(len(footer), 'row')} is left out.")
        yield series


def _read_entry(
    record: Record | BadRow, value_column: str, name_column: str | None, names_required: bool
) -> Entry | BadRow:
    """Returns a table row as one value of a time series.

    A row that holds a total or lacks a field gives a `BadRow`.
    """
    if isinstance(record, BadRow):
        return record
    place, fields = record
    label = row_label(record)
    # In the column of names, "Total" is the name of a series like any other.
    if label in TOTALS and next(iter(fields)) != name_column:
        return BadRow(place, f"the row {label!r} sums up the others; remove it")
    if name_column and names_required and not _series_name(fields, name_column):
        return BadRow(place, f"its {name_column!r} is empty, so it belongs to no series")
    try:
        return Entry(place, fields, _cell(fields, value_column))
    except RowError as error:
        return BadRow(place, str(error))
