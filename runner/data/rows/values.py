"""Checks the values that a row is built from."""

import json
import math
import re
from typing import Any

from runner.config.text import DAMAGED
from runner.data.files import records
from runner.data.files.json_files import parse_json
from runner.data.files.records import MAX_NESTING, TOO_DEEP, RowError


def is_null(value: Any) -> bool:
    """Null, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def required_text(value: Any, what: str) -> str:
    text = optional_text(value, what)
    if not text or text.isspace():
        raise RowError(f"{what} is {'null' if is_null(value) else 'empty'}")
    return text


def optional_text(value: Any, what: str) -> str:
    """A string as it is, a number or truth value as JSON spells it, and null as nothing."""
    if type(value) is not str:
        if is_null(value):
            return ""
        if isinstance(value, list | dict | bytes):
            raise RowError(f"{what} is {kind_of(value)}, not text")
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if len(value) > records.MAX_ROW_CHARACTERS:
        raise RowError(f"{what} is over the limit of {records.MAX_ROW_CHARACTERS:,} characters")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise _unencodable(value, error.start, what) from None
    return value


def _unencodable(text: str, position: int, what: str) -> RowError:
    before = re.sub(r"\s+", " ", text[max(position - 20, 0) : position])
    if text[position] == DAMAGED:
        return RowError(
            f"{what} holds bytes that do not fit the file's encoding, after {before!r}; "
            "retype them, or set the source's `encoding`"
        )
    return RowError(
        f"{what} holds half a character (the lone surrogate {text[position]!a}), after {before!r}"
    )


def kind_of(value: Any) -> str:
    kinds: dict[type, str] = {list: "a list", dict: "an object", str: "text", bytes: "binary data"}
    return "null" if is_null(value) else kinds.get(type(value), "a single value")


def unpacked(value: Any, what: str) -> Any:
    """A structure that may be written as a JSON string, as in a CSV cell. Blank is None."""
    if not isinstance(value, str):
        return None if is_null(value) else value
    try:
        return parse_json(value) if value.strip() else None
    except RowError as error:
        raise RowError(f"{what} {error}") from None


def check_structure(value: Any, what: str, depth: int = 1) -> None:
    """Refuses what a chat template could not write out as JSON."""
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise RowError(f"{what} {TOO_DEEP}")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            check_structure(item, what, depth + 1)
    elif isinstance(value, str):
        optional_text(value, what)
    elif not isinstance(value, int | float | None):
        raise RowError(f"{what} holds a {type(value).__name__}, which JSON cannot spell")
