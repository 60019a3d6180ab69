"""A stage never holds out what an earlier stage has trained on."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runner
from runner.data.stages import save_hashes
from runner.runs.folder import TRAINED_ROWS

from support import tiny
from support.scans import scan_of, sides_of

PROMPTS = [f"the cat {n}" for n in range(40)]
ANSWERS = [{"prompt": prompt, "completion": "red"} for prompt in PROMPTS]
PAIRS = [{"prompt": prompt.upper(), "chosen": "red", "rejected": "old"} for prompt in PROMPTS]
DPO = ["objective=dpo", "data.train=pairs.jsonl", "data.split_seed=5"]


@pytest.fixture
def settings(basics):
    tiny.write_rows("rows.jsonl", ANSWERS)
    tiny.write_rows("pairs.jsonl", PAIRS)
    return [*basics, "train.max_steps=1"]


def held_out(cli, *settings):
    """The line numbers of the held-out rows, which are the same for a prompt in all files here."""
    rows = cli("preview", *settings, "--held-out", "--rows", "all", "--json").json
    return {int(row["source"].rpartition(":")[2]) for row in rows}


def test_a_chain_holds_out_only_what_no_stage_has_trained_on(settings, cli):
    untrained = held_out(cli, *settings)
    assert not held_out(cli, *settings, *DPO) <= untrained
    first = runner.run(None, settings)
    tiny.write_rows("other.jsonl", [ANSWERS[min(untrained) - 1], *tiny.CONVERSATIONS])
    other = ["data.train=other.jsonl", "data.holdout=0"]
    second = runner.run(None, [*settings, *other, f"train.init_from={first.id}"])
    for file in ("rows.jsonl", "other.jsonl"):
        Path(file).unlink()
    shutil.rmtree("outputs/.cache")
    last = [*settings, *DPO, f"model.source={second.id}"]
    assert held_out(cli, *last) == untrained - {min(untrained)}


def test_a_run_keeps_its_split_after_the_run_that_it_started_from_is_deleted(settings, cli):
    first = runner.run(None, settings)
    second = runner.run(None, [*settings, "data.split_seed=5", f"train.init_from={first.id}"])
    assert second.summary.lineage.held_out_hash == first.summary.lineage.held_out_hash
    shutil.rmtree(first.path)
    scored = cli("eval", second.id, "--json").json[-1]
    assert scored["eval_loss"] == pytest.approx(second.summary.eval_loss)


def test_with_nothing_left_all_rows_are_trained_and_data_eval_is_asked_for(settings, models, cli):
    Path("recipes").mkdir()
    Path("recipes/first.yaml").write_text(
        f"model: {{source: {models('llama')}}}\ndata: {{train: rows.jsonl, holdout: 0}}\n"
        "train: {max_steps: 1}\ndefaults: [override /tracker: none]\n"
    )
    stage = [*settings, *DPO, "model.source=recipe:first", "metrics=[exact_match]"]
    checked = cli("check", *stage, "--json")
    trained = cli(*stage, "--json")
    for answer in (checked, trained):
        assert (answer.json["train_examples"], answer.json["eval_examples"]) == (40, 0)
        assert "data.eval" in answer.err
        assert answer.err.count("An earlier stage has trained") == 1
    last_step = [line for line in trained.err.splitlines() if "tokens/s" in line][-1]
    assert last_step.startswith("step 1/1")
    assert "left" not in last_step
    assert (checked.json["id"], trained.json["scores"]) == (None, {})
    assert "held nothing out" in cli("eval", trained.json["id"]).err


@pytest.mark.slow
@pytest.mark.parametrize("holdout", [0, 0.2])
def test_a_sweep_warns_of_the_stage_once_and_asks_only_for_data_eval(settings, cli, holdout):
    first = runner.run(None, [*settings, f"data.holdout={holdout}"])
    tiny.write_rows("rows.jsonl", ANSWERS[:-1])
    stage = [each for each in settings if not each.startswith("model.source")]
    stage += [
        f"model.source={first.id}",
        "data.split_seed=5",
        "metrics=[exact_match]",
        "data.max_new_tokens=2",
    ]
    sizes = ["data.max_rows=4,8,16", "sweep.workers=1", "--json"]
    # A sweep checks its trials in a child process, whose stderr pytest may not capture.
    command = [sys.executable, "-m", "runner", "-m", *stage, *sizes]
    swept = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    for printed in (swept, cli("check", "-m", *stage, *sizes).err):
        assert printed.count("An earlier stage has trained") == 1
    assert ("so set data.eval" in swept) == (not holdout)
    single = cli(*stage, "--json")
    assert single.err.count("An earlier stage has trained") == 1
    if holdout:
        assert cli("eval", single.json["id"]).err.count("An earlier stage has trained") == 1


def test_a_stage_that_kept_no_hashes_has_its_data_read_again(settings, cli):
    untrained = held_out(cli, *settings)
    first = runner.run(None, settings)
    (first.path / TRAINED_ROWS).write_bytes(b"damaged")
    stage = [*settings, "data.split_seed=5", f"model.source={first.id}"]
    assert held_out(cli, *stage, *DPO) == untrained

    Path("rows.jsonl").rename("moved.jsonl")
    assert held_out(cli, *stage, "data.train=moved.jsonl") == untrained
    assert "are not known" in cli("check", *stage, *DPO).err

    tiny.write_rows("rows.jsonl", ANSWERS[:36])
    (line,) = held_out(cli, *stage, *DPO)
    assert line > 36


def test_the_overlap_of_the_users_own_sets_counts_stages_and_is_in_the_card(settings):
    first = runner.run(None, [*settings, "data.holdout=0"])
    tiny.write_rows("other.jsonl", tiny.CONVERSATIONS)
    new = [{"prompt": f"new {n}", "completion": "red"} for n in range(4)]
    tiny.write_rows("test.jsonl", [*ANSWERS[:2], tiny.CONVERSATIONS[0], *new])
    tiny.write_rows("more.jsonl", [ANSWERS[0], *new])
    sets = ["data.train=other.jsonl", "data.eval=test.jsonl", "data.also_eval.more=more.jsonl"]
    run = runner.run(None, [*settings, *sets, f"model.source={first.id}"])
    assert (first.summary.overlap, run.summary.overlap) == ({}, {"": 3, "more": 1})
    card = (run.model_dir / "README.md").read_text()
    assert "3 rows of the held-out set had a prompt" in card
    assert "1 row of the set `more` had a prompt" in card


def test_new_rows_among_replayed_ones_are_mostly_trained_on(here):
    rows = [{"prompt": f"q{n}", "completion": "a", "n": n} for n in range(330)]
    first = scan_of(rows[:300])
    old = {row["n"] for row in sides_of(first)[1]}
    Path("base").mkdir()
    save_hashes(Path("base", TRAINED_ROWS), first.trained_hashes)
    _, held_out = sides_of(scan_of(rows, base=str(here / "base"), split_seed=1))
    assert {row["n"] for row in held_out if row["n"] < 300} == old
    assert sum(row["n"] >= 300 for row in held_out) == 3


@pytest.mark.parametrize(("first_holdout", "first_new_value"), [(0.1, 178), (0.0, None)])
def test_a_series_holds_out_only_values_after_those_of_an_earlier_stage(
    here, first_holdout, first_new_value
):
    """The first stage's windows start every 7 values, so the last of them ends at 178 or 199."""
    rows = [{"values": random.Random(0).sample(range(1000), 200)}]
    windows = {"history": 8, "horizon": 2, "bins": 50}
    first = scan_of(rows, format="series", holdout=first_holdout, series=windows | {"stride": 7})
    Path("base").mkdir()
    save_hashes(Path("base", TRAINED_ROWS), first.trained_hashes)
    settings = {"format": "series", "holdout": 0.3, "series": windows | {"stride": 2}}
    second = scan_of(rows, base=str(here / "base"), **settings)
    starts = {False: [], True: []}
    for _, row, is_held_out in second.rows():
        starts[is_held_out].append(row.window.start)
    assert min(starts[True], default=None) == first_new_value
    assert max(starts[False]) == (138 if first_new_value else 198)
    assert second.stages_trained_all == (first_new_value is None)
