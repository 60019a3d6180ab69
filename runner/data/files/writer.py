"""Writes the `--out` file, a user's rows with added columns, as CSV, TSV, JSON or Parquet."""

import base64
import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.config.text import has_byte_order_mark
from runner.data.files.cells import is_null
from runner.data.files.formulas import escape_formula
from runner.data.files.records import normalize_name
from runner.errors import UserError
from runner.runs import storage
from runner.runs.destinations import require_safe_destination
from runner.runs.folder import Run
from runner.system.console import warn_once

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
Fields = dict[str, Any]


def check_destination(path: Path, runs: Iterable[Run], inputs: Iterable[Path]) -> None:
    """Refuses an `--out` path of unknown file type, or that would overwrite run or input files."""
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        raise UserError(f"--out {path}: name a file that ends in one of {', '.join(SUFFIXES)}.")
    require_safe_destination("--out", path, runs, inputs)


def _added_names(records: list[Fields], added: Iterable[str]) -> dict[str, str]:
    """Maps each added column to its name in the output, which has a number if the rows have it.

    Names that differ only in case count as the same, because the readers treat them so.
    """
    taken = {normalize_name(name) for row in records for name in row}
    names = {}
    for wanted in added:
        names[wanted] = name = _unused_name(wanted, taken)
        taken.add(normalize_name(name))
    return names


def warn_of_taken_names(records: list[Fields], added: Iterable[str]) -> None:
    for wanted, name in _added_names(records, added).items():
        if name != wanted:
            warn_once(f"The rows have a `{wanted}` of their own, so the new one is `{name}`.")


def with_columns(records: list[Fields], added: dict[str, list[Any]]) -> list[Fields]:
    """Returns copies of the rows with the columns in `added`, under names that lose no field."""
    rows = list(map(dict, records))
    for wanted, name in _added_names(records, added).items():
        for row, value in zip(rows, added[wanted], strict=True):
            row[name] = value
    return rows


def write_rows(
    path: Path, records: list[Fields], added: dict[str, list[Any]], inputs: Sequence[Path]
) -> None:
    """Writes the rows in `records`, plus the columns in `added`, in the file type of `path`.

    The output keeps the Parquet column types and the byte-order mark of the `inputs` that the rows
    were read from.
    """
    warn_of_taken_names(records, added)
    rows = with_columns(records, added)
    names = list(dict.fromkeys(name for row in (*records, *rows) for name in row))
    suffix = path.suffix.lower()
    inputs = [file for file in inputs if not file.is_dir()]
    with storage.atomic_path(path) as scratch:
        if suffix == ".parquet":
            _write_parquet(scratch, rows, names, inputs)
        else:
            _write_text(scratch, suffix, rows, names, inputs)


def table_cell(value: Any) -> str:
    """Returns a value as the text of a CSV cell.

    Lists, dicts and booleans become JSON. A string that a spreadsheet would run as a formula gets
    a leading apostrophe.
    """
    if isinstance(value, list | dict | bool):
        return _to_json(value)
    if isinstance(value, str):
        return escape_formula(str(value))
    return "" if is_null(value) else _to_text(value)


def _unused_name(wanted: str, taken: set[str]) -> str:
    name = wanted
    number = 1
    while normalize_name(name) in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def _to_text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _to_json(value: Any, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_to_text, **options)


def _write_text(
    path: Path, suffix: str, rows: list[Fields], names: list[str], inputs: Sequence[Path]
) -> None:
    # Excel recognises a table as UTF-8 only by its byte-order mark, so the input's mark is kept.
    needs_mark = suffix in (".csv", ".tsv") and any(map(has_byte_order_mark, inputs))
    encoding = "utf-8-sig" if needs_mark else "utf-8"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        if suffix == ".jsonl":
            file.writelines(_to_json(row) + "\n" for row in rows)
        elif suffix == ".json":
            file.write(_to_json(rows, indent=1) + "\n")
        else:
            table = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
            table.writerow(map(table_cell, names))
            for row in rows:
                table.writerow(table_cell(row.get(name)) for name in names)


def _write_parquet(
    path: Path, rows: list[Fields], names: list[str], inputs: Sequence[Path]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schemas = (pq.read_schema(file) for file in inputs if file.suffix.lower() == ".parquet")
    types = {field.name: field.type for schema in schemas for field in schema}
    columns = [_parquet_column([row.get(name) for row in rows], types.get(name)) for name in names]
    pq.write_table(pa.table(columns, names), path)


def _parquet_column(values: list[Any], input_type: Any) -> Any:
    """Returns the values as an Arrow array, of `input_type` or else of an inferred type.

    If no single type that Parquet can store holds the values unchanged, they become text.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        array = pa.array(values, input_type)
        # Parquet cannot store every Arrow type, and only a trial write shows whether it can.
        pq.write_table(pa.table([array], ["trial"]), pa.BufferOutputStream())
        if input_type is not None or _to_json(array.to_pylist()) == _to_json(values):
            return array
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    return pa.array([None if value is None else _to_valid_text(value) for value in values])


def _to_valid_text(value: Any) -> str:
    """Returns a string itself and any other value as JSON, with "?" for each lone surrogate."""
    text = value if isinstance(value, str) else _to_json(value)
    return text.encode(errors="replace").decode()
