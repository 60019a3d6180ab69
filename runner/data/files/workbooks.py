"""Reads a sheet of an Excel workbook as the table that saving it as CSV would give."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from runner.config.sources import Source
from runner.data.files.delimited import cell_records
from runner.data.files.records import MAX_CELLS, Note, Records, join_names, normalize_name
from runner.data.files.table_headers import HEADER_LINES, ONE_COLUMN, find_header
from runner.errors import UserError, did_you_mean, first_line

MAX_UNPACKED_BYTES = 200_000_000
"""The largest size that a workbook may unzip to, because openpyxl holds all its text in memory."""
_CELL_TAG = re.compile(rb"[<:]c[ />]")


def workbook_records(path: Path, source: Source, names: frozenset[str], note: Note) -> Records:
    """Yields the records of one sheet of an .xlsx file, with every cell as a string."""
    import openpyxl

    try:
        with path.open("rb") as file:
            _check_size(path, zipfile.ZipFile(file))
            # openpyxl warns about styles and other features that it does not support.
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = _choose_sheet(path, book, source.subset, names, note)
            yield from _sheet_records(path, sheet, source, names)
    except UserError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each raise their own errors.
        raise UserError(
            f"Cannot read {path} as a workbook ({first_line(error)}). If it has a password or is "
            "of an older kind, save it as a plain .xlsx or as CSV."
        ) from None


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    """Refuses a workbook with too many bytes or cells, before openpyxl spends minutes on it."""
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        limit = f"{MAX_UNPACKED_BYTES // 10**6} MB"
        raise UserError(f"{path} unpacks to more than {limit}. Save the sheet as CSV.")
    for name in archive.namelist():
        cells_past_limit = islice(_CELL_TAG.finditer(archive.read(name)), MAX_CELLS, None)
        if any(cells_past_limit):
            raise _too_many_cells(path)


def _too_many_cells(path: Path) -> UserError:
    return UserError(f"{path} has more than {MAX_CELLS:,} cells. Save the sheet as CSV.")


def _choose_sheet(
    path: Path, book: Any, wanted: str | None, names: frozenset[str], note: Note
) -> Any:
    """Returns the sheet named `wanted`, or else the first sheet that is not empty.

    Visible sheets are preferred, and then those that hold an expected field name, because a cover
    page often comes before the table.
    """
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is not None:
        if wanted not in sheets:
            hint = did_you_mean(wanted, sheets)
            raise UserError(f"{path} has no sheet {wanted!r}, but {join_names(sheets)}.{hint}")
        return sheets[wanted]
    heads = {title: list(islice(_rows(path, sheets[title]), HEADER_LINES)) for title in sheets}

    def rank(title: str) -> tuple[bool, bool]:
        has_header = any(
            normalize_name(cell[:200]) in names for row in heads[title] for cell in row
        )
        return sheets[title].sheet_state != "visible", not has_header

    filled = sorted((title for title in sheets if any(map(any, heads[title]))), key=rank)
    if len(filled) > 1:
        note(
            f"{path}: only the sheet {filled[0]!r} is read, and not {join_names(filled[1:])}. "
            'A source\'s `subset` names one, as in "data.train={path:FILE,subset:NAME}".'
        )
    return sheets[filled[0] if filled else next(iter(sheets))]


def _sheet_records(path: Path, sheet: Any, source: Source, names: frozenset[str]) -> Records:
    rows = _rows(path, sheet)
    head = list(islice(rows, HEADER_LINES))
    width = max(map(len, head), default=0)

    def padded(cells: list[str]) -> list[str]:
        return cells + [""] * (width - len(cells))

    lines = [_as_tsv_line(padded(cells)) for cells in head]
    header = find_header(path, lines, "\t" if width > 1 else ONE_COLUMN, names, source.names)
    if header is None:
        return
    from_header = islice(enumerate(chain(head, rows), 1), header.line_index, None)
    table_rows = ((f"{path}:{number}", padded(cells)) for number, cells in from_header)
    yield from cell_records(table_rows, header, names, blanks_are_gaps=source.format == "series")


def _rows(path: Path, sheet: Any) -> Iterator[list[str]]:
    """Yields the text of each row's cells, and refuses a sheet that spans too many cells."""
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    width = 1
    for height, row in enumerate(sheet.iter_rows(), 1):
        width = max(width, len(row))
        if width * height > MAX_CELLS:
            raise _too_many_cells(path)
        yield ["" if cell.value is None else _cell_text(cell) for cell in row]


def _cell_text(cell: Any) -> str:
    """Returns the value of an openpyxl cell as text, spelled much as Excel shows it."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return re.sub(r"\r\n?", "\n", unescape(value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, int | float):
        text = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits.
        # A code such as 007 is stored as a number, with a format that pads it with zeros.
        return text.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else text
    return str(value)


def _as_tsv_line(cells: list[str]) -> str:
    """Returns a row as one tab-separated line with shortened cells, for the search for a header."""
    line = io.StringIO()
    writer = csv.writer(line, delimiter="\t", lineterminator="\n")
    writer.writerow(" ".join(cell[:200].split()) for cell in cells)
    return line.getvalue()
