"""A Modelfile's Go template builds the same prompt as the run's chat template."""

import json
import re

import pytest

from runner.data.chat_format import ChatFormat
from runner.data.templates import choose_template
from runner.export.modelfile import TRIM_END, TRIM_START, modelfile

from support import families, tiny

_ACTION = r'\{\{ ("(?:[^"\\]|\\.)*"|.*?) \}\}'
SYSTEM_IN_LAST_QUESTION = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{{ '[LAST]' if loop.last else '[INST]' }}"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content ~ eos_token }}{% endif %}"
    "{% endfor %}"
)


def rendered(template, messages):
    """Runs a Go template on the messages, by translating its few kinds of action into Python."""
    system = "".join(each["content"] for each in messages if each["role"] == "system")
    python = {
        "if .System": "if system:",
        ".System": "out.append(system)",
        ".Content": "out.append(turn['content'])",
        "range $i, $turn := .Messages": "for i, turn in enumerate(messages):",
        'if eq .Role "user"': "if turn['role'] == 'user':",
        'else if eq .Role "assistant"': "elif turn['role'] == 'assistant':",
        "if eq (len (slice $.Messages $i)) 1": "if len(messages[i:]) == 1:",
        "if eq (len (slice $.Messages $i)) 2": "if len(messages[i:]) == 2:",
        "if le (len $.Messages) 2": "if len(messages) <= 2:",
        "if $.System": "if system:",
        "$.System": "out.append(system)",
        "$text := .System": "text = system",
        "$text := .Content": "text = turn['content']",
        "trim start": "text = text.lstrip()",
        "trim end": "text = text.rstrip()",
        "$text": "out.append(text)",
        "else": "else:",
        "end": "pass",
    }
    template = template.replace(TRIM_START, "{{ trim start }}").replace(TRIM_END, "{{ trim end }}")
    assert not re.sub(_ACTION, "", template)
    lines, depth = [], 0
    for action in re.findall(_ACTION, template):
        line = f"out.append({json.loads(action)!r})" if action[0] == '"' else python[action]
        if action.startswith(("else", "end")):
            depth -= 1
        lines.append(" " * depth + line)
        if line.endswith(":"):
            depth += 1
            lines.append(" " * depth + "pass")
    scope = {"out": [], "system": system, "messages": messages}
    exec("\n".join(lines), scope)
    return "".join(scope["out"])


@pytest.mark.parametrize(
    "name", ["alpaca", "chatml", '"""{{ .Response }} \\ {prompt}\n>{response}"']
)
def test_the_modelfile_builds_the_prompt_of_the_runs_template(name):
    tokenizer = tiny.tokenizer(adds_bos=True)
    tokenizer.chat_template = choose_template(tokenizer, name)[1]
    text = modelfile("model.gguf", ChatFormat(tokenizer), "<s>", ["</s>", 'a"b'])
    start, template, parameters = text.split('"""')
    assert start == "FROM ./model.gguf\nTEMPLATE "
    assert re.findall("stop (.*)", parameters) == ['"</s>"']
    roles = ["system", "user", "assistant", "user"]
    turns = [{"role": role, "content": f"text {n}"} for n, role in enumerate(roles)]
    for messages in (turns[1:2], turns[:2], turns[1:], turns):
        expected = tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        assert "<s>" + rendered(template, messages) == expected


@pytest.mark.parametrize("name", ["system_last", "llama3", "gemma3", "nemotron_3_nano", "qwen3"])
def test_the_modelfile_follows_templates_that_trim_or_move_text(name):
    file = families.TEMPLATES.get(name)
    format = ChatFormat(
        families.tokenizer_for(file.read_text() if file else SYSTEM_IN_LAST_QUESTION)
    )
    template = modelfile("model.gguf", format, "", ["</s>"]).split('"""')[1]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    turns = [{"role": role, "content": f" text {n}\n"} for n, role in enumerate(roles)]
    for messages in (turns[1:2], turns[:2], turns[1:4], turns[:4], turns[1:], turns):
        assert rendered(template, messages) == format.prompt(messages)
