"""Files in, rows out: types, encodings, formats and limits."""

import csv
import gzip
import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.sources import Source
from runner.config.text import read_text
from runner.data.files import json_files, records
from runner.data.files.arrow import hub_records
from runner.data.rows.builder import read_rows
from runner.data.rows.row import BadRow
from runner.errors import UserError

PAIRS = [["Café, “ok”?", "Oui;\nmerci"], [" NA", "007 "]]
CSV = 'prompt,completion\n"Café, “ok”?","Oui;\nmerci"\n NA,007 \n'
USER, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("xl/workbook.xml"), "<sheet/>" * 99, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def jsonl(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_file(path, content, group_by=None, **keys):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(Source(path=str(path), **keys), group_by))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, content, **keys: read_file(
        (tmp_path / name).relative_to(tmp_path), content, **keys
    )


def contents(rows):
    return [[message["content"] for message in row.messages] for row in rows]


OBJECTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
SAVED = {
    "clean.csv": CSV,
    "semicolons.csv": 'prompt;completion\nCafé, “ok”?;"Oui;\nmerci"\n NA;007 \n',
    "declared.csv": 'sep=:\nprompt:completion\nCafé, “ok”?:"Oui;\nmerci"\n NA:007 \n',
    "titled.csv": "Text,\nExported, by us\n\n" + CSV + ",\n\n",
    "spelled.csv": CSV.replace("prompt,completion", " Question ,ANSWER,,"),
    "joined.csv": CSV.replace(" NA", "prompt,completion\n NA"),
    "tabs.tsv": 'prompt\tcompletion\nCafé, “ok”?\t"Oui;\nmerci"\n NA\t007 ',
    "lines.jsonl": "\n" + jsonl(*OBJECTS) + " \n",
    "lines.json": jsonl(*OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False),
    "array.jsonl": json.dumps(OBJECTS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in OBJECTS),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_read_the_same_however_they_are_saved(read, name):
    encodings = ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
    for encoding in [*encodings, "utf-32-be"]:
        for newline in ["\n", "\r\n", "\r"]:
            content = SAVED[name].replace("\n", newline).encode(encoding)
            assert contents(read(name, content)) == PAIRS, (encoding, newline)
    assert contents(read(f"{name}.gz", gzip.compress(SAVED[name].encode("utf-16")))) == PAIRS


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("clean.csv", [2, 4]),
        ("titled.csv", [5, 7]),
        ("lines.jsonl", [2, 3]),
        ("array.json", [2, 6]),
    ],
)
def test_a_row_names_the_line_where_it_starts(read, name, lines):
    assert [row.source for row in read(name, SAVED[name])] == [f"{name}:{n}" for n in lines]


def test_invalid_json_names_its_line_and_the_rest_is_read(read):
    rows = read("a.jsonl", jsonl({"text": "x"}) * 16 + '{"text": \n' + jsonl({"text": "y"}))
    assert (rows[16].source, rows[17].text) == ("a.jsonl:17", "y")
    assert "not valid JSON" in rows[16].reason


def test_a_damaged_line_does_not_turn_utf8_into_windows_1252(read, tmp_path):
    content = '{"text": "café"}\n'.encode() + b'{"text": "\xff\xfe\xe9 \xe9"}\n'
    good, bad = read("a.jsonl", content)
    assert (good.text, bad.source) == ("café", "a.jsonl:2")
    assert "encoding" in bad.reason
    with pytest.raises(UserError, match=r"a\.jsonl:2 .* utf-8"):
        read_text(tmp_path / "a.jsonl")


def test_an_encoding_is_detected_far_into_a_file_or_named(read):
    late = jsonl({"text": "x" * 3_000_000}, {"text": "café"})
    assert read("a.jsonl", late.encode("cp1252"))[1].text == "café"
    assert read("a.txt", "привет".encode("cp1251"), encoding="cp1251")[0].text == "привет"


