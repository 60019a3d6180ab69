"""Reads numeric series: a column of a file, or a list in each row."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from runner.config.sources import Column, Source
from runner.data.files.readers import read_files
from runner.data.files.records import (
    Record,
    RowError,
    find_column,
    list_names,
    no_such_column,
    plain_name,
)
from runner.data.rows.row import BadRow
from runner.data.rows.values import kind_of, unpacked
from runner.errors import UserError
from runner.series.dates import Fields, Spelling, find_spellings
from runner.series.numerals import decimal_mark, is_gap, is_number, to_number
from runner.series.timeline import Entry, NumberSeries, in_time_order
from runner.system.console import count

SAMPLE_ROWS = 1000
TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
_SUMMARY = re.compile(rf"({'|'.join(TOTALS)}|average|mean|median|min|max)\b")
_LONGEST_FOOTER = 50


def read_series(
    source: Source, ignore: Sequence[str] = (), usual: Mapping[Column, str] | None = None
) -> Iterator[NumberSeries | BadRow]:
    """A source's series. A bad cell in a column is reported, and leaves a gap in its series.

    `usual` names the columns to take if the file has them, and the source names none.
    """
    named, usual = source.columns or {}, usual or {}
    names = frozenset(map(plain_name, [named.get("values", "values"), *named.values()]))
    ignored = frozenset(map(plain_name, ignore))
    for path, found in read_files(source.model_copy(update={"format": "series"}), names, True):
        records = (_with_fields(record, ignored) for record in found)
        head = list(islice(records, SAMPLE_ROWS))
        if not (rows := [record[1] for record in head if not isinstance(record, BadRow)]):
            yield from (record for record in head if isinstance(record, BadRow))
            if len(head) < SAMPLE_ROWS:
                continue
            raise UserError(f"{path} has no readable row among its first {SAMPLE_ROWS:,}.")
        columns = list(dict.fromkeys(name for row in rows for name in row))
        at_hand = {field: name for field, name in usual.items() if find_column(name, columns)}
        column, key = _choose_columns(path, rows, columns, at_hand | named)
        if any(_is_list(row.get(column)) for row in rows):
            yield from (_row_series(record, column, key) for record in chain(head, records))
        else:
            yield from _column_series([*head, *records], column, key)


def _with_fields(record: Record | BadRow, ignored: frozenset[str]) -> Record | BadRow:
    if isinstance(record, BadRow):
        return record
    fields = record[1] if isinstance(record[1], dict) else {"values": record[1]}
    return record[0], {name: fields[name] for name in fields if plain_name(name) not in ignored}


def _field(fields: Fields, column: str) -> Any:
    if found := [column] if column in fields else find_column(column, fields):
        return fields[found[0]]
    raise RowError(f"there is no field {column!r}; write a gap as null")


def _label(record: Record | BadRow) -> str:
    first = record.first_cell if isinstance(record, BadRow) else next(iter(record[1].values()), "")
    return "" if first is None else str(first).strip(" :").lower()


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.lstrip().startswith("["))


def _choose_columns(
    path: str, rows: list[Fields], columns: list[str], named: Mapping[Column, str]
) -> tuple[str, str | None]:
    """That of the values, and that which tells many series apart."""
    found = {}
    for field in ("values", "series"):
        found[field] = next(iter(find_column(named.get(field, field), columns)), None)
        if field in named and not found[field]:
            raise no_such_column(path, field, named[field], columns)
    free = [name for name in columns if name != found["series"] or "series" not in named]
    column = found["values"] or _numeric_column(path, rows, free)
    cells = [row.get(column) for row in rows if not is_gap(row.get(column))]
    if cells and not any(is_number(cell) or _is_list(cell) for cell in cells):
        raise UserError(
            f"The column {column!r} of {path} holds no numbers, but such as {cells[0]!r:.40}. "
            f"Name the series in data.columns.values, from {list_names(columns)}."
        )
    return column, found["series"] if found["series"] != column else None


def _numeric_column(path: str, rows: list[Fields], columns: list[str]) -> str:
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


def _items(rows: list[Fields], column: str) -> Iterator[Any]:
    for row in rows:
        if _is_list(cell := row.get(column, "")):
            yield from cell[:20] if isinstance(cell, list) else cell.strip("[] ").split(",")[:20]


def _mostly_numbers(cells: Iterable[Any]) -> bool:
    """Not all of them: one typo must be reported, not make another column the series."""
    numbers = [is_number(cell) for cell in cells if not is_gap(cell)]
    return any(numbers) and sum(numbers) * 2 >= len(numbers)


def _name(fields: Fields, key: str | None) -> str:
    return "" if key is None or fields.get(key) is None else str(fields[key]).strip()


def _row_series(record: Record | BadRow, column: str, key: str | None) -> NumberSeries | BadRow:
    if isinstance(record, BadRow):
        return record
    place, fields = record
    try:
        if not isinstance(items := unpacked(_field(fields, column), "the series"), list):
            raise RowError(f"the series is {kind_of(items)}, not a list of numbers")
        mark = decimal_mark((place, item) for item in items)
        return NumberSeries(place, [to_number(item, mark) for item in items], _name(fields, key))
    except RowError as error:
        return BadRow(place, str(error))


def _is_footer(
    record: Record | BadRow, column: str, spellings: list[Spelling], shapes: set[str]
) -> bool:
    """A note or a sum. `shapes` are those of the first cells of the rows that have a value."""
    label = _label(record)
    is_prose = not re.match(r"[-+.]?\d", label) and _shape(label) not in shapes
    if isinstance(record, BadRow):
        return bool(label) and is_prose
    has_value = is_number(record[1].get(column))
    if spellings:
        is_dated = any(each.read(each.text(record[1])) is not None for each in spellings)
        return not is_dated and (is_prose or not has_value)
    return is_prose and not is_gap(label) and (not has_value or bool(_SUMMARY.match(label)))


def _is_blank(record: Record | BadRow) -> bool:
    return not isinstance(record, BadRow) and set(map(str, record[1].values())) == {""}


def _shape(label: str) -> str:
    return re.sub(r"\d+", "0", label)


def _column_series(
    records: list[Record | BadRow], column: str, key: str | None
) -> Iterator[NumberSeries | BadRow]:
    rows = [each for each in records[:SAMPLE_ROWS] if not isinstance(each, BadRow)]
    rows = [each for each in rows if is_number(each[1].get(column))] or rows
    spellings = find_spellings([fields for _, fields in rows], [column, key])
    shapes, end = {_shape(_label(each)) for each in rows[:-3]}, len(records)
    while end > max(1, len(records) - _LONGEST_FOOTER) and _is_footer(
        records[end - 1], column, spellings, shapes
    ):
        end -= 1
    footer = records[end:]
    while footer and end > 1 and _is_blank(records[end - 1]):  # Above a footer, it is no gap.
        end -= 1
    entries = []
    for record in records[:end]:
        if not isinstance(record, BadRow):
            try:
                if _label(record) in TOTALS and next(iter(record[1])) != key:
                    raise RowError(f"the row {_label(record)!r} sums up the others; remove it")
                if key and not _name(record[1], key) and any(_name(r, key) for _, r in rows):
                    raise RowError(f"its {key!r} is empty, so it belongs to no series")
                entries.append(Entry(*record, _field(record[1], column)))
                continue
            except RowError as error:
                record = BadRow(record[0], str(error))
        yield record
        entries += [Entry(record.source, {}, None)] * (not key)
    mark, groups = (
        decimal_mark((each.place, each.cell) for each in entries),
        dict[str, list[Entry]](),
    )
    for entry in entries:
        try:
            entry.value = to_number(entry.cell, mark)
        except RowError as error:
            yield BadRow(entry.place, str(error))
        groups.setdefault(_name(entry.fields, key), []).append(entry)
    for number, (name, group) in enumerate(groups.items()):
        series = in_time_order(group, spellings, [column, key])
        series.name = name
        if footer and not number:
            first = footer[0].source if isinstance(footer[0], BadRow) else footer[0][0]
            series.notes.append(f"{first}: a footer of {count(len(footer), 'row')} is left out.")
        yield series
