"""`data.transform` gives the rows that a converter script would, wherever a run reads data."""

import json
import random
import shutil
from pathlib import Path

import pytest

import runner
from runner.config.sources import Source
from runner.data.rows.builder import read_rows
from runner.errors import UserError

from support import tiny
from support.data_files import contents, jsonl
from support.scans import scan_of, sides_of

CODE = """
import os, pathlib, random

seen = set()

def pair(record, prefix=""):
    pathlib.Path("ran").touch()
    print("noise")
    if record["q"] == "skip":
        return None
    record["q"] = prefix + record["q"]
    return {"prompt": record["q"], "completion": record.get("a", "").upper()}

def fails(record):
    return {"prompt": "q", "completion": str(1 / record["n"])} if record["n"] < 2 else "text"

def varied(record):
    if record["q"] not in seen:
        seen.add(record["q"])
        for _ in range(3):
            yield {"prompt": f"{record['q']} {random.random()}", "completion": record["q"]}

def unrepeatable(record):
    return {"prompt": os.urandom(4).hex(), "completion": "a"}
"""
RECORDS = [{"q": f"question {n}", "a": f"answer {n}"} for n in range(30)]


@pytest.fixture(autouse=True)
def code(here):
    (here / "shaping.py").write_text(CODE)


def transformed(records, name, notes=None, **args):
    Path("a.jsonl").write_text(jsonl(*records))
    source = Source(path="a.jsonl", transform={"_target_": f"shaping.{name}", "args": args})
    return list(read_rows(source, note=(notes if notes is not None else []).append))


def test_a_record_becomes_a_row_or_is_counted_out(capsys):
    notes = []
    rows = transformed([RECORDS[0], {"q": "skip"}, RECORDS[1]], "pair", notes, prefix="> ")
    assert contents(rows) == [["> question 0", "ANSWER 0"], ["> question 1", "ANSWER 1"]]
    assert [row.source for row in rows] == ["a.jsonl:1", "a.jsonl:3"]
    assert notes == ["a.jsonl: data.transform returned nothing for 1 row."]
    assert capsys.readouterr().out == ""


def test_a_failure_is_named_with_its_line():
    _, raised, wrong = transformed([{"n": 1}, {"n": 0}, {"n": 2}], "fails")
    assert (raised.source, "raised ZeroDivisionError" in raised.reason) == ("a.jsonl:2", True)
    assert (wrong.source, "returned 'text'" in wrong.reason) == ("a.jsonl:3", True)
    with pytest.raises(UserError, match=r"shaping.pair: it cannot be called .* 'suffix'"):
        transformed(RECORDS, "pair", suffix="!")


def test_a_random_transform_with_state_gives_the_same_rows_at_each_reading():
    state = random.getstate()
    first, second = (contents(transformed(RECORDS * 2, "varied")) for _ in range(2))
    assert first == second
    assert len({prompt for prompt, _ in first}) == len(first) == 90
    assert random.getstate() == state


def test_rows_made_from_one_record_stay_on_one_side():
    sides = sides_of(scan_of(RECORDS, transform="shaping.varied"))
    trained, held_out = ({row["completion"] for row in side} for side in sides)
    assert (len(trained), len(held_out), trained & held_out) == (27, 3, set())
    few = scan_of(RECORDS[:3], transform="shaping.varied", holdout=0.25)
    assert list(map(len, sides_of(few))) == [7, 2]


def test_a_transform_that_cannot_be_repeated_is_refused():
    with pytest.raises(UserError, match=r"split.jsonl:1: data.transform gave another row"):
        list(scan_of(RECORDS, transform="shaping.unrepeatable").rows())


def test_the_code_counts_in_the_id_and_in_the_cache(cli, basics, here):
    tiny.write_rows("rows.jsonl", RECORDS)

    def check_and_preview():
        arguments = [*basics, "data.transform._target_=shaping.pair"]
        return cli("check", *arguments, "--json").json["id"], cli("preview", *arguments).out

    first_id, first_rows = check_and_preview()
    (here / "shaping.py").write_text(CODE.replace("upper", "title"))
    second_id, second_rows = check_and_preview()
    assert first_id != second_id
    assert ("ANSWER" in first_rows, "Answer" in second_rows) == (True, True)


def test_a_run_reads_all_rows_alike_and_a_stranger_s_transform_needs_trust(
    cli, basics, train, here, trust_record
):
    tiny.write_rows("rows.jsonl", RECORDS)
    tiny.write_rows(
        "plain.jsonl", [{"prompt": f"> {r['q']}", "completion": r["a"].upper()} for r in RECORDS]
    )
    tiny.write_rows("new.jsonl", [{"q": "question 3", "id": 9}])
    scoring = ["metrics=[exact_match]", "data.choices=auto"]
    run = train("data.transform={_target_:shaping.pair,args:{prefix:'> '}}", *scoring)
    tiny.assert_same_weights(run, train("data.train=plain.jsonl"))

    [answer] = cli("generate", run.path, "--file", "new.jsonl", "--json").json
    assert answer["prompt"] == "> question 3"
    [by_row], by_text = (
        runner.generate(run, [{"q": "question 3"}]),
        runner.generate(run, "> question 3"),
    )
    assert by_row.text == by_text.text == answer["text"]
    first = cli("eval", run.path, "--out", "out.jsonl", "--json").json
    written = json.loads((here / "out.jsonl").read_text().splitlines()[0])
    assert written["prompt"] == "> " + written["q"]
    again = cli("eval", run.path, "data.eval=out.jsonl", "--json").json
    assert again[-1]["eval_loss"] == pytest.approx(first[-1]["eval_loss"])

    shutil.rmtree(trust_record)
    shutil.rmtree(here / "outputs" / ".cache")
    for name in ("ran", run.path / "trained_rows.npy", run.path / "choices.json"):
        Path(name).unlink()
    for command in (["eval"], ["generate", "--file=new.jsonl"], ["generate", "hello"]):
        assert "--trust-code" in cli(command[0], run.path, *command[1:]).err
    assert "--trust-code" in cli("check", f"recipe={run.path}").err
    assert "--trust-code" in cli("report", run.path, "data.eval=out.jsonl").err
    assert cli("report", run.path).status == 0
    stage = [*basics, "data.train=plain.jsonl", f"model.source={run.path}"]
    assert cli("check", *stage).status == 0
    assert not (here / "ran").exists()
    assert cli("generate", run.path, "--file=new.jsonl", "--trust-code").status == 0


def test_eval_never_takes_a_part_of_a_format_for_the_whole_prompt(cli, train):
    tiny.write_rows(
        "rows.jsonl", [{"topic": "t", "question": r["q"], "sql": r["a"]} for r in RECORDS]
    )
    run = train("data.columns.prompt={topic}: {question}", "data.columns.completion=sql")
    tiny.write_rows("part.jsonl", [{"question": "q", "answer": "a"}])
    assert cli("eval", run.path, "data.eval=part.jsonl").status == 2
    tiny.write_rows("whole.jsonl", [{"prompt": "t: q", "answer": "a"}])
    tiny.write_rows("fields.jsonl", [{"topic": "t", "question": "q", "sql": "a"}])
    whole, fields = (
        runner.evaluate(run, data=Path(name)) for name in ("whole.jsonl", "fields.jsonl")
    )
    assert whole.scores == fields.scores
