"""Rows, prompts and files that would exhaust memory are refused with their true cause."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.config.sources import Source
from runner.data.files.records import MAX_ROW_BYTES
from runner.data.rows.builder import read_rows

from support.short_refusals import refusal


@pytest.mark.parametrize(
    "row",
    [
        {"text": "the fox " * 700_000},
        {"text": "狐" * 1_700_000},
        {"prompt": "a " * 1_300_000, "completion": "b " * 1_300_000},
        {"prompt": "a", "completion": "b", "tools": [{"name": "c" * MAX_ROW_BYTES}]},
    ],
    ids=["text", "wide", "turns", "tools"],
)
def test_a_row_too_long_to_tokenize_is_a_bad_row(cli, basics, row):
    Path("long.jsonl.gz").write_bytes(gzip.compress(json.dumps(row).encode()))
    message = refusal(cli("check", *basics, "data.train=long.jsonl.gz"))
    assert "long.jsonl.gz:1: the row has more than 5 MB of text" in message


def test_a_prompt_too_long_to_tokenize_is_refused(cli, train):
    Path("prompts.txt").write_text("the fox " * 700_000)
    assert "5 MB" in refusal(cli("generate", train().id, "--file=prompts.txt"))


def repeated(size, times):
    return pa.DictionaryArray.from_arrays(pa.array([0] * times, pa.int32()), ["x" * size])


@pytest.mark.parametrize(
    "table",
    [
        pa.table({"text": repeated(4_000_000, 2000)}),
        pa.table({"text": repeated(10_000, 200_000)}),
        pa.table({"messages": pa.ListArray.from_arrays([0, 5000], repeated(1_000_000, 5000))}),
    ],
    ids=["long", "many", "nested"],
)
@pytest.mark.parametrize("name", ["cell.parquet", "cell.arrow"])
def test_a_file_that_repeats_a_cell_is_refused_before_it_is_decoded(cli, basics, table, name):
    if name.endswith(".parquet"):
        pq.write_table(table, name, compression="zstd", store_schema=False)
    else:
        options = pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_file(name, table.schema, options=options) as writer:
            writer.write_table(table)
    assert "unpacks to more than 1,000 times" in refusal(
        cli("check", *basics, f"data.train={name}")
    )


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY"])
def test_parquet_with_a_repeated_system_prompt_is_read_whole(here, encoding):
    rows = [{"system": "s" * 5000, "prompt": f"p{n}", "completion": "c"} for n in range(1500)]
    options = {"use_dictionary": False, "column_encoding": encoding} if encoding else {}
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", row_group_size=700, **options)
    assert [row.fields for row in read_rows(Source(path="a.parquet"))] == rows
