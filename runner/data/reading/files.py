"""A source's files as records: the reader for each type of file, and that for plain text."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from runner.config.sources import DATA_SUFFIXES, Source, data_suffix
from runner.config.text import DAMAGED, open_text
from runner.data.reading import records
from runner.data.reading.arrow import hub_records, parquet_records
from runner.data.reading.delimited import table_records
from runner.data.reading.json_files import json_records
from runner.data.reading.records import Record, Records, bounded_lines, peek, row_too_large
from runner.data.rows import BadRow
from runner.errors import UserError

_PROSE_FORMATS = (None, "auto", "text")


def read_files(
    source: Source, names: frozenset[str], every_field: bool = False
) -> Iterator[tuple[str, Records]]:
    """Each file's name and records. `names` are the plain names of the fields worth reading."""
    columns = frozenset() if every_field else names
    if source.on_hub:
        yield source.path, _never_empty(source.path, hub_records(source, columns))
    for path in [] if source.on_hub else source.files():
        is_text = data_suffix(path) != ".parquet"
        found = _file_records(path, source, names) if is_text else parquet_records(path, columns)
        yield str(path), _never_empty(str(path), found)


def _never_empty(name: str, records: Records) -> Records:
    """Reports an empty file as a bad row, so that it is not overlooked among many files."""
    yield next(records, BadRow(f"{name}:1", "the file holds no rows"))
    yield from records


def _file_records(path: Path, source: Source, names: frozenset[str]) -> Records:
    suffix = data_suffix(path)
    with open_text(path, source.encoding) as stream:
        starts_like_json = peek(stream, 4096).lstrip().startswith(("{", "["))
        # Spreadsheets also save tables as .txt; the source's settings tell those from prose.
        has_fields = source.delimiter or source.columns or source.format not in _PROSE_FORMATS
        if suffix in (".txt", ".md") and not has_fields:
            yield from text_records(path, stream)
        elif suffix in (".csv", ".tsv") or source.delimiter:
            yield from table_records(path, stream, source, names)
        elif suffix in (".jsonl", ".ndjson", ".json") or starts_like_json:
            yield from json_records(path, stream)
        elif has_fields:
            yield from table_records(path, stream, source, names)
        elif source.format == "text":
            yield from text_records(path, stream)
        else:
            raise UserError(
                f"The name of {path} does not tell its type. End it in one of "
                f"{', '.join(DATA_SUFFIXES)}, or set data.format=text for plain text."
            )


ROW_CHARACTERS = 4000
# About the 2,048 tokens that a row may have by default. A longer paragraph becomes several rows.
PARAGRAPH_CHARACTERS = 8000
_BREAKS = ("\n", ". ", "。", " ")


class Piece(str):
    """Text of which a paragraph was too long to stay in one row."""


def text_records(path: Path, stream: TextIO) -> Records:
    """Rows that, joined, are the file: the blank lines at a cut stay with the row before."""
    start, row, cut = 1, "", False
    for line, paragraph in _paragraphs(path, stream):
        too_long = len(row) + len(paragraph) > ROW_CHARACTERS
        if too_long and row.strip() and not paragraph.isspace():
            yield _record(path, start, Piece(row) if cut else row)
            start, row = line, ""
        row, cut = row + paragraph, cut or type(paragraph) is Piece
        if len(row) > records.MAX_ROW_CHARACTERS:
            raise row_too_large(path, start)
    if row.strip():
        yield _record(path, start, Piece(row) if cut else row)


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
                yield start, Piece(piece)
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
