"""A model behind the runner's own server gives the answers and scores that it gives here."""

import pytest

import runner

from support import tiny
from support.facts import FACTS, run_on_facts
from support.servers import serve_command
from support.tickets import table, write_tickets

TICKETS = ["data.columns={prompt: text, completion: category}", "data.choices=auto"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    return run_on_facts(tmp_path_factory.getbasetemp(), models)


@pytest.fixture(scope="module")
def url(run):
    with serve_command(run.path, "--api-key=sesame") as (_, url):
        yield url


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame")


def test_a_run_and_its_served_copy_stand_in_one_table(cli, run, url):
    scored = cli(
        "eval", run.path, "served", "--endpoint", url, "--no-base", "--json", "--out=o.csv"
    )
    here, there = scored.json
    assert (here["kind"], there["kind"], "eval_loss" in there) == ("run", "model", False)
    assert here["exact_match"] == there["exact_match"] == 1
    assert there["p_values"] == {run.id: {"exact_match": 1.0}}
    (column,) = (name for name in table("o.csv")[0] if name.startswith("prediction_of_served@"))
    assert [row[column] for row in table("o.csv")] == list(FACTS.values())


def test_shots_choices_and_confidence_are_as_here(cli, run, url):
    write_tickets("train.csv", 30)
    write_tickets("new.csv", 9, seed=1)
    shared = [
        "--file=new.csv",
        "data.train=train.csv",
        "data.shots=2",
        "data.system=Sort",
        *TICKETS,
    ]
    cli("generate", run.model_dir, "--out=here.csv", *shared)
    cli("generate", "served", "--out=there.csv", "--endpoint", url, *shared)
    for here, there in zip(table("here.csv"), table("there.csv"), strict=True):
        assert float(there.pop("confidence")) == pytest.approx(float(here.pop("confidence")), 1e-4)
        assert there == here


def test_a_schema_is_kept_as_here(here, run, url):
    tiny.write_rows("s.json", [{"type": "array", "items": {"type": "boolean"}, "maxItems": 3}])
    options = {"overrides": ["data.schema=s.json"]}
    expected = runner.generate(run.model_dir, list(FACTS), **options)
    assert runner.generate("served", list(FACTS), endpoint=url, **options) == expected


def test_a_lone_name_is_the_endpoint_s_even_if_a_run_here_has_it(cli, run, url, monkeypatch):
    asking = ["generate", run.id, "Where is Quor?", "--endpoint", url]
    assert cli(*asking).out == "big red fox\n"
    monkeypatch.delenv("OPENAI_API_KEY")
    assert (
        "Put its key in OPENAI_API_KEY" in cli("generate", run.path, "owl", "--endpoint", url).err
    )


@pytest.mark.parametrize("override", ["hardware=cpu", "data.template=chatml", "model.revision=a"])
def test_a_key_without_effect_there_is_refused(cli, url, override):
    assert "no effect" in cli("generate", "served", "owl", override, "--endpoint", url).err
