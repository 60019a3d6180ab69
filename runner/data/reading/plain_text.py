"""Reads a plain text file as one row, or as several where it is long."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from runner.config.text import DAMAGED
from runner.data.reading import records
from runner.data.reading.records import Record, Records, bounded_lines, row_too_large

ROW_CHARACTERS = 4000
# A file without blank lines is cut at line ends, so that it too streams.
PARAGRAPH_CHARACTERS = 1_000_000


def text_records(path: Path, stream: TextIO) -> Records:
    """Rows that, joined, are the file: the blank lines at a cut stay with the row before."""
    start, row = 1, ""
    for line, paragraph in _paragraphs(path, stream):
        if row and len(row) + len(paragraph) > ROW_CHARACTERS and not paragraph.isspace():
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
        if size > PARAGRAPH_CHARACTERS or (has_text and not blank and lines[-1].isspace()):
            yield start, "".join(lines)
            lines, start, size = [], number, 0
        lines.append(line)
        size += len(line)
        has_text = has_text or not blank
    yield start, "".join(lines)
