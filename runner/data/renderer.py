"""Runs a Jinja chat template on messages, with content and tool calls in the form that it takes."""

import json
import os
import re
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from runner.data.files.images import Image
from runner.data.files.records import MAX_ROW_BYTES
from runner.data.rows.row import IMAGES, Message, Tools, parts_of, without_images
from runner.errors import UserError
from runner.system.limits import LIMITS, exceeds_limits

# Markers for probing a template. They are plain letters, which no filter of a template escapes.
ANSWER = "qzxanswerxzq"
THOUGHT = "qzxideaxzq"
ANCHOR = "qzxendxzq"
TOOL = "qzxtoolxzq"
QUESTION: Message = {"role": "user", "content": "Hello"}
CHATML_HINT = "; data.template=chatml does"
_TEMPLATE_ERRORS = (
    TemplateError,
    TypeError,
    ValueError,
    LookupError,
    ArithmeticError,
    RecursionError,
)


class Unrenderable(Exception):
    """Raised when the chat template fails on a conversation, or would lose a part of it."""


class _CallStyle(NamedTuple):
    """How a turn with tool calls is handed to a template. Older templates need these variations."""

    json_arguments: bool = False
    """Whether a call's arguments are passed as JSON text instead of a dict."""
    null_content: bool = False
    """Whether the turn's content is passed as None instead of a string."""


_CALL_STYLES = (
    _CallStyle(),
    _CallStyle(json_arguments=True),
    _CallStyle(null_content=True),
    _CallStyle(json_arguments=True, null_content=True),
)


def _in_call_style(style: _CallStyle, message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    if style.json_arguments:
        calls = []
        for call in message["tool_calls"]:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            calls.append(call | {"function": call["function"] | {"arguments": arguments}})
        message = message | {"tool_calls": calls}
    if style.null_content:
        message = message | {"content": None}
    return message


def _in_parts(message: Message) -> Message:
    """Returns the message with its content as a list of texts and images."""
    parts = parts_of(message) if IMAGES in message else [message["content"]]
    content = [
        {"type": "image"} if isinstance(part, Image) else {"type": "text", "text": part}
        for part in parts
    ]
    return without_images(message) | {"content": content}


def assistant_turn(content: str, **more: Any) -> Message:
    """Returns an assistant's message with this content and any further fields."""
    return {"role": "assistant", "content": content, **more}


def tool_call_turn(number: int) -> Message:
    """Returns an assistant's message with `number` dummy tool calls, to test a chat template on."""
    function = {"name": TOOL, "arguments": {"a": "b"}}
    calls = [
        {"id": f"abcd1234{n}", "type": "function", "function": function} for n in range(number)
    ]
    return assistant_turn("", tool_calls=calls)


def _tool_result(call: Message, content: str) -> Message:
    first = call["tool_calls"][0]
    name, call_id = first["function"]["name"], first.get("id")
    return {"role": "tool", "content": content, "name": name, "tool_call_id": call_id}


def _dummy_tools(name: str) -> Tools:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "None.", "parameters": parameters}
    return [{"type": "function", "function": function}]


def _render_samples(source: str, variables: dict[str, Any]) -> None:
    """Renders sample conversations, long enough to show if a chat template needs too much time.

    Raises `MemoryError` if the template writes more than `MAX_ROW_BYTES` characters for one.
    """
    question = QUESTION | {"content": "Hello " * 200}
    chat = [question, assistant_turn("Hello " * 200)] * 6
    call = tool_call_turn(1)
    with_call = [question, call, _tool_result(call, "done"), assistant_turn(ANSWER)]
    system = {"role": "system", "content": "Hello"}
    for messages in (chat[:1], chat[:2], chat, [system, *chat], with_call):
        for as_prompt, tools in ((False, None), (True, _dummy_tools(TOOL))):
            with suppress(*_TEMPLATE_ERRORS):
                options = {"chat_template": source, "add_generation_prompt": as_prompt, **variables}
                text = render_jinja_template([messages], tools=tools, **options)[0][0]
                if len(text) > MAX_ROW_BYTES:
                    raise MemoryError


@lru_cache(maxsize=64)
def _require_bounded(source: str, variables: tuple[tuple[str, Any], ...]) -> None:
    """Refuses a template that takes too much time or memory on a few sample conversations.

    Jinja's sandbox keeps a template away from files, but does not stop it from looping for hours.
    """
    if exceeds_limits(partial(_render_samples, source, dict(variables))):
        raise UserError(
            f"data.template: on a few short conversations, the chat template takes more than "
            f"{LIMITS}, or writes more than a row may hold. Look at its loops."
        )


