"""Finds the header row and the delimiter of a table, which may start with titles or notes."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.config.data_folders import data_suffix
from runner.data.files.cells import is_gap, is_number
from runner.data.files.records import join_names, normalize_name
from runner.errors import UserError
from runner.system.console import count

HEADER_LINES = 50
"""How many lines at the start of a table are searched for its header."""
ONE_COLUMN = "\x1f"
"""The delimiter for a table with one column. Text does not contain this control character, so
commas stay inside the only cell."""
_DELIMITERS = ",;\t|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)
"""Matches a first line such as `sep=;`, which tells Excel a CSV file's delimiter."""

_Sample = dict[int, list[str]]
"""The cells of a table's first non-blank rows, keyed by the index of each row's first line."""


@dataclass(frozen=True)
class Header:
    """Where a table's header is, and how the table's cells are separated."""

    delimiter: str
    line_index: int
    titles: list[str] | None = None
    """The names of the columns if the table has no header, as a bare column of numbers does not.
    `line_index` is then the line of its first row."""
    space_after_delimiter: bool = False
    """Whether each delimiter is followed by a space that is not part of the next cell."""


class WrongWidth(UserError):
    """Raised if the rows of a table without a header do not have a cell for each of its `names`."""


class _Candidate(NamedTuple):
    """A row that could be a table's header. Of several candidates, the highest score wins."""

    score: int
    line_index: int


def find_header(
    path: Path,
    lines: list[str],
    delimiter: str | None,
    names: frozenset[str],
    titles: list[str] | None = None,
) -> Header | None:
    """Returns the header among a file's first lines, or None if they are all blank.

    A row that holds some of the expected field `names` is preferred to one that only has the shape
    of a header. If no `delimiter` is given, each common one is tried. `titles` are the user's names
    for the columns, which apply unless the table has a header after all.
    """
    if lines and (declared := _DECLARED_DELIMITER.fullmatch(lines[0])):
        delimiter = delimiter or declared[1]
        lines = ["\n", *lines[1:]]
    samples = {option: _sample(lines, option) for option in delimiter or _DELIMITERS}
    one_column = _sample(lines, ONE_COLUMN)
    if not one_column:
        return None
    if titles:
        if not any(_has_header(rows, titles, names) for rows in samples.values()):
            return _missing_header(path, samples, titles)
        names |= set(map(normalize_name, titles))
    candidates = {option: _candidate_by_names(rows, names) for option, rows in samples.items()}
    if not any(candidates.values()):
        for index, cells in one_column.items():
            if normalize_name(cells[0]) in names:
                return Header(delimiter or ONE_COLUMN, index)
        candidates = {option: _candidate_by_shape(rows) for option, rows in samples.items()}
    if not any(candidates.values()):
        return _one_column_header(path, one_column)
    best, index = _best_candidate(path, candidates)
    rows = [cells for start, cells in samples[best].items() if start >= index]
    return Header(best, index, space_after_delimiter=_has_space_after_delimiter(rows[0], rows[1:]))


def _has_header(rows: _Sample, titles: list[str], names: frozenset[str]) -> bool:
    """Returns whether a table for which the user has given `titles` names its columns itself.

    One expected name, such as "question", may well be a cell of the first row of data.
    """
    own = set(map(normalize_name, titles))
    for position, cells in enumerate(rows.values()):
        found = {normalize_name(cell[:200]) for cell in cells}
        if len(cells) > 1 and found == own:
            return True
        if position == 0 and (found & own or found <= names or len(found & names) > 1):
            return True
    return False


def _missing_header(path: Path, samples: dict[str, _Sample], titles: list[str]) -> Header:
    """Returns the layout of a table without a header, whose rows have a cell for each title."""
    if data_suffix(path) == ".tsv" and "\t" in samples:  # Its commas are text.
        samples = {"\t": samples["\t"]}
    if len(titles) == 1:
        first = min(index for rows in samples.values() for index in rows)
        return Header(next(iter(samples)) if len(samples) == 1 else ONE_COLUMN, first, titles)
    candidates: dict[str, _Candidate | None] = {}
    for delimiter, rows in samples.items():
        fitting = [index for index, cells in rows.items() if _has_width(cells, len(titles))]
        if 2 * len(fitting) >= len(rows) > 0:
            candidates[delimiter] = _Candidate(len(fitting), min(rows))
    if not candidates:
        first = min(index for rows in samples.values() for index in rows)
        width = max(len(rows.get(first, [])) for rows in samples.values())
        raise WrongWidth(
            f"{path}:{first + 1} has {count(width, 'cell')} and no header, but `names` lists "
            f"{len(titles)} columns: {join_names(titles)}."
        )
    delimiter, index = _best_candidate(path, candidates)
    later_cells = [cell for cells in samples[delimiter].values() for cell in cells[1:] if cell]
    has_spaces = 2 * sum(cell.startswith(" ") for cell in later_cells) > len(later_cells)
    return Header(delimiter, index, titles, space_after_delimiter=has_spaces)


