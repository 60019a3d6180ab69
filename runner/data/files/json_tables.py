"""Finds the rows in a JSON file that is one object, which holds them under a key or by column."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.config.data_folders import parts_of
from runner.config.sources import Source
from runner.data.files.records import MAX_CELLS, Note, join_names, normalize_name
from runner.errors import UserError

Json = dict[str, Any]


def rows_inside(
    path: Path, document: Json, source: Source, names: frozenset[str], note: Note
) -> Iterable[Any] | None:
    """Returns the rows that a file's only JSON object holds, or None if the object is one row.

    The object may be a table as pandas writes it, a dict of columns, or a list of rows under a key.
    `names` are the fields that a row is expected to have.
    """
    known_fields = {key: value for key, value in document.items() if normalize_name(key) in names}
    if any(isinstance(value, str) or _holds_turns(value) for value in known_fields.values()):
        return None
    if all(isinstance(value, dict) for value in document.values()):
        return _rows_from_nested_objects(path, document, names)
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value}
    if lists.keys() >= {"columns", "data"} and all(type(row) is list for row in lists["data"]):
        return _rows_from_arrays(path, lists["columns"], lists["data"])
    row_lists = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    if row_lists and known_fields.keys() <= row_lists.keys():
        return _choose_row_list(path, row_lists, source, note)
    # In the series format a list is one row's values, and not a column.
    if len(lists) == len(document) and source.format != "series":
        return _rows_from_columns(path, lists)
    return None


def _holds_turns(value: Any) -> bool:
    """Returns whether the value is a list of chat turns, judging by its first item."""
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return any(normalize_name(key) in ("role", "from") for key in value[0])


def _has_known_name(keys: Iterable[str], names: frozenset[str]) -> bool:
    return any(normalize_name(key) in names for key in keys)


def _rows_from_nested_objects(
    path: Path, table: dict[str, Json], names: frozenset[str]
) -> Iterable[Json] | None:
    """Returns the rows of a table that pandas wrote with `orient="columns"` or `orient="index"`.

    Returns None if the object looks like a single row whose fields are objects.
    """
    inner_keys = dict.fromkeys(key for inner in table.values() for key in inner)
    if _has_known_name(table, names):
        is_keyed_by_row = False
    else:
        is_keyed_by_row = all(map(str.isdigit, table)) or _has_known_name(inner_keys, names)
    row_count = len(table) if is_keyed_by_row else len(inner_keys)
    if row_count < 2 and not any(map(str.isdigit, [*table, *inner_keys])):
        return None
    if is_keyed_by_row:
        return table.values()
    if len(table) * len(inner_keys) > MAX_CELLS:
        raise UserError(f"{path} has more than {MAX_CELLS:,} cells. Save it as JSON Lines.")
    return ({name: cells.get(index) for name, cells in table.items()} for index in inner_keys)


def _rows_from_arrays(path: Path, columns: list[Any], arrays: list[list[Any]]) -> Iterable[Json]:
    """Returns the rows of a table that pandas wrote with `orient="split"`."""
    if any(len(cells) != len(columns) for cells in arrays):
        raise UserError(f"{path} has rows that are not as long as its `columns`.")
    return (dict(zip(map(str, columns), cells, strict=True)) for cells in arrays)


def _rows_from_columns(path: Path, columns: dict[str, list[Any]]) -> Iterable[Json]:
    sizes = {len(values) for values in columns.values()}
    if len(sizes) > 1:
        raise UserError(f"{path} has columns of {min(sizes):,} and of {max(sizes):,} values.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _choose_row_list(path: Path, row_lists: Json, source: Source, note: Note) -> list[Any]:
    """Returns the list of rows to read, out of those that a JSON object holds under its keys.

    The data source's `subset` names the key. Otherwise it is the name of the source's `split`,
    "data" or the only key.
    """
    split = parts_of(source.split)[0].split
    if source.subset:
        wanted = [source.subset]
    elif len(row_lists) == 1:
        wanted = list(row_lists)
    else:
        wanted = [split, "data"]
    chosen = next((key for key in wanted if key in row_lists), None)
    if chosen is None:
        raise UserError(
            f"{path} has rows under {join_names(row_lists)}. Set the source's `subset`."
        )
    if others := [key for key in row_lists if key != chosen]:
        note(
            f"{path}: the rows under {chosen!r} are read, and not those under {join_names(others)}."
        )
    return row_lists[chosen]
