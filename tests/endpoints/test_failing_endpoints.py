"""Calls to an endpoint are concurrent, patient and cached, and a failing row is never scored."""

import json
import math
import signal
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest

import runner
from runner.endpoints import concurrent_calls
from runner.errors import RunFailed

from support import tiny
from support.chats import TOOLS, calls, result, user
from support.servers import Raw, SmallEndpoint, error, response
from support.tickets import table
from support.waiting import wait_for

KEY = "sk-very-secret-0123456789"


@pytest.fixture(autouse=True)
def questions(here, monkeypatch):
    monkeypatch.setattr(concurrent_calls, "FIRST_WAIT_SECONDS", 0.002)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    tiny.write_rows("q.jsonl", [{"prompt": f"q{n}", "completion": f"Q{n}"} for n in range(40)])


def prompt_of(body):
    return body["messages"][-1]["content"]


def right(body, attempt=0):
    return prompt_of(body).upper()


def evaluate(cli, endpoint, *more):
    return cli("eval", "big", "--endpoint", endpoint.url, "data.eval=q.jsonl", "--json", *more)


def label(cli, endpoint, *more):
    return cli(
        "generate", "big", "--endpoint", endpoint.url, "--file=q.jsonl", "--out=o.csv", *more
    )


def test_a_repeated_or_longer_job_pays_for_nothing_twice(cli):
    with SmallEndpoint(right) as endpoint:
        (row,) = evaluate(cli, endpoint).json
        assert (row["kind"], row["name"], row["exact_match"]) == ("model", "big", 1)
        assert cli("clean", "--yes").status == 0
        with open("q.jsonl", "a") as file:
            file.write('{"prompt": "new", "completion": "wrong"}\n')
        assert evaluate(cli, endpoint).json[0]["exact_match"] == pytest.approx(40 / 41)
        assert len(endpoint.bodies) == 41
    assert evaluate(cli, endpoint).json[0]["examples"] == 41


def test_a_damaged_answer_in_the_cache_is_asked_for_again(cli):
    with SmallEndpoint(right) as endpoint:
        evaluate(cli, endpoint)
        first, second, *_ = Path("outputs/.cache/endpoint").iterdir()
        first.write_text(first.read_text().replace('"Q', '"X'))
        second.write_bytes(b"")
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1
        assert len(endpoint.bodies) == 42


def test_another_model_under_the_same_name_is_asked_anew(cli):
    with SmallEndpoint(right) as endpoint:
        endpoint.listed = [{"id": "first.gguf", "created": 1}]
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1
        endpoint.listed, endpoint.reply = [{"id": "first.gguf", "created": 2}], lambda *_: "no"
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1
        endpoint.listed = [{"id": "second.gguf"}]
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 0


def test_calls_run_concurrently(cli, monkeypatch):
    monkeypatch.setenv("RUNNER_ENDPOINT_CONCURRENCY", "8")
    together = threading.Barrier(8, timeout=60)
    with SmallEndpoint(lambda body, _: (together.wait(), right(body))[1]) as endpoint:
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1


@pytest.mark.parametrize("header", ["seconds", "milliseconds", "date"])
def test_a_429_pauses_the_job_for_as_long_as_it_says(cli, monkeypatch, header):
    monkeypatch.setenv("RUNNER_ENDPOINT_CONCURRENCY", "1")

    def reply(body, attempt):
        if attempt or prompt_of(body) != "q0":
            return right(body)
        if header == "date":
            return error(429, retry_after=formatdate(time.time() + 2, usegmt=True))
        return error(
            429, **({"retry_after": "0.7"} if header == "seconds" else {"retry_after_ms": "700"})
        )

    with SmallEndpoint(reply) as endpoint:
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1
    assert endpoint.times[1] - endpoint.times[0] >= 0.7


def test_a_429_pauses_the_other_rows_too(cli, monkeypatch):
    monkeypatch.setenv("RUNNER_ENDPOINT_CONCURRENCY", "2")

    def reply(body, attempt):
        if prompt_of(body) == "q0" and not attempt:
            return error(429, retry_after="3")
        time.sleep(1 if prompt_of(body) == "q1" else 0)
        return right(body)

    with SmallEndpoint(reply) as endpoint:
        evaluate(cli, endpoint)
    sent = dict(zip(endpoint.prompts[::-1], endpoint.times[::-1], strict=True))
    assert sent["q2"] - sent["q0"] >= 3


