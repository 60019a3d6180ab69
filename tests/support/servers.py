"""The runner's own server on loopback, and a small endpoint that misbehaves on demand."""

import json
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai

from runner import api


def client_of(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)


@contextmanager
def serve_command(*arguments):
    """Yields the process and the base URL of `python -m runner serve`."""
    command = [sys.executable, "-m", "runner", "serve", *map(str, arguments), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            (url,) = (word for word in process.stdout.readline().split() if "://" in word)
            yield process, url
        finally:
            process.kill()


@contextmanager
def serving(model, *overrides, **options):
    """Yields the base URL of a server in a thread of this process."""
    started = queue.SimpleQueue()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(api.serve, model, overrides, port=0, on_ready=started.put, **options)
        call.add_done_callback(lambda _: started.put(None))
        server = started.get() or call.result()
        try:
            yield server.url
        finally:
            server.stop()
    call.result()


@dataclass
class Raw:
    """A response of the small endpoint that is no ordinary answer."""

    status: int = 200
    body: object = None
    headers: tuple = ()


def error(status, message="No.", code=None, **headers):
    named = tuple((name.replace("_", "-"), value) for name, value in headers.items())
    return Raw(status, {"error": {"message": message, "code": code}}, named)


def response(content, finish_reason="stop", **choice):
    message = {"role": "assistant", "content": content}
    return Raw(200, {"choices": [{"message": message, "finish_reason": finish_reason, **choice}]})


class SmallEndpoint(ThreadingHTTPServer):
    """Answers each chat request with `reply(body, attempt)`, which is a text or a `Raw`."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, reply):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply = reply
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.listed = None
        self.bodies, self.headers, self.times = [], [], []
        self.lock = threading.Lock()

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for body in self.bodies]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *words):
        pass

    def _send(self, raw):
        content = raw.body if isinstance(raw.body, bytes) else json.dumps(raw.body).encode()
        with suppress(ConnectionError):
            self.send_response(raw.status)
            for name, value in (*raw.headers, ("content-type", "application/json")):
                self.send_header(name, value)
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def do_GET(self):
        self.server.headers.append(self.headers)
        listed = self.server.listed
        self._send(Raw(200, {"data": listed}) if listed else error(404))

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            attempt = sum(other["messages"] == body["messages"] for other in server.bodies)
            server.bodies.append(body)
            server.headers.append(self.headers)
            server.times.append(time.monotonic())
        reply = server.reply(body, attempt)
        self._send(reply if isinstance(reply, Raw) else response(reply))
