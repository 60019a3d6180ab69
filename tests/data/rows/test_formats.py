"""Data formats are detected from field names, and their fields become messages."""

import json
from pathlib import Path

import pytest

from runner.config.sources import Source
from runner.data.rows.builder import read_rows

from support.data_files import ANSWER, USER, contents, jsonl, read


def test_types_may_differ_between_rows(here):
    rows = [
        {"instruction": "2+2", "input": None, "output": "four", "extra": [1]},
        {"instruction": "Add", "input": "2, 2", "output": 4, "extra": "x"},
    ]
    assert contents(read("a.jsonl", jsonl(*rows))) == [["2+2", "four"], ["Add\n\n2, 2", "4"]]


@pytest.mark.parametrize(
    ("fields", "keys", "format"),
    [
        ({"input": "q", "output": "a"}, {}, "prompt_completion"),
        ({"prompt": [USER], "completion": [ANSWER]}, {}, "prompt_completion"),
        ({"instruction": "q", "input": "", "output": "a", "text": "q a"}, {}, "alpaca"),
        ({"instruction": "q", "context": "", "response": "a"}, {}, "alpaca"),
        ({"prompt": "q", "messages": json.dumps([USER, ANSWER])}, {}, "messages"),
        ({"text": "q", "label": "a"}, {"columns": {"prompt": "Text", "completion": "label"}}, None),
        ({"text": "t", "question": "q", "answer": "a"}, {"format": "prompt_completion"}, None),
    ],
)
def test_formats_are_detected_or_named(here, fields, keys, format):
    [row] = read("a.jsonl", jsonl(fields), **keys)
    assert (row.format, row.messages) == (format or "prompt_completion", [USER, ANSWER])


def test_a_row_that_lacks_a_field_is_not_reread_as_another_format(here):
    whole = {"instruction": "q", "output": "a", "text": "t", "id": 1}
    rows = [{"instruction": "q", "text": "t"}, whole, whole, {"instruction": "q", "output": "a"}, 5]
    first, second, _, ungrouped, scalar = read("a.jsonl", jsonl(*rows), group_by="id")
    assert "'output'" in first.reason
    assert second.group == "1"
    assert "data.group_by" in ungrouped.reason
    assert "not an object" in scalar.reason


def test_an_empty_list_as_the_prompt_is_a_bad_row(here):
    [row] = read("a.jsonl", jsonl({"prompt": [], "completion": [ANSWER]}))
    assert "has no user turn" in row.reason


def test_a_pair_of_texts_may_follow_a_system_turn_with_an_unknown_key(here):
    system = {"role": "system", "content": "s", "lang": "en"}
    pair = {"messages": [system], "chosen": "Why? So.", "rejected": "Why? No."}
    Path("a.jsonl").write_text(jsonl(pair))
    [row] = read_rows(Source(path="a.jsonl"), kind="pairs")
    assert contents(row.sides) == [["s", "Why?", "So."], ["s", "Why?", "No."]]
