"""What a chat template makes of one answer: the prompt that it is served with, and its text.

Nothing here knows a model family. A template's habits are learnt by rendering short
conversations with markers in them.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from runner.data.rows import REASONING, Message, Tools
from runner.errors import UserError

# Plain letters, which no filter of a template escapes.
_ANSWER, _THOUGHT, _ANCHOR, _TOOL = (f"qzx{name}xzq" for name in ("answer", "idea", "end", "tool"))
_QUESTION: Message = {"role": "user", "content": "Hello"}
_INLINE = re.compile(r"\s*(<think>)?(.*?)</think>\s*", re.DOTALL)
_HINT = "; data.template=chatml does"


class Unrenderable(Exception):
    """The template refuses this conversation, or would lose a part of it."""


@dataclass(frozen=True, slots=True)
class Answer:
    prompt: str
    text: str
    """What the model is to write after the prompt, up to the token at which it stops."""
    tail: str
    """What the template writes after that."""
    verbatim: bool
    """The template writes this very prompt, then the turn's content, then its usual end."""
    left_out: tuple[str, ...] = ()


def _says(content: str, **more: Any) -> Message:
    return {"role": "assistant", "content": content, **more}


def _calls(number: int) -> Message:
    function = {"name": _TOOL, "arguments": {"a": "b"}}
    calls = [
        {"id": f"abcd1234{n}", "type": "function", "function": function} for n in range(number)
    ]
    return _says("", tool_calls=calls)


def _result(call: Message, content: str) -> Message:
    first = call["tool_calls"][0]
    name, call_id = first["function"]["name"], first.get("id")
    return {"role": "tool", "content": content, "name": name, "tool_call_id": call_id}


