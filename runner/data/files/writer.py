"""Writes rows of a user's own fields, with predictions beside them, as a table or as JSON."""

import base64
import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from runner.config.text import has_byte_order_mark
from runner.data.files.formulas import escape_formula
from runner.data.rows.values import is_null
from runner.errors import UserError
from runner.runs import storage
from runner.runs.destinations import require_free
from runner.runs.folder import Run
from runner.system.console import log

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
Fields = dict[str, Any]


def _text(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _json(value: Any, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_text, **options)


def table_cell(value: Any) -> str:
    """Text stays as it is, but for an apostrophe where a spreadsheet would run it as a formula."""
    if isinstance(value, list | dict | bool):
        return _json(value)
    text = "" if is_null(value) else _text(value)
    return escape_formula(text) if isinstance(value, str) else text


def check_destination(path: Path, runs: Iterable[Run], inputs: Iterable[Path]) -> None:
    if path.is_dir() or path.suffix.lower() not in SUFFIXES:
        raise UserError(f"--out {path}: name a file that ends in one of {', '.join(SUFFIXES)}.")
    require_free("--out", path, runs, inputs)


def _write_parquet(
    path: Path, rows: list[Fields], names: list[str], inputs: Sequence[Path]
) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schemas = (pq.read_schema(file) for file in inputs if file.suffix.lower() == ".parquet")
    types = {field.name: field.type for schema in schemas for field in schema}

    def column(name: str) -> pa.Array:
        values = [row.get(name) for row in rows]
        try:
            array = pa.array(values, types.get(name))
            pq.write_table(pa.table([array], ["tried"]), pa.BufferOutputStream())
            if name in types or _json(array.to_pylist()) == _json(values):
                return array
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
        # No one type holds these values as they are, so they become text.
        texts = (x if x is None or isinstance(x, str) else _json(x) for x in values)
        return pa.array([text and text.encode(errors="replace").decode() for text in texts])

    pq.write_table(pa.table(list(map(column, names)), names), path)


def write_rows(
    path: Path, own: list[Fields], added: dict[str, list[Any]], inputs: Sequence[Path]
) -> None:
    """`added` has the new columns. One whose name is taken gets a number, so no field is lost."""
    names, rows = list(dict.fromkeys(name for row in own for name in row)), list(map(dict, own))
    for wanted, values in added.items():
        name = next(
            n
            for n in (wanted, *(f"{wanted}_{k}" for k in range(2, len(names) + 3)))
            if n not in names
        )
        if name != wanted:
            log.warning(f"The rows have a `{wanted}` of their own, so the new one is `{name}`.")
        names.append(name)
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    suffix = path.suffix.lower()
    with storage.atomic_path(path) as scratch:
        if suffix == ".parquet":
            _write_parquet(scratch, rows, names, inputs)
            return
        # Excel takes a table for UTF-8 only by its byte-order mark, so the input's is kept.
        is_marked = suffix in (".csv", ".tsv") and any(map(has_byte_order_mark, inputs))
        encoding = "utf-8-sig" if is_marked else "utf-8"
        with scratch.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            if suffix == ".jsonl":
                file.writelines(_json(row) + "\n" for row in rows)
            elif suffix == ".json":
                file.write(_json(rows, indent=1) + "\n")
            else:
                table = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
                table.writerow(map(table_cell, names))
                table.writerows((table_cell(row.get(name)) for name in names) for row in rows)
