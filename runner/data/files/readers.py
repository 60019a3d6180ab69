"""A source's files as records: the reader for each type of file, and that for plain text."""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from pathlib import Path
from typing import TextIO

from runner.config.data_folders import DATA_SUFFIXES, Part, data_suffix
from runner.config.sources import Source
from runner.config.text import DAMAGED, open_text
from runner.data.files import records
from runner.data.files.arrow import arrow_records, hub_records, parquet_records
from runner.data.files.delimited import table_records
from runner.data.files.json_files import json_records
from runner.data.files.records import Note, Record, Records, bounded_lines, peek, row_too_large
from runner.data.files.workbooks import workbook_records
from runner.data.rows.row import BadRow
from runner.errors import UserError
from runner.system.console import warn_once

_PROSE_FORMATS = (None, "auto", "text")
ARROW_SUFFIXES = (".parquet", ".arrow")
BINARY_SUFFIXES = (*ARROW_SUFFIXES, ".xlsx")


def read_files(
    source: Source, names: frozenset[str], every_field: bool = False, note: Note = warn_once
) -> Iterator[tuple[str, Records]]:
    """Each file's name and records. `names` are the plain names of the fields worth reading."""
    columns = frozenset() if every_field else names
    if source.on_hub:
        yield source.path, _never_empty(source.path, hub_records(source, columns))
        return

    def read(path: Path) -> Records:
        if (suffix := data_suffix(path)) in ARROW_SUFFIXES:
            found = (parquet_records if suffix == ".parquet" else arrow_records)(path, columns)
        else:
            reader = workbook_records if suffix == ".xlsx" else _file_records
            found = reader(path, source, names, note)
        return _never_empty(str(path), found)

    for part, files in source.listing().parts:
        if part.start or part.stop:
            yield from _sliced(part, files, read)
        else:
            yield from ((str(path), read(path)) for path in files)


def _sliced(
    part: Part, files: list[Path], read: Callable[[Path], Records]
) -> Iterator[tuple[str, Records]]:
    """The rows are counted first, though no further than a plain end needs."""
    is_plain = part.stop and part.stop.isdigit() and (part.start or "0").isdigit()
    enough, sizes = int(str(part.stop)) if is_plain else None, list[int]()
    for path in files:
        sizes.append(sum(1 for _ in islice(read(path), enough and enough - sum(sizes))))
    wanted = part.rows(sum(sizes))
    for path, first, size in zip(files, accumulate([0, *sizes]), sizes, strict=False):
        if own := range(size)[max(wanted.start - first, 0) : max(wanted.stop - first, 0)]:
            yield str(path), islice(read(path), own.start, own.stop)


def _never_empty(name: str, records: Records) -> Records:
    """Reports an empty file as a bad row, so that it is not overlooked among many files."""
    yield next(records, BadRow(f"{name}:1", "the file holds no rows"))
    yield from records


def _file_records(path: Path, source: Source, names: frozenset[str], note: Note) -> Records:
    suffix = data_suffix(path)
    with open_text(path, source.encoding) as stream:
        starts_like_json = peek(stream, 4096).lstrip().startswith(("{", "["))
        # Spreadsheets also save tables as .txt; the source's settings tell those from prose.
        has_fields = source.delimiter or source.columns or source.format not in _PROSE_FORMATS
        if suffix in (".txt", ".md") and not has_fields:
            yield from text_records(path, stream)
        elif suffix in (".csv", ".tsv") or source.delimiter:
            yield from table_records(path, stream, source, names, note)
        elif suffix in (".jsonl", ".ndjson", ".json") or starts_like_json:
            yield from json_records(path, stream, source, names, note)
        elif has_fields:
            yield from table_records(path, stream, source, names, note)
        elif source.format == "text":
            yield from text_records(path, stream)
        else:
            raise UserError(
                f"The name of {path} does not tell its type. End it in one of "
                f"{', '.join(DATA_SUFFIXES)}, or set data.format=text for plain text."
            )


ROW_CHARACTERS = 4000
# About 2,048 tokens of English. A longer paragraph becomes several rows.
PARAGRAPH_CHARACTERS = 8000
_BREAKS = ("\n", ". ", "。", " ")


def text_records(path: Path, stream: TextIO) -> Records:
    """Rows that, joined, are the file: the blank lines at a cut stay with the row before."""
    start, row = 1, ""
    for line, paragraph in _paragraphs(path, stream):
        too_long = len(row) + len(paragraph) > ROW_CHARACTERS
        if too_long and row.strip() and not paragraph.isspace():
            yield _record(path, start, row)
            start, row = line, ""
        row += paragraph
        if len(row) > records.MAX_ROW_CHARACTERS:
            raise row_too_large(path, start)
    if row.strip():
        yield _record(path, start, row)


def _record(path: Path, line: int, text: str) -> Record:
    # A damaged row is reported, and its first line would not help to find the damage.
    line += text.count("\n", 0, max(text.find(DAMAGED), 0))
    return f"{path}:{line}", {"text": text}


def _paragraphs(path: Path, stream: TextIO) -> Iterator[tuple[int, str]]:
    lines: list[str] = []
    start, size, has_text = 1, 0, False
    for number, line in enumerate(bounded_lines(path, stream), 1):
        blank = line.isspace()
        if has_text and not blank and lines[-1].isspace():
            yield start, "".join(lines)
            lines, start, size = [], number, 0
        lines.append(line)
        size += len(line)
        has_text = has_text or not blank
        if size > PARAGRAPH_CHARACTERS and not blank:
            *pieces, rest = _pieces("".join(lines))
            for piece in pieces:
                yield start, piece
                start += piece.count("\n")
            lines, size = [rest], len(rest)
    yield start, "".join(lines)


def _pieces(text: str) -> Iterator[str]:
    """Cut after a line if one ends in the second half of a row, else after a sentence or word."""
    start = 0
    while len(text) - start > ROW_CHARACTERS:
        limit = start + ROW_CHARACTERS
        places = (text.rfind(mark, start + ROW_CHARACTERS // 2, limit) for mark in _BREAKS)
        end = next((place + 1 for place in places if place >= 0), limit)
        yield text[start:end]
        start = end
    yield text[start:]
