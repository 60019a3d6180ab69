"""Renders a conversation and finds its answers in the text, for any chat template.

Answers are found by rendering again with a marker in their place, never by searching for
words, so an answer that repeats the question or a role header cannot mislead it.
"""

import os
import re
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from runner.data.rows import Message
from runner.errors import UserError

Span = tuple[int, int]
Tools = list[dict[str, Any]] | None
_MARKER = "\U000f0a11answer\U000f0a12"
_MARKED: Message = {"role": "assistant", "content": _MARKER}


class Unrenderable(Exception):
    """The template refuses this conversation, or would lose a part of it."""


class ChatRenderer:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self._template = tokenizer.get_chat_template()
        self._tool_template = tokenizer.get_chat_template(tools=[])
        self._variables = dict(tokenizer.special_tokens_map)
        self._eos: str = tokenizer.eos_token
        try:
            text = self._render([{"role": "user", "content": "Hello"}, _MARKED], None)
        except Unrenderable as error:
            raise UserError(f"data.template: {error}") from None
        if _MARKER not in text:
            raise UserError("data.template: it does not show the assistant's content.")
        tail = text.rpartition(_MARKER)[2]
        added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        specials = sorted(tokenizer.all_special_tokens, key=len, reverse=True)
        in_tail = [(tail.index(token), -len(token), token) for token in added if token in tail]
        self.stop_token: str | None = min(in_tail)[2] if in_tail else None
        """The token that ends an answer. Without one, EOS is added to the last answer."""
        mark = "".join(tail.partition(self.stop_token)[:2]) if self.stop_token else tail.rstrip()
        # Some templates end earlier answers with another token than the last.
        others = "|".join(re.escape(token) for token in specials)
        self._end_mark = re.compile(rf"{re.escape(mark)}|\s?(?:{others})|")

    def _render(self, messages: list[Message], tools: Tools) -> str:
        template = self._tool_template if tools else self._template
        try:
            return render_jinja_template(
                [messages], tools=tools, chat_template=template, **self._variables
            )[0][0]
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise Unrenderable(f"the chat template fails: {error}") from None

    def render(self, messages: list[Message], tools: Tools = None) -> tuple[str, list[Span]]:
        """The text, and the characters of each answer with its end mark."""
        text = self._render(messages, tools)
        _require_shown(messages, text)
        spans = self._verbatim_answers(messages, tools, text) or [
            self._answer(messages, tools, text, turn)
            for turn, message in enumerate(messages)
            if message["role"] == "assistant"
        ]
        spans = [(start, self._end_mark.match(text, end).end()) for start, end in spans]  # type: ignore[union-attr]
        if not self.stop_token:
            start, end = spans.pop()
            text = text[:end] + self._eos
            spans.append((start, len(text)))
        return text, spans

    def _verbatim_answers(self, messages: list[Message], tools: Tools, text: str) -> list[Span]:
        """One rendering finds all answers, if the template prints them as they are."""
        marked = [_MARKED if message["role"] == "assistant" else message for message in messages]
        answers = [message["content"] for message in messages if message["role"] == "assistant"]
        if any("tool_calls" in message for message in messages):
            return []
        rebuilt, *following = self._render(marked, tools).split(_MARKER)
        spans = []
        for answer, piece in zip(answers, following, strict=False):
            spans.append((len(rebuilt), len(rebuilt) + len(answer)))
            rebuilt += answer + piece
        return spans if rebuilt == text and len(following) == len(answers) else []

    def _answer(self, messages: list[Message], tools: Tools, text: str, turn: int) -> Span:
        """Whatever the template makes of one turn: trimmed, rewritten, or a tool call."""
        marked = self._render([*messages[:turn], _MARKED, *messages[turn + 1 :]], tools)
        before, marker, after = marked.partition(_MARKER)
        start = len(os.path.commonprefix([text, before]))
        end = len(text) - len(os.path.commonprefix([text[start:][::-1], after[::-1]]))
        if not marker or start == end:
            raise Unrenderable(f"the chat template does not show turn {turn + 1}")
        return start, end


def _require_shown(messages: list[Message], text: str) -> None:
    hint = "; data.template=chatml does"
    for message in messages:
        role, content = message["role"], message["content"]
        if role in ("system", "user") and content.strip() not in text:
            raise Unrenderable(f"the chat template does not show the {role} turn{hint}")
        for call in message.get("tool_calls") or []:
            if text.count(name := call.get("function", call)["name"]) <= sum(
                other["content"].count(name) for other in messages
            ):
                raise Unrenderable(f"the chat template does not show tool calls{hint}")
