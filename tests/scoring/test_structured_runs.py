"""`data.schema` from the recipe to the scores, the exports, `eval` and `generate`."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import runner
from runner.config.compose import compose
from runner.config.portable import portable_settings
from runner.config.python_values import as_override_arguments
from runner.config.saved import read_saved_recipe
from runner.config.yaml_files import recipe_to_yaml, to_yaml
from runner.export import gguf
from runner.resolve import resolve
from runner.runs import checksums
from runner.runs.folder import PREDICTIONS, SCHEMA

from support import ranks, tiny

PROPERTIES = {"word": {"enum": tiny.WORDS}, "is.long": {"type": "boolean"}}
WORD = {
    "type": "object",
    "properties": PROPERTIES,
    "required": list(PROPERTIES),
    "additionalProperties": False,
}
ROWS = [
    {"prompt": f"{word} {number}", "completion": f'{{"is.long":{flag},"word":"{word}"}}'}
    for word in tiny.WORDS
    for number, flag in enumerate(["true", "false"])
]
SCORED = ["data.schema=word.json", "metrics=[exact_match,valid_json]", "data.max_new_tokens=60"]


@pytest.fixture(autouse=True)
def files(here):
    tiny.write_rows("rows.jsonl", ROWS)
    Path("word.json").write_text(json.dumps(WORD, indent=2))


def assert_valid(*answers):
    assert answers
    for answer in answers:
        jsonschema.validate(json.loads(answer), WORD)


def test_a_run_keeps_to_its_schema_even_once_its_files_are_gone(train, cli):
    tiny.write_rows("other.jsonl", tiny.CONVERSATIONS[:3])
    tiny.write_rows("same.jsonl", [*ROWS[:3], {"prompt": "elk", "completion": '{"word": "elk"}'}])
    sets = "data.also_eval={other: other.jsonl, same: same.jsonl}"
    run = train(*SCORED, sets, "samples.prompts=[red]", "samples.max_new_tokens=60")
    for row in run.read(PREDICTIONS):
        assert_valid(row["prediction"], row["base_prediction"])
        assert row["reference"].startswith('{"word": "')
    assert_valid(*(row["samples"][0]["text"] for row in run.metrics if "samples" in row))
    assert run.summary.scores["same/valid_json"] == 1
    assert "other/valid_json" not in run.summary.scores
    for folder in (run.path, run.adapter_dir, run.model_dir):
        assert json.dumps(json.loads((folder / SCHEMA).read_text())) == json.dumps(WORD)
    assert "--json-schema-file" in (run.model_dir / "README.md").read_text()
    assert cli("eval", run.id, "--out", "word.json").status == 2

    Path("word.json").unlink()
    (converted := run.path / "gguf").mkdir()  # As a converter has left it.
    for name in (gguf.WEIGHTS, gguf.MODELFILE):
        (converted / name).write_text(name)
    checksums.seal(converted)
    assert json.loads(Path(cli("export", run.id, "--json").json["schema"]).read_text()) == WORD
    stored = cli("eval", run.id, "data.also_eval={}", "--json").json[1]
    assert stored["eval_loss"] == pytest.approx(run.summary.scores["eval_loss"], abs=1e-5)
    Path("rows.jsonl").unlink()
    assert_valid(cli("generate", run.id, "red").out, runner.generate(run, "owl").text)
    assert_valid(
        *(row["text"] for row in cli("generate", run.id, "--file", "same.jsonl", "--json").json)
    )
    assert not runner.generate(run, "owl", any_answer=True, max_new_tokens=3).text.startswith(
        '{"word'
    )
    assert "cut off after 2 tokens" in cli("generate", run.id, "red", "--max-new-tokens", 2).err
    scored = cli("eval", run.id, "data.eval=same.jsonl", "--json")
    assert [row["valid_json"] for row in scored.json] == [1, 1]
    assert "1 held-out answer outside data.schema, and so never given" in scored.err
    assert "same.jsonl:4" in scored.err


@pytest.mark.slow
def test_eval_takes_another_schema_or_none(train, cli):
    run = train(*SCORED[1:])

    def predictions(*overrides):
        assert cli("eval", run.id, *overrides, "--out", "out.jsonl").status == 0
        return [json.loads(line)["prediction"] for line in Path("out.jsonl").open()]

    assert_valid(*predictions("data.schema=word.json"))
    assert set(predictions("data.schema={const: 7}")) == {"7"}
    assert all(each.startswith('{"is.long": ') for each in predictions("data.schema=auto"))
    assert predictions() == predictions("data.schema=null")


@pytest.mark.slow
def test_two_ranks_pick_the_best_weights_by_restricted_answers(train):
    run = train(*SCORED, *ranks.TWO, "train.best_by=valid_json", "train.keep_best=true")
    assert set(tiny.losses(run, "valid_json")) == {1}


@pytest.mark.slow
def test_grpo_samples_freely_and_is_scored_under_the_schema(train):
    settings = ["objective.rewards=[valid_json]", "objective.max_new_tokens=8", "train.max_steps=1"]
    run = train("objective=grpo", *settings, *SCORED[::2])
    assert tiny.losses(run, "train_valid_json") == [0]
    assert all(row["reference"].startswith('{"word": "') for row in run.read(PREDICTIONS))


def test_answers_are_trained_in_the_order_of_each_schema(cli, basics):
    shown = {
        schema: cli("preview", *basics, f"data.schema={schema}").out
        for schema in ("null", "word.json", "auto")
    }
    assert '{"is.long":' in shown["null"]
    assert '{"is.long": ' not in shown["null"] + shown["word.json"]
    assert '", "is.long": ' in shown["word.json"]
    assert '{"is.long": ' in shown["auto"]


def test_check_shows_the_schema_and_names_a_bad_answer(cli, basics):
    checked = cli("check", *basics, "data.schema=auto", "--json").json
    assert list(checked["schema"]["properties"]) == ["is.long", "word"]
    tiny.write_rows("rows.jsonl", [*ROWS, {"prompt": "elk", "completion": "{}"}])
    refused = cli("check", *basics, "data.schema=word.json", "data.holdout=0")
    assert refused.status == 2
    assert f"rows.jsonl:{len(ROWS) + 1}: the answer breaks data.schema" in refused.err
    both = cli("check", *basics, "data.schema=auto", "data.choices=auto")
    assert "data.choices restricts the answers too" in both.err


def test_the_id_counts_the_content_and_the_order_of_a_schema(basics):
    def id_with(setting):
        return resolve(compose([*basics, f"data.schema={setting}"]).recipe).id

    Path("word.yaml").write_text(to_yaml(WORD), encoding="utf-16")
    reordered = WORD | {"properties": dict(reversed(PROPERTIES.items()))}
    assert id_with("word.json") == id_with("word.yaml") == id_with(json.dumps(WORD))
    assert (
        len({id_with(each) for each in ("null", "auto", "word.json", json.dumps(reordered))}) == 4
    )
    composed = compose([*basics, "data.schema=word.json"])
    assert (
        portable_settings(resolve(composed.recipe).recipe, composed)["data"]["schema"]
        == "./word.json"
    )


def test_a_schema_in_the_recipe_survives_hydra_and_saving(basics):
    Path("priced.yaml").write_text(
        r"""
