"""The one row type that every format becomes."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(slots=True)
class Row:
    """Either plain `text` or a conversation that ends with an assistant's turn."""

    source: str
    format: str
    text: str | None = None
    messages: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    group: str | None = None


@dataclass(slots=True)
class BadRow:
    source: str
    reason: str
