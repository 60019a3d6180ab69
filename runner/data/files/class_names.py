"""Replaces class numbers by the names that the `datasets` library stores in an Arrow schema."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

Fields = dict[str, Any]


class Unlabelled(int):
    """The class number -1, with which `datasets` marks a row that has no label."""


def _names_by_column(schema: Any) -> dict[str, list[str]]:
    """Returns the names of the classes of each column that holds a class, or a list of classes."""
    found = {}
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # Any program may write it.
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for column, feature in features.items():
            item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if isinstance(item, dict) and item.get("_type") == "ClassLabel":
                found[column] = list(map(str, item["names"]))
    return found


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if type(value) is not int or not -1 <= value < len(names):
        return value
    return Unlabelled(value) if value == -1 else names[value]


def with_class_names(rows: Iterable[Fields], schema: Any) -> Iterable[Fields]:
    """Returns the rows of a table with this Arrow `schema`, with names for its class numbers."""
    names_by_column = _names_by_column(schema)

    def named(row: Fields) -> Fields:
        for column in names_by_column.keys() & row.keys():
            row[column] = _named(row[column], names_by_column[column])
        return row

    return map(named, rows) if names_by_column else rows