class Template:
    """Renders a tokenizer's chat template, and tests which parts of a conversation it outputs."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.source: str = tokenizer.get_chat_template()
        self._tool_template = tokenizer.get_chat_template(tools=[])
        self._variables = dict(tokenizer.special_tokens_map)
        self.probe_tools = _dummy_tools("other") if self._tool_template != self.source else None
        """The dummy tools that make a probe use the model's separate template for tools, if any."""
        for source in {self.source, self._tool_template}:
            _require_bounded(source, tuple(self._variables.items()))
        exchange = [QUESTION, assistant_turn(ANSWER)]
        self.takes_parts = False
        """Whether content must be a list of parts, as in some multimodal models' templates."""
        if ANSWER not in self.probe(exchange):
            self.takes_parts = True  # The next probe reads this setting.
            if ANSWER not in self.probe(exchange):
                self.takes_parts = False

    def render(
        self,
        messages: list[Message],
        tools: Tools,
        add_generation_prompt: bool = False,
        call_style: _CallStyle | None = None,
    ) -> str:
        """Returns the template's text for these messages, or raises `Unrenderable` if it fails."""
        if any("tool_calls" in message for message in messages):
            style = call_style or self._call_style or _CallStyle()
            messages = [_in_call_style(style, message) for message in messages]
        messages = [_in_parts(m) if self.takes_parts or IMAGES in m else m for m in messages]
        try:
            return render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self._tool_template if tools else self.source,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )[0][0]
        except _TEMPLATE_ERRORS as error:
            raise Unrenderable(f"the chat template fails: {error}") from None

    def probe(self, messages: list[Message], tools: Tools = None, **options: Any) -> str:
        """Returns the template's text for these messages, or an empty string if it fails."""
        try:
            return self.render(messages, tools, **options)
        except Unrenderable:
            return ""

    def _render_through_last(self, messages: list[Message], tools: Tools) -> str:
        """Renders a conversation whose last message may be a tool call that has no result yet.

        Some templates write a call only with its result, so a dummy one is added and cut off again.
        """
        try:
            return self.render(messages, tools)
        except Unrenderable:
            last = messages[-1]
            if "tool_calls" not in last:
                raise
            results = [_tool_result(last, ANSWER) for _ in last["tool_calls"]]
            text = self.probe([*messages, *results], tools)
            if ANSWER not in text:
                raise
            return text.partition(ANSWER)[0]

    def render_turn(
        self, before: list[Message], message: Message, tools: Tools, prompt: str
    ) -> tuple[str, str]:
        """Returns the template's text for `message`, and the unmatched end of its `prompt`.

        The unmatched end is text that the template writes only when it prompts for an answer, such
        as `<think>`. It is empty if the rendered conversation starts with the prompt.
        """
        whole = self._render_through_last([*before, message], tools)
        if whole.startswith(prompt):
            return whole[len(prompt) :], ""
        # Earlier text may differ too, so the texts are aligned at the end of the previous turn.
        previous = before[-1]
        anchored = [*before[:-1], previous | {"content": previous["content"] + ANCHOR}]
        texts = [
            self._render_through_last([*anchored, message], tools),
            self.render(anchored, tools, add_generation_prompt=True),
            self.render([*anchored, assistant_turn(ANSWER)], tools).partition(ANSWER)[0],
        ]
        if not all(ANCHOR in text for text in texts):
            raise _turn_not_shown(previous["role"])
        turn_end, prompt_end, header_end = (text.rpartition(ANCHOR)[2] for text in texts)
        shared = os.path.commonprefix([turn_end, prompt_end, header_end])
        if shared != prompt_end:
            shared = re.sub(r"<[^<>\s]*$", "", shared)  # Two different tags may start alike.
        return turn_end[len(shared) :], prompt_end[len(shared) :]

    def require_shown(self, messages: list[Message], turn: int, tools: Tools) -> None:
        """Raises `Unrenderable` if the template leaves out the content of `messages[turn]`.

        The check uses a marker as the content, so a template that only escapes the text passes.
        """
        probe = without_images(messages[turn]) | {"content": ANCHOR}
        marked = [*messages[:turn], probe, *messages[turn + 1 :]]
        role = messages[turn]["role"]
        is_last_answer = role == "assistant" and turn == len(messages) - 1
        if ANCHOR not in self.render(marked, tools, add_generation_prompt=not is_last_answer):
            raise _turn_not_shown(role)

    @property
    def shows_calls(self) -> bool:
        """Whether the template writes the assistant's tool calls."""
        return self._call_style is not None

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the chat template lists the available tools, or fails on a sample with tools."""
        text = self.probe([QUESTION], _dummy_tools(TOOL))
        return not text or TOOL in text

    @cached_property
    def _call_style(self) -> _CallStyle | None:
        """The first of `_CALL_STYLES` in which the chat template outputs tool calls, if any."""
        call = tool_call_turn(1)
        turns = [QUESTION, call, _tool_result(call, "done") | {"name": "other"}]
        for style in _CALL_STYLES:
            if TOOL in self.probe(turns, self.probe_tools, call_style=style):
                return style
        return None


def _turn_not_shown(role: str) -> Unrenderable:
    return Unrenderable(f"the chat template does not show the {role} turn{CHATML_HINT}")
