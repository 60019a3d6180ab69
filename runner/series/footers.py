"""Recognises the notes and totals that often follow the values in a table of a series."""

import re

from runner.data.files.cells import is_gap, is_number
from runner.data.files.records import BadRow, Record
from runner.series.dates import DateFormat

TOTALS = ("total", "totals", "subtotal", "grand total", "sum")
_SUMMARY = re.compile(rf"({'|'.join(TOTALS)}|average|mean|median|min|max)\b")
_LONGEST_FOOTER = 50


def split_footer(
    records: list[Record | BadRow],
    sample: list[Record],
    value_column: str,
    date_formats: list[DateFormat],
) -> tuple[list[Record | BadRow], list[Record | BadRow]]:
    """Splits a table's rows into its data and its footer of notes and totals.

    Blank rows between the two are dropped. `sample` holds rows that have a value, which show what
    the first cell of a data row looks like.
    """
    # The sample's last rows may belong to the footer themselves.
    data_shapes = {_shape(row_label(record)) for record in sample[:-3]}
    earliest = max(1, len(records) - _LONGEST_FOOTER)
    end = len(records)
    while end > earliest and _is_footer(records[end - 1], value_column, date_formats, data_shapes):
        end -= 1
    footer = records[end:]
    if footer:
        while end > 1 and _is_blank(records[end - 1]):
            end -= 1
    return records[:end], footer


def row_label(record: Record | BadRow) -> str:
    """Returns a table row's first cell in lower case, without surrounding spaces and colons."""
    cell = record.first_cell if isinstance(record, BadRow) else next(iter(record[1].values()), "")
    return "" if cell is None else str(cell).strip(" :").lower()


def _shape(label: str) -> str:
    """Replaces each number in a label with 0, so that "day 1" and "day 25" compare as equal."""
    return re.sub(r"\d+", "0", label)


def _is_footer(
    record: Record | BadRow,
    value_column: str,
    date_formats: list[DateFormat],
    data_shapes: set[str],
) -> bool:
    """Returns whether a row at the end of a table is a note or a total rather than data.

    `data_shapes` are the first cells of the data rows, with each number replaced by 0.
    """
    label = row_label(record)
    is_prose = not re.match(r"[-+.]?\d", label) and _shape(label) not in data_shapes
    if isinstance(record, BadRow):
        return bool(label) and is_prose
    _, fields = record
    has_value = is_number(fields.get(value_column))
    if date_formats:
        has_date = any(format.parse(format.text(fields)) is not None for format in date_formats)
        return not has_date and (is_prose or not has_value)
    return is_prose and not is_gap(label) and (not has_value or bool(_SUMMARY.match(label)))


def _is_blank(record: Record | BadRow) -> bool:
    return not isinstance(record, BadRow) and set(map(str, record[1].values())) == {""}
