"""Every file type gives the same rows, and a faulty file is reported with its cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import zipfile
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.config.sources import Source
from runner.data.files import json_files, records
from runner.data.files.arrow import Decoding, hub_records
from runner.data.files.records import BadRow
from runner.data.rows.builder import read_rows
from runner.errors import UserError

from support.data_files import ANSWER, ROWS, USER, contents, jsonl, read, read_as_dicts

FRAME = pd.DataFrame(ROWS)
PAIRS = [["Café, “ok”?", "Oui;\nmerci"], [" NA", "007 "]]
CSV = 'prompt,completion\n"Café, “ok”?","Oui;\nmerci"\n NA,007 \n'


def workbook():
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("xl/workbook.xml"), "<sheet/>" * 99, zipfile.ZIP_DEFLATED)
    return content.getvalue()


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
def test_files_read_the_same_however_they_are_saved(here, name):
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
def test_a_row_names_the_line_where_it_starts(here, name, lines):
    assert [row.source for row in read(name, SAVED[name])] == [f"{name}:{n}" for n in lines]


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
def test_a_problem_with_a_whole_file_names_the_file_and_cause(here, name, content, keys, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(name, content, **keys)


def test_limits_on_size_and_nesting(here, monkeypatch):
    [row] = read("a.jsonl", '{"text": ' + "[" * 100_000)
    assert "deep" in row.reason
    tools = '[{"a": ' + "[" * 101 + "]" * 101 + "}]"
    assert "deep" in read("a.jsonl", jsonl({"messages": [USER, ANSWER], "tools": tools}))[0].reason
    monkeypatch.setattr(records, "MAX_ROW_CHARACTERS", 100)
    monkeypatch.setattr(json_files, "_CHUNK_CHARACTERS", 16)
    for name in ["a.jsonl", "a.json", "a.csv", "a.txt"]:
        with pytest.raises(UserError, match="more than 100 characters"):
            read(name, jsonl({"text": "x" * 200}))


def test_a_folder_mixes_types_and_reports_an_empty_file(tmp_path, monkeypatch):
    import pyarrow
    import pyarrow.parquet

    monkeypatch.chdir(tmp_path)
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

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set").mkdir()
    (folder / "train.jsonl").write_text(jsonl({"text": "a", "id": 1}, {"text": "b", "id": 2}))
    decoding = Decoding(lambda columns: ["text"], class_names=True)
    found = hub_records(Source(path=str(folder), split="train[1:]"), decoding)
    assert list(found) == [(f"{folder}:1", {"text": "b", "id": None})]
    with pytest.raises(UserError, match="`split`"):
        list(hub_records(Source(path=str(folder), split="test"), decoding))


def test_readers_import_no_heavy_library():
    heavy = "{'numpy', 'pyarrow', 'datasets', 'torch'} & set(sys.modules)"
    code = f"import sys, runner.data.rows.builder, runner.series.reader; assert not {heavy}"
    subprocess.run([sys.executable, "-c", code], check=True)


CELLS = st.text(st.sampled_from('ab1 ,;|\t"\n\\{é€😀\u2028'), min_size=1).filter(str.strip)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=2), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_every_file_type(tmp_path_factory, pairs, delimiter):
    folder = tmp_path_factory.getbasetemp()
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([["prompt", "completion"], *pairs])
    objects = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert contents(read(folder / "a.csv", table.getvalue())) == pairs
    assert contents(read(folder / "a.jsonl", jsonl(*objects))) == pairs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARACTERS", 7)  # so that chunks end anywhere
        assert contents(read(folder / "a.json", json.dumps(objects))) == pairs


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_archives(here, suffix):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    pack = packers.get(suffix, lambda data: pa.compress(data, "zstd", True))
    Path(name := f"rows.csv.{suffix}").write_bytes(packed := pack(FRAME.to_csv().encode()))
    assert read_as_dicts(name) == ROWS
    Path(name).write_bytes(packed[:-9])
    with pytest.raises(UserError, match="cut-off or damaged"):
        read_as_dicts(name)
