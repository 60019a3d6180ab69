"""Answers that are objects, lists, printed turns or class numbers are trained as they are meant."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.compose import compose
from runner.config.python_values import as_override_arguments
from runner.config.sources import Source
from runner.data.files.in_memory import save_rows
from runner.data.rows.builder import read_rows
from runner.data.rows.values import parse_if_string
from runner.errors import UserError
from runner.scoring.answer_scores import with_labels_spelt_alike
from runner.scoring.restrictions import choices_of
from runner.scoring.scored_answer import Prediction
from runner.scoring.sets import held_out_sets

from support.data_files import ANSWER, USER, contents, jsonl, read
from support.scans import scan_of

pytestmark = pytest.mark.usefixtures("here")


def rows_of(path, **options):
    return list(read_rows(Source(path=str(path)), **options))


@pytest.mark.parametrize(
    "answer",
    [
        {"item": "lämp", "count": 2, "tags": [None, True, 1.5]},
        ["a", "b"],
        [{"name": "Ada", "role": "assistant"}, {"from": "Rome", "value": 3}],
        {"role": "admin", "content": "all"},
        {},
    ],
)
@pytest.mark.parametrize(
    "record",
    [
        lambda answer: {"prompt": "q", "completion": answer},
        lambda answer: {"instruction": "q", "output": answer},
        lambda answer: {"prompt": [USER], "completion": answer},
        lambda answer: {"messages": [USER, {"role": "assistant", "content": answer}]},
    ],
)
def test_an_object_or_a_list_is_trained_as_its_json(record, answer):
    rows = read("a.jsonl", jsonl(record(answer), record(answer)))
    assert contents(rows[:1]) == [["q", json.dumps(answer, ensure_ascii=False)]]


def test_both_sides_of_a_pair_may_be_objects(here):
    (here / "a.jsonl").write_text(jsonl({"prompt": "q", "chosen": {"a": 1}, "rejected": []}))
    [row] = rows_of("a.jsonl", kind="pairs")
    assert contents(row.sides) == [["q", '{"a": 1}'], ["q", "[]"]]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"a": float("nan")}, "holds NaN"),
        ({"a": "\ud800"}, "half a character"),
        ([{"role": "asistant", "content": "a"}], "role 'asistant' is unknown"),
    ],
)
def test_an_answer_that_is_no_json_is_a_bad_row(answer, cause):
    [row] = read("a.jsonl", json.dumps({"prompt": "q", "completion": answer}))
    assert cause in row.reason


def test_the_nulls_that_arrow_adds_are_not_trained(here):
    answers = [{"a": "1"}, {"b": {"c": "2"}}]
    data = datasets.Dataset.from_dict({"prompt": ["p", "q"], "completion": answers})
    data.to_parquet("a.parquet")
    for path in (
        "a.parquet",
        save_rows("data", data, here),
        save_rows("data", data.data.table, here),
    ):
        assert [json.loads(texts[1]) for texts in contents(rows_of(path))] == answers


@pytest.mark.parametrize("as_cell", [list, lambda turns: np.array(turns), json.dumps])
def test_turns_that_to_csv_printed_are_turns(as_cell):
    long_answer = {"role": "assistant", "content": 'It\'s "so"\n} {' * 9}
    pd.DataFrame({"prompt": [as_cell([USER])], "completion": [as_cell([long_answer])]}).to_csv(
        "a.csv"
    )
    pd.DataFrame({"prompt": ["q"], "completion": [as_cell([long_answer])]}).to_csv("b.csv")
    pd.DataFrame({"messages": [as_cell([USER, long_answer])]}).to_csv("c.csv")
    for path in ("a.csv", "b.csv", "c.csv"):
        assert rows_of(path)[0].messages == [USER, long_answer]
    sides = {"chosen": [as_cell([USER, long_answer])], "rejected": [as_cell([USER, ANSWER])]}
    pd.DataFrame({"prompt": ["q"], **sides}).to_csv("d.csv")
    [pair] = rows_of("d.csv", kind="pairs")
    assert [side.messages for side in pair.sides] == [[USER, long_answer], [USER, ANSWER]]


@given(
    st.lists(st.dictionaries(st.sampled_from("ab"), st.text("'\"\\ {}\né"), min_size=1), min_size=1)
)
def test_printed_lists_are_read_back(objects):
    assert parse_if_string(str(objects), "it") == objects
    assert parse_if_string(str(np.array(objects)), "it") == objects


def test_printed_turns_that_cannot_be_read_back_name_the_cause():
    turn = {"role": "assistant", "content": "a", "tool_calls": np.array([], object)}
    pd.DataFrame({"prompt": ["q", "r"], "completion": [[turn], "['plain', 'text']"]}).to_csv(
        "a.csv"
    )
    bad, text = rows_of("a.csv")
    assert "as `to_csv` prints it" in bad.reason
    assert contents([text]) == [["r", "['plain', 'text']"]]


def test_an_openai_preference_row_is_one_pair(cli, here):
    tool = {"type": "function", "function": {"name": "f", "parameters": {}}}
    sides = {"preferred_output": [ANSWER], "non_preferred_output": [ANSWER | {"content": "b"}]}
    records = [{"input": {"messages": [USER], **more}, **sides} for more in ({"tools": [tool]}, {})]
    (here / "a.jsonl").write_text(jsonl(*records))
    rows = rows_of("a.jsonl", kind="pairs")
    assert [contents(row.sides) for row in rows] == [[["q", "a"], ["q", "b"]]] * 2
    assert [row.tools for row in rows] == [[tool], None]
    assert "Set up for DPO" in cli("init", "mine", "data.train=a.jsonl").err


def test_class_numbers_take_their_names_and_unlabelled_rows_are_counted_out(here):
    label = datasets.ClassLabel(names=["bad", "good"])
    features = datasets.Features(
        prompt=datasets.Value("string"), completion=label, tags=datasets.List(label)
    )
    columns = {"prompt": list("pqr"), "completion": [1, -1, 0], "tags": [[0, 1]] * 3}
    data = datasets.Dataset.from_dict(columns, features)
    data.to_parquet("a.parquet")
    data.save_to_disk("saved")
    for path in ("a.parquet", "saved"):
        scan = scan_of([], train=path, holdout=0.0, choices="auto")
        assert (choices_of(scan.recipe), scan.marked_bad) == (["bad", "good"], 1)
    in_memory = rows_of(save_rows("data", data, here))
    assert contents(in_memory[::2]) == [["p", "good"], ["r", "bad"]]
    tags = scan_of([], train="a.parquet", holdout=0.0, columns={"completion": "tags"})
    assert next(tags.rows())[1].messages[1]["content"] == '["bad", "good"]'
    for columns in ({"completion": "It is {completion}"}, {"text": "{prompt} {completion}"}):
        assert scan_of([], train="a.parquet", holdout=0.0, columns=columns).marked_bad == 1
    stored = scan_of([], train="a.parquet", holdout=0.0, choices="auto", labels="stored")
    assert choices_of(stored.recipe) == ["-1", "0", "1"]


def test_integer_labels_that_pandas_made_floats_are_integers(here):
    frame = pd.DataFrame({"prompt": list("pqr"), "completion": [0, 1, None]})
    frame.to_parquet("a.parquet")
    frame.to_json("a.jsonl", orient="records", lines=True)
    for path in ("a.parquet", "a.jsonl", save_rows("data", frame, here)):
        assert contents(rows_of(path)[:2]) == [["p", "0"], ["q", "1"]]
    assert contents(rows_of("a.jsonl", labels="stored")[:2]) == [["p", "0.0"], ["q", "1.0"]]
    in_format = read_rows(Source(path="a.parquet", columns={"completion": "Class {completion}"}))
    assert contents([next(in_format)]) == [["p", "Class 0"]]
    ratings = save_rows("data", frame.assign(completion=[1.0, 1.5, 2.0]), here)
    assert [texts[1] for texts in contents(rows_of(ratings))] == ["1.0", "1.5", "2.0"]


@pytest.mark.parametrize(
    "labels", [["1.1", "1.10", "2_1"], ["True", "False", "null"], ["007", "1e3", "+1", "a b"]]
)
def test_choices_stay_as_written(basics, here, labels):
    listed = f"[{', '.join(labels)}]"
    assert compose([*basics, f"data.choices={listed}"]).recipe.data.choices == labels
    (here / "r.yaml").write_text(f"data:\n  choices: {listed}\n")
    assert compose(["recipe=r.yaml", *basics]).recipe.data.choices == labels
    from_python = as_override_arguments({"data.choices": labels})
    assert compose([*basics, *from_python]).recipe.data.choices == labels


def test_choices_whose_spelling_is_lost_must_be_quoted(basics, here):
    (here / "r.yaml").write_text("vars: {labels: [1.10, 2]}\ndata:\n  choices: ${vars.labels}\n")
    with pytest.raises(UserError, match="in quotes"):
        compose(["recipe=r.yaml", *basics])


@pytest.mark.parametrize(
    "answers", [[{"item": "it's", "ok": True}, {"item": None}], [["a", "b"], []]]
)
def test_a_column_of_objects_that_to_csv_printed_is_json(answers):
    columns = {"prompt": ["p", "q"], "completion": answers}
    pd.DataFrame(columns).to_csv("a.csv")
    assert [texts[1] for texts in contents(rows_of("a.csv"))] == list(map(json.dumps, answers))
    assert contents(rows_of("a.csv", labels="stored"))[0][1] == str(answers[0])
    pd.DataFrame(columns | {"completion": [str(answers[0]), "None"]}).to_csv("code.csv")
    assert contents(rows_of("code.csv"))[0][1] == str(answers[0])


def test_a_schema_keeps_the_nulls_from_arrow_that_it_requires():
    answers = [{"order": None, "topic": "a"}, {"order": 1, "topic": "b"}]
    pd.DataFrame({"prompt": ["p", "q"], "completion": answers}).to_parquet("a.parquet")
    schema = {"properties": {"order": {}, "topic": {}}, "required": ["order"]}
    scan = scan_of([], train="a.parquet", holdout=0.0, schema=schema)
    assert [row.messages[1]["content"] for _, row, _ in scan.rows()] == list(
        map(json.dumps, answers)
    )


def test_whole_numbers_are_one_label_without_choices_too():
    def references(*pairs):
        predictions = [Prediction("", {}, "", *pair) for pair in pairs]
        return [each.reference for each in with_labels_spelt_alike(predictions)]

    assert references(("0", "0.0"), ("1", "1.0"), ("1", "0.0")) == ["0.0", "1.0", "1.0"]
    assert references(("1", "1.0"), ("1.0", "1.0")) == ["1", "1.0"]
    assert references(("3", "3.0"), ("3.1", "3.1")) == ["3", "3.1"]


@pytest.mark.parametrize(
    ("trained", "scored", "references"),
    [
        (["0.0", "1.0"], ["0", "1"], ["0.0", "1.0"]),
        (["0", "1"], ["0.0", "1.0"], ["0", "1"]),
        (["1", "1.0"], ["1.0", "1"], ["1.0", "1"]),
        (["1.1", "2"], ["1.10", "2.00"], ["1.10", "2.00"]),
    ],
)
def test_a_whole_number_is_one_label_in_two_files(trained, scored, references):
    for name, labels in {"a.csv": trained, "b.csv": scored}.items():
        pd.DataFrame({"prompt": ["p", "q"], "completion": labels}).to_csv(name)
    [held_out] = held_out_sets(scan_of([], train="a.csv", eval="b.csv", choices="auto").recipe)
    assert [question.answer["content"] for question in held_out.questions] == references


@pytest.mark.parametrize(
    "table",
    [
        "text,prediction,confidence,\nmy card,lost,0.9,\n",
        ",text,prediction,confidence\n0,my card,lost,0.9\n",
        "Unnamed: 0,text,prediction,confidence\n0,my card,lost,0.9\n",
    ],
)
def test_a_teachers_file_with_a_nameless_column_trains_its_labels(tmp_path, table):
    (file := tmp_path / "labelled.csv").write_text(table)
    (row,) = read_rows(Source(path=str(file)))
    assert [turn["content"] for turn in row.messages] == ["my card", "lost"]
