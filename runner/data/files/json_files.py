"""Streams JSON: a value on each line, one array, or objects that span several lines."""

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
    Note,
    Records,
    RowError,
    bounded_lines,
    peek,
    row_too_large,
)
from runner.data.rows.row import BadRow
from runner.errors import UserError, first_line

_CHUNK_CHARACTERS = 1 << 20
_LONGEST_LITERAL = 32  # a number, word or escape this near the buffer's end may be incomplete
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is harmless
_PADDING = " \t\n\ufeff\x1a"  # joined files hold marks, and old editors end a file with Ctrl-Z
_NOT_PADDING = re.compile(f"[^{_PADDING}]")


def parse_json(text: str) -> Any:
    try:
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
    head = peek(stream, _CHUNK_CHARACTERS).strip(_PADDING)
    by_line = _has_value_per_line(head, data_suffix(path))
    found = _line_records(path, stream) if by_line else _Document(path, stream).records()
    match first := list(islice(found, 2)):
        case [(_, dict(alone))] if head[:1] == "{":
            if rows := rows_inside(path, alone, source, names, note):
                return ((f"{path}:{n}", row) for n, row in enumerate(rows, 1))
    return chain(first, found)


def _has_value_per_line(head: str, suffix: str) -> bool:
    """The content decides, as people give either layout either name."""
    first, _, rest = head.partition("\n")
    if rest and _is_json(first):
        return True
    if suffix == ".json":
        return first.strip() != "{" and first[:1] == "{" and _is_json(rest.partition("\n")[0])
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
    name = str(path)
    for number, line in enumerate(bounded_lines(path, stream), 1):
        if line := line.lstrip("\ufeff").rstrip(_PADDING):
            try:
                yield f"{name}:{number}", parse_json(line)
            except RowError as error:
                yield BadRow(f"{name}:{number}", f"the line {error}")


class _Document:
    """A window on JSON whose rows ignore line ends. Past a syntax error no row can be found."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path, self.stream = path, stream
        self.buffer, self.position = "", 0
        self.line, self.dropped_columns = 1, 0

    def records(self) -> Records:
        while first := self._peek():
            if first == "[":
                yield from self._array()
            else:
                yield f"{self.path}:{self.line}", self._value()

    def _array(self) -> Records:
        self.position += 1
        while self._peek() not in ("]", ""):
            yield f"{self.path}:{self.line}", self._value()
            if self._peek() == ",":
                self.position += 1
            elif self._peek() not in ("]", ""):
                raise UserError(f"{self.path}:{self.line} is not valid JSON (a comma is missing).")
        if not self._peek():
            raise UserError(f"{self.path}:{self.line} ends inside its array: the file is cut off.")
        self.position += 1

    def _peek(self) -> str:
        """Moves to the next character that counts and returns it, or "" at the end."""
        while not (found := _NOT_PADDING.search(self.buffer, self.position)):
            self._move_to(len(self.buffer))
            if not self._refill():
                return ""
        self._move_to(found.start())
        return found.group()

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                line = self.line + self.buffer.count("\n", self.position, error.pos)
                column = error.colno + (self.dropped_columns if error.lineno == 1 else 0)
                cut = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (cut and self._refill()):
                    raise UserError(f"{self.path}:{line} {_describe(error, column)}.") from None
            except (ValueError, RecursionError) as error:
                cause = TOO_DEEP if isinstance(error, RecursionError) else "holds too long a number"
                raise UserError(f"{self.path}:{self.line} {cause}.") from None
            else:
                if not (self._near_end(end) and self._refill()):
                    self._move_to(end)
                    return value

    def _near_end(self, position: int) -> bool:
        return position + _LONGEST_LITERAL > len(self.buffer)

    def _move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _refill(self) -> bool:
        pending = len(self.buffer) - self.position
        if pending > records.MAX_ROW_CHARACTERS:
            raise row_too_large(self.path, self.line)
        # Doubling keeps the repeated parsing of one large row linear in its size.
        wanted = min(max(pending, _CHUNK_CHARACTERS), records.MAX_ROW_CHARACTERS + 1 - pending)
        if not (more := self.stream.read(wanted)):
            return False
        line_start = self.buffer.rfind("\n", 0, self.position) + 1
        self.dropped_columns = self.position - (line_start or -self.dropped_columns)
        self.buffer, self.position = self.buffer[self.position :] + more, 0
        return True
