"""Folders and their splits, workbooks, archives, and JSON that holds its rows inside."""

import bz2
import datetime
import gzip
import json
import lzma
import re
import unicodedata
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.sources import Source
from runner.data.rows.builder import read_rows
from runner.data.rows.prompts import read_prompt_rows
from runner.errors import UserError
from runner.series.reader import read_series

from support import tiny

ROWS = [{"prompt": f"question {n} é", "completion": f"answer {n}"} for n in range(10)]
FRAME = pd.DataFrame(ROWS)


def read(path, notes=None, **settings):
    found = read_rows(
        Source(path=str(path), **settings), note=([] if notes is None else notes).append
    )
    return [dict(zip(ROWS[0], (t["content"] for t in row.messages), strict=True)) for row in found]


def write(files):
    for name, rows in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rows).to_parquet(name) if "parquet" in name else tiny.write_rows(name, rows)


LAYOUTS = {
    "shards": ["data/train-00000-of-00001.parquet", "data/test-00000-of-00001.parquet"],
    "names": ["train-0.parquet", "test-0.parquet"],
    "words": ["my_training.jsonl", "my.eval.jsonl"],
    "folders": ["train/a.jsonl", "testing/a.jsonl"],
}
SPLITS = ["train", "test", "train[:3]", "train[-2:]", "train[25%:75%]+test[1:]", "train[:-40%]"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_splits_are_those_of_datasets(here, layout):
    write(dict(zip((f"d/{name}" for name in LAYOUTS[layout]), (ROWS[:7], ROWS[7:]), strict=True)))
    for split in SPLITS:
        expected = datasets.load_dataset("d", split=split, cache_dir="cache").to_list()
        assert read("d", split=split) == expected, split
    with pytest.raises(UserError, match=r"no split validation\. .* one of test, train"):
        read("d", split="validation")


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), *[st.none() | st.integers(-12, 12)] * 2)
def test_a_slice_runs_over_all_files(tmp_path_factory, sizes, start, stop):
    folder, rows = tmp_path_factory.mktemp("d"), [ROWS[n % 10] for n in range(sum(sizes))]
    write({f"{folder}/{n}.jsonl": rows[sum(sizes[:n]) :][:size] for n, size in enumerate(sizes)})
    split = f"train[{'' if start is None else start}:{'' if stop is None else stop}]"
    assert read(folder, split=split) == rows[start:stop]


def test_what_a_folder_leaves_out_is_named_and_changes_its_id(cli, basics):
    write({"d/a.jsonl": ROWS[:4]})
    Path("d/README.md").write_text("About it.")
    plain = cli("check", *basics, "data.train=d", "--json").json["id"]
    assert plain == cli("check", *basics, "data.train=d/a.jsonl", "--json").json["id"]
    write({"d/test.jsonl": ROWS[4:6]})
    Path("d/b.jsonl.zst").write_bytes(pa.compress(json.dumps(ROWS[6]).encode(), "zstd", True))
    FRAME[7:].to_excel("d/c.xlsx", index=False)
    Path("d/LICENSE.txt").write_text("MIT")
    Path("d/picture.png").write_bytes(b"")
    assert read("d") == ROWS[:4] + ROWS[6:]
    answer = cli(*basics, "data.train=d", "--json")
    assert "4 files left out" in answer.err
    assert "'test.jsonl' (of the split test)" in answer.err
    assert "'LICENSE.txt'" in answer.err
    assert answer.json["id"] != plain
    assert len(cli("check", *basics, "data.train=d", "--json").json["files_left_out"]) == 4


def test_a_title_is_no_split_and_picked_files_are_all_read(here):
    Path("stories").mkdir()
    for name in ("The test.txt", "A fox.txt"):
        Path("stories", name).write_text(name)
    assert len(Source(path="stories").files()) == 2
    write({"d/train.jsonl": ROWS[:7], "d/test.jsonl": ROWS[7:], "only/test-0.jsonl": ROWS})
    assert len(read("d/*.jsonl")) == len(read("only")) == 10
    assert read("d/*.jsonl", split="test") == read("d/test.jsonl", split="test") == ROWS[7:]


