"""Builds a Modelfile for Ollama, translating the run's Jinja chat template into a Go template.

The translation renders sample conversations with marker strings, and copies the text around them.
"""

import json
import re
from typing import NamedTuple

from runner.data.chat_format import ChatFormat
from runner.data.renderer import Unrenderable
from runner.errors import RunFailed
from runner.system.console import log

_SYSTEM, _USER, _ASSISTANT = "qzxsystemxzq", "qzxaskedxzq", "qzxsaidxzq"
_ROLES = {_SYSTEM: "system", _USER: "user", _ASSISTANT: "assistant"}
_IS_FIRST_QUESTION = "le (len $.Messages) 2"  # A system turn counts as a message.
_IS_LAST_TURN = "eq (len (slice $.Messages $i)) 1"
_IS_LAST_ANSWER = "eq (len (slice $.Messages $i)) 2"
# Ollama's templates have no function that trims, so these loops take off one character at a time.
_WHITE_SPACE = r'" " "\n" "\r" "\t"'
TRIM_START = (
    "{{ range len $text }}{{ if eq (slice $text 0 1) " + _WHITE_SPACE + " }}"
    "{{ $text = slice $text 1 }}{{ else }}{{ break }}{{ end }}{{ end }}"
)
TRIM_END = (
    "{{ range len $text }}{{ $last := len (slice $text 1) }}"
    "{{ if eq (slice $text $last) " + _WHITE_SPACE + " }}"
    "{{ $text = slice $text 0 $last }}{{ else }}{{ break }}{{ end }}{{ end }}"
)


class _Layout(NamedTuple):
    """The fixed text that a chat template writes around user and assistant turns.

    Any of the parts may hold the marker that stands for the system prompt.
    """

    before_only_question: str
    after_only_question: str
    before_first_question: str
    before_answer: str
    before_middle_question: str
    before_last_question: str
    after_last_question: str


def _go_string(text: str) -> str:
    """Returns a Go template action that prints the text.

    The text is quoted, so that nothing in it is run or ends the Modelfile's own quotes.
    """
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _go_if(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _prompt(format: ChatFormat, contents: list[str]) -> str:
    """Renders a sample chat prompt, or returns "" if the chat template fails.

    Each of `contents` is a marker string that stands for a system, user or assistant message.
    """
    messages = [{"role": _ROLES[content.strip()], "content": content} for content in contents]
    try:
        return format.prompt(messages)
    except Unrenderable:
        return ""


def _text_around_turns(format: ChatFormat, system: list[str], questions: int) -> list[str] | None:
    """Returns a prompt's text before, between and after the turns of a sample conversation.

    Returns None unless the template shows each question and answer once, in order.
    """
    turns = [*[_USER, _ASSISTANT] * (questions - 1), _USER]
    prompt = _prompt(format, [*system, *turns])
    if re.findall(f"{_USER}|{_ASSISTANT}", prompt) != turns:
        return None
    return re.split(f"{_USER}|{_ASSISTANT}", prompt)


def _layout(format: ChatFormat, system: list[str]) -> _Layout | None:
    """Returns the chat template's fixed text around turns, or None if it shows no question.

    `system` holds the system prompt's marker, or is empty for a conversation without one.
    """
    single = _text_around_turns(format, system, 1)
    if not single:
        return None
    before_only, after_only = single
    several = _text_around_turns(format, system, 3)
    if not several:
        several = [before_only, after_only, "", "", "", after_only]
    first, answer, middle, _, last, end = several
    expected_for_four = [first, answer, middle, answer, middle, answer, last, end]
    if _text_around_turns(format, system, 4) != expected_for_four:
        log.warning(
            "The chat template lays out earlier turns in a way that a Modelfile cannot follow, so "
            "the Modelfile's is exact only for a conversation's first question."
        )
    return _Layout(before_only, after_only, first, answer, middle, last, end)


def _go_content(format: ChatFormat, marker: str, variable: str) -> str:
    """Returns Go template code that prints `variable`, which holds a chat message's content.

    `marker` stands for the message's role. The code trims white space wherever the run's chat
    template trims it for that role.
    """
    turns = [_SYSTEM, _USER] if marker == _SYSTEM else [_USER, _ASSISTANT, _USER]
    plain = _prompt(format, turns)
    loops = ""
    for padded, loop in ((f" {marker}", TRIM_START), (f"{marker} ", TRIM_END)):
        with_space = [turn.replace(marker, padded) for turn in turns]
        if marker in plain and _prompt(format, with_space) == plain:
            loops += loop
    if not loops:
        return f"{{{{ {variable} }}}}"
    return f"{{{{ $text := {variable} }}}}{loops}{{{{ $text }}}}"


def go_template(format: ChatFormat, bos: str) -> str:
    """Returns a Go template that builds the chat template's prompt, for chats without tools.

    The template leaves out the leading `bos`, because Ollama adds that token itself.
    """
    plain = _layout(format, [])
    if not plain:
        raise RunFailed("The chat template does not show a question once, as a Modelfile must.")
    with_system = _layout(format, [_SYSTEM]) or plain

    def part(name: str, system: str = "$.System", without: str = "") -> str:
        """Returns Go template code for the fixed text between turns that `_Layout` calls `name`.

        The code chooses between the text with a system prompt and the text without one.
        """
        texts = getattr(with_system, name).removeprefix(without).split(_SYSTEM)
        then = _go_content(format, _SYSTEM, system).join(map(_go_string, texts))
        return _go_if(system, then, _go_string(getattr(plain, name).removeprefix(without)))

    start = _go_if(
        _IS_FIRST_QUESTION,
        part("before_only_question", ".System", without=bos),
        part("before_first_question", ".System", without=bos),
    )
    end = _go_if(_IS_FIRST_QUESTION, part("after_only_question"), part("after_last_question"))
    after_question = _go_if(_IS_LAST_TURN, end, part("before_answer"))
    after_answer = _go_if(
        _IS_LAST_ANSWER, part("before_last_question"), part("before_middle_question")
    )
    question = _go_content(format, _USER, ".Content") + after_question
    answer = _go_content(format, _ASSISTANT, ".Content") + after_answer
    return (
        start + "{{ range $i, $turn := .Messages }}"
        f'{{{{ if eq .Role "user" }}}}{question}{{{{ else if eq .Role "assistant" }}}}{answer}'
        "{{ end }}{{ end }}"
    )


def modelfile(weights: str, format: ChatFormat | None, bos: str, stops: list[str]) -> str:
    """Returns a Modelfile's text, with the prompt format and `generate`'s decoding settings."""
    template = go_template(format, bos) if format else "{{ .Prompt }}"
    lines = [f"FROM ./{weights}", f'TEMPLATE """{template}"""']
    for token in stops:
        if not {'"', "\n", "\r"} & set(token):  # A Modelfile has no way to quote these characters.
            lines.append(f'PARAMETER stop "{token}"')
    if format:
        lines.append("PARAMETER temperature 0")
    lines.append("PARAMETER repeat_penalty 1")
    return "\n".join(lines) + "\n"
