"""Tells whether a table's cell is missing or is a number, however people spell those."""

import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

_GAP_SPELLINGS = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"])
INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)


def _number_pattern(decimal_mark: str, thousands_mark: str) -> re.Pattern[str]:
    """Returns the pattern of a number. A space or an apostrophe may separate thousands too."""
    whole_part = rf"([1-9]\d{{0,2}}([{thousands_mark}\s'’]\d{{3}})+|\d+)"
    return re.compile(
        rf"[-+]?({whole_part}([{decimal_mark}]\d*)?|[{decimal_mark}]\d+)([eE][-+]?\d+)?"
    )


_NUMBER_BY_DECIMAL_MARK = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def is_null(value: Any) -> bool:
    """Returns whether the value is None, or the NaN that pandas writes in place of None."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Returns a copy of nested lists and dicts, without the dict keys whose value is None.

    Arrow gives every object in a column the keys of all the others, with null values.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def is_gap(cell: Any) -> bool:
    """Returns whether a cell stands for a missing number: null, blank, or a word such as "NA"."""
    if isinstance(cell, str):
        return cell.strip().lower() in _GAP_SPELLINGS
    return is_null(cell)


def is_number(cell: Any) -> bool:
    """Returns whether a cell is a number, or text that spells one, such as "1.200,5" or "inf"."""
    if isinstance(cell, str):
        return bool(possible_decimal_marks(cell) or INFINITY.fullmatch(cell.strip()))
    return type(cell) in (int, float, Decimal)


def normalize_numeral(cell: str) -> str:
    """Strips the text, and replaces full-width digits and the Unicode minus sign with ASCII."""
    return unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")


def possible_decimal_marks(cell: str) -> str:
    """Returns the decimal marks with which the cell reads as a number.

    The result is "," for "1,5", ".," for the ambiguous "1,200", and "" for text that is no number.
    """
    text = normalize_numeral(cell)
    return "".join(
        mark for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items() if pattern.fullmatch(text)
    )
