"""Input past a limit is refused with its true cause. `benchmarks/limits.py` times it."""

import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from runner.config.sources import Source
from runner.data.rows.builder import read_rows
from runner.data.rows.row import MAX_ROW_BYTES

SHOWS = "{% for m in messages %}{{ m.content }}{% endfor %}"


def refusal(answer):
    assert (answer.status, len(answer.err) < 1000) == (2, True), answer.err[:2000]
    return answer.err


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
    said = refusal(cli("check", *basics, "data.train=long.jsonl.gz"))
    assert "long.jsonl.gz:1: the row has more than 5 MB of text" in said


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


@pytest.mark.parametrize(
    "reference", ["${samples.prompts.N}", "${.N}", "${oc.select:samples.prompts.N}"]
)
@pytest.mark.sampled(1)
def test_interpolations_that_multiply_are_refused(cli, reference):
    prompts = ["x" * 10, *(reference.replace("N", str(level)) * 9 for level in range(8))]
    Path("many.yaml").write_text(json.dumps({"samples": {"prompts": prompts}}))
    assert "interpolations take more than" in refusal(cli("check", "recipe=many.yaml"))


def test_many_plain_interpolations_are_resolved(cli):
    Path("many.yaml").write_text(json.dumps({"samples": {"prompts": ["${seed}"] * 100}}))
    found = cli("recipe=many.yaml", "--cfg", "job", "--json").json
    assert found["samples"]["prompts"] == ["42"] * 100
    assert "two numbers" in refusal(cli("check", "name=${mul:x,10000000000}"))


@pytest.mark.parametrize(
    "start",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(x='x') %}{% for i in range(60) %}{% set n.x = n.x ~ n.x %}"
        "{% endfor %}",
        "{{ 'x' * 10**10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for i in range(99999) %}{{ 'x' * 99 }}{% endfor %}",
        "{% for a in messages[-1].content %}{% for b in messages[-1].content %}"
        "{% for c in messages[-1].content %}{% endfor %}{% endfor %}{% endfor %}",
    ],
    ids=["loop", "doubling", "product", "power", "output", "cubic"],
)
@pytest.mark.sampled(3)
def test_a_template_that_runs_away_is_refused(cli, basics, start):
    Path("own.jinja").write_text(start + SHOWS)
    said = refusal(cli("check", *basics, "data.template=own.jinja"))
    assert "the chat template takes more than" in said


def test_a_template_that_calls_itself_for_ever_is_refused(cli, basics):
    Path("own.jinja").write_text("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}" + SHOWS)
    assert "recursion" in refusal(cli("check", *basics, "data.template=own.jinja"))


@pytest.mark.parametrize("depth", [45, 200, 5000])
@pytest.mark.parametrize("marks", [("{a: ", "}"), ("[", "]")])
def test_deep_nesting_is_named(cli, depth, marks):
    value = marks[0] * depth + "1" + marks[1] * depth
    Path("deep.yaml").write_text(f"data:\n  template_args: {value}\n")
    for argument in ("recipe=deep.yaml", f"data.template_args={value}"):
        assert "more than 40 deep" in refusal(cli("check", argument))


def test_nesting_up_to_the_limit_is_read_and_a_real_cycle_is_named(cli):
    Path("deep.yaml").write_text("data:\n  template_args: " + "{a: " * 38 + "1" + "}" * 38)
    assert cli("recipe=deep.yaml", "--cfg", "job").status == 0
    Path("recipes").mkdir()
    Path("recipes/one.yaml").write_text("defaults: [other]\n")
    Path("recipes/other.yaml").write_text("defaults: [one]\n")
    assert "its defaults include itself" in refusal(cli("check", "recipe=one"))
