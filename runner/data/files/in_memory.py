"""Rows that a Python caller holds, saved as the JSONL file that every reader takes."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.runs import storage

ROWS_FOLDER = "rows"


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(t, dict) and "role" in t for t in value[:1])


def _plain(value: Any) -> Any:
    """NumPy's and pandas' values as Python's, with each kind of missing value as None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if type(value).__name__ in ("NAType", "NaTType") or (
        type(value) is float and math.isnan(value)
    ):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)


def _each(name: str, rows: Any) -> Iterable[Any]:
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        # The dates of a series are often its index.
        is_labelled = any(rows.index.names) or hasattr(rows.index, "date")
        keeps = is_labelled and not set(rows.index.names) & set(rows.columns)
        return (rows.reset_index() if keeps else rows).to_dict("records")
    for method in ("to_pylist", "to_dicts"):  # Of Arrow and of Polars.
        if hasattr(rows, method):
            return getattr(rows, method)()
    if isinstance(rows, Mapping):
        if any(hasattr(each, "column_names") for each in rows.values()):
            raise UserError(f"{name}: give one of the splits, as in data[{next(iter(rows))!r}].")
        columns = _plain(rows)
        sizes = {len(x) if isinstance(x, list) else -1 for x in columns.values()}
        if len(sizes) != 1 or -1 in sizes:
            raise UserError(f"{name}: give a list of rows, or a dict of equally long columns.")
        return (
            dict(zip(columns, row, strict=False)) for row in zip(*columns.values(), strict=False)
        )
    if not isinstance(rows, Iterable):
        raise UserError(
            f"{name}: give a list of dicts, a DataFrame or a Dataset, not {rows!r:.40}."
        )
    return rows


def _lines(name: str, rows: Any, text_field: str) -> Iterator[bytes]:
    for row in map(_plain, _each(name, rows)):
        field = text_field if isinstance(row, str) else "messages" if is_conversation(row) else None
        yield json.dumps({field: row} if field else row).encode() + b"\n"


def save_rows(name: str, rows: Any, folder: Path, text_field: str = "text") -> str:
    """The file's name follows from its content, and a row's line is its number. A path stays."""
    if isinstance(rows, str | Path):
        return str(rows)
    if not (lines := list(_lines(name, rows, text_field))):
        raise UserError(f"{name} holds no rows.")
    digest = hashlib.sha256(content := b"".join(lines)).hexdigest()
    file = folder / f"{name.removeprefix('data.')}-{digest[:12]}.jsonl"
    if not file.is_file() or file.read_bytes() != content:
        with storage.atomic_path(file) as scratch:
            scratch.write_bytes(content)
    return str(file)