def _inline(reasoning: str, content: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"


class ChatFormat:
    """Takes messages as rows hold them, and spells them as the template wants."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, reasoning: str = "auto") -> None:
        self._template = tokenizer.get_chat_template()
        self._tool_template = tokenizer.get_chat_template(tools=[])
        self._variables = dict(tokenizer.special_tokens_map)
        self._eos: str = tokenizer.eos_token
        self._added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self._reasoning = reasoning
        self._knows_think = "</think>" in self._template or "</think>" in self._added
        self.takes_parts = False
        """Templates of some multimodal models take content only as a list of parts."""
        self.takes_parts = _ANSWER not in self._probe([_QUESTION, _says(_ANSWER)])
        if _ANSWER not in self._probe([_QUESTION, _says(_ANSWER)]):
            self.takes_parts = False
        try:
            prompt = self.prompt([_QUESTION])
            written = self._written([_QUESTION], _says(_ANSWER), None, prompt)[0]
        except Unrenderable as error:
            raise UserError(f"data.template: {error}") from None
        if _ANSWER not in written:
            raise UserError("data.template: it does not show the assistant's content.")
        self.lead, _, tail = written.rpartition(_ANSWER)
        """What the template writes between the prompt and an answer's content."""
        in_tail = [
            (tail.index(token), -len(token), token) for token in self._added if token in tail
        ]
        self._stop = min(in_tail)[2] if in_tail else None
        end = tail.index(self._stop) + len(self._stop) if self._stop else len(tail.rstrip())
        self._tail, self.end_mark = tail[end:], tail[:end] + ("" if self._stop else self._eos)

    @property
    def stop_tokens(self) -> list[str]:
        """Those that end an answer and a tool call. Where the template has none, EOS is added."""
        return [token for token in (self._stop, self._call_stop) if token]

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        return self._render(list(map(self.spell, messages)), tools, prompts=True)

    def split_reasoning(self, message: Message) -> tuple[str, str]:
        """A turn's reasoning, from its own field or from `<think>` tags, and its content."""
        content, reasoning = message["content"], message.get(REASONING, "")
        found = _INLINE.match(content) if "</think>" in content else None
        if found and (found[1] or self._knows_think):
            return reasoning or found[2].strip(), content[found.end() :]
        return reasoning, content

    def spell(self, message: Message) -> Message:
        """The message with its reasoning where this template looks for it."""
        if message["role"] != "assistant":
            return message
        reasoning, content = self.split_reasoning(message)
        if not reasoning and content is message["content"]:
            return message
        bare = self._bare(message, content)
        if self._reasoning == "drop":
            return bare
        if self._reasoning_field:
            return bare | {self._reasoning_field: reasoning} if reasoning else bare
        if REASONING not in message:
            return message
        inline = self._knows_think or self._reasoning == "inline"
        return bare | {"content": _inline(reasoning, content)} if inline else bare

    def answer(self, before: list[Message], message: Message, tools: Tools) -> Answer:
        """`before` is already spelt."""
        prompt, spelt = self._render(before, tools, prompts=True), self.spell(message)
        reasoning, content = self.split_reasoning(message)
        reasoning = reasoning if self._reasoning != "drop" else ""

        def shows_reasoning(written: str) -> bool:
            return written.count(reasoning.strip()) > content.count(reasoning.strip())

        forms = [spelt]
        if reasoning:
            bare = self._bare(message, content)
            forms += [bare | {"content": _inline(reasoning, content)}] * (
                self._reasoning == "inline"
            ) + [bare]
        for form in forms:
            written, unanswered = self._written(before, form, tools, prompt)
            if not (unanswered or "").strip() and shows_reasoning(written):
                break
        if (unanswered or "").strip():
            written = self._closing_reasoning(before, form, reasoning, tools, prompt) or written
        calls = message.get("tool_calls") or []
        self._require_calls(calls, written, content + reasoning)
        text, tail = self._ended(written, bool(calls))
        shown = content.strip() in text
        if not shown and not calls:
            self.require_shown([*before, form], len(before), tools)
        left_out = ("reasoning",) * bool(reasoning and not shows_reasoning(text))
        left_out += ("text_beside_calls",) * bool(calls and not shown)
        verbatim = unanswered is None and self._is_verbatim(message, text)
        return Answer(prompt, text, tail, verbatim, left_out)

    def in_history(self, answer: str) -> str:
        """An answer without what the template gives only the last one, as an empty think block."""
        if self._history_lead is None or not answer.startswith(self.lead):
            return answer
        return self._history_lead + answer.removeprefix(self.lead)

    def require_shown(self, messages: list[Message], turn: int, tools: Tools) -> None:
        """For a turn whose text is not found: a template may escape it, but not leave it out."""
        marked = [*messages[:turn], messages[turn] | {"content": _ANCHOR}, *messages[turn + 1 :]]
        if _ANCHOR not in self._render(marked, tools, prompts=turn < len(messages) - 1 or
                                       messages[turn]["role"] != "assistant"):  # fmt: skip
            role = messages[turn]["role"]
            raise Unrenderable(f"the chat template does not show the {role} turn{_HINT}")

    @property
    def shows_calls(self) -> bool:
        return self._call_spelling is not None

    def may_hold_call(self, written: str) -> bool:
        """Whether it has the characters that this template puts before a function's name."""
        return any(text.partition(_TOOL)[0][-6:] in written for text in self._call_texts)

    def require_calls_shown(self) -> None:
        if not self.shows_calls:
            raise Unrenderable(f"the chat template does not show tool calls{_HINT}")

    @cached_property
    def shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": _TOOL, "description": "None.", "parameters": parameters}
        text = self._probe([_QUESTION], [{"type": "function", "function": function}])
        return not text or _TOOL in text

    @cached_property
    def reasoning_marks(self) -> tuple[str, str]:
        """What opens and what closes reasoning, without the white space around them."""
        plain, field = (self._probe([_QUESTION, _says(_ANSWER)]), self._reasoning_field)
        text = self._probe([_QUESTION, _says(_ANSWER, **{field or REASONING: _THOUGHT})])
        if _THOUGHT not in text or "<think>" in text:
            return "<think>", "</think>"
        before, _, after = text.partition(_THOUGHT)
        header = os.path.commonprefix([self._probe([_QUESTION], prompts=True), plain, before])
        return before[len(header) :].strip(), after.partition(_ANSWER)[0].strip()

    def _render(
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
                chat_template=self._tool_template if tools else self._template,
                add_generation_prompt=prompts,
                **self._variables,
            )[0][0]
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise Unrenderable(f"the chat template fails: {error}") from None

    def _probe(self, messages: list[Message], tools: Tools = None, **options: Any) -> str:
        try:
            return self._render(messages, tools, **options)
        except Unrenderable:
            return ""

    def _ending_with(self, messages: list[Message], tools: Tools) -> str:
        """Some templates write a call only together with its result, which is then cut off."""
        try:
            return self._render(messages, tools)
        except Unrenderable:
            if "tool_calls" not in messages[-1]:
                raise
            results = [_result(messages[-1], _ANSWER)] * len(messages[-1]["tool_calls"])
            if _ANSWER not in (text := self._probe([*messages, *results], tools)):
                raise
            return text.partition(_ANSWER)[0]

    def _written(
        self, before: list[Message], message: Message, tools: Tools, prompt: str
    ) -> tuple[str, str | None]:
        """The template's text for the last turn, and the end of the prompt that it lacks there.

        The second is None if the whole conversation starts with the prompt.
        """
        if (whole := self._ending_with([*before, message], tools)).startswith(prompt):
            return whole[len(prompt) :], None
        # Earlier text may differ too, so the two are lined up at the end of the turn before.
        anchored = [*before[:-1], before[-1] | {"content": before[-1]["content"] + _ANCHOR}]
        texts = [
            self._ending_with([*anchored, message], tools),
            self._render(anchored, tools, prompts=True),
            self._render([*anchored, _says(_ANSWER)], tools).partition(_ANSWER)[0],
        ]
        if not all(_ANCHOR in text for text in texts):
            role = before[-1]["role"]
            raise Unrenderable(f"the chat template does not show the {role} turn{_HINT}")
        ends = [text.rpartition(_ANCHOR)[2] for text in texts]
        shared = os.path.commonprefix(ends)
        if shared != ends[1]:
            shared = re.sub(r"<[^<>\s]*$", "", shared)  # Two tags may start alike.
        return ends[0][len(shared) :], ends[1][len(shared) :]

    def _closing_reasoning(
        self, before: list[Message], bare: Message, reasoning: str, tools: Tools, prompt: str
    ) -> str | None:
        """Where the prompt opens the reasoning, the answer has to go on with it and close it."""
        if field := self._reasoning_field:
            written, unanswered = self._written(before, bare | {field: _THOUGHT}, tools, prompt)
            if not (unanswered or "").strip() and written.lstrip().startswith(_THOUGHT):
                return written.replace(_THOUGHT, reasoning)
        if not prompt.rstrip().endswith("<think>"):
            return None
        close = "\n</think>\n\n" if prompt.endswith("\n") else "</think>"
        return reasoning.strip() + close + self._written(before, bare, tools, prompt)[0]

    def _ended(self, written: str, has_calls: bool) -> tuple[str, str]:
        stop = self._call_stop if has_calls else self._stop
        if stop and written.endswith(stop + self._tail):
            end = len(written) - len(self._tail)
        elif stop and stop in written:
            end = written.rindex(stop) + len(stop)
        else:
            return (written if self._stop else written.removesuffix(self._tail)) + self._eos, ""
        return written[:end], written[end:]

    def _is_verbatim(self, message: Message, text: str) -> bool:
        if self.lead not in ("", " ") or not text.endswith(self.end_mark):
            return False
        if "tool_calls" in message:
            return not self.lead and text.startswith(message["content"]) and bool(self._stop)
        body = text[len(self.lead) : -len(self.end_mark)]
        return body in message["content"] and body.strip() == message["content"].strip()

    @staticmethod
    def _bare(message: Message, content: str) -> Message:
        return {key: message[key] for key in message if key != REASONING} | {"content": content}

    def _require_calls(self, calls: list[dict[str, Any]], written: str, own_text: str) -> None:
        names = [call["function"]["name"] for call in calls]
        for name in set(names):
            # A template may leave out the text beside the calls, and a name within it.
            in_text = own_text.count(name) if own_text.strip() in written else 0
            if written.count(name) < names.count(name) + in_text:
                self.require_calls_shown()
                raise Unrenderable(f"the chat template does not show each call of a turn{_HINT}")

    @cached_property
    def _reasoning_field(self) -> str | None:
        for field in (REASONING, "thinking", "reasoning", "thought"):
            for turn in (_says(_ANSWER), _calls(1)):
                if field in self._template and _THOUGHT in self._probe(
                    [_QUESTION, turn | {field: _THOUGHT}]
                ):
                    return field
        return None

    @cached_property
    def _call_spelling(self) -> int | None:
        """The first of `_with_calls_as` in which the template shows a call."""
        turns = [_QUESTION, call := _calls(1), _result(call, "done") | {"name": "other"}]
        return next((n for n in range(4) if _TOOL in self._probe(turns, calls_as=n)), None)

    @cached_property
    def _call_texts(self) -> list[str]:
        """What the template writes for one call, and for two, as far as it takes them."""
        prompt, texts = self.prompt([_QUESTION]), []
        with suppress(Unrenderable):
            for number in (1, 2) if self.shows_calls else ():
                texts.append(self._written([_QUESTION], _calls(number), None, prompt)[0].rstrip())
        return texts

    @cached_property
    def _call_stop(self) -> str | None:
        """A token of its own may end a turn of calls, but not one that ends each call."""
        texts = self._call_texts
        if not texts or (self._stop and self._stop in texts[0].rpartition(_TOOL)[2]):
            return self._stop
        last = max(filter(texts[-1].endswith, self._added), key=len, default=None)
        return last if last and texts[-1].count(last) == 1 else None

    @cached_property
    def _history_lead(self) -> str | None:
        prompt, text = self.prompt([_QUESTION]), self._probe([_QUESTION, _says(_ANSWER), _QUESTION])
        return text[len(prompt) :].partition(_ANSWER)[0] if text.startswith(prompt) else None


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
