"""Streams CSV and TSV. Every cell stays the string that it is."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from runner.config.sources import Source
from runner.data.reading import records
from runner.data.reading.header import ONE_COLUMN, Header, find_header
from runner.data.reading.records import Records, bounded_lines, plain_name
from runner.data.rows import BadRow
from runner.errors import UserError

HEADER_LINES = 50


def table_records(path: Path, stream: TextIO, source: Source, names: frozenset[str]) -> Records:
    csv.field_size_limit(2**31 - 1)  # our own limit, on whole rows, applies instead
    if source.delimiter in ('"', "\n", "\r"):
        raise UserError(f"{path}: `delimiter` cannot be {source.delimiter!r}.")
    lines = bounded_lines(path, stream)
    head = list(islice(lines, HEADER_LINES))
    if not (header := find_header(path, head, source.delimiter, names)):
        return
    rows = _rows(path, chain(head[header.line_index :], lines), header)
    place, titles = next(rows) if header.present else ("", ["values"])
    if titles is None:
        raise UserError(f"{place} has a stray quote in the header.")
    columns = _column_names(place, titles, names)
    # In a lone column of numbers a blank line is an empty cell, unless all lines have one between.
    double_spaced = all(map(str.isspace, head[header.line_index + 1 :: 2]))
    keep_blanks = source.format == "series" and len(columns) == 1 and not double_spaced
    blanks: list[str] = []
    started = False
    for place, cells in rows:
        if cells is None:
            yield BadRow(place, 'a cell goes on after its closing quote; write a quote in it as ""')
        elif any(map(str.strip, cells[len(columns) :])):
            yield BadRow(
                place,
                f"the row has {len(cells)} cells and the header {len(columns)}; "
                f"put quotes around a cell that holds {header.delimiter!r}",
            )
        elif not any(map(str.strip, cells)) and not (keep_blanks and cells == [""]):
            if keep_blanks and started:
                blanks.append(place)
        elif [cells[0].lstrip("\ufeff"), *cells[1:]] != titles:  # joined files repeat their header
            yield from ((blank, {columns[0]: ""}) for blank in blanks)
            blanks, started = [], True
            cells += [""] * (len(columns) - len(cells))
            yield place, dict(zip(columns, cells, strict=False))


def _column_names(place: str, titles: list[str], names: frozenset[str]) -> list[str]:
    columns: dict[str, None] = {}
    for number, title in enumerate(map(str.strip, titles), 1):
        if title in columns and plain_name(title) in names:
            raise UserError(f"{place} has two columns named {title!r}. Rename or remove one.")
        columns[f"{title} ({number})" if title in columns else title] = None
    return list(columns)


def _rows(
    path: Path, lines: Iterable[str], header: Header
) -> Iterator[tuple[str, list[str] | None]]:
    """Each row's place and cells, or None for a line whose quotes make no sense."""
    name, start = str(path), header.line_index + 1
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in lines:
            size = len(line) + (size if taken else 0)
            if size > records.MAX_ROW_CHARACTERS:
                raise _unclosed_quote(f"{name}:{start}")
            taken.append(line)
            yield line.removesuffix("\x1a")  # old editors end a file with Ctrl-Z

    reader = csv.reader(
        feed(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        place = f"{name}:{start}"
        try:
            cells: list[str] | None = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):
                raise _unclosed_quote(place) from None
            # Tab-separated files and lone columns are often written without any quoting.
            unquoted = header.delimiter in ("\t", ONE_COLUMN)
            cells = taken[0].removesuffix("\n").split(header.delimiter) if unquoted else None
        start += len(taken)
        taken.clear()
        yield place, cells


def _unclosed_quote(place: str) -> UserError:
    return UserError(
        f"{place} opens a quote that is not closed at the end of a cell. "
        'Close it, and write a quote inside a quoted cell as "".'
    )
