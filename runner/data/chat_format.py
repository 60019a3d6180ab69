"""Works out the prompt that a chat template puts before an answer, and the answer's own text.

No code here is specific to a model family. A template's behaviour is found out by rendering short
conversations that hold marker strings.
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
    CHATML_HINT,
    QUESTION,
    THOUGHT,
    TOOL,
    Template,
    Unrenderable,
    assistant_turn,
    tool_call_turn,
)
from runner.data.rows.row import REASONING, Message, Tools
from runner.errors import UserError, prefix_errors

_THINK_BLOCK = re.compile(r"\s*(?P<open_tag><think>)?(?P<reasoning>.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Answer:
    """One assistant's turn as the chat template renders it, with the prompt that precedes it."""

    prompt: str
    text: str
    """The text that the model is to write after the prompt, including the stop token."""
    tail: str
    """The text that the template writes after the stop token, such as a line break."""
    left_out: tuple[str, ...] = ()
    """The kinds of content in the turn that the template does not show, such as `reasoning`."""


def _with_think_block(reasoning: str, content: str) -> str:
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"


def _without_reasoning(message: Message, content: str) -> Message:
    return {key: message[key] for key in message if key != REASONING} | {"content": content}


def _shows_reasoning(text: str, reasoning: str, content: str) -> bool:
    """Returns whether the rendered `text` holds `reasoning` more often than `content` does."""
    reasoning = reasoning.strip()
    return bool(reasoning) and text.count(reasoning) > content.count(reasoning)


