"""Defines what any model replies, whether it runs here or behind an endpoint."""

import json
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from runner.data.rows.row import REASONING, Message


class TokenLogprob(NamedTuple):
    """One token of a reply, with its log-probability and those of the likeliest alternatives."""

    spelling: bytes
    """The token's text in UTF-8, which may be only a part of a character."""
    logprob: float
    top: list[tuple[bytes, float]]


@dataclass(frozen=True)
class Reply:
    """A model's reply, both as the generated text and split into its parts."""

    text: str
    """The whole generated text, including any reasoning, tool calls and their tags."""
    content: str
    """The answer itself, without the reasoning and the tool calls."""
    reasoning: str | None = None
    """The reasoning that came before the answer, without its tags, or None if there was none."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """The parsed tool calls, each with a `name` and `arguments` under its `function` key."""
    confidence: float | None = field(default=None, compare=False)
    """The model's probability of this answer among `data.choices`, or None without choices."""

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Reply({self.text!r})"

    @property
    def prediction(self) -> str:
        """The text that metrics score: the content, then one line of JSON for each tool call.

        Reasoning is left out, and tool calls are written the same way for every chat template.
        """
        lines = [self.content.strip()]
        for call in self.tool_calls:
            function = {key: call["function"].get(key) for key in ("name", "arguments")}
            lines.append(json.dumps(function, sort_keys=True, ensure_ascii=False))
        return "\n".join(lines).strip()

    def as_json(self) -> dict[str, Any]:
        """Returns the reply as a dict: only `text` if that equals the content, else its parts."""
        if self.text == self.content:
            return {"text": self.text}
        return {name: part for name, part in asdict(self).items() if name != "confidence"}

    def as_message(self) -> Message:
        """Returns the reply as an assistant message that can be appended to a conversation."""
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message[REASONING] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


class Completion(NamedTuple):
    """A reply, with what is known of how it was generated."""

    reply: Reply
    logprobs: list[TokenLogprob]
    """The reply's tokens. It is empty unless log-probabilities were asked for and given."""
    is_cut_off: bool
    """Whether the reply ended at the limit on its tokens."""


def tokens_over(tokens: list[TokenLogprob], start: int, end: int) -> list[TokenLogprob]:
    """Returns the tokens that spell any of the bytes from `start` to `end` of their text."""
    ends = accumulate(len(token.spelling) for token in tokens)
    return [
        token
        for token, token_end in zip(tokens, ends, strict=True)
        if token_end > start and token_end - len(token.spelling) < end
    ]
