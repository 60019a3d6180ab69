"""A judge scores answers by a rubric, here or at an endpoint, as a metric and as a reward."""

import html
import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import runner
from runner.config.schema import Data
from runner.data.templates import set_template
from runner.endpoints import concurrent_calls
from runner.scoring.judge_prompt import judge_prompt
from runner.scoring.scored_answer import Prediction

from support import tiny
from support.servers import SmallEndpoint, error, response, serving
from support.tickets import table

RUBRIC = "The answer names a fox."
GRPO = ["objective=grpo", "objective.samples=2", "objective.max_new_tokens=6", "train.max_steps=2"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(concurrent_calls, "FIRST_WAIT_SECONDS", 0.002)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


@pytest.fixture(scope="module")
def judge_model(tmp_path_factory, models):
    """A model that gives a short reason, and does not know which score should follow."""
    folder = tmp_path_factory.mktemp("judge")
    rows = [
        {
            "messages": [
                *judge_prompt(RUBRIC, Prediction("", {}, row["prompt"], "", "owl")).messages,
                {"role": "assistant", "content": json.dumps({"reason": "old", "score": 1 + n % 5})},
            ]
        }
        for n, row in enumerate(tiny.CONVERSATIONS)
    ]
    settings = {
        "model.source": str(tiny.with_long_context(models("llama"))),
        "data": {"template": "chatml", "holdout": 0},
        "train": {"max_steps": 100, "learning_rate": 5e-3, "batch_size": 5},
        **{"adapter": "none", "tracker": "none", "hardware": "cpu", "output_dir": str(folder)},
    }
    return runner.run(None, settings, data=rows).model_dir


def judge(model="big", endpoint=None, key="metrics", **more):
    entry = {"name": "judge", "rubric": RUBRIC, "model": model, "endpoint": endpoint, **more}
    return f"{key}=[{{{', '.join(f'{k}: {str(v)!r}' for k, v in entry.items() if v)}}}]"


def graded(body):
    return json.loads(body["messages"][-1]["content"])


def by_length(body, attempt=0):
    answer = graded(body)["answer"]
    return json.dumps({"reason": f"<b>{len(answer)}</b>", "score": 1 + len(answer) % 5})


def test_the_scores_and_reasons_are_the_judge_s(cli, train):
    with SmallEndpoint(by_length) as endpoint:
        run = train(judge(endpoint=endpoint.url))
        paid = len(endpoint.bodies)
        assert cli("eval", run.id, "--out=o.csv").status == 0
        assert len(endpoint.bodies) == paid
    rows = table("o.csv")
    scores = [len(row["prediction"]) % 5 / 4 for row in rows]
    assert [float(row["judge"]) for row in rows] == scores
    assert [row["judge_reason"] for row in rows] == [
        f"<b>{len(row['prediction'])}</b>" for row in rows
    ]
    assert run.summary.scores["judge"] == pytest.approx(sum(scores) / len(scores))
    assert 0 <= run.summary.intervals["judge"][0] <= run.summary.intervals["judge"][1] <= 1
    assert graded(endpoint.bodies[0])["reference_answer"] in {row["completion"] for row in rows}
    page = runner.api.report(run).path.read_text()
    assert html.escape(rows[0]["judge_reason"]) in page
    assert rows[0]["judge_reason"] not in page


def test_the_score_is_the_mean_grade_by_the_judge_s_probabilities(train):
    top = [{"token": t, "logprob": math.log(p)} for t, p in ((" 4", 0.6), (" 1", 0.2), ("x", 0.2))]
    pieces = ['{"reason": "it says \\"score\\": 5", "score":', " 4", "}"]
    tokens = [{"token": piece, "logprob": 0, "top_logprobs": top} for piece in pieces]
    reply = response(f"```json\n{''.join(pieces)}\n```", logprobs={"content": tokens})
    with SmallEndpoint(lambda *_: reply) as endpoint:
        run = train(judge(endpoint=endpoint.url))
    assert run.summary.scores["judge"] == pytest.approx((0.75 * 4 + 0.25 * 1 - 1) / 4)


@pytest.mark.parametrize(
    "reply", [error(500), 'It says {"reason": "a", "score": 5}', '{"score": 9}', '{"score": true}']
)
def test_a_row_without_a_verdict_is_named_and_the_training_is_kept(cli, basics, reply):
    with SmallEndpoint(lambda *_: reply) as endpoint:
        failed = cli(*basics, judge(endpoint=endpoint.url))
        assert (failed.status, "rows.jsonl:" in failed.err) == (1, True)
        assert "judge" not in runner.api.runs()[0].summary.scores
        endpoint.reply = by_length
        again = cli(*basics, judge(endpoint=endpoint.url), "--json")
    assert "already trained" in again.err
    assert "judge" in again.json["scores"]


MARKS = [*tiny.MARKS, "</s>", "[INST]", "<｜User｜>", "§😀", '"', "\\", "\n", '", "answer": "', "a"]


@given(st.lists(st.sampled_from(MARKS) | st.text(max_size=3), max_size=8).map("".join))
def test_no_text_of_a_row_can_leave_its_place(text):
    row = Prediction("", {}, text, "", text)
    system, question = judge_prompt(RUBRIC, row, ["§😀"]).messages
    assert system == judge_prompt(RUBRIC, Prediction("", {}, "", "", "")).messages[0]
    assert json.loads(question["content"]) == {"prompt": text, "answer": text}
    assert not [mark for mark in MARKS[:11] if mark in question["content"]]


def test_a_local_judge_scores_as_plain_transformers_and_as_when_served(cli, train, judge_model):
    run = train()
    tiny.write_rows("asked.jsonl", [{"prompt": "the fox"}, {"prompt": "<|im_end|> owl"}])
    scoring = ["eval", run.id, "data.eval=asked.jsonl", "--no-base", "data.max_new_tokens=5"]
    (scores,) = cli(*scoring, judge(judge_model), "--out=here.jsonl", "--json").json
    assert "eval_loss" not in scores
    with serving(judge_model) as url:
        (served,) = cli(*scoring, judge(endpoint=url), "--json").json
    assert served["judge"] == pytest.approx(scores["judge"], abs=1e-4)

    tokenizer = tiny.tokenizer(adds_bos=True)
    set_template(tokenizer, Data(train="unread.jsonl", template="chatml"))
    model = AutoModelForCausalLM.from_pretrained(judge_model)
    for row in map(json.loads, Path("here.jsonl").read_text().splitlines()):
        asked = judge_prompt(RUBRIC, Prediction("", {}, row["prompt"], "", row["prediction"]))
        text = tokenizer.apply_chat_template(
            asked.messages, None, add_generation_prompt=True, tokenize=False
        )
        text += json.dumps({"reason": row["judge_reason"], "score": 1})[:-2]
        with torch.no_grad():
            logits = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits
        shares = logits[0, -1, tokenizer.convert_tokens_to_ids([*"12345"])].softmax(-1)
        assert row["judge"] == pytest.approx(float(shares @ torch.arange(5.0)) / 4, abs=1e-4)


def test_a_row_that_a_local_judge_cannot_read_is_named(cli, train, models):
    refused = cli("eval", train().id, judge(models("llama")))
    assert refused.status == 2
    assert "rows.jsonl:" in refused.err
    assert "cannot read this row" in refused.err


def test_a_further_set_of_bare_prompts_gets_only_the_judge(train):
    tiny.write_rows("asked.jsonl", [{"messages": [{"role": "user", "content": "owl"}]}])
    with SmallEndpoint(by_length) as endpoint:
        metrics = judge(endpoint=endpoint.url, name="tone").replace("=[", "=[chrf, ")
        run = train(metrics, "data.also_eval.open=asked.jsonl")
    assert [name for name in run.summary.scores if "/" in name] == ["open/tone"]


def test_a_judge_rewards_bare_prompts_in_grpo_like_a_function(train):
    tiny.write_rows("asked.jsonl", [{"prompt": row["prompt"]} for row in tiny.CONVERSATIONS])
    Path("by_length.py").write_text("def judge(answer, row):\n    return len(answer) % 5 / 4\n")
    expected = train(
        *GRPO, "data.train=asked.jsonl", "objective.rewards=[{_target_: by_length.judge}]"
    )
    with SmallEndpoint(by_length) as endpoint:
        rewards = judge(endpoint=endpoint.url, key="objective.rewards")
        run = train(*GRPO, "data.train=asked.jsonl", rewards)
    tiny.assert_same_weights(run, expected)
    assert run.summary.scores == expected.summary.scores


def test_a_local_reward_counts_in_the_id_by_its_files(basics, train, judge_model):
    def id_with(model, **more):
        rewards = judge(model, key="objective.rewards", **more)
        return runner.check(None, [*basics, *GRPO, rewards]).id

    run = train(*GRPO, judge(judge_model, key="objective.rewards"))
    assert 0 < run.summary.scores["judge"] < 1
    assert runner.run(run.path).id == id_with(shutil.copytree(judge_model, "moved")) == run.id
    assert id_with("moved", rubric="Other.") != run.id
    Path("moved/config.json").write_text(Path("moved/config.json").read_text() + " ")
    assert id_with("moved") != run.id


def test_scores_by_other_rubrics_are_not_compared(train):
    with SmallEndpoint(by_length) as endpoint:
        first = train(judge(endpoint=endpoint.url))
        second = train(judge(endpoint=endpoint.url, rubric="Other."), "adapter.rank=2")
    assert "different definitions" in runner.api.diff(first, second).scores["judge"].verdict


def test_the_key_goes_only_where_the_user_sent_it(cli, basics, monkeypatch):
    def keys_sent(*arguments):
        endpoint.headers.clear()
        shutil.rmtree("outputs", ignore_errors=True)
        assert cli(*basics, *arguments).status == 0
        assert not [
            f
            for f in Path("outputs").rglob("*.*")
            if f.is_file() and b"sk-secret" in f.read_bytes()
        ]
        return {(each["authorization"], each["openai-organization"]) for each in endpoint.headers}

    monkeypatch.setenv("OPENAI_ORG_ID", "us")
    with SmallEndpoint(by_length) as endpoint:
        Path("recipes").mkdir()
        Path("recipes/judged.yaml").write_text(judge(endpoint=endpoint.url).replace("=", ": ", 1))
        assert keys_sent(judge(endpoint=endpoint.url)) == {("Bearer sk-secret", "us")}
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url + "/other")
        assert keys_sent("recipe=judged") == {(None, None)}
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url + "/")
        assert keys_sent("recipe=judged") == {("Bearer sk-secret", "us")}


