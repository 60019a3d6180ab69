"""Renders a conversation as training texts in which each answer follows its inference prompt.

Consecutive answers share one text as long as each prompt extends the previous prompt and its
answer. If the chat template rewrites earlier turns, as by dropping reasoning, a new text starts.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from runner.data.chat_format import Answer, ChatFormat
from runner.data.images.tokens import ImageTokens
from runner.data.renderer import Unrenderable
from runner.data.rows.row import Message, Row

Span = tuple[int, int]
# Rendering every prompt of a long conversation in full would take quadratic time. So a prompt is
# rendered from a window: the turns before the first answer, and about this many recent turns. Each
# finished text is then checked against a rendering without the window.
_WINDOW = 16


@dataclass(slots=True)
class Rendered:
    """The training texts of one conversation, with counts of the content that they leave out."""

    texts: list[tuple[str, list[Span]]] = field(default_factory=list)
    """Each training text, with the character ranges of the answers in it."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How often each kind of content, such as reasoning, was left out of the texts."""
    too_long: int = 0
    """The number of answers that were skipped because an earlier prompt hit the length limit."""
    images: list[ImageTokens] = field(default_factory=list)
    """The conversation's images. A text that ends early has only the first of them."""
    image_spans: list[Span] = field(default_factory=list)
    """The character range of each image in the last text."""


class _WindowTooShort(Exception):
    """Raised when rendering only a conversation's first and recent turns changes the text."""


class _TrainingText:
    """Builds one training text from consecutive answers and the prompt text between them."""

    def __init__(self, turn: int, answer: Answer) -> None:
        self.pieces = [answer.prompt]
        self.spans: list[Span] = []
        self.length = len(answer.prompt)
        self.turn = turn
        self.answer = answer
        """The latest answer. It is not in `pieces` yet, as the next prompt may shorten it."""

    def extend(self, previous_answer: str, between: str, turn: int, answer: Answer) -> None:
        """Appends `previous_answer` and the prompt text `between`, and keeps `answer` for later."""
        self.spans.append((self.length, self.length + len(previous_answer)))
        self.pieces += [previous_answer, between]
        self.length += len(previous_answer) + len(between)
        self.turn = turn
        self.answer = answer

    def finished(self) -> tuple[str, list[Span]]:
        """Returns the training text, with its last answer, and each answer's character range."""
        last = (self.length, self.length + len(self.answer.text))
        return "".join([*self.pieces, self.answer.text, self.answer.tail]), [*self.spans, last]