def test_utf16_is_read_wherever_the_sample_ends(read):
    for start in range(4088, 4098):
        text = "word " * (start // 5) + "x" * (start % 5) + "😀😀 and more"
        assert read("a.txt", text.encode("utf-16"))[0].text == text


@given(
    st.lists(st.sampled_from(["café", "“ok”", "—", "€5", "Größe", "20 °C", "a", "12,"]), min_size=3)
)
def test_western_text_is_read_as_it_was_saved(tmp_path_factory, words):
    text, file = "Note: " + " ".join(words), tmp_path_factory.mktemp("text") / "a.txt"
    for encoding in ("utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert read_file(file, text.encode(encoding))[0].text == text


@pytest.mark.slow
def test_a_guess_is_named_with_its_key_also_from_the_cache(cli, basics):
    Path("a.csv").write_bytes("text\nprzesyłka doszła\nnie ma\n".encode("cp1250"))
    command = [sys.executable, "-m", "runner", "preview", *basics, "data.train=a.csv"]
    for _ in "ab":
        warned = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert (
            len(re.findall(r"a\.csv is not UTF-8, and is read as cp1252.*`encoding`", warned)) == 1
        )
    told = cli("preview", *basics, "data.train={path:a.csv,encoding:cp1250}", "data.holdout=0")
    assert ("przesyłka" in told.out, "UTF-8" in told.err) == (True, False)


def test_csv_cells_stay_the_strings_they_are(read):
    cells = ["NA", "null", "None", "007", "Hello, world", '"Hi," she said']
    assert [row.text for row in read("a.csv", "\n".join(["text", *cells]))] == cells
    assert contents(read("a.csv", 'prompt, completion\nq, "a, b"\n')) == [["q", "a, b"]]


def test_a_csv_row_with_stray_separators_or_quotes_is_reported(read):
    wide, quoted, good = read("a.csv", 'prompt,completion\nq,a,b\n"q" r,a\nq,a\n')
    assert ("3 cells" in wide.reason, quoted.source, good.source) == (True, "a.csv:3", "a.csv:4")


def test_types_may_differ_between_rows(read):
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
def test_formats_are_detected_or_named(read, fields, keys, format):
    [row] = read("a.jsonl", jsonl(fields), **keys)
    assert (row.format, row.messages) == (format or "prompt_completion", [USER, ANSWER])


def test_openai_and_sharegpt_tool_calls_give_the_same_messages(read):
    call = {"name": "add", "arguments": {"x": 1}}
    expected = [
        {"role": "system", "content": "s"},
        USER,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "2"},
        ANSWER,
    ]
    openai = [
        {"role": "developer", "content": "s"},
        {"role": "user", "content": [{"type": "text", "text": "q"}]},
        {"role": "assistant", "tool_calls": [{"function": call | {"arguments": '{"x": 1}'}}]},
        *expected[3:],
    ]
    turns = {"system": "s", "human": "q", "function_call": json.dumps(call), "observation": "2"}
    sharegpt = [{"from": role, "value": text} for role, text in (turns | {"gpt": "a"}).items()]
    for fields in [{"messages": openai}, {"conversations": sharegpt}]:
        [row] = read("a.jsonl", jsonl(fields | {"tools": '[{"name": "add"}]'}))
        assert (row.messages, row.tools) == (
            expected,
            [{"type": "function", "function": {"name": "add"}}],
        )


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([USER, ANSWER | {"content": None}], "turn 2: the assistant's content is null"),
        ([USER, ANSWER | {"content": " "}], "is empty"),
        ([USER, ANSWER | {"content": "\ud83d"}], "lone surrogate"),
        ([USER, ANSWER | {"content": [{"type": "image_url"}]}], "not text"),
        ([USER, ANSWER | {"weight": 0.5}], "`weight`"),
        ([USER, ANSWER | {"tool_calls": [{"name": "f", "arguments": "{"}]}], "not valid JSON"),
        ([USER, USER, ANSWER], "two user turns in a row"),
        ([USER, {"from": "narrator", "value": "x"}], "'narrator' is unknown"),
        ([USER, {"role": "tool", "content": "x"}, ANSWER], "follows no assistant"),
        ([USER, ANSWER, USER], "ends with a user turn"),
        ([], "no user turn"),
        (None, "is null"),
    ],
)
def test_a_bad_conversation_is_reported_by_line(read, messages, reason):
    [row] = read("a.jsonl", "\n" + json.dumps({"messages": messages}))
    assert row.source == "a.jsonl:2"
    assert reason in row.reason


