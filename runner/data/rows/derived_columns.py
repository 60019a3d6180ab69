"""Computes the columns that `data.columns` gives as dotted names or as formats."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from runner.config.column_formats import BRACES_HINT, parse_format
from runner.data.files.cells import is_null
from runner.data.files.records import RowError, find_column, join_names, normalize_name
from runner.data.rows.values import describe_type, json_text, optional_text, parse_if_string
from runner.errors import did_you_mean

Keys = tuple[str, ...]
_INDEX = re.compile(r"\[(-?\d+)\]")


class MissingField(RowError):
    """Says that a record lacks a field which a dotted name or a format names."""


def is_derived(setting: str, keys: Keys) -> bool:
    """Returns whether a column is a format or a dotted name, and is no field's own name."""
    return any(mark in setting for mark in ".{[") and not find_column(setting, keys)


def names_in(setting: str) -> Keys:
    """Returns the names in a format's braces, or else the setting itself."""
    column_format = parse_format(setting)
    return column_format.names if column_format else (setting,)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yields each way to read a name as a key and a path below that key, the longest key first."""
    yield name, ""
    steps = _INDEX.sub(r".\1", name).split(".")
    for length in range(len(steps) - 1, 0, -1):
        yield ".".join(steps[:length]), ".".join(steps[length:])


def possible_fields(setting: str) -> set[str]:
    """Returns the normalized names of all the top-level fields that a column might read."""
    names = (setting, *names_in(setting))
    return {normalize_name(key) for name in names for key, _ in _splits(name)}


@lru_cache(maxsize=1024)
def _first_step(name: str, keys: Keys) -> tuple[str, str] | None:
    """Returns the one of an object's keys that a dotted name starts with, and the name's rest."""
    for start, rest in _splits(name):
        matches = find_column(start, keys)
        if len(matches) > 1:
            raise RowError(f"{start!r} could be any of {join_names(matches)}")
        if matches:
            return matches[0], rest
    return None


def fields_read(setting: str, keys: Keys) -> list[str]:
    """Returns those of a record's keys that a format or a dotted name reads."""
    steps = (_first_step(name, keys) for name in names_in(setting))
    return [step[0] for step in steps if step]


def without_ignored(keys: Keys, ignored: Collection[str]) -> Keys:
    return tuple(key for key in keys if normalize_name(key) not in ignored)


def visible_keys(keys: Keys, columns: Mapping[str, str], ignored: Collection[str]) -> Keys:
    """Returns the keys among which a record's columns are looked for.

    Each format and dotted name in `columns` stands in for the fields that it reads. A field such as
    `context` is thus not added to a prompt whose format holds it already.
    """
    derived = [setting for setting in columns.values() if is_derived(setting, keys)]
    named = {key for setting in columns.values() for key in find_column(setting, keys)}
    hidden = {key for setting in derived for key in fields_read(setting, keys)} - named
    return (*(key for key in without_ignored(keys, ignored) if key not in hidden), *derived)


def missing_field(name: str, keys: Keys, inside: str = "") -> MissingField:
    """Returns the error for a name that is not among the `keys` of a record or of its object."""
    reason = f"there is no field {name[:80]!r} among {join_names(keys)}"
    if inside:
        reason = f"`{inside}` has no field {name[:80]!r} among {join_names(keys)}"
    if re.search(r'[{}"]', name):
        reason += f"; {BRACES_HINT}"
    elif hint := did_you_mean(name.partition(".")[0], keys):
        reason += f";{hint.lower()}"
    return MissingField(reason)


def _reach(fields: dict[str, Any], name: str) -> Any:
    """Returns the value at a dotted name, whose steps are keys of objects or indices of lists."""
    value: Any = fields
    reached = ""
    while name:
        if type(value) is str and value.lstrip().startswith(("{", "[")):
            value = parse_if_string(value, f"`{reached}`")
        if isinstance(value, dict):
            step = (name, "") if name in value else _first_step(name, tuple(value))
            if step is None:
                raise missing_field(name, tuple(value), reached)
            key, name = step
            value = value[key]
        else:
            key, _, name = name.partition(".")
            value = _item_of(value, key, reached)
        reached = f"{reached}.{key}" if reached else key
    return value


def _item_of(value: Any, index: str, name: str) -> Any:
    if not isinstance(value, list):
        raise MissingField(f"`{name}` is {describe_type(value)}, so it has no field {index!r}")
    if not re.fullmatch(r"-?\d{1,9}", index):
        raise RowError(f"`{name}` is a list, so name an item, as in {name}.0.{index}")
    if not -len(value) <= int(index) < len(value):
        raise MissingField(f"`{name}` has no item {index}")
    return value[int(index)]


def _text_at(fields: dict[str, Any], name: str, from_arrow: bool) -> str:
    value = fields[name] if name in fields else _reach(fields, name)
    if type(value) is str:
        return value
    if isinstance(value, list | dict):
        return json_text(value, f"`{name}`", from_arrow)
    if is_null(value):
        raise RowError(f"`{name}` is null")
    return optional_text(value, f"`{name}`")


def blank_names(setting: str, records: list[dict[str, Any]]) -> list[str]:
    """Returns the names in a format whose field is blank text in every one of the records."""
    column_format = parse_format(setting)
    blank = []
    for name in column_format.names if column_format else ():
        with suppress(RowError):
            if not any(_text_at(fields, name, False).strip() for fields in records):
                blank.append(name)
    return blank


def derived_value(setting: str, fields: dict[str, Any], from_arrow: bool, is_optional: bool) -> Any:
    """Returns the value at a dotted name, or the text of a format with a record's fields filled in.

    The values are joined and never parsed, so braces in them stay text. If they are all blank, so
    is the result. A dotted name that the record lacks gives None if the column `is_optional`.
    """
    column_format = parse_format(setting)
    if column_format is None:
        try:
            return _reach(fields, setting)
        except MissingField:
            if is_optional:
                return None
            raise
    literals, names = column_format
    text = literals[0]
    is_blank = True
    for position, name in enumerate(names, 1):
        value = _text_at(fields, name, from_arrow)
        is_blank = is_blank and not value.strip()
        text += value + literals[position]
    return "" if is_blank else text