def _has_width(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not _count_filled(cells[width:])


def _sample(lines: list[str], delimiter: str) -> _Sample:
    reader = csv.reader(lines, delimiter=delimiter)
    rows = {}
    start = 0
    for cells in reader:
        if _count_filled(cells):
            rows[start] = cells
        start = reader.line_num
    return rows


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _candidate_by_names(rows: _Sample, names: frozenset[str]) -> _Candidate | None:
    """Returns the likely header: the first row of several cells that names an expected field.

    The candidate's score is the number of its cells that are in `names`, the expected fields.
    """
    most_filled = max(map(_count_filled, rows.values()), default=0)
    for index, cells in rows.items():
        known = sum(normalize_name(cell.strip(' "')[:200]) in names for cell in cells)
        if known > 1:
            return _Candidate(known, index)
        if known == 1 and len(cells) > 1:
            # One known word is weak evidence: it may be a value in the data, or the table's title.
            filled = _count_filled(cells)
            is_data = _count_filled(rows.get(index - 1, [])) >= filled
            is_title = filled == 1 and cells[0] and most_filled > 1
            if not is_data and not is_title:
                return _Candidate(known, index)
    return None


def _candidate_by_shape(rows: _Sample) -> _Candidate | None:
    """Returns the likely header: the first row of the table's usual width that holds no number.

    The candidate's score is the number of rows that have this most common number of cells.
    """
    if not rows:
        return None
    widths = Counter(map(len, rows.values()))
    width = max(widths, key=lambda width: (widths[width], width))
    for index, cells in rows.items():
        # pandas leaves the title of its index empty, and may name the other columns 0, 1 and so on.
        has_unnamed_index = not cells[0]
        if len(cells) == width > 1 and (_count_filled(cells) > 1 or has_unnamed_index):
            if has_unnamed_index or not any(map(is_number, cells)):
                return _Candidate(widths[width], index)
            if index - 1 in rows:
                break
    return None


def _best_candidate(path: Path, candidates: dict[str, _Candidate | None]) -> tuple[str, int]:
    """Returns the delimiter and the line index of the best-scored header, and refuses a tie."""
    ranked = [(candidate, delimiter) for delimiter, candidate in candidates.items() if candidate]
    ranked.sort(reverse=True)
    best, delimiter = ranked[0]
    if len(ranked) > 1:
        runner_up, other_delimiter = ranked[1]
        if runner_up.score == best.score:
            raise UserError(
                f"{path}:{best.line_index + 1} could be separated by {delimiter!r} or by "
                f"{other_delimiter!r}. Set the source's `delimiter`."
            )
    return delimiter, best.line_index


def _has_space_after_delimiter(titles: list[str], rows: list[list[str]]) -> bool:
    """Returns whether the table is written like "a, b", both in its header and in some row."""
    return (
        not titles[0].startswith(" ")
        and all(title.startswith(" ") for title in titles[1:])
        and any(cell.startswith(" ") for cells in rows for cell in cells[1:])
    )


def _one_column_header(path: Path, rows: _Sample) -> Header:
    """Returns the header of a one-column table: the last line of text above its first number.

    If the table holds no number, its first line is the header.
    """
    first_number = next((index for index in rows if is_number(rows[index][0])), None)
    if first_number is None:
        return Header(ONE_COLUMN, min(rows))
    above = [index for index in rows if index < first_number and not is_gap(rows[index][0])]
    if above:
        return Header(ONE_COLUMN, above[-1])
    if any("," in cells[0] for cells in rows.values()):
        raise UserError(
            f"{path} has no header, so its commas could be separators or decimal commas. "
            "Add a first line that names the columns."
        )
    return Header(ONE_COLUMN, min(rows), titles=["values"])
