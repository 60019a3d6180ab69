"""A run's greedy answers from `generate`, against those of its exports in other programs.

python benchmarks/served_answers.py RUN prompts.txt [--by llama.cpp ollama vllm] [--quantize q8_0]

Each server is on the PATH, and for GGUF, LLAMA_CPP names llama.cpp's folder. A server builds the
prompt itself, from the exported template, and listens on this machine alone.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import runner
from runner.export.gguf import MODELFILE, WEIGHTS, export_gguf
from runner.runs.folder import open_run

MAX_NEW_TOKENS = 48
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
Chat = list[dict[str, str]]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def ask(port: int, path: str, body: Any = None) -> Any:
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    with _DIRECT.open(
        urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    ) as got:
        return json.load(got)


@contextmanager
def serving(command: list[object], port: int, path: str, **environment: str) -> Iterator[None]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | environment, **quiet) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask(port, path)
                    break
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def completions(port: int, chats: list[Chat]) -> list[str]:
    greedy = {"temperature": 0, "max_tokens": MAX_NEW_TOKENS}
    replies = [ask(port, "/v1/chat/completions", greedy | {"messages": each}) for each in chats]
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def by_vllm(folder: Path, chats: list[Chat]) -> list[str]:
    port, own = free_port(), {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    # By default it rounds a float32 model to 16 bits.
    command = ["vllm", "serve", folder, "--host", "127.0.0.1", "--port", port, "--dtype", "float32"]
    with serving([*command, "--enforce-eager"], port, "/version", **own):
        return completions(port, chats)


def by_llama_cpp(folder: Path, chats: list[Chat]) -> list[str]:
    port = free_port()
    # By default its cache rounds keys and values to 16 bits, which can tip a near tie.
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    command = [
        "llama-server",
        "-m",
        folder / WEIGHTS,
        "--port",
        port,
        "--jinja",
        "-c",
        2048,
        *exact,
    ]
    with serving(command, port, "/health"):
        return completions(port, chats)


def by_ollama(folder: Path, chats: list[Chat]) -> list[str]:
    port = free_port()
    asked = {"model": "run", "stream": False, "options": {"num_predict": MAX_NEW_TOKENS}}
    with tempfile.TemporaryDirectory() as home:
        own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": home, "OLLAMA_NO_CLOUD": "1"}
        with serving(["ollama", "serve"], port, "/api/version", **own):
            create = ["ollama", "create", "run", "-f", str(folder / MODELFILE)]
            subprocess.run(create, env=os.environ | own, check=True, capture_output=True)
            replies = [ask(port, "/api/chat", asked | {"messages": each}) for each in chats]
    return [reply["message"]["content"] for reply in replies]


SERVERS = {"llama.cpp": by_llama_cpp, "ollama": by_ollama, "vllm": by_vllm}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run")
    parser.add_argument("prompts", type=Path, help="one on each line")
    parser.add_argument("--quantize")
    parser.add_argument("--by", nargs="+", choices=SERVERS, default=["llama.cpp"])
    options = parser.parse_args()
    run = open_run(options.run)
    turns = [{"role": "user", "content": x} for x in options.prompts.read_text().splitlines()]
    # Every fourth has a system prompt, and every fifth an earlier exchange.
    system = [{"role": "system", "content": "Be brief."}]
    earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi!"}]
    chats = [[*system * (n % 4 == 3), *earlier * (n % 5 == 4), x] for n, x in enumerate(turns)]
    ours = runner.generate(run, chats, max_new_tokens=MAX_NEW_TOKENS, any_answer=True)
    failed = False
    for name in options.by:
        folder = run.model_dir if name == "vllm" else export_gguf(run, options.quantize)
        pairs = zip(ours, SERVERS[name](folder, chats), strict=True)
        different = [
            (own.text, theirs) for own, theirs in pairs if own.text.strip() != theirs.strip()
        ]
        print(f"{name}: {len(chats) - len(different)} of {len(chats)} answers are the same.")
        for own, theirs in different:
            print(f"  {own!r}\n  {theirs!r}\n")
        failed |= bool(different)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