def test_a_row_that_lacks_a_field_is_not_reread_as_another_format(read):
    whole = {"instruction": "q", "output": "a", "text": "t", "id": 1}
    rows = [{"instruction": "q", "text": "t"}, whole, whole, {"instruction": "q", "output": "a"}, 5]
    first, second, _, ungrouped, scalar = read("a.jsonl", jsonl(*rows), group_by="id")
    assert "'output'" in first.reason
    assert second.group == "1"
    assert "data.group_by" in ungrouped.reason
    assert "not an object" in scalar.reason


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.csv", "foo,label\nhello,text\nx,y\n", {}, "'foo', 'label'.*columns.completion="),
        ("a.csv", "story,id\nx,1\n", {"columns": {"text": "stroy"}}, "Did you mean story"),
        ("a.csv", "text\nx\n", {"format": "alpaca"}, "alpaca format"),
        ("a.csv", "text,prompt,completion\nx,y,z\n", {}, "data.format"),
        ("a.csv", "question,answer,solution\nx,y,z\n", {}, "data.columns.completion"),
        ("a.csv", "text,text\nx,y\n", {}, "two columns"),
        ("a.csv", "a,b;c\nd,e;f\n", {}, "`delimiter`"),
        ("a.csv", 'prompt,completion\nq,a\nq,"a\nq,a\n', {}, ":3 opens a quote"),
        ("a.csv", 'prompt,completion\nq,"a\nq,"a"\n', {}, ":2 opens a quote"),
        ("a.csv", workbook(), {}, "workbook"),
        ("a.txt", b"text\nab\0cd\ne", {}, "NUL"),
        ("a.txt", bytes(range(256)), {}, "binary"),
        ("a.txt", "привет мир".encode("cp1251"), {}, "`encoding`"),
        ("a.txt", "x", {"encoding": "utf-9"}, "`encoding`"),
        ("a.txt.gz", gzip.compress(b"x" * 99, mtime=0)[:-9], {}, "gzip"),
        ("a.json", '[\n{"text": "x"},\n{"text": x}\n]', {}, ":3 is not valid JSON"),
        ("a.json", '[\n{"text": "x"},\n', {}, "cut off"),
        ("a.parquet", "x", {}, "Parquet"),
        ("a.dat", "x", {}, "data.format=text"),
    ],
)
def test_a_problem_with_a_whole_file_names_the_file_and_cause(read, name, content, keys, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content, **keys)


def test_limits_on_size_and_nesting(read, monkeypatch):
    [row] = read("a.jsonl", '{"text": ' + "[" * 100_000)
    assert "deep" in row.reason
    tools = '[{"a": ' + "[" * 101 + "]" * 101 + "}]"
    assert "deep" in read("a.jsonl", jsonl({"messages": [USER, ANSWER], "tools": tools}))[0].reason
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", 16)
    for name in ["a.jsonl", "a.json", "a.csv", "a.txt"]:
        with pytest.raises(UserError, match="more than 100 characters"):
            read(name, jsonl({"text": "x" * 200}))


def test_long_plain_text_is_cut_at_blank_lines_and_loses_nothing(read):
    text = ("word " * 300 + "\n\n") * 5
    rows = read("a.md", text)
    assert [row.source for row in rows] == ["a.md:1", "a.md:5", "a.md:9"]
    assert "".join(row.text for row in rows) == text


def test_a_folder_mixes_types_and_reports_an_empty_file(read, tmp_path):
    import pyarrow
    import pyarrow.parquet

    # Python cannot hold this date, so the file only reads if the column is left alone.
    unused = pyarrow.array([2**52] * 2, pyarrow.timestamp("ms"))
    table = pyarrow.Table.from_pylist(OBJECTS).append_column("when", unused)
    pyarrow.parquet.write_table(table, "b.parquet")
    read("a.csv", CSV)
    read("c.jsonl", "")
    *rows, empty = read_rows(Source(path="."))
    assert (contents(rows), rows[-1].source) == (PAIRS * 2, "b.parquet:2")
    assert empty == BadRow("c.jsonl:1", "the file holds no rows")


def test_a_hub_data_set_is_read_by_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    (folder / "train.jsonl").write_text(jsonl({"text": "a", "id": 1}, {"text": "b", "id": 2}))
    found = hub_records(Source(path=str(folder), split="train[1:]"), frozenset(["text"]))
    assert list(found) == [(f"{folder}:1", {"text": "b", "id": None})]
    with pytest.raises(UserError, match="`split`"):
        list(hub_records(Source(path=str(folder), split="test"), frozenset()))


def test_readers_import_no_heavy_library():
    heavy = "{'numpy', 'pyarrow', 'datasets', 'torch'} & set(sys.modules)"
    code = f"import sys, runner.data.reading; assert not {heavy}"
    subprocess.run([sys.executable, "-c", code], check=True)


CELLS = st.text(st.sampled_from('ab1 ,;|\t"\n\\{é€😀\u2028'), min_size=1).filter(str.strip)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_every_file_type(tmp_path_factory, pairs, delimiter):
    folder = tmp_path_factory.getbasetemp()
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([["prompt", "completion"], *pairs])
    objects = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert contents(read_file(folder / "a.csv", table.getvalue())) == pairs
    assert contents(read_file(folder / "a.jsonl", jsonl(*objects))) == pairs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARACTERS", 7)  # so that chunks end anywhere
        assert contents(read_file(folder / "a.json", json.dumps(objects))) == pairs
