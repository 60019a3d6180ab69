"""From files to batches, and `check` and `preview`."""

import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.compose import compose
from runner.data.batches import Batches, packed_passes, padded_passes, share_of
from runner.data.store import Example, Group

from support import tiny


@pytest.fixture
def preview(cli, basics):
    return lambda *more: cli("preview", *basics, "--rows", "all", "--json", *more).json


@pytest.fixture
def check(cli, basics):
    return lambda *more: cli("check", *basics, "--json", *more)


def lines(rows):
    return [int(row["source"].rpartition(":")[2]) for row in rows]


def test_each_row_trains_one_eos_though_it_is_also_the_pad_token(preview):
    assert {row["labels"].count(1) for row in preview()} == {1}


def test_preview_marks_trained_tokens_when_piped(cli, basics):
    tiny.write_rows("rows.jsonl", [{"question": "fox \x1b[2J", "answer": "owl"}])
    shown = cli("preview", *basics).out
    assert "rows.jsonl:1" in shown
    assert "<s>### Instruction:\nfox \\x1b[2J\n\n### Response:\n[[owl</s>]]" in shown


def test_the_split_moves_with_split_seed_only(preview):
    held_out = lines(preview("--held-out"))
    assert sorted(held_out + lines(preview())) == list(range(1, 26))
    assert len(held_out) == 5
    assert lines(preview("--held-out", "seed=1")) == held_out
    assert lines(preview("--held-out", "data.split_seed=1")) != held_out


def test_groups_stay_on_one_side(preview):
    tiny.write_rows("rows.jsonl", [row | {"tree": n // 5} for n, row in enumerate(tiny.TEXTS)])
    assert (
        len({(line - 1) // 5 for line in lines(preview("--held-out", "data.group_by=tree"))}) == 1
    )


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


def test_check_counts_what_preview_shows(check, preview):
    rows = [*tiny.CONVERSATIONS, tiny.CONVERSATIONS[0], {"prompt": "say </s>", "completion": "no"}]
    tiny.write_rows("rows.jsonl", rows)
    settings = [f"data.eval={tiny.write_rows('eval.jsonl', rows[3:5])}", "adapter.rank=2"]
    found, shown = check(*settings).json, preview(*settings)
    assert found["formats"] == {"prompt_completion": 29}
    assert (found["duplicates"], found["overlap"], found["rows_with_special_tokens"]) == (1, 2, 1)
    assert found["train_tokens"] == sum(len(row["input_ids"]) for row in shown)
    assert found["trained_tokens"] == sum(label != -100 for row in shown for label in row["labels"])
    assert found["trainable_by_target"] == {"q_proj": 2 * 2 * 128, "v_proj": 2 * 2 * 96}
    assert (found["fits"], found["pending"]) == (True, [])
    assert not Path("outputs/run").exists()


def test_check_sees_through_a_pending_stage(cli):
    found = cli("check", "recipe=snip_lora", "--json").json
    assert (found["base_parameters"], found["trainable_parameters"]) == (397_152, 18_432)
    assert found["pending"] == ["train the stage snip_pretrain"]
    assert "train the stage" in cli("check", "recipe=snip_lora").out


def test_check_says_what_to_change_when_a_model_does_not_fit(check):
    huge = ["model=snip", "model.source=null", "adapter=none", "model.architecture.n_embd=16384"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("runner.runs.storage.free_bytes", lambda path: 1 << 60)
        found = check(*huge, "model.architecture.n_layer=64").json
    assert not found["fits"]
    assert "hardware.gradient_checkpointing=true" in found["to_save_memory"]


def test_sources_keep_their_own_formats(check):
    Path("more.csv").write_text("ticket;reply\nfox;owl\nred;blue\n")
    mapped = "{path:more.csv,columns:{prompt:ticket,completion:reply}}"
    sources = f"data.train=[rows.jsonl,{mapped},sample:chats.jsonl]"
    found = check(sources, "data.too_long=cut").json
    assert found["formats"] == {"prompt_completion": 27, "messages": 48}


RECIPE = compose([]).recipe


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_each_epoch_has_each_row_once_and_any_step_stands_alone(size, batch_size, seed):
    recipe = RECIPE.replace(seed=seed).replace("train", batch_size=batch_size, epochs=3.0)
    plan = Batches(recipe, [size])
    steps = [plan.rows(step) for step in range(plan.steps)]
    for epoch in np.array_split(np.arange(plan.steps), 3):
        assert sorted(row for step in epoch for row in steps[step]) == list(range(size))
    assert Batches(recipe, [size]).rows(plan.steps - 1) == steps[-1]


def test_weights_set_each_sources_share():
    recipe = compose(["data.train=[{path:a,weight:3},{path:b,weight:1}]", "train.epochs=4"]).recipe
    plan = Batches(recipe, [20, 80])
    drawn = Counter(row for step in range(plan.steps) for row in plan.rows(step))
    assert {drawn[row] for row in range(20)} == {15}
    assert sum(drawn[row] for row in range(20, 100)) == 100
    assert {drawn[row] for row in range(20, 100)} == {1, 2}


@given(
    st.lists(st.integers(2, 50), min_size=1, max_size=12), st.integers(1, 120), st.integers(1, 5)
)
def test_cuts_lose_no_row_and_keep_their_limit(lengths, limit, ranks):
    rows = [Group((Example(np.zeros(length), np.zeros(length)),)) for length in lengths]
    shares = [share_of(rows, rank, ranks) for rank in range(ranks)]
    for parts in (shares, packed_passes(rows, limit), padded_passes(rows, limit)):
        assert sorted(id(row) for part in parts for row in part) == sorted(map(id, rows))
    assert all(
        len(part) == 1 or sum(map(len, part)) <= limit for part in packed_passes(rows, limit)
    )
    for part in padded_passes(rows, limit):
        assert len(part) == 1 or len(part) * max(map(len, part)) <= limit
    loads = [sum(map(len, share)) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)
