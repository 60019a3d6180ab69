"""How data files become cached tokens, and what happens to bad or too long rows on the way."""

import os
import shutil
from pathlib import Path

import pytest

from support import tiny


@pytest.fixture
def preview(cli, basics):
    return lambda *more: cli("preview", *basics, "--rows", "all", "--json", *more).json


@pytest.fixture
def check(cli, basics):
    return lambda *more: cli("check", *basics, "--json", *more)


def test_each_row_trains_one_eos_though_it_is_also_the_pad_token(preview):
    assert {row["labels"].count(1) for row in preview()} == {1}


def test_bad_rows_stop_the_run_or_are_counted(cli, basics, check, train):
    text = Path("rows.jsonl").read_text().splitlines(keepends=True)
    Path("rows.jsonl").write_text("".join([*text[:16], "{broken\n", *text[17:]]))
    stopped = cli(*basics)
    assert (stopped.status, "rows.jsonl:17" in stopped.err, "Traceback" in stopped.err) == (
        2,
        True,
        False,
    )
    assert "1 row dropped as bad" in check("data.bad_rows=drop").err
    assert train("data.bad_rows=drop").summary.data.rows_dropped_bad == 1


def test_too_long_rows(check):
    assert "No row is left" in check("data.max_length=8").err
    assert "rows.jsonl:" in check("data.max_length=40", "data.too_long=stop").err
    cut, dropped = (
        check("data.max_length=40", f"data.too_long={way}").json for way in ("cut", "drop")
    )
    assert cut["rows_cut"] + cut["rows_dropped_too_long"] == dropped["rows_dropped_too_long"] > 0
    assert cut["rows_cut"] > dropped["rows_cut"] == 0
    scratch = ["model=snip", "adapter=none", "model.source=null"]
    assert "at most 128" in check("data.max_length=999", *scratch).err


def test_blocks_join_all_text(preview):
    tiny.write_rows("rows.jsonl", tiny.TEXTS)
    apiece, blocks = (
        preview("data.holdout=0"),
        preview("data.holdout=0", "data.blocks=true", "data.max_length=32"),
    )
    joined = [token for row in apiece for token in row["input_ids"]]
    assert [row["input_ids"] for row in blocks] == [
        joined[n : n + 32] for n in range(0, len(joined) - 1, 32)
    ]


def test_the_cache_goes_by_content(preview, models):
    def cached():
        return len(list(Path("outputs/.cache/tokens").iterdir()))

    first, stat = preview(), os.stat("rows.jsonl")
    shutil.copy("rows.jsonl", "copy.jsonl")
    assert "copy.jsonl:" in preview("data.train=copy.jsonl", "seed=3")[0]["source"]
    assert cached() == 1
    assert preview("data.template=chatml") != first
    assert preview(f"model.source={models('gpt2')}") != first
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("fox", "cat"))
    os.utime("rows.jsonl", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert preview() != first
    assert cached() == 4


def test_sources_keep_their_own_formats(check):
    Path("more.csv").write_text("ticket;reply\nfox;owl\nred;blue\n")
    mapped = "{path:more.csv,columns:{prompt:ticket,completion:reply}}"
    sources = f"data.train=[rows.jsonl,{mapped},sample:chats.jsonl]"
    found = check(sources, "data.too_long=cut").json
    assert found["formats"] == {"prompt_completion": 27, "messages": 48}
