"""Saves rows that a Python caller passes in as a JSONL file, which is then read like any other."""

import base64
import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.data.files.cells import without_nulls
from runner.data.files.class_names import with_class_names
from runner.data.files.image_paths import with_moved_images
from runner.data.files.images import picture_as_data_url
from runner.errors import UserError
from runner.runs import storage

ROWS_FOLDER = "rows"


def save_rows(name: str, rows: Any, folder: Path, text_field: str = "text") -> str:
    """Writes in-memory rows, such as a list or a DataFrame, to a JSONL file and returns its path.

    The file's name holds a hash of its content, and row N is on line N. A row that is a bare string
    is saved under `text_field`. If `rows` is already a path, that path is returned.
    """
    if isinstance(rows, str | Path):
        return str(rows)
    content = b"".join(_json_lines(name, rows, text_field))
    if not content:
        raise UserError(f"{name} holds no rows.")
    digest = hashlib.sha256(content).hexdigest()
    file = folder / f"{name.removeprefix('data.')}-{digest[:12]}.jsonl"
    if not file.is_file() or file.read_bytes() != content:
        with storage.atomic_path(file) as scratch:
            scratch.write_bytes(content)
    return str(file)


def is_conversation(value: Any) -> bool:
    """Returns whether the value is a list of chat messages, judging by its first item."""
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and "role" in value[0]


def _json_lines(name: str, rows: Any, text_field: str) -> Iterator[bytes]:
    for row in map(to_builtin, iterate_rows(name, rows)):
        if isinstance(row, str):
            row = {text_field: row}
        elif is_conversation(row):
            row = {"messages": row}
        yield json.dumps(with_moved_images(row, [Path()], None)).encode() + b"\n"


def iterate_rows(name: str, rows: Any) -> Iterable[Any]:
    """Returns the rows of a pandas, Arrow or Polars table, a dict of columns, or any iterable."""
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        return _dataframe_rows(rows)
    if hasattr(rows, "to_pylist"):  # An Arrow table has this method.
        return map(_without_padding, rows.to_pylist())
    if hasattr(rows, "to_dicts"):  # A Polars table has this method.
        return map(_without_padding, rows.to_dicts())
    if hasattr(rows, "features"):  # A Dataset has this attribute.
        return map(_without_padding, _dataset_rows(rows))
    if isinstance(rows, Mapping):
        return _rows_from_columns(name, rows)
    if not isinstance(rows, Iterable):
        raise UserError(
            f"{name}: give a list of dicts, a DataFrame or a Dataset, not {rows!r:.40}."
        )
    return rows


def _dataset_rows(dataset: Any) -> Iterable[Any]:
    """Returns the rows of a `datasets` Dataset, with the names of its classes for their numbers."""
    schema = getattr(dataset.features, "arrow_schema", None)
    return with_class_names(dataset, schema) if schema else dataset


def _without_padding(row: Any) -> Any:
    """Drops the null keys that Arrow adds to the objects inside a row."""
    if not isinstance(row, dict):
        return row
    return {name: without_nulls(value) for name, value in row.items()}


def _dataframe_rows(frame: Any) -> list[dict[str, Any]]:
    """Returns a pandas DataFrame's rows as dicts. An index that is named or holds dates becomes a
    column, because the dates of a time series are often its index."""
    has_meaningful_index = any(frame.index.names) or hasattr(frame.index, "date")
    if has_meaningful_index and set(frame.index.names).isdisjoint(frame.columns):
        frame = frame.reset_index()
    return frame.to_dict("records")


def _rows_from_columns(name: str, table: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    if any(hasattr(value, "column_names") for value in table.values()):  # This is a DatasetDict.
        raise UserError(f"{name}: give one of the splits, as in data[{next(iter(table))!r}].")
    columns = to_builtin(table)
    are_lists = all(isinstance(column, list) for column in columns.values())
    if not are_lists or len(set(map(len, columns.values()))) != 1:
        raise UserError(f"{name}: give a list of rows, or a dict of equally long columns.")
    for cells in zip(*columns.values(), strict=True):
        yield dict(zip(columns, cells, strict=True))


def to_builtin(value: Any) -> Any:
    """Converts NumPy and pandas values to types that JSON can hold. Missing values become None.

    Bytes and Pillow's images become `data:` URLs.
    """
    if type(value) is str:
        return value
    if type(value) is bytes:
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "getexif"):
        return picture_as_data_url(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_builtin(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # A set of strings has another order in each process.
        return sorted(map(to_builtin, value), key=str)
    if isinstance(value, list | tuple):
        return list(map(to_builtin, value))
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value) is float and math.isnan(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
