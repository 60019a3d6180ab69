"""The apostrophe that keeps a spreadsheet from running a cell of `--out` as a formula."""

import re

from runner.data.files.records import plain_name

# A text that already has apostrophes before a formula gets one more, so that none is ambiguous.
_FORMULA = re.compile(r"'*\s*[=+@-]\s*\S")
# A spreadsheet reads these as numbers, or as the rules that people draw with dashes.
_HARMLESS = re.compile(r"'*\s*([+-][\d.,]*\d\.?([eE][+-]?\d+)?\s?%?|-+)\s*")
_ADDED_COLUMN = re.compile(r"(base_)?prediction(_\d+|_r[0-9a-f]{12})*")


def _needs_escape(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _HARMLESS.fullmatch(text)


def escape_formula(text: str) -> str:
    return "'" + text if _needs_escape(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escape(cell[1:]) else cell


def is_our_table(titles: list[str]) -> bool:
    """Whether it has a column that `--out` adds. In any other table, an apostrophe is text."""
    return any(_ADDED_COLUMN.fullmatch(plain_name(title)) for title in titles)