def test_a_folder_of_save_to_disk(here):
    parts = {"train": ROWS[:7], "mine": ROWS[7:]}
    whole = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    whole.save_to_disk("d")
    datasets.load_from_disk("d").map(lambda row: row | {"prompt": "cached"})
    assert read("d") == read("d/train") == ROWS[:7]
    assert read("d", split="mine") == ROWS[7:]
    file = next(Path("d/train").glob("data-*.arrow"))
    file.write_bytes(file.read_bytes()[:-60])
    with pytest.raises(UserError, match="as Arrow"):
        read("d")


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_archives(here, suffix):
    packers = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    pack = packers.get(suffix, lambda data: pa.compress(data, "zstd", True))
    Path(name := f"rows.csv.{suffix}").write_bytes(packed := pack(FRAME.to_csv().encode()))
    assert read(name) == ROWS
    Path(name).write_bytes(packed[:-9])
    with pytest.raises(UserError, match="cut-off or damaged"):
        read(name)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "orient", ["columns", "index", "split", "table", "list", "data", "examples"]
)
def test_json_that_holds_its_rows_inside(here, orient, indent):
    own = {"list": FRAME.to_dict("list"), "data": {"version": "1", "data": ROWS}}
    whole = (own | {"examples": {"examples": ROWS}}).get(orient)
    Path("r.json").write_text(
        json.dumps(whole or json.loads(FRAME.to_json(orient=orient)), indent=indent)
    )
    assert read("r.json") == ROWS


def test_an_object_that_is_one_row_stays_one(here):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    tools = [{"name": "f", "parameters": {}}]
    for row in (
        {"messages": turns, "tools": tools},
        {"prompt": turns[:1], "completion": turns[1:]},
        {"prompt": "a", "completion": "b", "sources": [{"url": "c"}]},
        {"messages": [turns]},
        {"conversations": [{"messages": turns}]},
    ):
        assert read(tiny.write_rows("r.json", [row])) == [{"prompt": "a", "completion": "b"}]
    (series,) = read_series(Source(path=tiny.write_rows("s.json", [{"values": [1, 2, 3]}])))
    assert series.values == [1, 2, 3]
    tiny.write_rows("r.json", [{"train": ROWS[:7], "test": ROWS[7:]}])
    assert read("r.json", notes := []) == ROWS[:7]
    assert ("not those under 'test'" in notes[0], read("r.json", split="test")) == (True, ROWS[7:])
    with pytest.raises(UserError, match="columns of 1 and of 2 values"):
        read(tiny.write_rows("r.json", [{"prompt": ["a", "b"], "completion": ["c"]}]))


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_a_workbook_reads_as_its_cells_show(here):
    values = ["two\nlines_x000D_\n", 7, 0.1 + 0.2, 12.0, True, datetime.date(2025, 1, 31), "NA"]
    rows = [["Tickets"], [], [None, "Prompt", "Completion"], *([None, "q", x] for x in values)]
    book = workbook(cover=[["Exported today"]], first=rows, second=[list(ROWS[0]), ["a", "b"]])
    book["first"]["C5"].number_format = "000"
    book.save("b.xlsx")
    notes = []
    found = [row["completion"] for row in read("b.xlsx", notes)]
    assert found == ["two\nlines\n", "007", "0.3", "12", "TRUE", "2025-01-31", "NA"]
    assert "only the sheet 'first' is read, and not 'second'" in notes[0]
    assert [row.source for row in read_rows(Source(path="b.xlsx"))][1] == "b.xlsx:5"
    assert read("b.xlsx", subset="second") == [{"prompt": "a", "completion": "b"}]
    assert len(read_prompt_rows(Path("b.xlsx"), {})) == len(values)
    with pytest.raises(UserError, match="Did you mean second"):
        read("b.xlsx", subset="secnd")
    days = [[datetime.date(2025, 1, day), day / 2] for day in (4, 2, 1)]
    workbook(first=[["date", "sales"], *days]).save("s.xlsx")
    assert str(next(read_series(Source(path="s.xlsx"))).values) == "[0.5, 1.0, nan, 2.0]"


