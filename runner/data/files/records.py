"""What all file readers share: the types for raw rows, field-name matching, and size limits."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from runner.errors import UserError, did_you_mean

MAX_ROW_CHARACTERS = 50_000_000
"""The longest record that a reader holds in memory. A longer one stops the reading of its file."""
MAX_ROW_BYTES = 5_000_000
"""The most UTF-8 text that one row may have, because tokenizing it takes some hundred times as
much memory."""
MAX_NESTING = 100
MAX_CELLS = 5_000_000
"""The most cells, empty ones included, in a workbook's sheet or a JSON table. Empty cells take no
room in such a file, so the file's size does not limit them."""
TOO_DEEP = f"nests lists and objects more than {MAX_NESTING} deep"
_MAX_NAMES_LISTED = 20


@dataclass(slots=True)
class BadRow:
    """A row of a data file that cannot be used, with its place ("path:line") and the reason."""

    source: str
    reason: str
    first_cell: str = ""
    """The first cell of a table row that has too many cells. The series reader uses it to
    recognise a footnote under the table."""


Record = tuple[str, Any]
"""A place in a file ("path:line") and the value that was read there, usually a dict of fields."""
Records = Iterator[Record | BadRow]
Note = Callable[[str], object]
"""A callback that takes a message for the user about how a file was read."""
Wanted = Callable[[], object]
"""A callback that is called once for each record, in order, and says whether it is needed."""


class RowError(Exception):
    """Says why a row of a data file is unusable. Readers catch it and yield a `BadRow` instead."""


def row_too_large(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}:{line} starts a row of more than {MAX_ROW_CHARACTERS:,} characters, "
        "which is the limit. Cut it into several rows, as JSONL has one on each line."
    )


def peek(stream: TextIO, characters: int) -> str:
    """Returns the stream's next characters without consuming them."""
    start = stream.tell()  # The position is not 0 if a byte-order mark was skipped.
    head = stream.read(characters)
    stream.seek(start)
    return head


def bounded_lines(path: Path, stream: TextIO) -> Iterator[str]:
    """Yields the stream's lines, and refuses an overlong line before it fills the memory."""
    number = 0
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_large(path, number)
        yield line


@lru_cache(maxsize=1 << 16)  # The cache can hold the column names of the widest Excel sheet.
def normalize_name(name: str) -> str:
    """Normalizes a field's name for comparison, so that " System-Prompt" gives "system_prompt"."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", name).strip("_")


def find_column(name: str, columns: Iterable[str]) -> list[str]:
    """Returns the column with exactly this name, or else all that match it once normalized."""
    matches = [column for column in columns if normalize_name(column) == normalize_name(name)]
    return [name] if name in matches else matches


def join_names(names: Iterable[str]) -> str:
    """Returns the names quoted and joined by commas for a message. A long list is shortened."""
    quoted = [repr(name[:40]) for name in names]
    if len(quoted) > _MAX_NAMES_LISTED:
        quoted = [*quoted[:_MAX_NAMES_LISTED], "..."]
    return ", ".join(quoted) or "none"


def no_such_column(path: str, field: str, name: str, columns: list[str]) -> UserError:
    """Returns the error for `data.columns.FIELD=NAME` when the file has no column of that name."""
    return UserError(
        f"{path} has no field {name!r}, which data.columns.{field} names."
        f"{did_you_mean(name, columns)} Its fields are {join_names(columns)}."
    )