class ChatFormat:
    """Renders the messages of rows as prompts and answers with a tokenizer's chat template.

    `reasoning` is the value of `data.reasoning`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast, reasoning: str = "auto") -> None:
        self.template = Template(tokenizer)
        self._eos: str = tokenizer.eos_token
        self._added_tokens = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self._reasoning_mode = reasoning
        self._knows_think = "</think>" in self.template.source or "</think>" in self._added_tokens
        with prefix_errors("data.template", Unrenderable):
            prompt = self.prompt([QUESTION])
            turn, _ = self.template.render_turn([QUESTION], assistant_turn(ANSWER), None, prompt)
        if ANSWER not in turn:
            raise UserError("data.template: it does not show the assistant's content.")
        before_content, _, after_content = turn.rpartition(ANSWER)
        self.lead = before_content
        """The text that the template writes between the prompt and an answer's content."""
        self._opens_reasoning = prompt.rstrip().endswith("<think>")
        self._history_probe = self.template.probe([QUESTION, assistant_turn(ANSWER), QUESTION])
        self._stop = self._find_stop_token(after_content)
        if self._stop:
            self._tail = after_content.partition(self._stop)[2]
        else:
            self._tail = after_content[len(after_content.rstrip()) :]

    def _find_stop_token(self, after_content: str) -> str | None:
        """Returns the stop token in `after_content`, the chat template's text after an answer.

        Only the tokenizer's added tokens count. The result is None if the text has none of them.
        """
        candidates = [token for token in self._added_tokens if token in after_content]
        # A tag such as `</answer>` may come before an EOS that really ends every turn.
        through_eos = ANSWER + "".join(after_content.partition(self._eos)[:2])
        if self._eos in candidates and through_eos in self._history_probe:
            return self._eos
        return min(
            candidates, key=lambda token: (after_content.index(token), -len(token)), default=None
        )

    @property
    def stop_tokens(self) -> list[str]:
        """The template's tokens that end an answer and a tool call.

        If the template has no such token, EOS is appended to answers, but is not listed here.
        """
        return [token for token in (self._stop, self._call_stop) if token]

    def prompt(self, messages: list[Message], tools: Tools = None) -> str:
        """Returns the prompt that asks for the assistant's next turn after these messages."""
        messages = list(map(self.for_template, messages))
        return self.template.render(messages, tools, add_generation_prompt=True)

    def split_reasoning(self, message: Message) -> tuple[str, str]:
        """Returns a turn's reasoning, from its own field or `<think>` tags, and its content."""
        content, reasoning = message["content"], message.get(REASONING, "")
        block = _THINK_BLOCK.match(content) if "</think>" in content else None
        # If the prompt itself ends with `<think>`, the data often lacks that tag.
        may_lack_open_tag = self._opens_reasoning and not reasoning
        if not block or not (block["open_tag"] or may_lack_open_tag):
            return reasoning, content
        parts = dict.fromkeys([reasoning.strip(), block["reasoning"].strip()])
        return "\n\n".join(filter(None, parts)), content[block.end() :]

    def for_template(self, message: Message) -> Message:
        """Returns the message with its reasoning moved to where this template looks for it."""
        if message["role"] != "assistant":
            return message
        reasoning, content = self.split_reasoning(message)
        if not reasoning and content is message["content"]:
            return message
        bare = _without_reasoning(message, content)
        if self._reasoning_mode == "drop":
            return bare
        if self._reasoning_field:
            return bare | {self._reasoning_field: reasoning} if reasoning else bare
        if REASONING not in message:
            return message
        if self._knows_think or self._reasoning_mode == "inline":
            return bare | {"content": _with_think_block(reasoning, content)}
        return bare

    def answer(self, before: list[Message], message: Message, tools: Tools) -> Answer:
        """Renders an assistant's `message` as the answer to the messages `before` it.

        The caller must have passed each earlier message through `for_template`.
        """
        prompt = self.template.render(before, tools, add_generation_prompt=True)
        reasoning, content = self.split_reasoning(message)
        if self._reasoning_mode == "drop":
            reasoning = ""
        for form in self._forms_to_try(message, reasoning, content, prompt):
            turn, unmatched = self.template.render_turn(before, form, tools, prompt)
            if not unmatched.strip() and _shows_reasoning(turn, reasoning, content):
                break
        if unmatched.strip():
            turn = self._after_open_reasoning(before, form, reasoning, tools, prompt) or turn
        calls = message.get("tool_calls")
        if calls:
            self.require_calls_shown(calls, turn)
        text, tail = self._split_after_stop(turn, has_calls=bool(calls))
        shows_reasoning = _shows_reasoning(text, reasoning, content)
        if not (calls or content.strip() or shows_reasoning):
            raise Unrenderable("an answer holds nothing but reasoning, which is not trained")
        left_out = ["reasoning"] if reasoning and not shows_reasoning else []
        if not all(piece.strip() in text for piece in re.split("</?think>", content)):
            if calls:
                left_out.append("text_beside_calls")
            elif "</think>" in content:
                raise Unrenderable("the chat template cuts an answer at the `</think>` in its text")
            else:
                self.template.require_shown([*before, form], len(before), tools)
        return Answer(prompt, text, tail, tuple(left_out))

    def require_calls_shown(self, calls: list[dict[str, Any]], text: str) -> None:
        """Raises `Unrenderable` if the template has left any of these tool calls out of `text`."""
        if not self.template.shows_calls or calls[0]["function"]["name"] not in text:
            raise Unrenderable(f"the chat template does not show tool calls{CHATML_HINT}")
        if len(calls) > 1:
            one_call, two_calls = [*self._call_probes, "", ""][:2]
            if two_calls.count(TOOL) == one_call.count(TOOL):
                raise Unrenderable(f"the chat template shows only one call of a turn{CHATML_HINT}")

    def in_history(self, answer: str) -> str:
        """Returns an answer's text as the template writes it once further turns follow.

        Some templates give only the last answer a prefix, such as an empty think block.
        """
        if self._lead_in_history is None or not answer.startswith(self.lead):
            return answer
        return self._lead_in_history + answer.removeprefix(self.lead)

    def may_hold_call(self, written: str) -> bool:
        """Returns whether generated text has what this template writes before a tool's name."""
        return any(probe.partition(TOOL)[0][-6:] in written for probe in self._call_probes)

    @cached_property
    def call_openings(self) -> list[str]:
        """The first characters with which this template starts a turn's tool calls."""
        openings = (probe.partition(TOOL)[0].removeprefix(self.lead) for probe in self._call_probes)
        return [opening.strip()[:6] for opening in openings]

    @cached_property
    def reasoning_tags(self) -> tuple[str, str]:
        """The strings that open and close reasoning in this template, without white space."""
        field = self._reasoning_field or REASONING
        with_reasoning = self.template.probe([QUESTION, assistant_turn(ANSWER, **{field: THOUGHT})])
        if THOUGHT not in with_reasoning or "<think>" in with_reasoning:
            return "<think>", "</think>"
        before, _, after = with_reasoning.partition(THOUGHT)
        prompt = self.template.probe([QUESTION], add_generation_prompt=True)
        plain = self.template.probe([QUESTION, assistant_turn(ANSWER)])
        header = os.path.commonprefix([prompt, plain, before])
        return before[len(header) :].strip(), after.partition(ANSWER)[0].strip()

    def _forms_to_try(
        self, message: Message, reasoning: str, content: str, prompt: str
    ) -> list[Message]:
        """Returns variants of an assistant's message to try on the chat template, best first.

        They differ in where the reasoning is: in its own field, in `<think>` tags, or left out.
        """
        bare = _without_reasoning(message, content)
        if prompt.rstrip().endswith("</think>"):  # The prompt leaves no room for reasoning.
            return [bare]
        forms = [self.for_template(message)]
        if reasoning:
            if self._reasoning_mode == "inline":
                forms.append(bare | {"content": _with_think_block(reasoning, content)})
            forms.append(bare)
        return forms

    def _after_open_reasoning(
        self, before: list[Message], bare: Message, reasoning: str, tools: Tools, prompt: str
    ) -> str | None:
        """Returns an answer's text for a prompt that opens a reasoning block, as with `<think>`.

        The text has the reasoning, the block's closing tag and the content. Returns None if the
        prompt does not open any reasoning.
        """
        if field := self._reasoning_field:
            marked = bare | {field: THOUGHT}
            turn, unmatched = self.template.render_turn(before, marked, tools, prompt)
            if not unmatched.strip() and turn.lstrip().startswith(THOUGHT):
                return turn.replace(THOUGHT, reasoning)
        if not prompt.rstrip().endswith("<think>"):
            return None
        turn, _ = self.template.render_turn(before, bare, tools, prompt)
        if turn.lstrip().startswith("</think>"):
            return reasoning.strip() + turn
        closing_tag = "\n</think>\n\n" if prompt.endswith("\n") else "</think>"
        return reasoning.strip() + closing_tag + turn

    def _split_after_stop(self, turn: str, has_calls: bool) -> tuple[str, str]:
        """Splits a turn's text after its stop token. A turn without one gets EOS appended."""
        stop = self._call_stop if has_calls else self._stop
        if stop and turn.endswith(stop + self._tail):
            end = len(turn) - len(self._tail)
        elif stop and stop in turn:
            end = turn.rindex(stop) + len(stop)
        else:
            text = turn if self._stop else turn.removesuffix(self._tail)
            return text + self._eos, ""
        return turn[:end], turn[end:]

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The key of a message from which the template reads reasoning, if there is one."""
        for field in (REASONING, "thinking", "reasoning", "thought"):
            if field not in self.template.source:
                continue
            for turn in (assistant_turn(ANSWER), tool_call_turn(1)):
                if THOUGHT in self.template.probe([QUESTION, turn | {field: THOUGHT}]):
                    return field
        return None

    @cached_property
    def _call_probes(self) -> list[str]:
        """The template's texts for a turn with one tool call and with two, if it accepts them."""
        if not self.template.shows_calls:
            return []
        texts = []
        tools = self.template.probe_tools
        with suppress(Unrenderable):
            prompt = self.prompt([QUESTION], tools)
            for calls in (1, 2):
                text, _ = self.template.render_turn(
                    [QUESTION], tool_call_turn(calls), tools, prompt
                )
                texts.append(text.rstrip())
        return texts

    @cached_property
    def _call_stop(self) -> str | None:
        """The stop token of a turn of tool calls, which may differ from that of an answer.

        A token that follows every single call does not count, as more calls may come after it.
        """
        probes = self._call_probes
        if not probes or (self._stop and self._stop in probes[0].rpartition(TOOL)[2]):
            return self._stop
        last = max(filter(probes[-1].endswith, self._added_tokens), key=len, default=None)
        return last if last and probes[-1].count(last) == 1 else None

    @cached_property
    def _lead_in_history(self) -> str | None:
        """The text that the chat template writes before the content of a non-final answer.

        It starts where the generation prompt ends, and is None if a longer conversation does not
        start with that prompt.
        """
        prompt = self.prompt([QUESTION])
        if not self._history_probe.startswith(prompt):
            return None
        return self._history_probe[len(prompt) :].partition(ANSWER)[0]
