"""Escapes cells in the tables that `--out` writes, so that no spreadsheet runs one as a formula."""

import re

from runner.data.files.records import normalize_name

# Text that already has apostrophes before a formula gets one more, so that escaping is reversible.
_FORMULA = re.compile(r"'*\s*[=+@-]\s*\S")
# Signed numbers and lines of dashes start like formulas, but they need no escaping.
_HARMLESS = re.compile(r"'*\s*([+-][\d.,]*\d\.?([eE][+-]?\d+)?\s?%?|-+)\s*")
_PREDICTION_COLUMN = re.compile(r"(base_)?prediction(_\d+|_r[0-9a-f]{12}|_of_.+)*")


def _needs_escape(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _HARMLESS.fullmatch(text)


def escape_formula(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return "'" + text if _needs_escape(text) else text


def unescape_formula(cell: str) -> str:
    """Removes the apostrophe that `escape_formula` added, and leaves any other cell unchanged."""
    return cell[1:] if cell.startswith("'") and _needs_escape(cell[1:]) else cell


def has_prediction_column(titles: list[str]) -> bool:
    """Returns whether a table has a column of predictions, as the tables written by `--out` do.

    Only such a table has escaped formulas. In any other, a leading apostrophe is part of the text.
    """
    return any(_PREDICTION_COLUMN.fullmatch(normalize_name(title)) for title in titles)
