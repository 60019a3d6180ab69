"""What a chat template makes of one answer: the prompt that it is served with, and its text.

Nothing here knows a model family. A template's habits are learnt by rendering short
conversations with markers in them.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerFast

from runner.data.renderer import (
    ANSWER,
    HINT,
    QUESTION,
    THOUGHT,
    TOOL,
    Template,
    Unrenderable,
    calling,
    says,
)
from runner.data.rows.row import REASONING, Message, Tools
from runner.errors import UserError, as_sentence

_INLINE = re.compile(r"\s*(<think>)?(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Answer:
    prompt: str
    text: str
    """What the model is to write after the prompt, up to the token at which it stops."""
    tail: str
    """What the template writes after that."""
    left_out: tuple[str, ...] = ()


def _inline(reasoning: str, content: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"


class ChatFormat:
    """Takes messages as rows hold them, and spells them as the template wants."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, reasoning: str = "auto") -> None:
        self.template = Template(tokenizer)
        self._eos: str = tokenizer.eos_token
        self._added = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self._reasoning = reasoning
        self._knows_think = "</think>" in self.template.source or "</think>" in self._added
        with as_sentence("data.template", Unrenderable):
            prompt = self.prompt([QUESTION])
            written = self.template.written([QUESTION], says(ANSWER), None, prompt)[0]
        if ANSWER not in written:
            raise UserError("data.template: it does not show the assistant's content.")
        self.lead, _, tail = written.rpartition(ANSWER)
        """What the template writes between the prompt and an answer's content."""
        self._opens_reasoning = prompt.rstrip().endswith("<think>")
        self._history = self.template.probe([QUESTION, says(ANSWER), QUESTION])
        found = sorted(
            (t for t in self._added if t in tail), key=lambda t: (tail.index(t), -len(t))
        )
        # A tag such as `</answer>` may come before the token that really ends every turn.
        through_eos = ANSWER + "".join(tail.partition(self._eos)[:2])
        ends_in_eos = self._eos in found and through_eos in self._history
        self._stop = self._eos if ends_in_eos else next(iter(found), None)
        end = tail.index(self._stop) + len(self._stop) if self._stop else len(tail.rstrip())
        self._tail = tail[end:]

    @property
    def stop_tokens(self) -> list[str]:
        """Those that end an answer and a tool call. Where the template has none, EOS is added."""
        return [token for token in (self._stop, self._call_stop) if token]

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        return self.template.render(list(map(self.spell, messages)), tools, prompts=True)

    def split_reasoning(self, message: Message) -> tuple[str, str]:
        """A turn's reasoning, from its own field or from `<think>` tags, and its content."""
        content, reasoning = message["content"], message.get(REASONING, "")
        found = _INLINE.match(content) if "</think>" in content else None
        # Data for a prompt that opens the reasoning often lacks the opening tag.
        if not found or not (found[1] or (self._opens_reasoning and not reasoning)):
            return reasoning, content
        thoughts = dict.fromkeys([reasoning.strip(), found[2].strip()])
        return "\n\n".join(filter(None, thoughts)), content[found.end() :]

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
        prompt, spelt = self.template.render(before, tools, prompts=True), self.spell(message)
        reasoning, content = self.split_reasoning(message)
        reasoning = reasoning if self._reasoning != "drop" else ""

        def shows_reasoning(written: str) -> bool:
            thought = reasoning.strip()
            return bool(thought) and written.count(thought) > content.count(thought)

        forms, bare = [spelt], self._bare(message, content)
        if prompt.rstrip().endswith("</think>"):  # The prompt leaves no room for reasoning.
            forms = [bare]
        elif reasoning:
            inline = bare | {"content": _inline(reasoning, content)}
            forms += [inline, bare] if self._reasoning == "inline" else [bare]
        for form in forms:
            written, unanswered = self.template.written(before, form, tools, prompt)
            if not (unanswered or "").strip() and shows_reasoning(written):
                break
        if (unanswered or "").strip():
            written = self._closing_reasoning(before, form, reasoning, tools, prompt) or written
        if calls := message.get("tool_calls"):
            self.require_calls_shown(calls, written)
        text, tail = self._ended(written, bool(calls))
        left_out = ["reasoning"] if reasoning and not shows_reasoning(text) else []
        if not (calls or content.strip() or shows_reasoning(text)):
            raise Unrenderable("an answer holds nothing but reasoning, which is not trained")
        if not all(piece.strip() in text for piece in re.split("</?think>", content)):
            if calls:
                left_out.append("text_beside_calls")
            elif "</think>" in content:
                raise Unrenderable("the chat template cuts an answer at the `</think>` in its text")
            else:
                self.template.require_shown([*before, form], len(before), tools)
        return Answer(prompt, text, tail, tuple(left_out))

    def require_calls_shown(self, calls: list[dict[str, Any]], text: str) -> None:
        if not self.template.shows_calls or calls[0]["function"]["name"] not in text:
            raise Unrenderable(f"the chat template does not show tool calls{HINT}")
        one, two = [each.count(TOOL) for each in [*self._call_texts, "", ""][:2]]
        if len(calls) > 1 and two == one:
            raise Unrenderable(f"the chat template shows only one call of a turn{HINT}")

    def in_history(self, answer: str) -> str:
        """An answer without what the template gives only the last one, as an empty think block."""
        if self._history_lead is None or not answer.startswith(self.lead):
            return answer
        return self._history_lead + answer.removeprefix(self.lead)

    def may_hold_call(self, written: str) -> bool:
        """Whether it has the characters that this template puts before a function's name."""
        return any(text.partition(TOOL)[0][-6:] in written for text in self._call_texts)

    @cached_property
    def reasoning_marks(self) -> tuple[str, str]:
        """What opens and what closes reasoning, without the white space around them."""
        plain, field = (self.template.probe([QUESTION, says(ANSWER)]), self._reasoning_field)
        text = self.template.probe([QUESTION, says(ANSWER, **{field or REASONING: THOUGHT})])
        if THOUGHT not in text or "<think>" in text:
            return "<think>", "</think>"
        before, _, after = text.partition(THOUGHT)
        header = os.path.commonprefix(
            [self.template.probe([QUESTION], prompts=True), plain, before]
        )
        return before[len(header) :].strip(), after.partition(ANSWER)[0].strip()

    def _closing_reasoning(
        self, before: list[Message], bare: Message, reasoning: str, tools: Tools, prompt: str
    ) -> str | None:
        """Where the prompt opens the reasoning, the answer has to go on with it and close it."""
        if field := self._reasoning_field:
            written, unanswered = self.template.written(
                before, bare | {field: THOUGHT}, tools, prompt
            )
            if not (unanswered or "").strip() and written.lstrip().startswith(THOUGHT):
                return written.replace(THOUGHT, reasoning)
        if not prompt.rstrip().endswith("<think>"):
            return None
        written = self.template.written(before, bare, tools, prompt)[0]
        close = "\n</think>\n\n" if prompt.endswith("\n") else "</think>"
        return reasoning.strip() + close * (not written.lstrip().startswith("</think>")) + written

    def _ended(self, written: str, has_calls: bool) -> tuple[str, str]:
        stop = self._call_stop if has_calls else self._stop
        if stop and written.endswith(stop + self._tail):
            end = len(written) - len(self._tail)
        elif stop and stop in written:
            end = written.rindex(stop) + len(stop)
        else:
            return (written if self._stop else written.removesuffix(self._tail)) + self._eos, ""
        return written[:end], written[end:]

    @staticmethod
    def _bare(message: Message, content: str) -> Message:
        return {key: message[key] for key in message if key != REASONING} | {"content": content}

    @cached_property
    def _reasoning_field(self) -> str | None:
        for field in (REASONING, "thinking", "reasoning", "thought"):
            for turn in (says(ANSWER), calling(1)):
                if field in self.template.source and THOUGHT in self.template.probe(
                    [QUESTION, turn | {field: THOUGHT}]
                ):
                    return field
        return None

    @cached_property
    def _call_texts(self) -> list[str]:
        """What the template writes for one call, and for two, as far as it takes them."""
        texts, tools = [], self.template.probe_tools
        with suppress(Unrenderable):
            prompt = self.prompt([QUESTION], tools)
            for number in (1, 2) if self.template.shows_calls else ():
                written, _ = self.template.written([QUESTION], calling(number), tools, prompt)
                texts.append(written.rstrip())
        return texts

    @cached_property
    def _call_stop(self) -> str | None:
        """A token of its own may end a turn of calls, but not one that ends each call."""
        texts = self._call_texts
        if not texts or (self._stop and self._stop in texts[0].rpartition(TOOL)[2]):
            return self._stop
        last = max(filter(texts[-1].endswith, self._added), key=len, default=None)
        return last if last and texts[-1].count(last) == 1 else None

    @cached_property
    def _history_lead(self) -> str | None:
        prompt, text = self.prompt([QUESTION]), self._history
        return text[len(prompt) :].partition(ANSWER)[0] if text.startswith(prompt) else None
