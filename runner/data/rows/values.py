"""Checks and converts the field values that a row is built from.

Each `what` argument names the value in error messages, as in "`prompt` is empty".
"""

import ast
import json
import re
import warnings
from typing import Any

from runner.config.text import DAMAGED
from runner.data.files import records
from runner.data.files.cells import is_null, without_nulls
from runner.data.files.class_names import Unlabelled
from runner.data.files.json_files import parse_json
from runner.data.files.records import MAX_NESTING, TOO_DEEP, RowError

_TYPE_NAMES: dict[type, str] = {
    list: "a list",
    dict: "an object",
    str: "text",
    bytes: "binary data",
}
_PYTHON_START = re.compile(r"\s*[\[{]+\s*'")
_STRING_OR_MISSING_COMMA = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=[{'"]))?"""
)
_JSON = json.JSONEncoder(ensure_ascii=False, allow_nan=False)


class NoLabel(RowError):
    """Raised for the class of a row that has no label. Such a row is left out, and is not bad."""


def required_text(value: Any, what: str) -> str:
    """Returns a field's value as text, and raises `RowError` if it is null or blank."""
    text = optional_text(value, what)
    if not text or text.isspace():
        raise RowError(f"{what} is {'null' if is_null(value) else 'empty'}")
    return text


def optional_text(value: Any, what: str) -> str:
    """Returns a field's value as text: "" for null, and a number or boolean as JSON spells it.

    Raises `RowError` for a list, an object, bytes, and text that is too long or not valid Unicode.
    """
    if type(value) is not str:
        if is_null(value):
            return ""
        if isinstance(value, Unlabelled):
            raise NoLabel(f"{what} is -1, which stands for no label")
        if isinstance(value, list | dict | bytes):
            raise RowError(f"{what} is {describe_type(value)}, not text")
        return json.dumps(value) if isinstance(value, bool) else str(value)
    if len(value) > records.MAX_ROW_CHARACTERS:
        raise RowError(f"{what} is over the limit of {records.MAX_ROW_CHARACTERS:,} characters")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise _invalid_unicode(value, error.start, what) from None
    return value


def json_text(value: Any, what: str, from_arrow: bool = False) -> str:
    """Returns a list or an object as the JSON that is trained, on one line and in its own order.

    With `from_arrow`, the null keys that Arrow adds to objects are dropped.
    """
    check_structure(value, what)
    try:
        return _JSON.encode(without_nulls(value) if from_arrow else value)
    except ValueError:
        raise RowError(f"{what} holds NaN or Infinity, which JSON cannot spell") from None


def answer_text(value: Any, what: str, from_arrow: bool = False) -> str:
    """Returns an answer as text, which for a list or an object is its JSON."""
    if isinstance(value, list | dict):
        return json_text(value, what, from_arrow)
    return required_text(value, what)


def _invalid_unicode(text: str, position: int, what: str) -> RowError:
    """Returns the error for undecodable bytes or a lone surrogate at `position` in the text."""
    before = re.sub(r"\s+", " ", text[max(position - 20, 0) : position])
    if text[position] == DAMAGED:
        return RowError(
            f"{what} holds bytes that do not fit the file's encoding, after {before!r}; "
            "retype them, or set the source's `encoding`"
        )
    return RowError(
        f"{what} holds half a character (the lone surrogate {text[position]!a}), after {before!r}"
    )


def describe_type(value: Any) -> str:
    """Returns the words for a value's type in an error message, such as "a list" or "null"."""
    return "null" if is_null(value) else _TYPE_NAMES.get(type(value), "a single value")


def parse_if_string(value: Any, what: str) -> Any:
    """Parses a string, because a CSV cell can hold a list or an object only as a string.

    The string is JSON, or the Python spelling that pandas and `datasets` write into a CSV file.
    Null and a blank string give None. Any other value is returned unchanged.
    """
    if not isinstance(value, str):
        return None if is_null(value) else value
    try:
        return parse_json(value) if value.strip() else None
    except RowError as error:
        if is_printed_by_python(value):
            return _parse_python(value, what)
        raise RowError(f"{what} {error}") from None


def is_printed_by_python(text: str) -> bool:
    """Returns whether a text starts like a Python list or dict of strings, and is short enough."""
    return bool(_PYTHON_START.match(text)) and len(text) <= records.MAX_ROW_BYTES


def _parse_python(text: str, what: str) -> Any:
    """Parses a printed Python list or dict without running it. NumPy prints no commas."""
    with_commas = _STRING_OR_MISSING_COMMA.sub(
        lambda match: match[1] + "," if match[2] else match[1], text.strip()
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(with_commas)
        check_structure(value, what)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, RowError):
        raise RowError(
            f"{what} is not valid JSON, but a Python list or dict as `to_csv` prints it, which "
            "cannot be read back; save the rows with `to_json` or `to_parquet`"
        ) from None
    return value


def check_structure(value: Any, what: str, depth: int = 1) -> None:
    """Raises `RowError` for a nested value that a chat template could not render as JSON."""
    if isinstance(value, list | dict):
        if depth > MAX_NESTING:
            raise RowError(f"{what} {TOO_DEEP}")
        items = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        for item in items:
            check_structure(item, what, depth + 1)
    elif isinstance(value, str):
        optional_text(value, what)
    elif not isinstance(value, int | float | None):
        raise RowError(f"{what} holds a {type(value).__name__}, which JSON cannot spell")
