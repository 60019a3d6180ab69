"""A chat model's reply, taken apart into its reasoning, its content and its tool calls."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.data.chat_format import ChatFormat
from runner.data.rows.row import REASONING, Message
from runner.data.templates import without_settings

_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


@dataclass(frozen=True)
class Reply:
    text: str
    """All that the model wrote, with its tags."""
    content: str
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Reply({self.text!r})"

    @property
    def prediction(self) -> str:
        """The answer as one text: without reasoning, and with calls alike for any template."""
        calls = [
            {k: call["function"].get(k) for k in ("name", "arguments")} for call in self.tool_calls
        ]
        lines = (json.dumps(call, sort_keys=True, ensure_ascii=False) for call in calls)
        return "\n".join([self.content.strip(), *lines]).strip()

    def as_json(self) -> dict[str, Any]:
        """The parts stand beside the text only where it is more than its content."""
        return {"text": self.text} if self.text == self.content else asdict(self)

    def as_message(self) -> Message:
        more = {REASONING: self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in more.items() if v}


class ReplyReader:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, format: ChatFormat) -> None:
        self._tokenizer, self._format = tokenizer, format

    def opened_by(self, prompt: str) -> str:
        """The tag that opens the reasoning, if the prompt has already written it."""
        opening, end = self._format.reasoning_marks[0], prompt.rstrip()
        return prompt[len(end) - len(opening) :] if opening and end.endswith(opening) else ""

    def read(self, prompt: str, written: str, stop: str) -> Reply:
        """`stop` is the token that ended `written`, if any did."""
        text, (opening, closing) = self.opened_by(prompt) + written, self._format.reasoning_marks
        reasoning, content = None, text.removeprefix(self._format.lead)
        if opening and closing and (start := text.lstrip()).startswith(opening):
            reasoning, _, content = start.removeprefix(opening).partition(closing)
            reasoning, content = reasoning.strip() or None, content.lstrip()
        if self._format.may_hold_call(written) and (
            parsed := self._with_calls(prompt, written + stop)
        ):
            thought = parsed.get(REASONING) or parsed.get("thinking") or reasoning
            beside = (parsed.get("content") or "").removesuffix(stop).strip()
            return Reply(text, beside, thought, parsed["tool_calls"])
        with suppress(ValueError):  # A malformed call stays in the content, as text.
            calls = [json.loads(call) for call in _TAGGED_CALL.findall(content)]
            if calls and all(isinstance(call, dict) and "name" in call for call in calls):
                wrapped = [{"type": "function", "function": call} for call in calls]
                return Reply(text, _TAGGED_CALL.sub("", content).strip(), reasoning, wrapped)
        return Reply(text, content, reasoning)

    def _with_calls(self, prompt: str, written: str) -> Message | None:
        if self._schema:
            with suppress(ValueError, LookupError, TypeError):
                parsed = self._tokenizer.parse_response(written, self._schema, prefix=prompt)
                calls = parsed.get("tool_calls") or []
                if calls and all(isinstance(call["function"]["name"], str) for call in calls):
                    return parsed
        return None

    @cached_property
    def _schema(self) -> dict[str, Any] | None:
        """How this model spells calls: by its own tokenizer, or by TRL for templates it knows."""
        from trl.chat_template_utils import add_response_schema

        if own := getattr(self._tokenizer, "response_template", None):
            return own
        holder = SimpleNamespace(
            chat_template=without_settings(self._tokenizer.get_chat_template())
        )
        with suppress(ValueError):
            return add_response_schema(holder).response_template
        return None
