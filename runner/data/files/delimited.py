"""Streams CSV and TSV, after finding the separator and the header. Every cell stays a string."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from runner.config.sources import Source
from runner.data.files import records
from runner.data.files.formulas import is_our_table, unescape_formula
from runner.data.files.records import Note, Records, bounded_lines, plain_name
from runner.data.rows.row import BadRow
from runner.errors import UserError
from runner.series.numerals import is_gap, is_number

ONE_COLUMN = "\x1f"  # a separator that text does not hold, so commas stay inside the only cell
_DELIMITERS = ",;\t|"

_Sample = dict[int, list[str]]
"""The cells of the rows that are not blank, by the index of their first line."""


@dataclass(frozen=True)
class Header:
    delimiter: str
    line_index: int
    present: bool = True
    """False for a bare column of numbers, whose first value is at `line_index`."""
    spaced: bool = False
    """Whether a space that belongs to no cell follows each separator."""


def find_header(
    path: Path, lines: list[str], delimiter: str | None, names: frozenset[str]
) -> Header | None:
    """The header among a file's first lines, or None if they are all blank."""
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n?', lines[0] if lines else "", re.IGNORECASE):
        delimiter, lines = delimiter or declared[1], ["\n", *lines[1:]]
    samples = {option: _sample(lines, option) for option in delimiter or _DELIMITERS}
    single = _sample(lines, ONE_COLUMN)
    if not single:
        return None
    found = {option: _by_names(rows, names) for option, rows in samples.items()}
    if not any(found.values()):
        for index, (cell, *_) in single.items():
            if plain_name(cell) in names:
                return Header(delimiter or ONE_COLUMN, index)
        found = {option: _by_shape(rows) for option, rows in samples.items()}
    ranked = sorted(((rank, option) for option, rank in found.items() if rank), reverse=True)
    if not ranked:
        return _above_numbers(path, single)
    (score, index), best = ranked[0]
    if len(ranked) > 1 and ranked[1][0][0] == score:
        raise UserError(
            f"{path}:{index + 1} could be separated by {best!r} or by {ranked[1][1]!r}. "
            "Set the source's `delimiter`."
        )
    header, *below = [cells for start, cells in samples[best].items() if start >= index]
    spaced = all(cell[:1] == " " for cell in header[1:]) and header[0][:1] != " "
    spaced = spaced and any(cell[:1] == " " for cells in below for cell in cells[1:])
    return Header(best, index, spaced=spaced)


def _sample(lines: list[str], delimiter: str) -> _Sample:
    reader = csv.reader(lines, delimiter=delimiter)
    rows, start = {}, 0
    for cells in reader:
        if _filled(cells):
            rows[start] = cells
        start = reader.line_num
    return rows


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _by_names(rows: _Sample, names: frozenset[str]) -> tuple[int, int] | None:
    """A score and an index for the first row of several cells that names fields we look for."""
    fullest = max(map(_filled, rows.values()), default=0)
    for index, cells in rows.items():
        known = sum(plain_name(cell.strip(' "')[:200]) in names for cell in cells)
        # A lone known word is data if a row as full lies right above, and a title if one is below.
        above = _filled(rows.get(index - 1, []))
        is_title = _filled(cells) == 1 and cells[0] and fullest > 1
        if known > 1 or (known and len(cells) > 1 and above < _filled(cells) and not is_title):
            return known, index
    return None


def _by_shape(rows: _Sample) -> tuple[int, int] | None:
    """A score and an index for the first row that is as wide as most and holds no number."""
    if not rows:
        return None
    widths = Counter(map(len, rows.values()))
    width = max(widths, key=lambda width: (widths[width], width))
    for index, cells in rows.items():
        unnamed_index = not cells[0]  # as pandas writes it, possibly before columns named 0, 1
        if len(cells) == width > 1 and (_filled(cells) > 1 or unnamed_index):
            if unnamed_index or not any(map(is_number, cells)):
                return widths[width], index
            if index - 1 in rows:
                break
    return None


