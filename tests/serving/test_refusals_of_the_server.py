"""The server refuses bad requests in OpenAI's shape, lets no stranger in, and goes on answering."""

import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest

from runner.generation.continuous_decoder import ContinuousDecoder
from runner.serving import gate

from support.chats import user
from support.facts import run_on_facts
from support.servers import client_of, serve_command, serving
from support.waiting import wait_for

CHAT = "/v1/chat/completions"
GOOD = {"model": "any", "messages": [user("Where is Quor?")]}
LONG = {"model": "any", "prompt": "owl", "temperature": 0, "max_tokens": 200}


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


@pytest.fixture(scope="module")
def url(run):
    with serve_command(run.path) as (_, url):
        yield url


def send(url, body=None, path=CHAT, method="POST", **headers):
    """Returns the status and the JSON of the response."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=120)
    content = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request(method, path, content, headers)
    with connection.getresponse() as response:
        found = response.status, json.load(response)
    connection.close()
    return found


def assert_answers(url, **headers):
    assert send(url, GOOD, **headers)[1]["choices"][0]["message"]["content"] == "big red fox"


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


def called(arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [user("a"), {"role": "assistant", "tool_calls": [call]}, user("b")]}


BAD_FIELDS = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": "hello"}, "messages"),
    ({"messages": [{"role": "wizard", "content": "a"}]}, "messages"),
    ({"messages": [{"role": "user"}]}, "messages"),
    ({"messages": [{"role": "system", "content": "a"}]}, "messages"),
    ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}])]}, "messages"),
    ({"messages": [user("a"), {"role": "assistant", "content": "b"}]}, "messages"),
    (called("{oops"), "messages"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"n": 65}, "n"),
    ({"stop": [1]}, "stop"),
    ({"top_logprobs": 3}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"frequency_penalty": 0.5}, "frequency_penalty"),
    ({"logit_bias": {"5": 1}}, "logit_bias"),
    ({"temprature": 1}, "temprature"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    (schema({"type": "bird"}), "response_format"),
    (schema({"$ref": "other.json"}), "response_format"),
    (schema({"const": float("nan")}), "response_format"),
    ({"structured_outputs": {"choice": [" "]}}, "structured_outputs"),
]


@pytest.mark.parametrize(("fields", "param"), BAD_FIELDS)
def test_a_bad_field_is_named(url, fields, param):
    status, found = send(url, GOOD | fields)
    assert (status, found["error"]["param"]) == (400, param)
    assert found["error"].keys() == {"message", "type", "param", "code"}
    assert found["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 100_000, b'{"messages": ["\\ud800"]}'],
    ids=range(7),
)
def test_a_body_that_is_no_object_is_refused(url, body):
    status, found = send(url, body)
    assert (status, found["error"]["type"]) == (400, "invalid_request_error")
    assert_answers(url)


@pytest.mark.parametrize("prompt", [[], [10**6], [-1], [["a"]], ["a"] * 65, 5])
def test_a_bad_text_prompt_is_named(url, prompt):
    status, found = send(url, {"prompt": prompt}, "/v1/completions")
    assert (status, found["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize("words", [300, 400_000])
def test_a_prompt_past_the_context_is_refused(url, words):
    with pytest.raises(openai.BadRequestError) as refused:
        client_of(url).chat.completions.create(model="m", messages=[user("owl " * words)])
    assert refused.value.code == "context_length_exceeded"


def test_a_large_body_is_refused_before_it_is_sent(url):
    status, found = send(url, b"", **{"Content-Length": "3000000"})
    assert (status, "2,000,000" in found["error"]["message"]) == (413, True)
    assert send(url, iter([b" " * 500_000] * 5))[0] == 413


def test_other_paths_and_methods_get_the_same_shape(url):
    assert send(url, path="/health", method="GET") == (200, {"status": "ok"})
    for path, status in (("/v1/embeddings", 404), (CHAT, 405), ("/v1/models/other", 404)):
        found = send(url, path=path, method="GET")
        assert (found[0], found[1]["error"]["type"]) == (status, "invalid_request_error")


def test_without_a_key_no_web_page_gets_in(url):
    assert send(url, GOOD, Host="rebound.example")[0] == 403
    assert send(url, GOOD, Origin="https://page.example")[0] == 403
    assert_answers(url, Host="localhost:1", Origin="http://127.0.0.1:3000")


def test_a_key_is_required_except_for_health(run):
    with serving(run, api_key="sesame") as url:
        for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer é"}):
            assert send(url, GOOD, **headers)[1]["error"]["code"] == "invalid_api_key"
        assert send(url, path="/v1/models", method="GET")[0] == 401
        assert send(url, path="/health", method="GET")[0] == 200
        assert_answers(url, Authorization="Bearer sesame", Host="proxy.example")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host=0.0.0.0"], "needs --api-key"),
        (["--api-key="], "not empty"),
        (["--port=70000"], "from 0 to 65535"),
        (["hardware=fsdp", "hardware.devices=2"], "one device"),
        (["data.choices=[a]", "--port=0"], "keeps its own settings"),
    ],
)
def test_wrong_flags_are_refused_before_anything_listens(cli, run, arguments, message):
    refused = cli("serve", run.path, *arguments)
    assert (refused.status, message in refused.err) == (2, True)


def test_a_port_in_use_is_named(cli, run, url):
    assert "is in use" in cli("serve", run.path, "--port", urlsplit(url).port).err


class HeldSteps:
    """Lets the model take steps only while `go` is set, and notes each step's batch."""

    def __init__(self, monkeypatch):
        self.go, self.batches, self.failure = threading.Event(), [], None
        real = ContinuousDecoder._step

        def step(decoder, sample):
            self.batches.append(list(decoder.running))
            self.go.wait()
            if failure := vars(self).pop("failure", None):
                raise failure
            real(decoder, sample)

        monkeypatch.setattr(ContinuousDecoder, "_step", step)


