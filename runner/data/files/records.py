"""What all readers share: the record, the spelling of field names, and the limits."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from runner.data.rows.row import MAX_ROW_BYTES, BadRow
from runner.errors import UserError, did_you_mean

MAX_ROW_CHARACTERS = 50_000_000
MAX_NESTING = 100
MAX_CELLS = 5_000_000  # Of a table whose empty cells take no room in its file.
TOO_DEEP = f"nests lists and objects more than {MAX_NESTING} deep"
ROW_TOO_LONG = (
    f"the row has more than {MAX_ROW_BYTES // 10**6} MB of text, which is the limit; cut it into "
    "several rows, or save plain text as a .txt file, which may have any length"
)

Record = tuple[str, Any]
"""A place ("path:line") and what lies there, usually a dict of fields."""
Records = Iterator[Record | BadRow]
Note = Callable[[str], object]
"""Takes what the user should know of how a file was read."""


class RowError(Exception):
    """Why one record cannot be used. It reaches the caller as a `BadRow`."""


def row_too_large(path: Path, line: int) -> UserError:
    return UserError(
        f"{path}:{line} starts a row of more than {MAX_ROW_CHARACTERS:,} characters, "
        "which is the limit. Cut it into several rows, as JSONL has one on each line."
    )


def peek(stream: TextIO, characters: int) -> str:
    start = stream.tell()  # not 0 where a byte-order mark was skipped
    head = stream.read(characters)
    stream.seek(start)
    return head


def bounded_lines(path: Path, stream: TextIO) -> Iterator[str]:
    """The stream's lines, refusing an endless one before it fills the memory."""
    number = 0
    while line := stream.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise row_too_large(path, number)
        yield line


@lru_cache(maxsize=1 << 16)  # More than a sheet has columns.
def plain_name(name: str) -> str:
    """A field's name without its letter case, spacing and invisible characters."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", name).strip("_")


def find_column(name: str, columns: Iterable[str]) -> list[str]:
    """The column with exactly this name, or else all that spell it another way."""
    matches = [column for column in columns if plain_name(column) == plain_name(name)]
    return [name] if name in matches else matches


def list_names(names: Iterable[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:20] + ["..."] * (len(shown) > 20)) or "none"


def no_such_column(path: str, field: str, name: str, columns: list[str]) -> UserError:
    return UserError(
        f"{path} has no field {name!r}, which data.columns.{field} names."
        f"{did_you_mean(name, columns)} Its fields are {list_names(columns)}."
    )
