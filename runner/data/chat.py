"""A conversation as texts to train on, in which each answer follows the prompt it is served with.

Answers share a text for as long as each prompt goes on from the answer before it. Where the
template rewrites earlier turns, it does not, and a new text starts.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from runner.data.chat_format import Answer, ChatFormat
from runner.data.renderer import Unrenderable
from runner.data.rows.row import Message, Row

Span = tuple[int, int]
# Rendering every prompt of a long conversation would take the square of its length. So only the
# opening and the latest turns are rendered, and each finished text is checked against the whole.
_WINDOW = 16


@dataclass(slots=True)
class Rendered:
    texts: list[tuple[str, list[Span]]] = field(default_factory=list)
    """Each with the characters of its answers."""
    left_out: Counter[str] = field(default_factory=Counter)
    too_long: int = 0
    """Answers that were not rendered, as an earlier prompt already filled a row."""


class _FarReaching(Exception):
    """The template's text for a turn depends on turns that the window leaves out."""


class _Text:
    def __init__(self, turn: int, answer: Answer) -> None:
        self.pieces, self.spans, self.length = [answer.prompt], list[Span](), len(answer.prompt)
        self.turn, self.answer = turn, answer
        """The last answer so far. Its form is settled only by the prompt that follows it."""

    def go_on(self, written: str, between: str, turn: int, answer: Answer) -> None:
        self.spans.append((self.length, self.length + len(written)))
        self.pieces += [written, between]
        self.length += len(written) + len(between)
        self.turn, self.answer = turn, answer

    def closed(self) -> tuple[str, list[Span]]:
        last = (self.length, self.length + len(self.answer.text))
        return "".join([*self.pieces, self.answer.text, self.answer.tail]), [*self.spans, last]


class _Conversation:
    def __init__(self, format: ChatFormat, row: Row, window: int) -> None:
        self._format, self._tools, self._window = format, row.tools, window
        self._messages = messages = row.messages or []
        self._spelt = list(map(format.spell, messages))
        self._question = next(n for n, message in enumerate(messages) if message["role"] == "user")
        self._answers = [
            n for n in range(self._question, len(messages)) if self._is(n, "assistant")
        ]
        self._opening = self._resume = self._answers[0]
        """The turns between these two lie outside the window."""
        self._rendered = Rendered()

    def render(self, turns: list[int], fits: Callable[[str], bool]) -> Rendered:
        rendered, text, seen, full_since = self._rendered, None, "", None
        for turn in turns:
            # Prompts shrink only at a question, where a template may drop earlier reasoning.
            if full_since is not None and not (
                self._is(full_since, "tool") and self._is(turn - 1, "user")
            ):
                rendered.too_long += 1
                continue
            if text and turn - self._resume > self._window:
                seen = self._move_window(text.turn)
            if not (answer := self._answer(turn)):
                continue
            self._require_shown(text.turn + 1 if text else 0, turn, answer.prompt)
            rendered.left_out.update(answer.left_out)
            if text and full_since is None and (joint := self._joint(text.answer, seen, answer)):
                text.go_on(*joint, turn, answer)
            else:
                if text:
                    self._close(text)
                text = _Text(turn, self._in_whole(turn, answer))
                full_since = None if not rendered.texts or fits(text.answer.prompt) else turn - 1
            seen = answer.prompt
        if not text:
            raise Unrenderable("it has no answer that follows a prompt")
        self._close(text)
        return rendered

    def _is(self, turn: int, role: str) -> bool:
        return self._messages[turn]["role"] == role

    def _before(self, turn: int) -> list[Message]:
        return self._spelt[: min(turn, self._opening)] + self._spelt[self._resume : turn]

    def _move_window(self, turn: int) -> str:
        """Up to the answer before `turn`. Returns that turn's prompt in the new window."""
        self._resume = self._answers[max(bisect_left(self._answers, turn) - 1, 0)]
        return self._format.answer(self._before(turn), self._messages[turn], self._tools).prompt

    def _answer(self, turn: int) -> Answer | None:
        """None for a greeting before any question, if no prompt can be made for it."""
        try:
            if turn:
                return self._format.answer(self._before(turn), self._messages[turn], self._tools)
        except Unrenderable:
            if turn > self._question:
                raise
        self._rendered.left_out["greetings"] += 1
        return None

    def _in_whole(self, turn: int, in_window: Answer) -> Answer:
        if self._resume == self._opening:
            return in_window
        return self._format.answer(self._spelt[:turn], self._messages[turn], self._tools)

    def _joint(self, last: Answer, last_prompt: str, answer: Answer) -> tuple[str, str] | None:
        """The last answer and what follows it, if the new prompt goes on from them."""
        if answer.prompt.startswith(last_prompt):
            rest = answer.prompt[len(last_prompt) :]
            if rest.startswith(last.text):
                return last.text, rest[len(last.text) :]
            if rest.startswith(shorter := self._format.in_history(last.text)):
                return shorter, rest[len(shorter) :]
        return None

    def _close(self, text: _Text) -> None:
        if text.spans and self._resume != self._opening:
            whole = self._in_whole(text.turn, text.answer)
            if (whole.prompt, whole.text) != ("".join(text.pieces), text.answer.text):
                raise _FarReaching
        self._rendered.texts.append(text.closed())

    def _require_shown(self, start: int, turn: int, prompt: str) -> None:
        """Of the turns that are new in this prompt."""
        place, escaped = 0, set[str]()
        for index in range(start, turn):
            role, content = self._messages[index]["role"], self._messages[index]["content"].strip()
            if calls := self._messages[index].get("tool_calls"):
                self._format.require_calls_shown(calls, prompt)
            if role == "assistant" or role in escaped:
                continue
            if (found := prompt.find(content, place)) >= 0:
                place = found
            elif content not in prompt:
                before = self._before(turn)
                self._format.template.require_shown(
                    before, len(before) - (turn - index), self._tools
                )
                escaped |= {role} - {"system"}


def render_chat(
    format: ChatFormat, row: Row, turns: list[int], fits: Callable[[str], bool]
) -> Rendered:
    """`turns` are the answers to train. `fits` tells whether a prompt leaves room for one."""
    try:
        return _Conversation(format, row, _WINDOW).render(turns, fits)
    except _FarReaching:
        return _Conversation(format, row, len(row.messages or [])).render(turns, fits)
