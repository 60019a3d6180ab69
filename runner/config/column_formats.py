"""Parses a value of `data.columns` that is a format, such as `{schema} Q: {question}`."""

import re
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from runner.config.section import Word

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")
BRACES_HINT = "write {{ and }} for braces that are part of the text"


class ColumnFormat(NamedTuple):
    """The names in a format's braces, and the literal texts before, between and after them."""

    literals: tuple[str, ...]
    names: tuple[str, ...]


@lru_cache(maxsize=256)
def parse_format(setting: str) -> ColumnFormat | None:
    """Parses a format, or returns None if the setting has no braces or has one without a partner.

    Unlike in Python's `str.format`, all that a pair of braces holds is a field's name, because
    names may have any character. A format can therefore neither reach an attribute nor pad a text.
    """
    literals, names = [""], []
    position = 0
    for match in _BRACES.finditer(setting):
        literals[-1] += setting[position : match.start()]
        position = match.end()
        if match[0] in ("{{", "}}"):
            literals[-1] += match[0][0]
        elif name := (match[1] or "").strip():
            names.append(name)
            literals.append("")
        else:
            return None
    literals[-1] += setting[position:]
    return ColumnFormat(tuple(literals), tuple(names)) if names else None


def _refuse_unquoted_format(value: Any) -> Any:
    if isinstance(value, dict) and len(value) == 1:
        raise ValueError(f'put a format in quotes, as in "{{{next(iter(value))}}}"')
    return value


ColumnSetting = Annotated[Word, BeforeValidator(_refuse_unquoted_format)]
"""A value of `data.columns`: a field's name, a dotted name or a format."""
