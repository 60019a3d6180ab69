"""A Modelfile for Ollama, whose templates are Go's. It is built from probes of the run's own."""

import json
import re
from typing import NamedTuple

from runner.data.chat_format import ChatFormat
from runner.data.renderer import Unrenderable
from runner.errors import RunFailed
from runner.system.console import log

_SYSTEM, _ASKED, _SAID = "qzxsystemxzq", "qzxaskedxzq", "qzxsaidxzq"
_ROLES = {_SYSTEM: "system", _ASKED: "user", _SAID: "assistant"}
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
    """The template's own text around questions and answers. Any part may hold the system prompt."""

    before_only_question: str
    after_only_question: str
    before_first_question: str
    before_answer: str
    before_middle_question: str
    before_last_question: str
    after_last_question: str


def _text(text: str) -> str:
    """As a Go string, so that nothing in it is run, or ends the Modelfile's quotes."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _either(condition: str, then: str, otherwise: str) -> str:
    if then == otherwise:
        return then
    return f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _prompt(format: ChatFormat, contents: list[str]) -> str:
    """For turns that each hold the marker of their role. Empty if the template refuses them."""
    messages = [{"role": _ROLES[each.strip()], "content": each} for each in contents]
    try:
        return format.prompt(messages)
    except Unrenderable:
        return ""


def _around(format: ChatFormat, system: list[str], questions: int) -> list[str] | None:
    """The prompt's text before, between and after the questions and answers, if it shows all."""
    turns = [*[_ASKED, _SAID] * (questions - 1), _ASKED]
    prompt = _prompt(format, [*system, *turns])
    if re.findall(f"{_ASKED}|{_SAID}", prompt) != turns:
        return None
    return re.split(f"{_ASKED}|{_SAID}", prompt)


def _layout(format: ChatFormat, system: list[str]) -> _Layout | None:
    """None if the template does not take a question after these turns."""
    if not (single := _around(format, system, 1)):
        return None
    several = _around(format, system, 3) or [single[0], single[1], "", "", "", single[1]]
    first, answer, middle, _, last, end = several
    if _around(format, system, 4) != [first, answer, middle, answer, middle, answer, last, end]:
        log.warning(
            "The chat template lays out earlier turns in a way that a Modelfile cannot follow, so "
            "the Modelfile's is exact only for a conversation's first question."
        )
    return _Layout(single[0], single[1], first, answer, middle, last, end)


def _content(format: ChatFormat, marker: str, variable: str) -> str:
    """A turn's text, without the white space around it if the run's template trims that."""
    turns = [_SYSTEM, _ASKED] if marker == _SYSTEM else [_ASKED, _SAID, _ASKED]
    plain, loops = _prompt(format, turns), ""
    for padded, loop in ((f" {marker}", TRIM_START), (f"{marker} ", TRIM_END)):
        with_space = [each.replace(marker, padded) for each in turns]
        if marker in plain and _prompt(format, with_space) == plain:
            loops += loop
    if not loops:
        return f"{{{{ {variable} }}}}"
    return f"{{{{ $text := {variable} }}}}{loops}{{{{ $text }}}}"


def go_template(format: ChatFormat, bos: str) -> str:
    """For system, user and assistant turns. Ollama adds `bos` itself."""
    if not (plain := _layout(format, [])):
        raise RunFailed("The chat template does not show a question once, as a Modelfile must.")
    with_system = _layout(format, [_SYSTEM]) or plain

    def part(name: str, system: str = "$.System", without: str = "") -> str:
        texts = getattr(with_system, name).removeprefix(without).split(_SYSTEM)
        then = _content(format, _SYSTEM, system).join(map(_text, texts))
        return _either(system, then, _text(getattr(plain, name).removeprefix(without)))

    start = _either(
        _IS_FIRST_QUESTION,
        part("before_only_question", ".System", without=bos),
        part("before_first_question", ".System", without=bos),
    )
    end = _either(_IS_FIRST_QUESTION, part("after_only_question"), part("after_last_question"))
    after_question = _either(_IS_LAST_TURN, end, part("before_answer"))
    after_answer = _either(
        _IS_LAST_ANSWER, part("before_last_question"), part("before_middle_question")
    )
    question = _content(format, _ASKED, ".Content") + after_question
    answer = _content(format, _SAID, ".Content") + after_answer
    return (
        start + "{{ range $i, $turn := .Messages }}"
        f'{{{{ if eq .Role "user" }}}}{question}{{{{ else if eq .Role "assistant" }}}}{answer}'
        "{{ end }}{{ end }}"
    )


def modelfile(weights: str, format: ChatFormat | None, bos: str, stops: list[str]) -> str:
    """With the decoding settings of `generate`."""
    template = go_template(format, bos) if format else "{{ .Prompt }}"
    lines = [
        f"FROM ./{weights}",
        f'TEMPLATE """{template}"""',
        # A Modelfile has no way to quote these characters.
        *(f'PARAMETER stop "{token}"' for token in stops if not {'"', "\n", "\r"} & set(token)),
        *["PARAMETER temperature 0"] * bool(format),
        "PARAMETER repeat_penalty 1",
    ]
    return "\n".join(lines) + "\n"