def test_a_workbook_past_a_limit_or_damaged_is_refused(here, monkeypatch):
    FRAME.to_excel("b.xlsx", index=False)
    monkeypatch.setattr("runner.data.files.workbooks.MAX_CELLS", 15)
    with pytest.raises(UserError, match="more than 15 cells"):
        read("b.xlsx")
    monkeypatch.setattr("runner.data.files.workbooks.MAX_UNPACKED_BYTES", 10**6)
    with zipfile.ZipFile("b.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("more", bytes(10**6))
    with pytest.raises(UserError, match="unpacks to more than 1 MB"):
        read("b.xlsx")
    Path("b.xlsx").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(100))
    with pytest.raises(UserError, match="If it has a password"):
        read("b.xlsx")


def test_empty_cells_count_towards_the_limit(here):
    book = workbook(first=[["prompt", "completion"], ["a", "b"]])
    book["first"]["XFD400"] = "far"
    book.save("far.xlsx")
    Path("sparse.json").write_text(json.dumps({f"c{n}": {n: "a"} for n in range(2300)}))
    for name in ("far.xlsx", "sparse.json"):
        with pytest.raises(UserError, match="more than 5,000,000 cells"):
            read(name)


def test_an_assumed_encoding_is_named_with_its_key(cli, basics):
    Path("pl.csv").write_text("question,answer\ngdzie jest przesyłka,jutro dotrze\n", "cp1250")
    answer = cli("preview", *basics, "data.train=pl.csv")
    assert "is read as cp1252" in answer.err
    assert "encoding:cp1250" in answer.err
    assert "przesyłka" in cli("preview", *basics, "data.train={path:pl.csv,encoding:cp1250}").out


@pytest.mark.parametrize("word", ["café", "한글", "Tiếng"])
def test_split_accents_are_kept_and_named(cli, basics, word):
    def preview(text):
        rows = [{"prompt": "a", "completion": "b"}, *[{"prompt": "c", "completion": text}] * 2]
        tiny.write_rows("rows.jsonl", rows)
        own = [f"data.system='{text}'", f"samples.prompts=['{text}']", f"data.choices=[b,'{text}']"]
        return cli("preview", *basics, "data.train=rows.jsonl", "data.holdout=0", *own)

    assert "NFD" not in preview(word).err
    answer = preview(split := unicodedata.normalize("NFD", word))
    assert split in answer.out
    places = re.findall(r"([\w.:]+): accents are stored apart", answer.err)
    assert sorted(places) == ["data.choices", "data.system", "rows.jsonl:2", "samples.prompts"]


@pytest.mark.parametrize("separator", ["\t", ","])
def test_lines_that_stray_quotes_join_are_named(cli, basics, separator):
    lines = ["question|answer", 'a|"the fox', "b|the owl", 'c|it is 12"', "d|the cat"]
    Path("t.tsv").write_text("\n".join(lines).replace("|", separator))
    for _ in range(2):  # The second time, from the cache.
        answer = cli("check", *basics, "data.train=t.tsv")
        assert "quotes join lines 2 to 4" in answer.err
        assert "quoting:false" in answer.err
    answers = [row["completion"] for row in read("t.tsv", quoting=False)]
    assert answers == ['"the fox', "the owl", 'it is 12"', "the cat"]
    pd.DataFrame({"prompt": ["a"], "completion": ["b\nc"]}).to_csv("t.csv", sep=separator)
    assert (len(read("t.csv", notes := [])), notes) == (1, [])


def test_a_source_that_the_split_takes_whole_is_named(cli, basics):
    tiny.write_rows("one.jsonl", ROWS[:1])
    both = [*basics, "data.holdout=0.9", "data.train=[rows.jsonl,one.jsonl]"]
    assert "one.jsonl: the held-out split took all its rows" in cli("check", *both).err
    weighted = "data.train=[{path:rows.jsonl,weight:1},{path:one.jsonl,weight:1}]"
    answer = cli("check", *both, weighted)
    assert (answer.status, "the held-out split took all" in answer.err) == (2, True)
