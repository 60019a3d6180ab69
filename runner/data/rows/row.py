"""Defines `Row`, which every data format is converted to, and `Prompt`, the input to generation."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.data.files.images import Image
from runner.data.files.records import MAX_ROW_BYTES

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None
REASONING = "reasoning_content"
"""The key under which a message holds its reasoning, whatever the file or the template calls it."""
IMAGES = "images"
"""The key under which a user's message has its images, each as `Placed` in the content."""
NO_ANSWER = {"role": "assistant", "content": ""}
"""The empty assistant message that ends a row which has only a prompt."""


def exceeds_row_limit(texts: Sequence[str]) -> bool:
    """Returns whether the texts together are longer than `MAX_ROW_BYTES` in UTF-8."""
    if 4 * sum(map(len, texts)) <= MAX_ROW_BYTES:  # No character takes more than four bytes.
        return False
    sizes = (len(text if text.isascii() else text.encode(errors="replace")) for text in texts)
    return sum(sizes) > MAX_ROW_BYTES


def images_of(messages: Sequence[Message]) -> list[Image]:
    return [image for message in messages for _, image in message.get(IMAGES, ())]


def parts_of(message: Message) -> list[str | Image]:
    """Returns a message's texts and images, in their order."""
    content, start = message["content"], 0
    parts: list[str | Image] = []
    for at, image in message.get(IMAGES, ()):
        parts += [content[start:at], image]
        start = at
    return [part for part in [*parts, content[start:]] if part]


def content_with_digests(message: Message) -> str:
    """Returns a message's content with each image's digest in its place, for comparing rows."""
    if IMAGES not in message:
        return message["content"]
    parts = parts_of(message)
    return "".join(part if isinstance(part, str) else f"\0{part.digest}\0" for part in parts)


def without_images(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != IMAGES}


@dataclass(frozen=True, slots=True)
class Window:
    """A time series, with the index at which its past ends and the values to forecast begin."""

    values: Any
    """The whole series, as a NumPy array that all its windows share."""
    start: int
    """The index of the first value to forecast."""

    @property
    def past(self) -> Any:
        return self.values[: self.start]


@dataclass(slots=True)
class Row:
    """One row of data: either plain `text`, or `messages` that end with an assistant's turn.

    In a row that has only a prompt, that last turn is the placeholder `NO_ANSWER`.
    """

    source: str
    """The place that the row was read from, as "path:line"."""
    format: str
    text: str | None = None
    messages: list[Message] | None = None
    tools: Tools = None
    group: str | None = None
    """The value of the field that `data.group_by` names. The held-out split keeps groups whole."""
    prompt_turns: int = 0
    """The number of leading messages that form the prompt, in which even the assistant's turns are
    not trained. It is 0 if the data does not set the prompt's turns apart."""
    masked_turns: tuple[int, ...] = ()
    """The indices of the assistant's messages that the data flags as not to be trained."""
    unused_fields: tuple[str, ...] = ()
    """The names of the record's fields that were not used, which are reported to the user."""
    fields: dict[str, Any] | None = field(default=None, compare=False)
    """The original record, with its fields as they were read from the file."""
    window: Window | None = field(default=None, compare=False)
    """The row's position in its numeric series, if the row is a window of one."""
    notes: tuple[str, ...] = ()
    """Messages for the user about how the row's file was read."""
    rejected: "Row | None" = None
    """The rejected conversation of a preference pair. This row is then the chosen one."""
    answer_with_nulls: str | None = field(default=None, compare=False)
    """The JSON of an answer from Arrow with its null keys, which a schema may turn out to need."""

    @property
    def sides(self) -> "list[Row]":
        """The chosen and the rejected row of a preference pair, or else just this row."""
        return [self, self.rejected] if self.rejected else [self]

    @property
    def turns(self) -> list[Message]:
        """The row's messages, followed by those of its rejected side if it has one."""
        messages = self.messages or []
        return messages + self.rejected.turns if self.rejected else messages

    @property
    def images(self) -> list[Image]:
        """The images of the row, followed by those of its rejected side if it has one."""
        return images_of(self.turns)

    @property
    def texts(self) -> list[str]:
        """All strings of the row that a chat template could render, for measuring its size."""
        if self.messages is None:
            return [self.text or ""]
        texts = [str(value) for turn in self.turns for value in turn.values()]
        if self.tools:
            texts.append(str(self.tools))
        return texts

    @property
    def answers(self) -> list[int]:
        """The indices of the messages to train on: unmasked assistant turns after the prompt."""
        masked = set(self.masked_turns)
        return [
            turn
            for turn, message in enumerate(self.messages or [])
            if message["role"] == "assistant" and turn >= self.prompt_turns and turn not in masked
        ]

    @property
    def is_masked(self) -> bool:
        """Whether the data flags every answer as bad or not to be trained, so none is left."""
        if self.masked_turns and not self.answers:
            return True
        return self.rejected is not None and self.rejected.is_masked


@dataclass(frozen=True)
class Prompt:
    """A conversation for which the model is to generate the next answer."""

    messages: list[Message]
    tools: Tools = None
    source: str = field(default="", compare=False)
    """The place that the prompt was read from, as "path:line". It is empty if there is none."""

    @classmethod
    def of(cls, text: str) -> "Prompt":
        """Returns a prompt that consists of one user message."""
        return cls([{"role": "user", "content": text}])

    def with_defaults(self, system: str | None, tools: Tools) -> "Prompt":
        """Returns a copy of the prompt with `system` and `tools` filled in where it has none."""
        messages = self.messages
        if system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        return replace(self, messages=messages, tools=self.tools or tools)

    def after(self, shots: Sequence[Message]) -> "Prompt":
        """Returns the prompt with few-shot turns before its own, but after its system prompt."""
        start = 1 if self.messages[0]["role"] == "system" else 0
        return replace(self, messages=[*self.messages[:start], *shots, *self.messages[start:]])

    @property
    def text(self) -> str:
        """The content of the prompt's last message."""
        return self.messages[-1]["content"]
