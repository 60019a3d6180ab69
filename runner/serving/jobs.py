"""Defines `Job`: one answer that the server is generating, and what can be shown of it so far."""

import json
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from runner.data.rows.row import Prompt
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.generation.replies import Reply, TokenLogprob
from runner.generation.reply_reader import without_start_of
from runner.generation.sampling import SequenceState
from runner.serving.api_errors import ApiError


@dataclass(eq=False)
class Job:
    """One answer. The scheduler's thread writes its tokens, and the HTTP thread reads them."""

    generator: Generator
    prompt: Prompt
    sampling: Sampling
    sequence: SequenceState
    stops: Sequence[str] = ()
    """The texts before which the answer ends."""
    is_forced_call: bool = False
    """Whether the answer is the JSON of a tool call, which `tool_choice` has required."""
    most_calls: int | None = None
    wake: Callable[[], None] | None = None
    """Tells the HTTP thread of progress. It is called in that thread."""
    is_streamed: bool = False
    is_cancelled: bool = False
    is_finished: bool = False
    error: ApiError | None = None

    def _text(self, written: list[int]) -> str:
        return self.generator.decode(self.sequence.prompt, written)

    def has_met_stop(self) -> bool:
        """Returns whether the latest token has completed one of `stops`."""
        if not self.stops:
            return False
        # A character has at most four bytes, and so at most four tokens.
        tail = self._text(self.sequence.written[-4 * max(map(len, self.stops)) - 1 :])
        return any(stop in tail for stop in self.stops)

    def _before_stops(self, text: str) -> str:
        return text[: min((text.find(stop) for stop in self.stops if stop in text), default=None)]

    @cached_property
    def _prompt_text(self) -> str:
        return self.generator.prompt_text(self.prompt)

    def unfinished_reply(self, length: int) -> Reply:
        """Returns the parts of the first `length` tokens' text that no further token can change."""
        if self.generator.choices or self.is_forced_call:
            return Reply("", "")
        # A token may end in the middle of a character.
        text = self._text(self.sequence.written[:length]).rstrip("\ufffd")
        text = without_start_of(self.stops, text)
        if not self.generator.reader:
            return Reply(text, text)
        return self.generator.reader.read_unfinished(self._prompt_text, text)

    @cached_property
    def reply(self) -> Reply:
        """The finished reply, in which each tool call has an id."""
        generator, sequence = self.generator, self.sequence
        if generator.choices:
            return generator.reply(self.prompt, sequence.prompt, sequence.written)
        text = self._before_stops(self._text(sequence.written))
        reply = generator.read(self.prompt, text, sequence.written)
        if self.is_forced_call:
            with suppress(ValueError):  # A call that was cut off stays in the content.
                call = {"type": "function", "function": json.loads(reply.content)}
                reply = replace(reply, content="", tool_calls=[call])
        # Mistral's templates take only ids of nine letters or digits.
        calls = [call | {"id": secrets.token_hex(5)[:9]} for call in reply.tool_calls]
        return replace(reply, tool_calls=calls[: self.most_calls])

    @property
    def finish_reason(self) -> str:
        if self.reply.tool_calls:
            return "tool_calls"
        has_ended = self.generator.ended(self.sequence.written) or self.has_met_stop()
        return "stop" if has_ended else "length"

    def logprobs(self, places: range) -> list[TokenLogprob] | None:
        """Returns the log-probabilities of these tokens, or None if the request wants none."""
        if self.sampling.top_logprobs is None:
            return None
        tokens = self.generator.logprobs(self.sequence, places)
        return [token._replace(top=token.top[: self.sampling.top_logprobs]) for token in tokens]
