"""Defines `Prediction`, which is what every metric and reward scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runner.data.rows.row import Message


@dataclass(frozen=True)
class Prediction:
    """A model's answer to one row of data, with everything that a metric needs to score it."""

    source: str
    """The row's place in the data, such as `test.csv:6`."""
    fields: dict[str, Any]
    """The row's original fields, which are passed to a user's metric function."""
    prompt: str
    reference: str
    """The correct answer, as the data gives it."""
    answer: str
    """The answer that the model generated."""
    reasoning: str = ""
    """The reasoning that the model wrote before its answer, without the tags."""
    text: str = ""
    """All that the model wrote, including its reasoning and the tags."""
    token_ids: Sequence[int] = ()
    """The generated tokens, including the stop token."""
    messages: Sequence[Message] = ()
    """The prompt's turns, if the data gives the prompt as a conversation and not as a text."""
    confidence: float | None = None
    """The probability of the answer among `data.choices`, if those are set."""
    conversation: Sequence[Message] = ()
    """All turns before the answer, however the data gives them."""
    reasons: dict[str, str] = field(default_factory=dict)
    """What each judge said of the answer, by the name of its score."""
