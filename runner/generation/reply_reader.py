"""Parses a chat model's generated text into its reasoning, its content and its tool calls."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.data.chat_format import ChatFormat
from runner.data.rows.row import REASONING, Message
from runner.data.templates import without_settings
from runner.generation.replies import Reply

_CALL_TAG = "<tool_call>"
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def without_start_of(markers: Iterable[str], text: str) -> str:
    """Returns the text up to the first marker, or up to an end that may grow into a marker."""
    end = len(text)
    for marker in filter(None, markers):
        place = text.find(marker)
        if place < 0:
            starts = range(max(0, len(text) - len(marker) + 1), len(text))
            place = next((start for start in starts if marker.startswith(text[start:])), end)
        end = min(end, place)
    return text[:end]


class ReplyReader:
    """Parses generated text into a `Reply`, by the conventions of one model's chat template.

    Without `reads_calls`, nothing is taken for a tool call, even if it looks like one.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, format: ChatFormat, reads_calls: bool = True
    ) -> None:
        self._reads_calls = reads_calls
        self._tokenizer = tokenizer
        self._format = format

    def reasoning_prefix(self, prompt: str) -> str:
        """Returns the reasoning start tag, such as `<think>`, if the prompt ends with it, else "".

        Any white space that follows the tag in the prompt is included.
        """
        start_tag = self._format.reasoning_tags[0]
        stripped = prompt.rstrip()
        if start_tag and stripped.endswith(start_tag):
            return prompt[len(stripped) - len(start_tag) :]
        return ""

    def read(self, prompt: str, written: str, stop: str) -> Reply:
        """Parses `written`, the text that the model generated after `prompt`, into a `Reply`.

        `stop` is the text of the stop token that ended the generation, or empty if there was none.
        """
        text = self.reasoning_prefix(prompt) + written
        reasoning, content = self._split_reasoning(text)
        if not self._reads_calls:
            return Reply(text, content, reasoning)
        if self._format.may_hold_call(written):
            parsed = self._parse_tool_calls(prompt, written + stop)
            if parsed:
                reasoning = parsed.get(REASONING) or parsed.get("thinking") or reasoning
                content = (parsed.get("content") or "").removesuffix(stop).strip()
                return Reply(text, content, reasoning, parsed["tool_calls"])
        with suppress(ValueError):  # A malformed call stays in the content, as text.
            calls = [json.loads(call) for call in _TAGGED_CALL.findall(content)]
            if calls and all(isinstance(call, dict) and "name" in call for call in calls):
                tool_calls = [{"type": "function", "function": call} for call in calls]
                return Reply(text, _TAGGED_CALL.sub("", content).strip(), reasoning, tool_calls)
        return Reply(text, content, reasoning)

    def read_unfinished(self, prompt: str, written: str) -> Reply:
        """Returns as much of the reasoning and the content as no further text can change.

        Tags, tool calls and the white space before them are held back, so that a stream of these
        parts adds up to what `read` returns in the end.
        """
        text = self.reasoning_prefix(prompt) + written
        start_tag, end_tag = self._format.reasoning_tags
        if start_tag.startswith(text.lstrip()) or self._format.lead.startswith(text):
            return Reply(text, "")
        reasoning, content = self._split_reasoning(text)
        if reasoning and end_tag not in text:
            reasoning = without_start_of([end_tag], reasoning).rstrip()
        if self._reads_calls:
            content = without_start_of([_CALL_TAG, *self._format.call_openings], content)
        return Reply(text, content.rstrip(), reasoning)

    def _split_reasoning(self, text: str) -> tuple[str | None, str]:
        """Returns the reasoning with which `text` starts, or None, and the rest of the text."""
        start_tag, end_tag = self._format.reasoning_tags
        stripped = text.lstrip()
        if start_tag and end_tag and stripped.startswith(start_tag):
            reasoning, _, content = stripped.removeprefix(start_tag).partition(end_tag)
            return reasoning.strip() or None, content.lstrip()
        return None, text.removeprefix(self._format.lead)

    def _parse_tool_calls(self, prompt: str, written: str) -> Message | None:
        """Parses `written` with the tokenizer, and returns the message if it has tool calls."""
        if not self._response_template:
            return None
        with suppress(ValueError, LookupError, TypeError):
            parsed = self._tokenizer.parse_response(written, self._response_template, prefix=prompt)
            calls = parsed.get("tool_calls") or []
            if calls and all(isinstance(call["function"]["name"], str) for call in calls):
                return parsed
        return None

    @cached_property
    def _response_template(self) -> dict[str, Any] | None:
        """The rules for parsing this model's tool calls, or None if they are not known.

        The rules come from the tokenizer, or else from TRL if it knows the chat template.
        """
        from trl.chat_template_utils import add_response_schema

        if template := getattr(self._tokenizer, "response_template", None):
            return template
        # TRL modifies the tokenizer that it is given, so it gets a stand-in.
        chat_template = without_settings(self._tokenizer.get_chat_template())
        stand_in = SimpleNamespace(chat_template=chat_template)
        with suppress(ValueError):
            return add_response_schema(stand_in).response_template
        return None
