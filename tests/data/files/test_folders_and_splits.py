"""Folders of data files, their splits, and slices of those."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.sources import Source
from runner.errors import UserError

from support import tiny
from support.data_files import ROWS, read_as_dicts

FRAME = pd.DataFrame(ROWS)


def write(files):
    for name, rows in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if "parquet" in name:
            pd.DataFrame(rows).to_parquet(name)
        else:
            tiny.write_rows(name, rows)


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
        assert read_as_dicts("d", split=split) == expected, split
    with pytest.raises(UserError, match=r"no split validation\. .* one of test, train"):
        read_as_dicts("d", split="validation")


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), *[st.none() | st.integers(-12, 12)] * 2)
def test_a_slice_runs_over_all_files(tmp_path_factory, sizes, start, stop):
    folder, rows = tmp_path_factory.mktemp("d"), [ROWS[n % 10] for n in range(sum(sizes))]
    write({f"{folder}/{n}.jsonl": rows[sum(sizes[:n]) :][:size] for n, size in enumerate(sizes)})
    split = f"train[{'' if start is None else start}:{'' if stop is None else stop}]"
    assert read_as_dicts(folder, split=split) == rows[start:stop]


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
    assert read_as_dicts("d") == ROWS[:4] + ROWS[6:]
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
    assert len(read_as_dicts("d/*.jsonl")) == len(read_as_dicts("only")) == 10
    assert (
        read_as_dicts("d/*.jsonl", split="test")
        == read_as_dicts("d/test.jsonl", split="test")
        == ROWS[7:]
    )


def test_a_folder_of_save_to_disk(here):
    parts = {"train": ROWS[:7], "mine": ROWS[7:]}
    whole = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in parts.items()})
    whole.save_to_disk("d")
    datasets.load_from_disk("d").map(lambda row: row | {"prompt": "cached"})
    assert read_as_dicts("d") == read_as_dicts("d/train") == ROWS[:7]
    assert read_as_dicts("d", split="mine") == ROWS[7:]
    file = next(Path("d/train").glob("data-*.arrow"))
    file.write_bytes(file.read_bytes()[:-60])
    with pytest.raises(UserError, match="as Arrow"):
        read_as_dicts("d")
