"""Finds a delimited file's separator and header, below any title."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from runner.data.reading.numerals import is_gap, is_number
from runner.data.reading.records import plain_name
from runner.errors import UserError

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
