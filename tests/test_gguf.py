"""`export --to gguf` without llama.cpp. `benchmarks/served_answers.py` has the rest."""

import json
import re
from pathlib import Path

import pytest
import tiny

from runner.data.chat_format import ChatFormat
from runner.data.templates import choose_template
from runner.export.modelfile import modelfile

_ACTION = r'\{\{ ("(?:[^"\\]|\\.)*"|.*?) \}\}'


def rendered(template, messages):
    """What Go makes of the few actions that the template has."""
    system = "".join(each["content"] for each in messages if each["role"] == "system")
    python = {
        "if .System": "if system:",
        ".System": "out.append(system)",
        ".Content": "out.append(turn['content'])",
        "range $i, $turn := .Messages": "for i, turn in enumerate(messages):",
        'if eq .Role "user"': "if turn['role'] == 'user':",
        'else if eq .Role "assistant"': "elif turn['role'] == 'assistant':",
        "if eq (len (slice $.Messages $i)) 1": "if len(messages[i:]) == 1:",
        "else": "else:",
        "end": "pass",
    }
    assert not re.sub(_ACTION, "", template)
    lines, depth = [], 0
    for action in re.findall(_ACTION, template):
        line = f"out.append({json.loads(action)!r})" if action[0] == '"' else python[action]
        depth -= action.startswith(("else", "end"))
        lines += [" " * depth + line, *[" " * (depth + 1) + "pass"] * line.endswith(":")]
        depth += line.endswith(":")
    exec("\n".join(lines), scope := {"out": [], "system": system, "messages": messages})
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


def test_a_missing_or_failing_converter_is_explained(train, cli, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    monkeypatch.setenv("PATH", "")
    run = train("merge=false")
    for more in ([], ["--llama-cpp=."]):
        answer = cli("export", run.id, "--to", "gguf", *more)
        assert (answer.status, "git clone" in answer.err) == (2, True)
    Path("convert_hf_to_gguf.py").write_text(
        "raise ValueError('BPE pre-tokenizer was not recognized')"
    )
    assert "llama-quantize" in cli("export", run.id, "--llama-cpp=.", "--quantize=Q4_K_M").err
    assert not run.model_dir.exists()
    answer = cli("export", run.id, "--llama-cpp=.")
    assert (answer.status, "fixed list of tokenizers" in answer.err) == (1, True)
    assert not [
        each for each in run.path.iterdir() if "gguf" in each.name or "unfinished" in each.name
    ]