def test_a_full_queue_is_refused_at_once(run, monkeypatch):
    steps = HeldSteps(monkeypatch)
    monkeypatch.setattr(gate, "MOST_REQUESTS", 3)
    with serving(run) as url, ThreadPoolExecutor(8) as clients:
        asked = [clients.submit(send, url, GOOD) for _ in range(8)]
        wait_for(lambda: sum(each.done() for each in asked) == 5)
        health = send(url, path="/health", method="GET")[0]
        steps.go.set()
        assert sorted(each.result()[0] for each in asked) == [200] * 3 + [429] * 5
        assert health == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_its_place(here, models, monkeypatch, stream):
    steps = HeldSteps(monkeypatch)
    monkeypatch.setattr(gate, "MOST_REQUESTS", 1)
    content = json.dumps(LONG | {"stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    with serving(models("llama")) as url:
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{content}".encode())
            wait_for(lambda: steps.batches)
        for _ in range(3):  # The server has noticed the drop by the time it has answered these.
            send(url, path="/health", method="GET")
        steps.go.set()
        wait_for(lambda: send(url, LONG | {"max_tokens": 1}, "/v1/completions")[0] == 200)
    assert len(steps.batches[0][0].written) == 1


def test_a_failing_step_fails_its_requests_and_no_later_one(run, monkeypatch):
    steps = HeldSteps(monkeypatch)
    steps.go.set()
    with serving(run) as url:
        steps.failure = ValueError("broken")
        status, found = send(url, GOOD)
        assert (status, found["error"]["type"]) == (500, "server_error")
        steps.failure = ValueError("broken")
        with pytest.raises(openai.APIError, match="broken"):
            list(client_of(url).chat.completions.create(**GOOD, stream=True))
        assert_answers(url)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_server(run, number):
    with serve_command(run.path) as (process, url):
        assert_answers(url)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
