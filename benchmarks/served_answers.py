"""A run's prompts and greedy answers from `generate`, against those of its served exports.

python benchmarks/served_answers.py RUN prompts.txt [--by llama.cpp ollama vllm] [--quantize q8_0]

Each server is on the PATH, and for GGUF, LLAMA_CPP names llama.cpp's folder. A server builds the
prompt itself, from the exported template, and listens on this machine alone. llama.cpp shows its
prompt and the token ids, Ollama its prompt and how many tokens that has, and vLLM only answers.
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
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import runner
from runner.data.chat_format import ChatFormat
from runner.export.gguf import MODELFILE, WEIGHTS, export_gguf
from runner.model.loader import load_tokenizer
from runner.runs.folder import Run, open_run

MAX_NEW_TOKENS = 48
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
Chat = list[dict[str, str]]


@dataclass(frozen=True)
class Served:
    """Each list has an entry for each chat, and is None where a server does not show it."""

    answers: list[str]
    prompts: list[str] | None = None
    token_ids: list[list[int]] | None = None
    token_counts: list[int] | None = None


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


def completions(port: int, chats: list[Chat], **options: Any) -> list[str]:
    options["max_tokens"] = MAX_NEW_TOKENS
    replies = [ask(port, "/v1/chat/completions", options | {"messages": each}) for each in chats]
    return [reply["choices"][0]["message"]["content"].strip() for reply in replies]


def by_generate(run: Run, chats: list[Chat]) -> Served:
    replies = runner.generate(run, chats, max_new_tokens=MAX_NEW_TOKENS, any_answer=True)
    tokenizer = load_tokenizer(run.model_dir, run.recipe)
    prompts = list(map(ChatFormat(tokenizer).prompt, chats))
    ids = tokenizer(prompts, add_special_tokens=False).input_ids
    # A GGUF server leaves this BOS out of the text, and adds it as a token.
    if tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        prompts = [prompt.removeprefix(tokenizer.bos_token) for prompt in prompts]
    return Served([reply.text.strip() for reply in replies], prompts, ids, list(map(len, ids)))


def by_vllm(folder: Path, chats: list[Chat]) -> Served:
    port, own = free_port(), {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    # By default it rounds a float32 model to 16 bits.
    command = ["vllm", "serve", folder, "--host", "127.0.0.1", "--port", port, "--dtype", "float32"]
    with serving([*command, "--enforce-eager"], port, "/version", **own):
        return Served(completions(port, chats, temperature=0))


def by_llama_cpp(folder: Path, chats: list[Chat]) -> Served:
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
        prompts = [ask(port, "/apply-template", {"messages": each})["prompt"] for each in chats]
        requests = [{"content": prompt, "add_special": True} for prompt in prompts]
        ids = [ask(port, "/tokenize", request)["tokens"] for request in requests]
        return Served(completions(port, chats), prompts, ids)


def by_ollama(folder: Path, chats: list[Chat]) -> Served:
    port = free_port()
    asked = {"model": "run", "stream": False, "options": {"num_predict": MAX_NEW_TOKENS}}
    with tempfile.TemporaryDirectory() as home:
        own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": home, "OLLAMA_NO_CLOUD": "1"}
        with serving(["ollama", "serve"], port, "/api/version", **own):
            create = ["ollama", "create", "run", "-f", str(folder / MODELFILE)]
            subprocess.run(create, env=os.environ | own, check=True, capture_output=True)
            replies = [ask(port, "/api/chat", asked | {"messages": each}) for each in chats]
            asked["_debug_render_only"] = True
            rendered = [ask(port, "/api/chat", asked | {"messages": each}) for each in chats]
    return Served(
        answers=[reply["message"]["content"].strip() for reply in replies],
        prompts=[each["_debug_info"]["rendered_template"] for each in rendered],
        token_counts=[reply["prompt_eval_count"] for reply in replies],
    )


SERVERS = {"llama.cpp": by_llama_cpp, "ollama": by_ollama, "vllm": by_vllm}


def agree(name: str, ours: Served, theirs: Served) -> bool:
    """Prints how much of what the server shows is the same, and each difference."""
    same = True
    for field in fields(Served):
        if (served := getattr(theirs, field.name)) is None:
            continue
        pairs = zip(getattr(ours, field.name), served, strict=True)
        different = [(own, other) for own, other in pairs if own != other]
        what = field.name.replace("_", " ")
        print(f"{name}: the same {what} in {len(served) - len(different)} of {len(served)} chats.")
        for own, other in different:
            print(f"  {own!r}\n  {other!r}\n")
        same = same and not different
    return same


def chats_from(questions: list[str]) -> list[Chat]:
    """Builds chats, of which every fourth has a system prompt and every fifth an earlier turn."""
    chats = []
    for number, question in enumerate(questions, start=1):
        chat = []
        if number % 4 == 0:
            chat.append({"role": "system", "content": "Be brief."})
        if number % 5 == 0:
            chat += [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi!"}]
        chats.append([*chat, {"role": "user", "content": question}])
    return chats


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
    chats = chats_from(options.prompts.read_text(encoding="utf-8").splitlines())
    ours, failed = by_generate(run, chats), False
    for name in options.by:
        folder = run.model_dir if name == "vllm" else export_gguf(run, options.quantize)
        if not agree(name, ours, SERVERS[name](folder, chats)):
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
