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
from runner.data.files.delimited import HEADER_LINES, ONE_COLUMN, cell_records, find_header
from runner.data.files.records import MAX_CELLS, Note, Records, list_names, plain_name
from runner.errors import UserError, did_you_mean, first_line

MAX_UNPACKED_BYTES = 200_000_000  # A workbook's texts are held in memory.
_CELL_TAG = re.compile(rb"[<:]c[ />]")


def _too_many_cells(path: Path) -> UserError:
    return UserError(f"{path} has more than {MAX_CELLS:,} cells. Save the sheet as CSV.")


def _check_size(path: Path, archive: zipfile.ZipFile) -> None:
    """Before the library parses it, which takes minutes at these sizes."""
    if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
        limit = f"{MAX_UNPACKED_BYTES // 10**6} MB"
        raise UserError(f"{path} unpacks to more than {limit}. Save the sheet as CSV.")
    for name in archive.namelist():
        if next(islice(_CELL_TAG.finditer(archive.read(name)), MAX_CELLS, None), None):
            raise _too_many_cells(path)


def _text(cell: Any) -> str:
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
        # A code such as 007 is a number whose format pads it.
        return text.zfill(len(cell.number_format)) if set(cell.number_format) == {"0"} else text
    return str(value)


def _rows(path: Path, sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    width = 1
    for height, row in enumerate(sheet.iter_rows(), 1):
        if (width := max(width, len(row))) * height > MAX_CELLS:
            raise _too_many_cells(path)
        yield ["" if cell.value is None else _text(cell) for cell in row]


def _choose_sheet(
    path: Path, book: Any, wanted: str | None, names: frozenset[str], note: Note
) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if wanted is not None:
        if wanted not in sheets:
            hint = did_you_mean(wanted, sheets)
            raise UserError(f"{path} has no sheet {wanted!r}, but {list_names(sheets)}.{hint}")
        return sheets[wanted]
    heads = {name: list(islice(_rows(path, sheets[name]), HEADER_LINES)) for name in sheets}

    def rank(name: str) -> tuple[bool, bool]:
        """A cover page often comes before the table."""
        has_header = any(plain_name(cell[:200]) in names for row in heads[name] for cell in row)
        return sheets[name].sheet_state != "visible", not has_header

    filled = sorted((name for name in sheets if any(map(any, heads[name]))), key=rank)
    if filled[1:]:
        note(
            f"{path}: only the sheet {filled[0]!r} is read, and not {list_names(filled[1:])}. "
            'A source\'s `subset` names one, as in "data.train={path:FILE,subset:NAME}".'
        )
    return sheets[filled[0] if filled else next(iter(sheets))]


def _as_line(cells: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter="\t", lineterminator="\n").writerow(
        " ".join(cell[:200].split()) for cell in cells
    )
    return line.getvalue()


def _sheet_records(path: Path, sheet: Any, source: Source, names: frozenset[str]) -> Records:
    rows = _rows(path, sheet)
    head = list(islice(rows, HEADER_LINES))
    width = max(map(len, head), default=0)
    lines = [_as_line(cells + [""] * (width - len(cells))) for cells in head]
    if header := find_header(path, lines, "\t" if width > 1 else ONE_COLUMN, names):
        numbered = islice(enumerate(chain(head, rows), 1), header.line_index, None)
        placed = ((f"{path}:{n}", cells + [""] * (width - len(cells))) for n, cells in numbered)
        yield from cell_records(placed, header, names, blanks_are_gaps=source.format == "series")


def workbook_records(path: Path, source: Source, names: frozenset[str], note: Note) -> Records:
    import openpyxl

    try:
        with path.open("rb") as file:
            _check_size(path, zipfile.ZipFile(file))
            with warnings.catch_warnings(action="ignore"):  # Of styles and other parts it lacks.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = _choose_sheet(path, book, source.subset, names, note)
            yield from _sheet_records(path, sheet, source, names)
    except UserError:
        raise
    except Exception as error:  # Zip, XML and the library each raise their own kinds.
        raise UserError(
            f"Cannot read {path} as a workbook ({first_line(error)}). If it has a password or is "
            "of an older kind, save it as a plain .xlsx or as CSV."
        ) from None
