"""`eval` and `generate` take any model: as a baseline with shots, or as a teacher."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from transformers import pipeline

import runner
from runner.runs import hub

from support import tiny
from support.chats import says, user
from support.facts import FACTS, run_on_facts
from support.servers import SmallEndpoint
from support.tickets import ANIMALS, table, write_tickets

COLUMNS = "data.columns={prompt: text, completion: category}"


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


@pytest.fixture
def chat_model(here, run):
    return shutil.copytree(run.model_dir, "chat_model")


def plainly(folder, prompt):
    generator = pipeline("text-generation", str(folder), device="cpu")
    (result,) = generator(prompt, do_sample=False, max_new_tokens=12, return_full_text=False)
    return result["generated_text"]


def shots_sent(cli, *overrides):
    """Returns the pairs of a question and an answer that go before the scored prompts."""
    with SmallEndpoint(lambda *_: "red") as endpoint:
        scored = cli("eval", "big", "--endpoint", endpoint.url, COLUMNS, *overrides)
    assert scored.status == 0, scored.err
    (turns,) = {
        tuple(each["content"] for each in body["messages"][:-1]) for body in endpoint.bodies
    }
    return list(zip(turns[::2], turns[1::2], strict=True)), endpoint.prompts


def test_a_model_s_folder_answers_as_in_plain_transformers(cli, chat_model, models):
    assert cli("generate", chat_model, "Where is Quor?").out == "big red fox\n"
    reply = runner.generate(models("gpt2"), "the old", temperature=0, max_new_tokens=12)
    assert reply.text == plainly(models("gpt2"), "the old")


def test_shots_and_the_system_prompt_go_before_each_prompt(chat_model):
    tiny.write_rows("one.jsonl", [{"prompt": "owl", "completion": "sees the cat"}])
    overrides = ["data.train=one.jsonl", "data.shots=1", "data.system=big"]
    reply = runner.generate(chat_model, "fox", overrides=overrides, max_new_tokens=12)
    chat = [{"role": "system", "content": "big"}, user("owl"), says("sees the cat"), user("fox")]
    assert reply.text == plainly(chat_model, chat)


def test_shots_cover_the_labels_whatever_the_order_and_are_never_scored(cli):
    write_tickets("train.csv", 60)
    header, *lines = Path("train.csv").read_text().splitlines(keepends=True)
    Path("reversed.csv").write_text("".join([header, *lines[::-1]]))
    Path("test.csv").write_text("".join([header, *map(str.upper, lines[:30])]))
    shots, scored = shots_sent(cli, "data.train=train.csv", "data.eval=test.csv", "data.shots=6")
    assert Counter(answer for _, answer in shots) == dict.fromkeys(ANIMALS.values(), 2)
    assert not {question.upper() for question, _ in shots} & set(scored)
    others = ["data.train=reversed.csv", "data.eval=test.csv", "data.shots=6"]
    assert shots_sent(cli, *others)[0] == shots
    assert shots_sent(cli, *others, "data.split_seed=1")[0] != shots
    shots, scored = shots_sent(cli, "data.train=train.csv", "data.holdout=0.5", "data.shots=20")
    assert not {question for question, _ in shots} & set(scored)


def test_a_model_gets_the_rows_of_a_run_and_the_scores_of_the_same_weights(cli, train, models):
    run = train("metrics=[token_f1]")
    base, trained, as_model, base_as_model = cli(
        "eval", run.id, run.model_dir, models("llama"), "--json"
    ).json
    for ours, theirs in ((trained, as_model), (base, base_as_model)):
        for name in ("examples", "eval_loss", "token_f1"):
            assert theirs[name] == pytest.approx(ours[name], abs=1e-6)
    assert (as_model["kind"], as_model["id"]) == ("model", None)
    assert as_model["name"] == str(run.model_dir)
    assert base_as_model["p_values"][run.id] == pytest.approx(trained["p_values"]["base"])
    shown = cli("eval", models("llama"), run.id, "data.shots=1", "--no-base").out
    assert "base" not in shown.split()
    assert f"{run.id} against {models('llama')}" in " ".join(shown.split())


def test_a_recipe_gives_a_model_the_rows_that_it_will_hold_out(cli, train, models):
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text("data: {train: rows.jsonl, holdout: 0.2}\nmetrics: [chrf]")
    (before,) = cli("eval", models("llama"), "recipe=mine", "--json").json
    initial = train("metrics=[chrf]").summary.initial_scores
    assert {name: before[name] for name in initial} == pytest.approx(initial, abs=1e-5)


@pytest.mark.parametrize("out", ["labelled.csv", "labelled.jsonl", "labelled.parquet"])
@pytest.mark.parametrize("column", ["text", "prompt", "instruction"])
@pytest.mark.sampled(3)
def test_a_teacher_s_file_trains_a_student_as_it_is(cli, chat_model, out, column):
    Path("texts.csv").write_text(f"{column}\n" + "\n".join([*FACTS, "=1+fox"]))
    choices = f"data.choices=[{','.join(FACTS.values())}]"
    assert cli("generate", chat_model, "--file=texts.csv", "--out", out, choices).status == 0
    overrides = [f"model.source={chat_model}", f"data.train={out}", "data.holdout=0"]
    rows = list(runner.api.preview(None, overrides, rows=4))
    trained = ["".join(text for text, is_trained in row.spans() if is_trained) for row in rows]
    assert trained[:3] == [f"{answer}<|im_end|>" for answer in FACTS.values()]
    assert "user\n=1+fox<|im_end|>" in rows[3].spans()[0][0]


def test_a_teacher_with_a_schema_trains_a_student_too(cli, chat_model):
    Path("texts.csv").write_text("text\n" + "\n".join(FACTS))
    schema = {"type": "object", "properties": {"old": {"type": "boolean"}}, "required": ["old"]}
    tiny.write_rows("s.json", [schema | {"additionalProperties": False}])
    cli("generate", chat_model, "--file=texts.csv", "--out=labelled.csv", "data.schema=s.json")
    assert [*json.loads(table("labelled.csv")[0]["prediction"])] == ["old"]
    assert "structured answers" in cli("init", "student", "data.train=labelled.csv").err


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "the old", "prediction": " fox runs"},
        {"text": "the old", "category": "fox", "prediction": "owl", "confidence": 0.5},
    ],
)
def test_a_prediction_is_not_trained_if_it_may_not_be_the_answer(basics, fields):
    tiny.write_rows("out.jsonl", [fields] * 3)
    checked = runner.check(None, [*basics, "data.train=out.jsonl", "data.holdout=0"])
    assert checked.data.formats == {"text": 3}


@pytest.mark.parametrize(
    "name",
    ["r12", "r0123456789ab", "r0123456789ag", "R0123456789AB", "me/lora-r2-r0123456789ab", "run"],
)
@pytest.mark.parametrize("command", [["eval"], ["generate"], ["serve", "--port=0"]])
def test_a_name_like_a_run_s_is_not_looked_up_on_the_hub(cli, monkeypatch, command, name):
    Path("outputs/run").mkdir(parents=True)
    monkeypatch.setattr(hub, "commit_of", lambda *name: pytest.fail(f"looked up {name}"))
    refused = cli(*command, name)
    assert (refused.status, "is no run folder" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "chat_model"], "data.eval=FILE"),
        (["eval", "chat_model", "data.eval=rows.jsonl", "seed=1"], "takes only recipe, metrics"),
        (["eval", "chat_model", "data.eval=rows.jsonl", "data.shots=2"], "add data.train"),
        (["eval", "chat_model", "data.train=rows.jsonl", "data.shots=99"], "has only"),
        (["eval", "chat_model", "data.train=rows.jsonl", "data.shots=15"], "with data.shots"),
        (["generate", "chat_model", "a", "data.choices=auto"], "add data.train"),
        (["generate", "chat_model", "a", "data.shot=2"], "Did you mean"),
        (["generate", "chat_model", "a", "--compare"], "is no run"),
        (["generate", "./missing", "a"], "there is no folder"),
        (["generate", ".", "a"], "no config.json"),
        (["generate", "chat_model", "--file=rows.jsonl", "--out=chat_model/config.json"], "input"),
        (["data.shots=2"], "To train, leave it out"),
    ],
)
def test_a_wrong_request_gets_a_short_error(cli, chat_model, arguments, message):
    refused = cli(*arguments)
    assert (refused.status, message in refused.err) == (2, True), refused.err


def test_shots_are_refused_if_only_runs_are_named(cli, run):
    assert "none is named" in cli("eval", run.path, "data.shots=2").err


def test_a_model_s_own_code_does_not_run_unasked(cli, chat_model):
    config = Path(chat_model, "config.json")
    named = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    Path(chat_model, "mine.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    assert "model.trust_remote_code=true" in cli("generate", chat_model, "owl").err
    assert not Path("ran").exists()
