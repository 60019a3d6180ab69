"""Streams the records of CSV and TSV files. Every cell stays a string."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from runner.config.sources import Source
from runner.data.files import records
from runner.data.files.formulas import has_prediction_column, unescape_formula
from runner.data.files.records import BadRow, Note, Records, bounded_lines, normalize_name
from runner.data.files.table_headers import HEADER_LINES, ONE_COLUMN, Header, find_header
from runner.errors import UserError

_MAX_JOINS_LISTED = 5

_TableRows = Iterator[tuple[str, list[str] | None]]
"""Each table row's place ("path:line") and cells. The cells are None if its quotes are invalid."""


def table_records(
    path: Path, stream: TextIO, source: Source, names: frozenset[str], note: Note
) -> Records:
    """Yields the records of a CSV or TSV file. The expected field `names` help find its header."""
    csv.field_size_limit(2**31 - 1)  # MAX_ROW_CHARACTERS limits whole rows instead.
    if source.delimiter in ('"', "\n", "\r"):
        raise UserError(f"{path}: `delimiter` cannot be {source.delimiter!r}.")
    lines = bounded_lines(path, stream)
    head = list(islice(lines, HEADER_LINES))
    sample = head if source.quoting else [line.replace('"', "'") for line in head]
    header = find_header(path, sample, source.delimiter, names, source.names)
    if header is None:
        return
    rows = _parse_rows(path, chain(head[header.line_index :], lines), header, source.quoting, note)
    is_double_spaced = all(map(str.isspace, head[header.line_index + 1 :: 2]))
    blanks_are_gaps = source.format == "series" and not is_double_spaced
    yield from cell_records(rows, header, names, blanks_are_gaps)


def cell_records(
    rows: _TableRows, header: Header, names: frozenset[str], blanks_are_gaps: bool
) -> Records:
    """Turns a table's rows of cells, starting with the header, into records keyed by column name.

    Blank rows are skipped. With `blanks_are_gaps`, a blank line between the values of a one-column
    table becomes a record with an empty cell instead.
    """
    place, titles = ("", header.titles) if header.titles else next(rows)
    if titles is None:
        raise UserError(f"{place} has a stray quote in the header.")
    if has_prediction_column(titles) and not header.titles:
        titles = list(map(unescape_formula, titles))
        rows = ((place, cells and list(map(unescape_formula, cells))) for place, cells in rows)
    columns = _column_names(place, titles, names)
    counted_in = "`names` has" if header.titles else "the header"
    keep_blanks = blanks_are_gaps and len(columns) == 1
    pending_blanks: list[str] = []
    has_data = False
    for place, cells in rows:
        if cells is None:
            yield BadRow(place, 'a cell goes on after its closing quote; write a quote in it as ""')
        elif any(map(str.strip, cells[len(columns) :])):
            yield BadRow(
                place,
                f"the row has {len(cells)} cells and {counted_in} {len(columns)}; "
                f"put quotes around a cell that holds {header.delimiter!r}",
                first_cell=cells[0],
            )
        elif not any(map(str.strip, cells)) and not (keep_blanks and cells == [""]):
            if keep_blanks and has_data:
                pending_blanks.append(place)
        # Files that were concatenated repeat their header, which is skipped here.
        elif [cells[0].lstrip("\ufeff"), *cells[1:]] != titles:
            for blank_place in pending_blanks:
                yield blank_place, {columns[0]: ""}
            pending_blanks.clear()
            has_data = True
            cells += [""] * (len(columns) - len(cells))
            yield place, dict(zip(columns, cells, strict=False))


def _column_names(place: str, titles: list[str], names: frozenset[str]) -> list[str]:
    """Makes a table's column titles unique by numbering the repeats.

    A repeated title is refused if it is in `names`, the fields that the caller expects to read.
    """
    columns: dict[str, None] = {}
    for number, title in enumerate(map(str.strip, titles), 1):
        if title not in columns:
            columns[title] = None
        elif normalize_name(title) in names:
            raise UserError(f"{place} has two columns named {title!r}. Rename or remove one.")
        else:
            columns[f"{title} ({number})"] = None
    return list(columns)


@dataclass
class _MultilineRows:
    """Counts a table's rows that span several lines, to warn if stray quotes joined those lines."""

    delimiter: str
    total: int = 0
    suspect: int = 0
    """The number of multi-line rows whose lines each look like a row of their own."""
    line_ranges: list[str] = field(default_factory=list)
    """The line numbers of the first few suspect rows, each written as "2 to 4"."""

    def add(self, first_line: int, lines: list[str], width: int) -> None:
        """Counts one CSV row, which has `width` cells and was read from the file's `lines`."""
        self.total += 1
        # Prose often holds commas but seldom a tab, so a tab inside a cell is suspect in itself.
        tab_in_cell = self.delimiter == "\t" and sum(line.count("\t") for line in lines) >= width
        line_widths = {line.count(self.delimiter) + 1 for line in lines if line.strip()}
        if tab_in_cell or (line_widths == {width} and width > 1):
            self.suspect += 1
            if self.suspect <= _MAX_JOINS_LISTED:
                self.line_ranges.append(f"{first_line} to {first_line + len(lines) - 1}")

    def report(self, file_name: str, note: Note) -> None:
        """Warns through `note` if most multi-line CSV rows seem to be joined by stray quotes."""
        if self.suspect * 2 <= self.total:
            return
        listed = ", ".join(self.line_ranges)
        if self.suspect > _MAX_JOINS_LISTED:
            listed += ", ..."
        note(
            f"{file_name}: quotes join lines {listed} into one row, though each looks like a row. "
            'If the quotes are text, turn quoting off: "data.train={path:FILE,quoting:false}".'
        )


def _parse_rows(
    path: Path, lines: Iterable[str], header: Header, quoting: bool, note: Note
) -> _TableRows:
    """Splits a CSV file's lines, from the header on, into rows of cells with their "path:line"."""
    file_name = str(path)
    first_line = header.line_index + 1
    row_lines: list[str] = []

    def tracked_lines() -> Iterator[str]:
        """Feeds lines to the CSV reader, and collects those of the current row in `row_lines`."""
        row_size = 0
        for line in lines:
            if not row_lines:
                row_size = 0
            row_size += len(line)
            if row_size > records.MAX_ROW_CHARACTERS:
                raise _unclosed_quote(f"{file_name}:{first_line}")
            row_lines.append(line)
            yield line.removesuffix("\x1a")  # Old editors end a file with Ctrl-Z.

    reader = csv.reader(
        tracked_lines(),
        delimiter=header.delimiter,
        skipinitialspace=header.space_after_delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )
    multiline_rows = _MultilineRows(header.delimiter)
    while True:
        place = f"{file_name}:{first_line}"
        try:
            cells: list[str] | None = next(reader)
        except StopIteration:
            multiline_rows.report(file_name, note)
            return
        except csv.Error as error:
            if len(row_lines) > 1 or "end of data" in str(error):
                raise _unclosed_quote(place) from None
            # Tab-separated and one-column files are often written without any quoting.
            if header.delimiter in ("\t", ONE_COLUMN):
                cells = row_lines[0].removesuffix("\n").split(header.delimiter)
            else:
                cells = None
        if cells and len(row_lines) > 1:
            multiline_rows.add(first_line, row_lines, len(cells))
        first_line += len(row_lines)
        row_lines.clear()
        yield place, cells


def _unclosed_quote(place: str) -> UserError:
    return UserError(
        f"{place} opens a quote that is not closed at the end of a cell. "
        'Close it, and write a quote inside a quoted cell as "". '
        "If no cell is quoted, set the source's `quoting` to false."
    )
