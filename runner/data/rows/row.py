"""The one row type that every format becomes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
REASONING = "reasoning_content"
"""The key of a turn's reasoning, however the file or the template spells it."""
NO_ANSWER = {"role": "assistant", "content": ""}
MAX_ROW_BYTES = 5_000_000
"""Of a row's text in UTF-8. A tokenizer needs some hundred times that much memory for it."""


def exceeds_row_limit(texts: Iterable[str]) -> bool:
    sizes = (len(text if text.isascii() else text.encode(errors="replace")) for text in texts)
    return sum(sizes) > MAX_ROW_BYTES


@dataclass(frozen=True, slots=True)
class Window:
    """Where a row lies in its numeric series."""

    values: Any
    """The whole series, as an array that its windows share."""
    start: int
    """The first value after the history."""

    @property
    def past(self) -> Any:
        return self.values[: self.start]


@dataclass(slots=True)
class Row:
    """Either plain `text` or a conversation that ends with an assistant's turn.

    That turn is `NO_ANSWER` in a row that has only a prompt.
    """

    source: str
    format: str
    text: str | None = None
    messages: list[Message] | None = None
    tools: Tools = None
    group: str | None = None
    prompt_turns: int = 0
    """So many turns at the start are the row's prompt, even those of the assistant."""
    masked_turns: tuple[int, ...] = ()
    """Answers that the data marks as not to be trained."""
    unused_fields: tuple[str, ...] = ()
    fields: dict[str, Any] | None = field(default=None, compare=False)
    """The record as its file has it."""
    window: Window | None = field(default=None, compare=False)
    notes: tuple[str, ...] = ()
    """What the user should know of how its file was read."""
    rejected: "Row | None" = None
    """The worse side of a pair, whose better side is this row."""

    @property
    def sides(self) -> "list[Row]":
        return [self, self.rejected] if self.rejected else [self]

    @property
    def texts(self) -> list[str]:
        """All that a template may write of it, apart from the template's own words."""
        if self.messages is None:
            return [self.text or ""]
        turns = (turn for side in self.sides for turn in side.messages or [])
        return [str(value) for turn in turns for value in turn.values()] + [str(self.tools or "")]

    @property
    def answers(self) -> list[int]:
        """The turns to train on."""
        masked = set(self.masked_turns)
        return [
            turn
            for turn, message in enumerate(self.messages or [])
            if message["role"] == "assistant" and turn >= self.prompt_turns and turn not in masked
        ]

    @property
    def is_masked(self) -> bool:
        """Whether the data marks every answer as bad, or as not to be trained."""
        return any(side.masked_turns and not side.answers for side in self.sides)


@dataclass(slots=True)
class BadRow:
    source: str
    reason: str
    first_cell: str = ""
    """Of a table's row that is too wide, as a note under the table may be."""


@dataclass(frozen=True)
class Prompt:
    """A conversation that waits for its next answer."""

    messages: list[Message]
    tools: Tools = None
    source: str = field(default="", compare=False)

    @classmethod
    def of(cls, text: str) -> "Prompt":
        return cls([{"role": "user", "content": text}])

    def given(self, system: str | None, tools: Tools) -> "Prompt":
        """With this system prompt and these tools, where it has none of its own."""
        first = [{"role": "system", "content": system}] * bool(system)
        messages = self.messages if self.messages[0]["role"] == "system" else first + self.messages
        return replace(self, messages=messages, tools=self.tools or tools)

    @property
    def text(self) -> str:
        return self.messages[-1]["content"]
