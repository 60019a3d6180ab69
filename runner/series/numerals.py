"""Reads numbers as people write them: decimal commas, thousands separators and gaps."""

import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from runner.data.files.records import RowError
from runner.errors import UserError

GAPS = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"])
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_SPELLINGS = {  # by decimal mark; thousands are set off by the other mark, a space or '
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{other}\s'’]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def is_gap(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in GAPS
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_marks(cell) or _INFINITY.fullmatch(cell.strip()))
    return type(cell) in (int, float, Decimal)


def decimal_mark(cells: Iterable[tuple[str, Any]]) -> str:
    """The one decimal mark of a series, given each cell with its place."""
    proofs: dict[str, str] = {}
    doubt = None
    for place, cell in cells:
        if isinstance(cell, str) and ("," in cell or ("." in cell and "." not in proofs)):
            if len(marks := _marks(cell)) == 1:
                proofs.setdefault(marks, f"{place} has {cell.strip()!r}")
            elif marks and "," in cell:
                doubt = doubt or f"{place} has {cell.strip()!r}"
    if len(proofs) > 1:
        raise UserError(f"{proofs[',']} but {proofs['.']}. Use one decimal mark throughout.")
    if doubt and not proofs:
        raise UserError(
            f"{doubt}, whose comma could set off decimals or thousands. "
            "Write the numbers with decimal points and without thousands separators."
        )
    return next(iter(proofs), ".")


def to_number(cell: Any, mark: str) -> float:
    """A finite number, or NaN for a gap."""
    if is_gap(cell):
        return math.nan
    if not is_number(cell):
        raise RowError(f"{str(cell)[:40]!r} is not a number")
    text = _tidy(str(cell))
    if isinstance(cell, str) and not _INFINITY.fullmatch(text):
        text = re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", ".")
    if math.isinf(number := float(text)):
        raise RowError(f"{str(cell)[:40]!r} is infinite; write a gap as an empty cell or NaN")
    return number


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")


def _marks(cell: str) -> str:
    """The decimal marks under which a cell is a number."""
    text = _tidy(cell)
    return "".join(mark for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(text))
