"""`eval` and `generate` give the same results on a model that is sharded over CPU ranks."""

import io
import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import runner
from runner import api
from runner.errors import RunFailed, UserError

from support import tiny

SHARDED = ["hardware=fsdp", "hardware.devices=2"]
SHORT = "--max-new-tokens=5"


@pytest.mark.parametrize(
    "settings",
    [
        ["adapter=none"],
        ["adapter=dora", "merge=false", "vocab.tokens=[' the fox']"],
        ["model.source=mixtral"],
        ["model.source=lfm2", "adapter=all_linear"],
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_eval(train, cli, models, settings):
    for kind in ("mixtral", "lfm2"):
        Path(kind).symlink_to(models(kind))
    run = train(*settings)
    command = ["eval", run.id, "metrics=[chrf]", "data.max_new_tokens=5", "--json"]
    rows = cli(*command, *SHARDED, "--out=sharded.jsonl").json
    api.clean()  # The answers must not come from the cache.
    expected = cli(*command, "--out=whole.jsonl").json
    assert Path("sharded.jsonl").read_text() == Path("whole.jsonl").read_text()
    for row, other in zip(rows, expected, strict=True):
        for name in ("eval_loss", "chrf"):
            assert row[name] == pytest.approx(other[name], abs=1e-5)


@pytest.mark.parametrize(
    "arguments", [["the fox"], ["the fox", "--compare"], ["--file=rows.jsonl"], []], ids=str
)
@pytest.mark.sampled(2)
def test_generate(train, cli, monkeypatch, arguments):
    run = train()

    def printed(*more):
        monkeypatch.setattr("sys.stdin", io.StringIO("the fox\nred owl\n/new\nred owl\n"))
        answer = cli("generate", run.id, SHORT, *arguments, *more)
        assert answer.status == 0, answer.err
        return answer.out

    assert printed(*SHARDED) == printed() != ""


@pytest.mark.slow
def test_a_new_process_prints_the_answer_and_ends_quietly(train):
    command = [sys.executable, "-m", "runner", "generate", train().id, "the", SHORT]
    sharded, whole = (
        subprocess.run(each, capture_output=True) for each in (command + SHARDED, command)
    )
    assert (sharded.returncode, sharded.stdout) == (0, whole.stdout)
    assert b"Traceback" not in sharded.stderr


def ranks_of(launcher):
    return psutil.Process(launcher.pid).children()


def test_a_chat_outlives_a_bad_message_and_its_ranks_end_with_it(train):
    run = train()
    chat = api.chat(run, api.GenerationOptions(max_new_tokens=3, overrides=SHARDED))
    with pytest.raises(UserError, match="the model takes 256"):
        chat.say("fox " * 300)
    assert chat.say("the").reply == runner.generate(run, "the", max_new_tokens=3)
    ranks = ranks_of(chat._trained._launcher)
    del chat
    assert (len(ranks), psutil.wait_procs(ranks, timeout=30)[1]) == (2, [])


@pytest.mark.slow
def test_a_chat_reports_a_rank_that_has_died(train):
    chat = api.chat(train(), api.GenerationOptions(overrides=SHARDED))
    ranks_of(chat._trained._launcher)[1].kill()
    with pytest.raises(RunFailed, match=r"Rank 1: .*SIGKILL"):
        chat.say("the")
    with pytest.raises(RunFailed, match="Load it again"):
        chat.say("the")


@pytest.mark.slow
def test_the_python_functions_take_rows_in_memory(train):
    run = train()
    prompts = ["the fox", "red"]
    replies = runner.generate(run, prompts, max_new_tokens=4, overrides=SHARDED)
    assert replies == runner.generate(run, prompts, max_new_tokens=4)
    Path("mine.py").write_text("def size(prediction, reference):\n    return len(prediction)\n")
    options = {"data": tiny.CONVERSATIONS[:3], "metrics": [{"_target_": "mine.size"}]}
    scores = runner.evaluate(run, SHARDED, **options).scores
    assert scores == pytest.approx(runner.evaluate(run, **options).scores, rel=1e-5)


def test_wrong_overrides_are_refused(train, cli):
    run = train("merge=false")
    assert "add hardware=fsdp" in cli("generate", run.id, "the", "hardware.devices=2").err
    assert "One device holds the whole" in cli("generate", run.id, "a", SHORT, "hardware=fsdp").err
    assert "cannot be sharded" in cli("eval", run.id, *SHARDED, "hardware.quantization=nf4").err
    with pytest.raises(UserError, match="generate takes only keys under hardware"):
        runner.generate(run, "the", overrides=["seed=2"])
    answer = cli("generate", run.id, "hardware is=fun", "hardware.threads=1", SHORT, "--json")
    assert json.loads(answer.out)["prompt"] == "hardware is=fun"