def _above_numbers(path: Path, rows: _Sample) -> Header:
    """The header of a single column is the last line above its first number."""
    first = next((index for index in rows if is_number(rows[index][0])), None)
    if first is None:
        return Header(ONE_COLUMN, min(rows))
    if above := [index for index in rows if index < first and not is_gap(rows[index][0])]:
        return Header(ONE_COLUMN, above[-1])
    if any("," in cells[0] for cells in rows.values()):
        raise UserError(
            f"{path} has no header, so its commas could be separators or decimal commas. "
            "Add a first line that names the columns."
        )
    return Header(ONE_COLUMN, min(rows), present=False)


HEADER_LINES = 50


def table_records(
    path: Path, stream: TextIO, source: Source, names: frozenset[str], note: Note
) -> Records:
    csv.field_size_limit(2**31 - 1)  # our own limit, on whole rows, applies instead
    if source.delimiter in ('"', "\n", "\r"):
        raise UserError(f"{path}: `delimiter` cannot be {source.delimiter!r}.")
    lines = bounded_lines(path, stream)
    head = list(islice(lines, HEADER_LINES))
    sample = head if source.quoting else [line.replace('"', "'") for line in head]
    if not (header := find_header(path, sample, source.delimiter, names)):
        return
    rows = _rows(path, chain(head[header.line_index :], lines), header, source.quoting, note)
    double_spaced = all(map(str.isspace, head[header.line_index + 1 :: 2]))
    yield from cell_records(rows, header, names, source.format == "series" and not double_spaced)


def cell_records(
    rows: Iterator[tuple[str, list[str] | None]],
    header: Header,
    names: frozenset[str],
    blanks_are_gaps: bool,
) -> Records:
    """`rows` start at the header. Only in a lone column can a blank line be an empty cell."""
    place, titles = next(rows) if header.present else ("", ["values"])
    if titles is None:
        raise UserError(f"{place} has a stray quote in the header.")
    if is_our_table(titles):
        titles = list(map(unescape_formula, titles))
        rows = ((place, cells and list(map(unescape_formula, cells))) for place, cells in rows)
    columns = _column_names(place, titles, names)
    keep_blanks = blanks_are_gaps and len(columns) == 1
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
                first_cell=cells[0],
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


@dataclass
class _Joins:
    """Rows of several lines. If each is as wide as a row, two stray quotes may have joined them."""

    delimiter: str
    total: int = 0
    suspect: int = 0
    first: list[str] = field(default_factory=list)

    def add(self, start: int, lines: list[str], width: int) -> None:
        self.total += 1
        # Prose has commas, and seldom a tab.
        in_cell = self.delimiter == "\t" and sum(line.count("\t") for line in lines) >= width
        as_wide = {line.count(self.delimiter) + 1 for line in lines if line.strip()} == {width}
        if in_cell or (as_wide and width > 1):
            self.suspect += 1
            self.first += [f"{start} to {start + len(lines) - 1}"] * (self.suspect <= 5)

    def report(self, name: str, note: Note) -> None:
        if self.suspect * 2 > self.total:
            note(
                f"{name}: quotes join lines {', '.join(self.first)}{', ...' * (self.suspect > 5)} "
                "into one row, though each looks like a row. If the quotes are text, turn quoting "
                'off: "data.train={path:FILE,quoting:false}".'
            )


def _rows(
    path: Path, lines: Iterable[str], header: Header, quoting: bool, note: Note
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
        feed(),
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
    )
    joins = _Joins(header.delimiter)
    while True:
        place = f"{name}:{start}"
        try:
            cells: list[str] | None = next(reader)
        except StopIteration:
            joins.report(name, note)
            return
        except csv.Error as error:
            if len(taken) > 1 or "end of data" in str(error):
                raise _unclosed_quote(place) from None
            # Tab-separated files and lone columns are often written without any quoting.
            unquoted = header.delimiter in ("\t", ONE_COLUMN)
            cells = taken[0].removesuffix("\n").split(header.delimiter) if unquoted else None
        if cells and len(taken) > 1:
            joins.add(start, taken, len(cells))
        start += len(taken)
        taken.clear()
        yield place, cells


def _unclosed_quote(place: str) -> UserError:
    return UserError(
        f"{place} opens a quote that is not closed at the end of a cell. "
        'Close it, and write a quote inside a quoted cell as "". '
        "If no cell is quoted, set the source's `quoting` to false."
    )
