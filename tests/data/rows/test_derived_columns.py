"""Formats and dotted names in `data.columns` give the rows that a converter script would."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.compose import compose
from runner.config.sources import Source
from runner.data.rows.builder import read_rows
from runner.data.rows.derived_columns import derived_value
from runner.data.rows.prompts import read_prompt_rows
from runner.errors import UserError

from support.data_files import contents, jsonl, read
from support.scans import scan_of

SQL = {"prompt": "{schema} Q: {question}", "completion": "sql"}
RECORD = {"schema": "t(a)", "question": "How many?", "sql": "SELECT 1"}
NESTED = {
    "request": {"text": "Play jazz", "Tags": ["x", "y"], "a.b": {"c": 5}},
    "request.text": "its own",
    "ok": True,
    "out": "done",
}


def prompt_of(setting, record=NESTED):
    [row] = read(
        "a.jsonl", jsonl(record, record), columns={"prompt": setting, "completion": "out"}
    )[:1]
    return row.messages[0]["content"] if hasattr(row, "messages") else row.reason


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("setting", "prompt"),
    [
        ("request.text", "its own"),
        ("{request.text}!", "its own!"),
        ("request.tags.1", "y"),
        ("{request.Tags[0]}{ request.Tags.-1 }", "xy"),
        ("request.a.b.c", "5"),
        ("{ok} {request.Tags}", 'true ["x", "y"]'),
        ('{{"a": {{{ok}}}}}', '{"a": {true}}'),
    ],
)
def test_names_reach_into_objects_and_lists(setting, prompt):
    assert prompt_of(setting) == prompt


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("{ok} {reqest.text}", "no field 'reqest.text' among .*did you mean request"),
        ("request.txt", "`request` has no field 'txt'"),
        ("request.Tags.2", "`request.Tags` has no item 2"),
        ("request.Tags.name", "name an item, as in request.Tags.0.name"),
        ("{out.__class__}", "`out` is text, so it has no field '__class__'"),
        ("{ok} {out:>99999999999}", "no field 'out:>99999999999'"),
        ('{ok} as {"a": 1}', "write {{ and }}"),
    ],
)
def test_a_name_that_reaches_nothing_is_a_bad_row(setting, cause):
    with pytest.raises(ValueError, match=f"^data.columns.prompt: .*{cause}"):
        raise ValueError(prompt_of(setting))


@given(st.lists(st.text("{}ab.\\$ %\n"), min_size=2, max_size=2), st.text("{}x "))
def test_a_format_is_filled_in_as_python_would_and_values_stay_text(values, literal):
    fields = {"a": values[0], "b": values[1] + "{a}"}
    setting = "{a}" + literal.replace("{", "{{").replace("}", "}}") + " {b}"
    assert derived_value(setting, fields, False, False) == setting.format(**fields)


def test_a_row_that_lacks_a_field_is_named_with_its_line(here):
    lacking = {"question": "Why?", "sql": "x"}
    blank = RECORD | {"schema": "", "question": " "}
    rows = read("a.jsonl", jsonl(RECORD, lacking, RECORD | {"schema": None}, blank), columns=SQL)
    assert contents(rows[:1]) == [["t(a) Q: How many?", "SELECT 1"]]
    assert [(row.source, row.reason.partition(" among")[0]) for row in rows[1:]] == [
        ("a.jsonl:2", "data.columns.prompt: there is no field 'schema'"),
        ("a.jsonl:3", "data.columns.prompt: `schema` is null"),
        ("a.jsonl:4", "the prompt is empty"),
    ]
    with pytest.raises(
        UserError, match=r"a.jsonl:1: data.columns.prompt: there is no field 'schema'"
    ):
        read("a.jsonl", jsonl({"x": 1, "sql": "y"}), columns=SQL)


def test_a_field_in_a_format_is_neither_unused_nor_added_twice(here):
    record = {"context": "C", "question": "Q", "answer": "A", "id": 1}
    columns = {"prompt": "{context}|{question}"}
    [row] = read("a.jsonl", jsonl(record), columns=columns)
    assert (contents([row]), row.unused_fields, row.fields) == ([["C|Q", "A"]], ("id",), record)
    [(fields, prompt)] = read_prompt_rows(here / "a.jsonl", columns)
    assert (fields, prompt.messages) == (record, row.messages[:1])


def test_a_column_whose_name_has_braces_is_that_column(here):
    rows = read("a.csv", "Price {x},x,answer\n5,6,ok\n", columns={"prompt": "Price {x}"})
    assert contents(rows) == [["5", "ok"]]


def test_every_file_type_gives_the_same_rows_and_prompts(here):
    records = [
        {"meta": {"user": "u1", "topic": "A"}, "request": {"text": "é"}, "slots": {"x": "1"}},
        {"meta": {"user": "u2", "topic": "B"}, "request": {"text": "b"}, "slots": {"y": ["2"]}},
    ]
    columns = {"system": "Topic {meta.topic}", "prompt": "request.text", "completion": "slots"}
    (here / "a.jsonl").write_text(jsonl(*records))
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    pd.json_normalize(records).assign(slots=[json.dumps(each["slots"]) for each in records]).to_csv(
        "flat.csv"
    )
    with open("cells.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [records[0], *(map(json.dumps, each.values()) for each in records)]
        )
    for name in ("a.jsonl", "a.parquet", "flat.csv", "cells.csv"):
        rows = list(read_rows(Source(path=name, columns=columns), group_by="meta.user"))
        assert contents(rows) == [["Topic A", "é", '{"x": "1"}'], ["Topic B", "b", '{"y": ["2"]}']]
        assert [row.group for row in rows] == ["u1", "u2"]
        prompts = [prompt.messages for _, prompt in read_prompt_rows(here / name, columns)]
        assert prompts == [row.messages[:2] for row in rows]


def test_a_prompt_file_with_only_part_of_a_format_is_refused(here):
    (here / "a.csv").write_text("question\nWhy?\n")
    with pytest.raises(UserError, match=r"a.csv:2: .* no field 'schema'"):
        read_prompt_rows(here / "a.csv", SQL)
    (here / "b.csv").write_text("prompt\nWhy?\n")
    assert read_prompt_rows(here / "b.csv", SQL)[0][1].text == "Why?"


def test_bare_prompts_are_sent_as_they_stand_with_a_warning(here, capsys):
    (here / "a.txt").write_text("Why?\n")
    assert read_prompt_rows(here / "a.txt", {"prompt": "Bare: {text}"})[0][1].text == "Why?"
    assert "sent as it stands" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["{schema} Q: {question}", "{text}", "A, b: {x}", "a.b[0]"])
def test_a_format_needs_no_second_quotes_on_the_command_line(basics, setting):
    recipe = compose([*basics, f"data.columns.prompt={setting}"]).recipe
    assert recipe.data.columns == {"prompt": setting}


def test_an_unquoted_format_in_a_file_is_explained(cli, here):
    (here / "r.yaml").write_text("data:\n  train: rows.jsonl\n  columns:\n    prompt: {text}\n")
    assert 'put a format in quotes, as in "{text}"' in cli("check", "recipe=r.yaml").err


@pytest.mark.parametrize(
    "template", ["{schema} Q: {prompt} A:{response}", "{prompt} {prompt}{response}{a.b}"]
)
def test_a_field_in_the_template_points_to_the_columns(cli, basics, template):
    answer = cli("check", *basics, f"data.template={template}")
    assert (answer.status, "with data.columns" in answer.err) == (2, True)


def test_other_braces_in_a_template_are_text(cli, basics):
    template = '{"a": 1} \\boxed{x} {} {prompt}{response}'
    assert '{"a": 1} \\boxed{x} {} ' in cli("preview", *basics, f"data.template={template}").out


def test_a_field_that_is_empty_throughout_is_noted(here):
    (here / "a.csv").write_text("schema,question,sql\nt,,x\nu,,y\n")
    notes = []
    list(read_rows(Source(path="a.csv", columns=SQL), note=notes.append))
    assert notes == ["a.csv: `question` is empty in the first 2 rows."]


@pytest.mark.parametrize(
    "setting", [{"system": "Tables: {schema}"}, {"template": "{{ schema }}{{ messages }}"}]
)
def test_a_field_in_the_system_prompt_or_in_jinja_points_to_the_columns(here, setting):
    rows = [{"schema": "t", "question": "q", "answer": "a"}]
    with pytest.raises(UserError, match=r"field `schema`.* with data.columns"):
        scan_of(rows, **setting)
    assert scan_of(rows, **setting, ignore="schema").formats == {"prompt_completion": 1}


def test_a_list_of_words_as_the_prompt_points_to_a_format(here):
    [row] = read("a.jsonl", jsonl({"tokens": ["a"], "answer": "b"}), columns={"prompt": "tokens"})
    assert "data.columns.prompt={tokens}" in row.reason