def test_a_row_may_meet_any_number_of_429s_while_others_get_through(cli, monkeypatch):
    monkeypatch.setenv("RUNNER_ENDPOINT_CONCURRENCY", "2")
    others_started = threading.Semaphore(0)
    limited = threading.Semaphore(0)

    def reply(body, attempt):
        if prompt_of(body) != "q0":
            others_started.release()
            if len(endpoint.bodies) < 24:
                limited.acquire(timeout=5)
        elif attempt < 12:
            others_started.acquire(timeout=5)
            limited.release()
            return error(429)
        return right(body)

    with SmallEndpoint(reply) as endpoint:
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1
    assert endpoint.prompts.count("q0") == 13


FAULTS = {
    "time-out": (lambda: time.sleep(2) or "late", "no reply within 1 s"),
    "empty": (lambda: response(" "), "the reply is empty"),
    "null": (lambda: response(None), "the reply is empty"),
    "no choices": (lambda: Raw(200, {"choices": []}), "holds no message"),
    "html": (lambda: Raw(200, b"<html>"), "no JSON"),
    "500": (lambda: error(500, "Oops."), "HTTP 500: Oops"),
    "429": (lambda: error(429), "HTTP 429"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_that_passes_changes_no_score(cli, monkeypatch, fault):
    monkeypatch.setenv("RUNNER_ENDPOINT_TIMEOUT", "1")

    def reply(body, attempt):
        return FAULTS[fault][0]() if prompt_of(body) == "q6" and not attempt else right(body)

    with SmallEndpoint(reply) as endpoint:
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1


LASTING = FAULTS | {
    "400": (lambda: error(400, "Too long."), "HTTP 400: Too long"),
    "filter": (lambda: response("Q", "content_filter"), "content filter"),
    "all reasoning": (lambda: response("", "length"), "allow more"),
}


@pytest.mark.parametrize("fault", LASTING)
def test_a_row_that_keeps_failing_is_named_and_not_scored(cli, monkeypatch, fault):
    monkeypatch.setenv("RUNNER_ENDPOINT_TIMEOUT", "1")
    fail, cause = LASTING[fault]
    with SmallEndpoint(
        lambda body, _: fail() if prompt_of(body) == "q6" else right(body)
    ) as endpoint:
        failed = evaluate(cli, endpoint, "--out=o.csv")
        assert (failed.status, failed.out, Path("o.csv").exists()) == (1, "", False)
        assert "q.jsonl:7: " in failed.err
        assert cause in failed.err
        endpoint.reply, endpoint.bodies = right, []
        assert evaluate(cli, endpoint).json[0]["exact_match"] == 1
        assert endpoint.prompts == ["q6"]


def test_a_teacher_leaves_failing_rows_out_only_if_told_to(cli):
    with SmallEndpoint(lambda body, _: error(400) if prompt_of(body) == "q6" else "a") as endpoint:
        assert label(cli, endpoint).status == 1
        assert "q.jsonl:7" in label(cli, endpoint, "data.bad_rows=drop").err
    assert [row["prompt"] for row in table("o.csv")] == [f"q{n}" for n in range(40) if n != 6]


@pytest.mark.parametrize(
    ("reply", "status", "message"),
    [
        (error(401, f"Wrong key {KEY}."), 2, "Wrong key [the key]"),
        (error(404), 2, "Check the URL"),
        (Raw(307, {}, (("location", "/elsewhere"),)), 2, "HTTP 307"),
        (error(429, code="insufficient_quota"), 1, "HTTP 429"),
        (error(429, retry_after="86400"), 1, "asks to wait"),
        (error(400), 1, "went unasked"),
    ],
)
def test_a_fault_of_every_call_stops_the_job_early(cli, monkeypatch, reply, status, message):
    monkeypatch.setenv("RUNNER_ENDPOINT_CONCURRENCY", "2")
    with SmallEndpoint(lambda *_: reply) as endpoint:
        failed = evaluate(cli, endpoint)
    assert (failed.status, message in failed.err, KEY in failed.err) == (status, True, False)
    assert len(endpoint.bodies) < 20


def test_a_closed_port_is_a_short_error():
    with SmallEndpoint(right) as endpoint:
        pass
    with pytest.raises(RunFailed, match="the connection failed"):
        runner.generate("big", "owl", endpoint=endpoint.url)


def test_an_interrupted_job_keeps_the_calls_that_were_under_way():
    go = threading.Event()
    with SmallEndpoint(lambda body, _: go.wait() and right(body)) as endpoint:
        arguments = ["generate", "big", "--file=q.jsonl", "--out=o.csv", "--endpoint", endpoint.url]
        command = [sys.executable, "-m", "runner", *arguments]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            wait_for(lambda: len(endpoint.bodies) == 16)
            process.send_signal(signal.SIGINT)
            next(line for line in process.stderr if "under way" in line)
            go.set()
            assert process.wait(60) == 130
        done = subprocess.run([command[0], "-X", "importtime", *command[1:]], capture_output=True)
    assert sorted(endpoint.prompts) == sorted(f"q{n}" for n in range(40))
    assert [row["prediction"] for row in table("o.csv")] == [f"Q{n}" for n in range(40)]
    assert b" torch\n" not in done.stderr


def test_the_key_is_sent_but_stored_nowhere_and_the_machine_is_not_described(cli):
    with SmallEndpoint(right) as endpoint:
        evaluate(cli, endpoint, "--out=o.csv")
    assert {headers["authorization"] for headers in endpoint.headers} == {f"Bearer {KEY}"}
    assert not [name for each in endpoint.headers for name in each if "stainless" in name.lower()]
    assert not [
        file for file in Path().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()
    ]


@pytest.mark.parametrize("url", ["localhost:80", "ftp://a/v1", "http://me:pw1@a", "http://a?k=pw1"])
def test_a_bad_url_is_refused_and_not_repeated(cli, url):
    refused = cli("generate", "big", "owl", "--endpoint", url)
    assert (refused.status, "--endpoint" in refused.err, "pw1" in refused.err) == (2, True, False)


def test_parameters_that_a_model_does_not_take_are_left_out(cli):
    def reply(body, attempt):
        if "max_tokens" in body:
            return error(400, "Unsupported: 'max_tokens'. Use 'max_completion_tokens' instead.")
        for name in ("temperature", "logprobs"):
            if name in body:
                return error(400, f"Unsupported value: '{name}'.")
        return '{"answer": "yes"}'

    with SmallEndpoint(reply) as endpoint:
        assert "takes no temperature" in label(cli, endpoint, "data.choices=[yes,no]").err
    assert endpoint.bodies[-1]["max_completion_tokens"] == 256
    assert {row["prediction"] for row in table("o.csv")} == {"yes"}


def test_choices_become_a_schema_and_the_confidence_is_that_of_the_label(cli):
    pieces = {'{"answer": "': -5, "top": -0.25, ' up"': -0.5, "}": -7}
    logprobs = {"content": [{"token": text, "logprob": value} for text, value in pieces.items()]}
    with SmallEndpoint(lambda *_: response("".join(pieces), logprobs=logprobs)) as endpoint:
        label(cli, endpoint, "data.choices=[top up,no]", "data.system=Sort.")
    body = endpoint.bodies[0]
    sent = body["response_format"]["json_schema"]["schema"]
    assert (sent["properties"]["answer"]["enum"], body["temperature"]) == (["top up", "no"], 0)
    assert body["messages"][0] == {"role": "system", "content": "Sort."}
    first = table("o.csv")[0]
    assert first["prediction"] == "top up"
    assert float(first["confidence"]) == pytest.approx(math.exp(-0.75))


def test_an_answer_outside_the_choices_is_no_label_but_is_a_wrong_answer(cli):
    with SmallEndpoint(lambda body, _: "maybe" if prompt_of(body) == "q6" else "Q0") as endpoint:
        assert (
            "'maybe' is not among"
            in label(cli, endpoint, "data.choices=auto", "data.train=q.jsonl").err
        )
        scored = evaluate(cli, endpoint, "data.choices=auto")
    assert scored.json[0]["exact_match"] == 1 / 40
    assert "1 answer outside data.choices" in scored.err


def test_reasoning_and_tool_calls_travel_in_openai_s_form():
    call = {"id": "c1", "function": {"name": "seek", "arguments": '{"place": "Quor"}'}}
    message = {"content": None, "reasoning": "hm", "tool_calls": [call]}
    with SmallEndpoint(lambda *_: Raw(200, {"choices": [{"message": message}]})) as endpoint:
        chat = [user("owl"), calls("Zembla"), result("red")]
        reply = runner.generate("big", chat, tools=TOOLS, endpoint=endpoint.url)
    (body,) = endpoint.bodies
    assert json.loads(body["messages"][1]["tool_calls"][0]["function"]["arguments"]) == {
        "place": "Zembla"
    }
    assert (body["messages"][2]["tool_call_id"], body["tools"]) == ("call12345", TOOLS)
    assert reply.reasoning == "hm"
    assert reply.prediction == '{"arguments": {"place": "Quor"}, "name": "seek"}'


def test_a_repeated_prompt_is_asked_once_unless_it_is_sampled():
    with SmallEndpoint(lambda body, _: f"seed {body.get('seed')}") as endpoint:
        assert len(runner.generate("big", ["a", "a"], endpoint=endpoint.url)) == 2
        assert len(endpoint.bodies) == 1
        replies = runner.generate("big", ["a", "a"], temperature=1, seed=4, endpoint=endpoint.url)
    assert [reply.text for reply in replies] == ["seed 4", "seed 5"]
