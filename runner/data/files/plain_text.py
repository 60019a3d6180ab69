"""Splits a plain text file into records of a few thousand characters, between paragraphs."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from runner.config.text import DAMAGED
from runner.data.files import records
from runner.data.files.records import Record, Records, bounded_lines, row_too_large

ROW_CHARACTERS = 4000
"""Consecutive paragraphs are joined into one row as long as it stays within this length."""
PARAGRAPH_CHARACTERS = 8000
"""The longest paragraph that stays in one row, which is about 2,048 tokens of English."""
_BREAKS = ("\n", ". ", "。", " ")
"""The strings at which an overlong paragraph may be split, in order of preference."""


def text_records(path: Path, stream: TextIO) -> Records:
    """Yields a text file as `{"text": ...}` records, which concatenate to the file's content.

    The blank lines between two records stay at the end of the first.
    """
    first_line = 1
    text = ""
    for line, paragraph in _paragraphs(path, stream):
        too_long = len(text) + len(paragraph) > ROW_CHARACTERS
        if too_long and text.strip() and not paragraph.isspace():
            yield _record(path, first_line, text)
            first_line = line
            text = ""
        text += paragraph
        if len(text) > records.MAX_ROW_CHARACTERS:
            raise row_too_large(path, first_line)
    if text.strip():
        yield _record(path, first_line, text)


def _record(path: Path, line: int, text: str) -> Record:
    # Text with undecodable bytes is reported as a bad row, so its place is the line of those bytes.
    if DAMAGED in text:
        line += text.count("\n", 0, text.index(DAMAGED))
    return f"{path}:{line}", {"text": text}


def _paragraphs(path: Path, stream: TextIO) -> Iterator[tuple[int, str]]:
    """Yields each paragraph's first line number and its text, with the blank lines that follow it.

    A paragraph that is longer than `PARAGRAPH_CHARACTERS` is yielded in several pieces.
    """
    lines: list[str] = []
    first_line = 1
    size = 0
    has_text = False
    for number, line in enumerate(bounded_lines(path, stream), 1):
        is_blank = line.isspace()
        if has_text and not is_blank and lines[-1].isspace():
            yield first_line, "".join(lines)
            lines = []
            first_line = number
            size = 0
        lines.append(line)
        size += len(line)
        has_text = has_text or not is_blank
        if size > PARAGRAPH_CHARACTERS and not is_blank:
            *pieces, rest = _split_paragraph("".join(lines))
            for piece in pieces:
                yield first_line, piece
                first_line += piece.count("\n")
            lines = [rest]
            size = len(rest)
    yield first_line, "".join(lines)


def _split_paragraph(text: str) -> Iterator[str]:
    """Splits text into pieces of at most `ROW_CHARACTERS`.

    A piece ends after a line if one ends in its second half, or else after a sentence or a word.
    """
    start = 0
    while len(text) - start > ROW_CHARACTERS:
        limit = start + ROW_CHARACTERS
        positions = (text.rfind(mark, start + ROW_CHARACTERS // 2, limit) for mark in _BREAKS)
        end = next((position + 1 for position in positions if position >= 0), limit)
        yield text[start:end]
        start = end
    yield text[start:]
