"""`serve` through the official client: its answers, its speed against a peer, and its memory.

python benchmarks/serving.py RUN prompts.jsonl [--parts answers speed soak] [--peers ...]

`answers` compares 20 prompts with `generate`, streamed and not. `speed` gives requests a second for
1 and 32 clients, and for `transformers serve` on the run's export. No prompt is sent twice there.
`soak` sends 2,000 requests, with bad ones and dropped connections among them.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import psutil
from measuring import SET_BY_RUNNER

import runner
from runner.data.rows.prompts import read_prompt_rows
from runner.runs.folder import open_run

PEERS = {
    "default": [],
    "batching": ["--continuous-batching", "--cb-num-blocks=128", "--cb-max-batch-tokens=1024"],
}
PEERS["batching-bf16"] = [*PEERS["batching"], "--dtype=bfloat16"]
CLIENTS = 32


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    model: str

    def __post_init__(self) -> None:
        url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=3600)

    def ask(self, prompt: str, tokens: int, **options: object):
        return self.client.chat.completions.create(
            model=self.model,
            messages=[{"role": "user", "content": prompt}],
            **{"max_tokens": tokens, "temperature": 0} | options,
        )


@contextmanager
def started(model: str, *command: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = {key: value for key, value in os.environ.items() if key not in SET_BY_RUNNER}
    environment["HF_HUB_DISABLE_UPDATE_CHECK"] = "1"
    process = subprocess.Popen(
        [*command, "--host=127.0.0.1", f"--port={port}"], stdout=subprocess.DEVNULL, env=environment
    )
    try:
        server = Server(process, port, model)
        while process.poll() is None:
            with suppress(openai.APIConnectionError):
                server.ask("Hello", 4)
                break
            time.sleep(0.5)
        yield server
    finally:
        process.kill()
        process.wait()


def compare_answers(server: Server, run: Path, prompts: list[str], tokens: int) -> None:
    expected = [reply.content for reply in runner.generate(run, prompts, max_new_tokens=tokens)]

    def whole(prompt: str) -> str:
        return server.ask(prompt, tokens).choices[0].message.content

    def streamed(prompt: str) -> str:
        chunks = server.ask(prompt, tokens, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    for ask in (whole, streamed):
        with ThreadPoolExecutor(len(prompts)) as clients:
            same = sum(map(str.__eq__, clients.map(ask, prompts), expected))
        print(f"{ask.__name__}: {same} of {len(prompts)} answers are generate's", flush=True)


def rate(name: str, server: Server, prompts: list[str], tokens: int, clients: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda prompt: server.ask(prompt, tokens), prompts))
    seconds = time.perf_counter() - start
    written = sum(reply.usage.completion_tokens for reply in replies)
    print(
        f"{name}, {clients} at once: {len(prompts) / seconds:.2f} requests/s, "
        f"{written / seconds:.0f} tokens/s, {written / len(prompts):.1f} tokens an answer",
        flush=True,
    )
    return len(prompts) / seconds


def drop(server: Server, body: dict, rng: random.Random) -> str:
    """Sends a request, or a part of it, and hangs up."""
    content = json.dumps(body)
    head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: "
    request = f"{head}{len(content)}\r\n\r\n{content}".encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(request[: rng.choice([len(request), len(request), len(request) - 9])])
        time.sleep(rng.random())
    return "dropped"


def one_of_many(server: Server, prompts: list[str], seed: int) -> str:
    rng = random.Random(seed)
    prompt = rng.choice(prompts)
    kind = rng.choices(["whole", "stream", "schema", "bad", "drop"], [8, 6, 1, 3, 2])[0]
    tokens = rng.randint(1, 16)
    if kind == "drop":
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 4000}
        return drop(server, body | {"stream": rng.random() < 0.5}, rng)
    options: dict = {"temperature": rng.choice([0, 0.7]), "logprobs": rng.random() < 0.2}
    if kind == "schema":
        schema = {"type": "object", "properties": {f"key{seed}": {"type": "integer"}}}
        named = {"name": "answer", "schema": schema}
        options["response_format"] = {"type": "json_schema", "json_schema": named}
    if kind == "bad":
        prompt = rng.choice([prompt, "word " * 300_000, "word " * 500_000, ""])
        options |= {"temperature": -1} if 0 < len(prompt) < 10**6 else {}
    try:
        reply = server.ask(prompt, tokens, stream=kind == "stream", **options)
        if kind == "stream":
            assert list(reply)[-1].choices[0].finish_reason
    except openai.APIStatusError as error:
        return f"{kind} {error.status_code}"
    return f"{kind} 200"


def soak(server: Server, prompts: list[str], requests: int) -> None:
    before = server.ask(prompts[0], 16).choices[0].message.content
    outcomes = Counter[str]()
    with ThreadPoolExecutor(CLIENTS) as clients:
        asked = clients.map(lambda seed: one_of_many(server, prompts, seed), range(requests))
        for done, outcome in enumerate(asked, 1):
            outcomes[outcome] += 1
            if done % (requests // 10) == 0:
                megabytes = psutil.Process(server.process.pid).memory_info().rss / 2**20
                print(f"after {done:,} requests: {megabytes:,.0f} MB", flush=True)
    after = server.ask(prompts[0], 16).choices[0].message.content
    print(dict(sorted(outcomes.items())), f"the same answer afterwards: {after == before}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--parts", nargs="+", default=["answers", "speed", "soak"])
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--requests", type=int, default=96, help="for each figure of 32 clients")
    parser.add_argument("--soak-requests", type=int, default=2000)
    options = parser.parse_args()
    run, tokens = open_run(options.run), options.max_tokens
    prompts = [prompt.text for _, prompt in read_prompt_rows(options.prompts, {}) if prompt]
    random.Random(0).shuffle(prompts)
    to_compare, alone, together = prompts[:20], prompts[20:36], prompts[36:][: options.requests]

    with started(run.id, sys.executable, "-m", "runner", "serve", str(run.path)) as server:
        if "answers" in options.parts:
            compare_answers(server, run.path, to_compare, tokens)
        if "speed" in options.parts:
            single = rate("serve", server, alone, tokens, 1)
            ours = rate("serve", server, together, tokens, CLIENTS)
            print(f"{CLIENTS} clients get {ours / single:.1f} times the requests of one")
        if "soak" in options.parts:
            soak(server, prompts, options.soak_requests)
    for name in options.peers if "speed" in options.parts else []:
        export = str(run.model_dir)
        program = str(Path(sys.executable).with_name("transformers"))
        flags = ["--log-level=error", *PEERS[name]]
        with started(export, program, "serve", export, *flags) as server:
            theirs = rate(f"transformers serve, {name}", server, together, tokens, CLIENTS)
        print(f"serve answers {ours / theirs:.1f} times as many", flush=True)


if __name__ == "__main__":
    main()