vars: {units: [kg, g]}
data:
  schema:
    properties:
      z.unit: {enum: "${vars.units}", description: "As in ${amount} kg"}
      a.tier: {$ref: "#/$defs/tier"}
      type: {type: [object, null], const: {type: null}}
    $defs:
      tier: {pattern: '^\${1,3}$', description: '\${seed}'}
"""
    )
    expected = {
        "properties": {
            "z.unit": {"enum": ["kg", "g"], "description": "As in ${amount} kg"},
            "a.tier": {"$ref": "#/$defs/tier"},
            "type": {"type": ["object", "null"], "const": {"type": None}},
        },
        "$defs": {"tier": {"pattern": r"^\${1,3}$", "description": "${seed}"}},
    }
    recipe = compose(["recipe=priced.yaml", *basics]).recipe
    assert recipe.data.schema == json.dumps(expected)
    Path("saved.yaml").write_text(recipe_to_yaml(recipe))
    assert read_saved_recipe(Path("saved.yaml")).data.schema == json.dumps(expected)
    assert compose(["recipe=saved.yaml"]).recipe.data.schema == json.dumps(expected)
    from_python = as_override_arguments({"data": {"schema": expected}})
    assert compose(from_python).recipe.data.schema == json.dumps(expected)
    assert compose([f"data.schema={json.dumps(expected)}"]).recipe.data.schema == json.dumps(
        expected
    )
    replaced = compose(["recipe=priced.yaml", *basics, "data.schema={type: array}"]).recipe
    assert replaced.data.schema == '{"type": "array"}'


@pytest.mark.slow
def test_a_run_without_a_schema_imports_neither_library():
    code = "import sys, runner.api, runner.scoring.scorer; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"llguidance", "jsonschema_rs"} & set(modules)
