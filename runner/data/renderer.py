"""Runs a chat template on messages, in whichever spelling of content and calls it takes."""

import json
import os
import re
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from runner.data.rows.row import MAX_ROW_BYTES, Message, Tools
from runner.errors import UserError
from runner.system.limits import LIMITS, runs_away

# Markers for probing a template. They are plain letters, which no filter of a template escapes.
ANSWER, THOUGHT, ANCHOR, TOOL = (f"qzx{name}xzq" for name in ("answer", "idea", "end", "tool"))
QUESTION: Message = {"role": "user", "content": "Hello"}
HINT = "; data.template=chatml does"
_TEMPLATE_ERRORS = (
    TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    RecursionError,
)


class Unrenderable(Exception):
    """The template refuses this conversation, or would lose a part of it."""


def says(content: str, **more: Any) -> Message:
    return {"role": "assistant", "content": content, **more}


def calling(number: int) -> Message:
    function = {"name": TOOL, "arguments": {"a": "b"}}
    calls = [
        {"id": f"abcd1234{n}", "type": "function", "function": function} for n in range(number)
    ]
    return says("", tool_calls=calls)


def _result(call: Message, content: str) -> Message:
    first = call["tool_calls"][0]
    name, call_id = first["function"]["name"], first.get("id")
    return {"role": "tool", "content": content, "name": name, "tool_call_id": call_id}


def _offering(name: str) -> Tools:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "None.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def _render_samples(source: str, variables: dict[str, Any]) -> None:
    """Conversations of each kind, with enough text to show a cost that grows too fast."""
    question = QUESTION | {"content": "Hello " * 200}
    chat = [question, says("Hello " * 200)] * 6
    with_call = [question, call := calling(1), _result(call, "done"), says(ANSWER)]
    system = {"role": "system", "content": "Hello"}
    for messages in (chat[:1], chat[:2], chat, [system, *chat], with_call):
        for prompts, tools in ((False, None), (True, _offering(TOOL))):
            with suppress(*_TEMPLATE_ERRORS):
                options = {"chat_template": source, "add_generation_prompt": prompts, **variables}
                text = render_jinja_template([messages], tools=tools, **options)[0][0]
                if len(text) > MAX_ROW_BYTES:
                    raise MemoryError


@lru_cache(maxsize=64)
def _require_bounded(source: str, variables: tuple[tuple[str, Any], ...]) -> None:
    """Jinja's sandbox keeps a template from files, but not from looping for hours."""
    if runs_away(partial(_render_samples, source, dict(variables))):
        raise UserError(
            f"data.template: on a few short conversations, the chat template takes more than "
            f"{LIMITS}, or writes more than a row may hold. Look at its loops."
        )


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.source: str = tokenizer.get_chat_template()
        self._tool_template = tokenizer.get_chat_template(tools=[])
        self._variables = dict(tokenizer.special_tokens_map)
        self.probe_tools = _offering("other") if self._tool_template != self.source else None
        """Some models have a second template, which is used only when there are tools."""
        for source in {self.source, self._tool_template}:
            _require_bounded(source, tuple(self._variables.items()))
        exchange = [QUESTION, says(ANSWER)]
        self.takes_parts = False
        """Templates of some multimodal models take content only as a list of parts."""
        if ANSWER not in self.probe(exchange):
            self.takes_parts = True
            self.takes_parts = ANSWER in self.probe(exchange)

    def render(
        self, messages: list[Message], tools: Tools, prompts: bool = False, calls_as: int = -1
    ) -> str:
        if any("tool_calls" in message for message in messages):
            spelling = calls_as if calls_as >= 0 else self._call_spelling or 0
            messages = [_with_calls_as(spelling, message) for message in messages]
        if self.takes_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self._tool_template if tools else self.source,
                add_generation_prompt=prompts,
                **self._variables,
            )[0][0]
        except _TEMPLATE_ERRORS as error:
            raise Unrenderable(f"the chat template fails: {error}") from None

    def probe(self, messages: list[Message], tools: Tools = None, **options: Any) -> str:
        try:
            return self.render(messages, tools, **options)
        except Unrenderable:
            return ""

    def _ending_with(self, messages: list[Message], tools: Tools) -> str:
        """Some templates write a call only together with its result, which is then cut off."""
        try:
            return self.render(messages, tools)
        except Unrenderable:
            if "tool_calls" not in messages[-1]:
                raise
            results = [_result(messages[-1], ANSWER)] * len(messages[-1]["tool_calls"])
            if ANSWER not in (text := self.probe([*messages, *results], tools)):
                raise
            return text.partition(ANSWER)[0]

    def written(
        self, before: list[Message], message: Message, tools: Tools, prompt: str
    ) -> tuple[str, str | None]:
        """The template's text for the last turn, and the end of the prompt that it lacks there.

        The second is None if the whole conversation starts with the prompt.
        """
        if (whole := self._ending_with([*before, message], tools)).startswith(prompt):
            return whole[len(prompt) :], None
        # Earlier text may differ too, so the two are lined up at the end of the turn before.
        anchored = [*before[:-1], before[-1] | {"content": before[-1]["content"] + ANCHOR}]
        texts = [
            self._ending_with([*anchored, message], tools),
            self.render(anchored, tools, prompts=True),
            self.render([*anchored, says(ANSWER)], tools).partition(ANSWER)[0],
        ]
        if not all(ANCHOR in text for text in texts):
            role = before[-1]["role"]
            raise Unrenderable(f"the chat template does not show the {role} turn{HINT}")
        ends = [text.rpartition(ANCHOR)[2] for text in texts]
        shared = os.path.commonprefix(ends)
        if shared != ends[1]:
            shared = re.sub(r"<[^<>\s]*$", "", shared)  # Two tags may start alike.
        return ends[0][len(shared) :], ends[1][len(shared) :]

    def require_shown(self, messages: list[Message], turn: int, tools: Tools) -> None:
        """For a turn whose text is not found: a template may escape it, but not leave it out."""
        marked = [*messages[:turn], messages[turn] | {"content": ANCHOR}, *messages[turn + 1 :]]
        role = messages[turn]["role"]
        is_last_answer = role == "assistant" and turn == len(messages) - 1
        if ANCHOR not in self.render(marked, tools, prompts=not is_last_answer):
            raise Unrenderable(f"the chat template does not show the {role} turn{HINT}")

    @property
    def shows_calls(self) -> bool:
        return self._call_spelling is not None

    @cached_property
    def shows_tools(self) -> bool:
        text = self.probe([QUESTION], _offering(TOOL))
        return not text or TOOL in text

    @cached_property
    def _call_spelling(self) -> int | None:
        """The first of `_with_calls_as` in which the template shows a call."""
        turns = [QUESTION, call := calling(1), _result(call, "done") | {"name": "other"}]
        texts = (self.probe(turns, self.probe_tools, calls_as=n) for n in range(4))
        return next((n for n, text in enumerate(texts) if TOOL in text), None)


def _with_calls_as(spelling: int, message: Message) -> Message:
    """Older templates want arguments as JSON text (1), or null in place of no content (2)."""
    if not spelling or "tool_calls" not in message:
        return message
    calls = message["tool_calls"]
    if spelling & 1:
        texts = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
        calls = [
            call | {"function": call["function"] | {"arguments": text}}
            for call, text in zip(calls, texts, strict=True)
        ]
    return message | {"tool_calls": calls} | ({"content": None} if spelling & 2 else {})
