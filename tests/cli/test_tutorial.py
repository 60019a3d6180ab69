"""The commands in the tutorial run, in the order in which it gives them."""

import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from runner.runs.folder import list_runs

from support import tiny
from support.paths import ROOT


@pytest.mark.slow
def test_the_tutorials_commands_run(cli, models, monkeypatch):
    monkeypatch.delenv("LLAMA_CPP", raising=False)
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    rows = "".join(f"{row['prompt']},{row['completion']}\n" for row in tiny.CONVERSATIONS)
    for name in ("faq.csv", "new_questions.csv"):
        Path(name).write_text(f"question,answer\n{rows}")
    Path("pairs.csv").write_text("prompt,chosen,rejected\n" + rows.replace("\n", ",no\n"))
    lines = re.findall(r"^python -m runner (.*)", tutorial, re.MULTILINE)
    commands = [shlex.split(line, comments=True) for line in lines]
    assert {"init", "check", "preview", "recipe=faq", "eval", "generate"} <= {
        command[0] for command in commands
    }
    suggested = []
    for command in commands:
        if command[0] == "init":
            command += ["tracker=none", "train.max_steps=8"]
            if "model.source=RUN" not in command:
                command.append(f"model.source={models('llama')}")
        if command[0] == "clean":
            command.append("--yes")
        merged = [run.id for run in list_runs(Path("outputs")) if run.model_dir.exists()]
        answer = cli(*(word.replace("RUN", merged[0]) if merged else word for word in command))
        assert answer.status == 0 or "git clone" in answer.err, answer.err
        suggested += re.findall(r"^(?:Next:)? +python -m runner (.*)", answer.err, re.MULTILINE)
        if "sweep=auto" in command:
            folder = re.search(r"^model +(.*)", answer.out, re.MULTILINE)[1]
    # What the product says to type next is what the tutorial goes on to.
    assert {line.split()[0] for line in suggested} == {
        "check",
        "preview",
        "recipe=faq",
        "eval",
        "generate",
    }
    for line in suggested[-2:]:
        assert cli(*shlex.split(line)).status == 0
    assert cli("merge", Path(folder).parent).status == 0
    assert AutoModelForCausalLM.from_pretrained(folder).config.model_type == "llama"
