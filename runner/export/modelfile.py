"""A Modelfile for Ollama, whose templates are Go's. It is built from probes of the run's own."""

import json

from runner.console import log
from runner.data.chat_format import ChatFormat
from runner.data.rendering import Unrenderable
from runner.errors import RunFailed

_SYSTEM, _ASKED, _SAID = "qzxsystemxzq", "qzxaskedxzq", "qzxsaidxzq"
_ROLES = {_SYSTEM: "system", _ASKED: "user", _SAID: "assistant"}


def _text(text: str) -> str:
    """As a Go string, so that nothing in it is run, or ends the Modelfile's quotes."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def _around(format: ChatFormat, *contents: str) -> list[str] | None:
    """The prompt's text before, between and after these turns, if it shows each once."""
    try:
        rest = format.prompt([{"role": _ROLES[each], "content": each} for each in contents])
    except Unrenderable:
        return None
    if any(rest.count(each) != contents.count(each) for each in contents):
        return None
    pieces = []
    for each in contents:
        before, _, rest = rest.partition(each)
        pieces.append(before)
    return [*pieces, rest]


def go_template(format: ChatFormat, bos: str) -> str:
    """For system, user and assistant turns. Ollama adds `bos` itself."""
    if not (single := _around(format, _ASKED)):
        raise RunFailed("The chat template does not show a question once, as a Modelfile must.")
    opening, to_answer = single
    _, to_earlier, to_next, _ = _around(format, _ASKED, _SAID, _ASKED) or ["", to_answer, "", ""]
    expected = [opening, to_earlier, to_next, to_earlier, to_next, to_answer]
    if _around(format, _ASKED, _SAID, _ASKED, _SAID, _ASKED) != expected:
        log.warning("The Modelfile's template is exact only for a conversation's first question.")
    start = _text(opening.removeprefix(bos))
    if system := _around(format, _SYSTEM, _ASKED):
        with_system = f"{_text(system[0].removeprefix(bos))}{{{{ .System }}}}{_text(system[1])}"
        start = f"{{{{ if .System }}}}{with_system}{{{{ else }}}}{start}{{{{ end }}}}"
    return (
        start + "{{ range $i, $turn := .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}'
        f"{_text(to_answer)}{{{{ else }}}}{_text(to_earlier)}{{{{ end }}}}"
        f'{{{{ else if eq .Role "assistant" }}}}{{{{ .Content }}}}{_text(to_next)}'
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