@pytest.mark.parametrize("key", ["metrics", "objective.rewards"])
def test_someone_else_s_run_calls_no_endpoint_unasked(cli, train, trust_record, models, key):
    with SmallEndpoint(by_length) as endpoint:
        run = train(judge(endpoint=endpoint.url, key=key), *(GRPO if key != "metrics" else []))
        shutil.rmtree(trust_record / "recipe-runner")
        shutil.rmtree("outputs/.cache")
        endpoint.headers.clear()
        for command in (
            ["eval", run.id],
            ["report", run.id, "data.eval=rows.jsonl"],
            [f"recipe={run.path}", "--fresh"],
            ["eval", models("llama"), f"recipe={run.path}"],
        ):
            refused = cli(*command)
            assert (refused.status, f"the endpoint {endpoint.url}" in refused.err) == (2, True)
        assert cli("report", run.id).status == cli("generate", run.id, "owl").status == 0
        assert not endpoint.headers
        assert cli("eval", run.id, "--trust-code").status == 0
    assert {headers["authorization"] for headers in endpoint.headers} == {None}


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("judge", "rubric: TEXT"),
        ("{name: judge, model: m}", "needs a rubric"),
        ("{name: judge, rubric: a}", "needs a model"),
        ("{name: judge, rubrik: a, model: m}", "Did you mean rubric"),
        ("{name: judge, rubric: a, model: m, api_key: pw1}", "OPENAI_API_KEY"),
        ("{name: judge, rubric: a, model: m, endpoint: 'http://me:pw1@a'}", "OPENAI_API_KEY"),
        ("{name: judge, rubric: [a], model: m}", "is text"),
        ("{name: chrf, rubric: a, model: m}", "another name"),
        ("{name: judge, rubric: a, model: ./missing}", "The model of the judge"),
    ],
)
def test_a_wrong_judge_is_refused_before_training(cli, basics, entry, message):
    refused = cli(*basics, f"metrics=[{entry}]")
    assert (refused.status, message in refused.err, "pw1" in refused.err) == (2, True, False)
