"""Restores the answers whose type was changed when pandas or `datasets` saved their table."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from runner.data.files.cells import is_null
from runner.data.files.records import RowError
from runner.data.rows.values import is_printed_by_python, parse_if_string

Repairs = dict[str, Callable[[Any], Any]]
"""For some keys of a file's records, the function that restores a value."""


def _as_integer(value: Any) -> Any:
    is_whole = type(value) is float and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def as_structure(value: Any) -> Any:
    """Returns the object or the list that a string spells, and any other value as it is."""
    if type(value) is str and value.lstrip().startswith(("{", "[")):
        with suppress(RowError):
            return parse_if_string(value, "")
    return value


def _were_integers(values: list[Any]) -> bool:
    """pandas turns a column of integers into floats if one of its cells is empty."""
    floats = [value for value in values if type(value) is float]
    return bool(floats) and all(value.is_integer() for value in floats)


def _were_structures(values: list[Any]) -> bool:
    """`to_csv` prints a column of lists or objects as Python does, and not as JSON."""
    if not all(type(value) is str for value in values):
        return False
    is_printed = any(map(is_printed_by_python, values))
    return is_printed and all(isinstance(as_structure(value), dict | list) for value in values)


def repairs_for(records: list[dict[str, Any]], keys: Iterable[str], is_table: bool) -> Repairs:
    """Decides from a file's first records how to restore the values under each of the keys.

    A whole column must show the sign, as a single answer may well be 2.0 or a line of Python.
    """
    repairs: Repairs = {}
    for key in keys:
        cells = (fields.get(key) for fields in records)
        values = [value for value in cells if not is_null(value) and value != ""]
        if _were_integers(values):
            repairs[key] = _as_integer
        elif is_table and _were_structures(values):
            repairs[key] = as_structure
    return repairs
