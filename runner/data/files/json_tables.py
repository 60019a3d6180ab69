"""A JSON file that is one object, and holds its rows under a key or column by column."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.config.data_folders import parts_of
from runner.config.sources import Source
from runner.data.files.records import MAX_CELLS, Note, list_names, plain_name
from runner.errors import UserError

Json = dict[str, Any]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & set(map(plain_name, value)))


def _holds_turns(value: Any) -> bool:
    return isinstance(value, list) and any(map(_is_turn, value[:1]))


def _knows(keys: Any, names: frozenset[str]) -> bool:
    return any(plain_name(key) in names for key in keys)


def _by_columns(path: Path, columns: dict[str, list[Any]]) -> Iterable[Json]:
    if len(sizes := {len(values) for values in columns.values()}) > 1:
        raise UserError(f"{path} has columns of {min(sizes):,} and of {max(sizes):,} values.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _by_keys(path: Path, table: dict[str, Json], names: frozenset[str]) -> Iterable[Json] | None:
    """As pandas writes it: each column's cells by their index, or each row by its own."""
    inner = dict.fromkeys(key for each in table.values() for key in each)
    by_row = all(map(str.isdigit, table)) or _knows(inner, names)
    by_row &= not _knows(table, names)
    if len(table if by_row else inner) < 2 and not any(map(str.isdigit, [*table, *inner])):
        return None
    if by_row:
        return table.values()
    if len(table) * len(inner) > MAX_CELLS:
        raise UserError(f"{path} has more than {MAX_CELLS:,} cells. Save it as JSON Lines.")
    return ({name: cells.get(index) for name, cells in table.items()} for index in inner)


def _under_a_key(path: Path, lists: Json, source: Source, note: Note) -> list[Any]:
    split = parts_of(source.split)[0].split
    wanted = [source.subset] if source.subset else [split, "data", *list(lists) * (len(lists) == 1)]
    if (key := next((each for each in wanted if each in lists), None)) is None:
        raise UserError(f"{path} has rows under {list_names(lists)}. Set the source's `subset`.")
    if others := [each for each in lists if each != key]:
        note(f"{path}: the rows under {key!r} are read, and not those under {list_names(others)}.")
    return lists[key]


def rows_inside(
    path: Path, whole: Json, source: Source, names: frozenset[str], note: Note
) -> Iterable[Any] | None:
    """None if the object is itself a row."""
    known = {key: value for key, value in whole.items() if plain_name(key) in names}
    if any(isinstance(value, str) or _holds_turns(value) for value in known.values()):
        return None
    values = list(whole.values())
    if all(isinstance(value, dict) for value in values):
        return _by_keys(path, whole, names)
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and value}
    if lists.keys() >= {"columns", "data"} and all(type(row) is list for row in lists["data"]):
        if {len(row) for row in lists["data"]} != {len(lists["columns"])}:
            raise UserError(f"{path} has rows that are not as long as its `columns`.")
        return (dict(zip(map(str, lists["columns"]), row, strict=True)) for row in lists["data"])
    is_table = len(lists) == len(values) and source.format != "series"  # A row of that is a list.
    of_rows = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    if of_rows and known.keys() <= of_rows.keys():
        return _under_a_key(path, of_rows, source, note)
    return _by_columns(path, lists) if is_table else None