class _ConversationRenderer:
    """Renders the answers of one conversation, from a sliding window of its turns."""

    def __init__(self, format: ChatFormat, row: Row, window: int) -> None:
        self._format = format
        self._tools = row.tools
        self._window = window
        self._messages = messages = row.messages or []
        self._for_template = list(map(format.for_template, messages))
        self._first_question = next(n for n, turn in enumerate(messages) if turn["role"] == "user")
        self._answers = [
            n for n in range(self._first_question, len(messages)) if self._has_role(n, "assistant")
        ]
        # The window skips the turns from `_gap_start` up to, but not including, `_gap_end`.
        self._gap_start = self._gap_end = self._answers[0]
        self._rendered = Rendered()

    def render(self, turns: list[int], fits: Callable[[str], bool]) -> Rendered:
        rendered = self._rendered
        text: _TrainingText | None = None
        previous_prompt = ""
        overflowing_turn = None  # The last turn of a prompt that has reached the length limit.
        for turn in turns:
            if overflowing_turn is not None and not self._may_shrink(overflowing_turn, turn):
                rendered.too_long += 1
                continue
            if text and turn - self._gap_end > self._window:
                previous_prompt = self._move_window(text.turn)
            answer = self._answer(turn)
            if not answer:
                continue
            self._require_shown(text.turn + 1 if text else 0, turn, answer.prompt)
            rendered.left_out.update(answer.left_out)
            continuation = None
            if text and overflowing_turn is None:
                continuation = self._continuation(text.answer, previous_prompt, answer.prompt)
            if text and continuation:
                text.extend(*continuation, turn, answer)
            else:
                if text:
                    self._finish(text)
                text = _TrainingText(turn, self._without_window(turn, answer))
                has_room = not rendered.texts or fits(text.answer.prompt)
                overflowing_turn = None if has_room else turn - 1
            previous_prompt = answer.prompt
        if not text:
            raise Unrenderable("it has no answer that follows a prompt")
        self._finish(text)
        return rendered

    def _has_role(self, turn: int, role: str) -> bool:
        return self._messages[turn]["role"] == role

    def _may_shrink(self, overflowing_turn: int, turn: int) -> bool:
        """Returns whether the prompt for `turn` may be shorter than a previous, overlong prompt.

        The overlong prompt ended at `overflowing_turn`. A prompt shrinks only at a user's turn
        after tool calls, where a template may drop reasoning.
        """
        return self._has_role(overflowing_turn, "tool") and self._has_role(turn - 1, "user")

    def _window_before(self, turn: int) -> list[Message]:
        messages = self._for_template
        return messages[: min(turn, self._gap_start)] + messages[self._gap_end : turn]

    def _move_window(self, turn: int) -> str:
        """Advances the window of turns that are rendered, and returns the new prompt for `turn`.

        The window then has the turns before the first answer, and those from the answer before
        `turn` onwards.
        """
        self._gap_end = self._answers[max(bisect_left(self._answers, turn) - 1, 0)]
        return self._answer_in_window(turn).prompt

    def _answer_in_window(self, turn: int) -> Answer:
        return self._format.answer(self._window_before(turn), self._messages[turn], self._tools)

    def _answer(self, turn: int) -> Answer | None:
        """Renders the answer at `turn`, or returns None for a greeting that can have no prompt.

        A greeting is an assistant's turn before the first question.
        """
        try:
            if turn > 0:
                return self._answer_in_window(turn)
        except Unrenderable:
            if turn > self._first_question:
                raise
        self._rendered.left_out["greetings"] += 1
        return None

    def _without_window(self, turn: int, in_window: Answer) -> Answer:
        """Renders the answer at `turn` after all the turns before it, not just the recent ones."""
        if self._gap_end == self._gap_start:
            return in_window
        return self._format.answer(self._for_template[:turn], self._messages[turn], self._tools)

    def _continuation(
        self, previous: Answer, previous_prompt: str, prompt: str
    ) -> tuple[str, str] | None:
        """Splits what `prompt` adds to the previous prompt into the previous answer and the rest.

        Returns None if `prompt` does not start with the previous prompt and its answer.
        """
        if not prompt.startswith(previous_prompt):
            return None
        added = prompt[len(previous_prompt) :]
        if added.startswith(previous.text):
            return previous.text, added[len(previous.text) :]
        shorter = self._format.in_history(previous.text)
        if added.startswith(shorter):
            return shorter, added[len(shorter) :]
        return None

    def _finish(self, text: _TrainingText) -> None:
        """Stores a finished training text, after checking it against a rendering of all its turns.

        Raises `_WindowTooShort` if skipping old turns to save time has changed the text.
        """
        if text.spans and self._gap_end != self._gap_start:
            whole = self._without_window(text.turn, text.answer)
            if (whole.prompt, whole.text) != ("".join(text.pieces), text.answer.text):
                raise _WindowTooShort
        self._rendered.texts.append(text.finished())

    def _require_shown(self, start: int, turn: int, prompt: str) -> None:
        """Raises `Unrenderable` if the rendered `prompt` lacks any of `messages[start:turn]`."""
        position = 0
        escaped_roles: set[str] = set()  # The template shows these roles, but alters their text.
        for index in range(start, turn):
            message = self._messages[index]
            role, content = message["role"], message["content"].strip()
            if calls := message.get("tool_calls"):
                self._format.require_calls_shown(calls, prompt)
            if role == "assistant" or role in escaped_roles:
                continue
            found_at = prompt.find(content, position)
            if found_at >= 0:
                position = found_at
            elif content not in prompt:
                before = self._window_before(turn)
                index_in_window = len(before) - (turn - index)
                self._format.template.require_shown(before, index_in_window, self._tools)
                if role != "system":
                    escaped_roles.add(role)


def render_chat(
    format: ChatFormat, row: Row, turns: list[int], fits: Callable[[str], bool]
) -> Rendered:
    """Renders a conversation as texts that train the answers at the indices in `turns`.

    `fits` tells whether a prompt leaves room for an answer within the length limit.
    """
    try:
        return _ConversationRenderer(format, row, _WINDOW).render(turns, fits)
    except _WindowTooShort:
        return _ConversationRenderer(format, row, len(row.messages or [])).render(turns, fits)
