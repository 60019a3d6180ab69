"""Times the preparation of conversations against a commit, and as rows and turns grow.

    python benchmarks/chats.py chats.jsonl 30ad813

Each figure is `preview` with an empty cache, in a process that has imported the libraries.
"""

import argparse
import contextlib
import importlib.util
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import ROOT, code_at

MODEL = "model.source=HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN3 = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates/qwen3.jinja"
ROUNDS = 3


def time_each(cases: list[list[str]]) -> list[float]:
    """Runs with one commit's code on the path."""
    from runner.cli.main import main

    def seconds(settings: list[str]) -> float:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            if main(["preview", MODEL, "data.holdout=0", f"output_dir={folder}", *settings]):
                sys.exit(f"preview {' '.join(settings)} failed")
            return time.perf_counter() - start

    seconds(cases[0])
    return [statistics.median(seconds(case) for _ in range(ROUNDS)) for case in cases]


def time_with(code: Path, cases: list[list[str]], folder: Path) -> list[float]:
    command = [sys.executable, __file__, "--time", json.dumps(cases)]
    environment = os.environ | {"PYTHONPATH": str(code)}
    return json.loads(subprocess.check_output(command, env=environment, cwd=folder))


def long_chat(file: Path, turns: int) -> Path:
    call = {"function": {"name": "look", "arguments": {"at": "sky"}}}
    messages = [
        {"role": "user", "content": "Is it raining?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "no"},
        *(
            {"role": ("assistant", "user")[n % 2], "content": f"Turn {n}."}
            for n in range(turns - 3)
        ),
    ]
    file.write_text(json.dumps({"messages": messages}))
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path)
    parser.add_argument("commit")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, cases = Path(scratch), {}
        for times in (1, 4, 16):
            (file := folder / f"{times}.jsonl").write_bytes(options.chats.read_bytes() * times)
            cases[f"the file x {times}"] = [f"data.train={file}"]
        cases["the file x 4, Qwen3's template"] = [*cases["the file x 4"], f"data.template={QWEN3}"]
        compared = list(cases.values())
        for turns in (2000, 8000, 32000):
            file = long_chat(folder / f"{turns}.jsonl", turns)
            settings = [f"data.train={file}", "data.template=chatml", "data.max_length=1000000"]
            cases[f"one chat of {turns:,} turns with a call"] = settings
        old = code_at(options.commit, folder)
        before, now = time_with(old, compared, folder), time_with(ROOT, [*cases.values()], folder)
    print(f"| Rows | Seconds | Of {options.commit}'s |\n|---|---|---|")
    for index, (name, seconds) in enumerate(zip(cases, now, strict=True)):
        ratio = f"{seconds / before[index]:.2f}" if index < len(before) else ""
        print(f"| {name} | {seconds:.1f} | {ratio} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--time"]:
        print(json.dumps(time_each(json.loads(sys.argv[2]))))
    else:
        main()
