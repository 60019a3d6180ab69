"""Converts the cells of a series to floats, allowing decimal commas and thousands separators."""

import math
import re
from collections.abc import Iterable
from typing import Any

from runner.data.files.cells import (
    INFINITY,
    is_gap,
    is_number,
    normalize_numeral,
    possible_decimal_marks,
)
from runner.data.files.records import RowError
from runner.errors import UserError


def decimal_mark(cells: Iterable[tuple[str, Any]]) -> str:
    """Returns the decimal mark, "." or ",", that a series uses, given ("path:line", cell) pairs.

    Raises `UserError` if both marks occur, or if nothing shows what the comma in "1,234" means.
    """
    evidence: dict[str, str] = {}
    ambiguous = None
    for place, cell in cells:
        if not isinstance(cell, str):
            continue
        # Once the point is known to be a decimal mark, only a cell with a comma can tell more.
        if "," in cell or ("." in cell and "." not in evidence):
            marks = possible_decimal_marks(cell)
            if len(marks) == 1:
                evidence.setdefault(marks, f"{place} has {cell.strip()!r}")
            elif marks and "," in cell and not ambiguous:
                ambiguous = f"{place} has {cell.strip()!r}"
    if len(evidence) > 1:
        raise UserError(f"{evidence[',']} but {evidence['.']}. Use one decimal mark throughout.")
    if ambiguous and not evidence:
        raise UserError(
            f"{ambiguous}, whose comma could set off decimals or thousands. "
            "Write the numbers with decimal points and without thousands separators."
        )
    return next(iter(evidence), ".")


def to_number(cell: Any, mark: str) -> float:
    """Returns a cell as a finite float, or NaN if it is missing. `mark` is the decimal mark."""
    if is_gap(cell):
        return math.nan
    if not is_number(cell):
        raise RowError(f"{str(cell)[:40]!r} is not a number")
    text = normalize_numeral(str(cell))
    if isinstance(cell, str) and not INFINITY.fullmatch(text):
        text = re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", ".")
    number = float(text)
    if math.isinf(number):
        raise RowError(f"{str(cell)[:40]!r} is infinite; write a gap as an empty cell or NaN")
    return number
