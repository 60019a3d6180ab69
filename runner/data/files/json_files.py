"""Streams the records of JSON files: one value per line, an array, or multi-line objects."""

import json
import re
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from runner.config.data_folders import data_suffix
from runner.config.sources import Source
from runner.data.files import records
from runner.data.files.json_tables import rows_inside
from runner.data.files.records import (
    TOO_DEEP,
    BadRow,
    Note,
    Records,
    RowError,
    bounded_lines,
    peek,
    row_too_large,
)
from runner.errors import UserError, first_line

_CHUNK_CHARACTERS = 1 << 20
# A number, keyword or escape within this many characters of the buffer's end may be cut off.
_LONGEST_LITERAL = 32
_DECODER = json.JSONDecoder(strict=False)  # A raw tab inside a string is harmless.
# Concatenated files hold byte-order marks, and old editors end a file with Ctrl-Z.
_PADDING = " \t\n\ufeff\x1a"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")


def parse_json(text: str) -> Any:
    """Parses JSON text, or raises `RowError` with a phrase such as "is not valid JSON (...)"."""
    try:
        if text.startswith("{"):  # This saves `decode` its two searches for white space.
            value, end = _DECODER.raw_decode(text)
            if end == len(text):
                return value
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise RowError(_describe(error, error.colno)) from None
    except ValueError as error:
        raise RowError(f"is not valid JSON ({first_line(error)})") from None
    except RecursionError:
        raise RowError(TOO_DEEP) from None


def json_records(
    path: Path, stream: TextIO, source: Source, names: frozenset[str], note: Note
) -> Records:
    """Returns the records of a JSON or JSON Lines file.

    If the whole file is one object that holds a table, the table's rows are the records.
    """
    head = peek(stream, _CHUNK_CHARACTERS).strip(_PADDING)
    if _has_value_per_line(head, data_suffix(path)):
        top_level = _line_records(path, stream)
    else:
        top_level = _StreamingParser(path, stream).records()
    first_two = list(islice(top_level, 2))
    match first_two:
        case [(_, dict(only_object))] if head.startswith("{"):
            if rows := rows_inside(path, only_object, source, names, note):
                return ((f"{path}:{number}", row) for number, row in enumerate(rows, 1))
    return chain(first_two, top_level)


def _has_value_per_line(head: str, suffix: str) -> bool:
    """Returns whether a file that starts with `head` is JSON Lines rather than a JSON document.

    The content counts for more than the suffix, because people use either suffix for either layout.
    """
    first, _, rest = head.partition("\n")
    if rest and _is_json(first):
        return True
    if suffix == ".json":
        second = rest.partition("\n")[0]
        return first.startswith("{") and first.strip() != "{" and _is_json(second)
    return first.strip() not in ("{", "[") and not re.match(r"\[\s*\{", first)


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except RowError:
        return False
    return True


def _describe(error: json.JSONDecodeError, column: int) -> str:
    return f"is not valid JSON ({error.msg.removesuffix(' at')} at column {column})"


def _line_records(path: Path, stream: TextIO) -> Records:
    file_name = str(path)
    for number, line in enumerate(bounded_lines(path, stream), 1):
        if text := line.lstrip("\ufeff").rstrip(_PADDING):
            try:
                yield f"{file_name}:{number}", parse_json(text)
            except RowError as error:
                yield BadRow(f"{file_name}:{number}", f"the line {error}")


class _StreamingParser:
    """Reads JSON values that may span several lines, holding only a part of the file in memory.

    A syntax error fails the whole file, because the start of the next row cannot be found after it.
    """

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path = path
        self.stream = stream
        self.buffer = ""
        self.position = 0
        self.line = 1
        self.dropped_columns = 0
        """How many characters of the buffer's first line were dropped from the buffer."""

    def records(self) -> Records:
        """Yields each top-level value of the file, or each of its items if it is an array."""
        while character := self._skip_padding():
            if character == "[":
                yield from self._array_items()
            else:
                yield f"{self.path}:{self.line}", self._read_value()

    def _array_items(self) -> Records:
        self.position += 1
        while self._skip_padding() not in ("]", ""):
            yield f"{self.path}:{self.line}", self._read_value()
            character = self._skip_padding()
            if character == ",":
                self.position += 1
            elif character not in ("]", ""):
                raise UserError(f"{self.path}:{self.line} is not valid JSON (a comma is missing).")
        if not self._skip_padding():
            raise UserError(f"{self.path}:{self.line} ends inside its array: the file is cut off.")
        self.position += 1

    def _skip_padding(self) -> str:
        """Moves past whitespace and returns the next character, or "" at the end of the file."""
        while not (match := _NOT_PADDING.search(self.buffer, self.position)):
            self._move_to(len(self.buffer))
            if not self._refill():
                return ""
        self._move_to(match.start())
        return match.group()

    def _read_value(self) -> Any:
        """Parses the JSON value at the current position, reading more of the file as needed."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                may_continue = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if may_continue and self._refill():
                    continue
                raise self._syntax_error(error) from None
            except RecursionError:
                raise UserError(f"{self.path}:{self.line} {TOO_DEEP}.") from None
            except ValueError:
                raise UserError(f"{self.path}:{self.line} holds too long a number.") from None
            if self._near_end(end) and self._refill():
                continue
            self._move_to(end)
            return value

    def _syntax_error(self, error: json.JSONDecodeError) -> UserError:
        """Returns a `UserError` with the line and column in the file, not those in the buffer."""
        line = self.line + self.buffer.count("\n", self.position, error.pos)
        column = error.colno
        if error.lineno == 1:
            column += self.dropped_columns
        return UserError(f"{self.path}:{line} {_describe(error, column)}.")

    def _near_end(self, position: int) -> bool:
        return position + _LONGEST_LITERAL > len(self.buffer)

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _refill(self) -> bool:
        """Drops the parsed text from the buffer and reads more. Returns False at the file's end."""
        pending = len(self.buffer) - self.position
        if pending > records.MAX_ROW_CHARACTERS:
            raise row_too_large(self.path, self.line)
        # Doubling the buffer keeps the repeated parsing of one large row linear in its size.
        wanted = min(max(pending, _CHUNK_CHARACTERS), records.MAX_ROW_CHARACTERS + 1 - pending)
        more = self.stream.read(wanted)
        if not more:
            return False
        line_start = self.buffer.rfind("\n", 0, self.position) + 1
        if line_start:
            self.dropped_columns = self.position - line_start
        else:
            self.dropped_columns += self.position
        self.buffer = self.buffer[self.position :] + more
        self.position = 0
        return True
