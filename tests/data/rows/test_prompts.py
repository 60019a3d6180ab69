"""The files that `generate --file` takes."""

import gzip

import pytest

from runner.data.rows.prompts import read_prompt_rows
from runner.errors import UserError

ASKED = ["Who rules, and where?", "Why?"]


def texts(path):
    return [prompt.text for _, prompt in read_prompt_rows(path, {}) if prompt]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Who rules, and where?\r\n\r\nWhy?"),
        ("a", "Who rules, and where?\nWhy?\n"),
        ("a.csv", "Who rules, and where?\nWhy?\n"),
        ("a.csv", 'question,answer\n"Who rules, and where?",the owl\nWhy?,\n'),
        ("a.csv", "Our FAQ;\n\nAnswer;Question\nthe owl;Who rules, and where?\n;\nso;Why?\n"),
        ("a.csv", "prompt\nWho rules, and where?\nWhy?\n"),
        ("a.jsonl", '"Who rules, and where?"\n{"question": "Why?"}\n{"prompt": ""}\n'),
        ("a.json", '[{"prompt": "Who rules, and where?"},\n {"prompt": "Why?"}]'),
        ("a.jsonl.gz", '{"prompt": "Who rules, and where?"}\n{"prompt": "Why?"}\n'),
    ],
)
def test_each_layout_gives_the_same_prompts(tmp_path, name, text):
    pack = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(pack(text.encode()))
    assert texts(tmp_path / name) == ASKED


def test_an_instruction_takes_its_input_as_in_training(tmp_path):
    (tmp_path / "a.csv").write_text("instruction,input,output\nAdd.,1 and 2,3\nSing.,,la\n")
    assert texts(tmp_path / "a.csv") == ["Add.\n\n1 and 2", "Sing."]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.jsonl", '"fine"\n{oops\n', "a.jsonl:2: the line is not valid JSON"),
        ("a.jsonl", '"fine"\n{"body": "x"}\n', "a.jsonl:2: there is no field 'prompt'"),
        ("a.jsonl", '{"prompt": {"a": 1}}\n', "a.jsonl:1: `prompt` is an object"),
        ("a.csv", "question,answer\nWho, then?,the owl\n", "a.csv:2: the row has 3 cells"),
        ("a.txt", " \n", "holds no prompt"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=cause):
        texts(tmp_path / name)


def test_rows_without_a_prompt_are_counted(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"prompt": null}\n{"prompt": " "}\n"Why?"\n')
    assert texts(tmp_path / "a.jsonl") == ["Why?"]
    assert "skipping 2 rows" in capsys.readouterr().err
