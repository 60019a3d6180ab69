"""`sweep.confirm` and stored sweeps, on real runs."""

import csv
import io
import json
import shutil
import statistics
from pathlib import Path

import pytest

import runner
from runner import api
from runner.config.groups import Grid
from runner.runs.folder import list_runs, open_run
from runner.sweeps.confirm import further_seeds, most_further_trials

from support.paths import ROOT

QUICK = ["merge=false", "sweep.workers=1", "data.eval=rows.jsonl"]


def seeds_by_rate(trials):
    found = {}
    for each in trials:
        recipe = open_run(each["path"]).recipe
        if each["status"] == "finished":
            found.setdefault(recipe.train.learning_rate, set()).add(recipe.seed)
    return found


def test_further_seeds_follow_the_largest_and_wrap_around():
    assert further_seeds([1, 5], 2) == [6, 7]
    assert further_seeds([0, 2**32 - 2], 2) == [2**32 - 1, 1]


def test_the_number_of_further_trials():
    settings = Grid(kind="grid", confirm=2)
    assert [most_further_trials(settings, size) for size in (1, 2, 16, None)] == [0, 4, 6, 6]


def test_confirm_trains_the_finalists_in_the_same_folder_and_the_report_agrees(sweep, cli, basics):
    settings = [*QUICK, "train.learning_rate=1e-6,1e-5,1e-4,1e-2", "seed=7"]
    first = sweep(*settings)
    assert [each["confirmed"] for each in first.json] == [False] * 4
    assert "sweep.confirm=2" in first.err
    trials = sweep(*settings, "sweep.confirm=2").json
    assert seeds_by_rate(trials) == {1e-6: {7}} | {rate: {7, 8, 9} for rate in (1e-5, 1e-4, 1e-2)}
    assert [each["confirmed"] for each in trials] == [True] + [False] * 9
    (folder,) = Path("outputs/sweeps").glob("run-*")

    again = runner.sweep(None, [*basics, *settings, "sweep.confirm=2"])
    assert (again.confirmed, again.as_json(), len(list_runs(Path("outputs")))) == (True, trials, 10)
    for reference in (again, folder, folder.name, folder.name[-13:-6]):
        found = api.report(reference)
        assert (found.confirmed, found.verdict) == (True, again.verdict)
    assert cli("report", folder, trials[0]["id"]).status == 2


def test_a_report_keeps_the_axes_and_tabulates_every_metric(sweep, cli, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    axes = ["adapter=lora,dora,all_linear", "seed=1,2", "name=${oc.env:SECRET}"]
    trials = sweep(*QUICK, *axes, "train.max_steps=2").json
    (folder,) = Path("outputs/sweeps").glob("*-grid-*")
    assert "hunter2" not in (folder / "sweep.json").read_text()
    answer = cli("report", folder, "--table", "csv")
    rows = list(csv.DictReader(io.StringIO(answer.out)))
    assert [row["adapter"] for row in rows] == ["lora", "dora", "all_linear"]
    assert list(rows[0])[:2] == ["adapter", "seeds"]
    dora = [each for each in trials if open_run(each["path"]).recipe.adapter.dora]
    for name in ("eval_loss", "eval_bits_per_byte"):
        values = [each[name] for each in dora]
        assert float(rows[1][f"{name}_mean"]) == pytest.approx(statistics.fmean(values))
        assert float(rows[1][f"{name}_std"]) == pytest.approx(statistics.stdev(values))
    assert cli("report", folder, "--table=md", "--out=table.md").status == 2

    shutil.rmtree(dora[0]["path"])
    assert "leaves out 1 deleted run" in cli("report", folder, "--table=md").err
    (folder / "sweep.json").write_text("{")
    assert "sweep.json is damaged" in cli("report", folder).err


def test_a_sweep_of_an_earlier_release_has_a_report(cli):
    shutil.copytree(ROOT / "tests/fixtures/moved_project", "project")
    found = cli("report", "sac176", "--output-dir=project/outputs", "--table=md", "--json").json
    assert found["runs"] == ["ra96d487f4aae", "r68374ac01964", "r7563e1b2f756", "r3832a174cfb2"]
    assert "4.6201" in found["table"]


@pytest.mark.slow
def test_losses_over_other_tokens_have_no_winner_and_no_finalists(sweep):
    answer = sweep(*QUICK, "data.max_length=24,256", "train.learning_rate=1e-12", "sweep.confirm=1")
    assert "No winner" in answer.err
    assert [each["tied_with_winner"] for each in answer.json] == [None, None]


@pytest.mark.slow
def test_halving_finishes_its_finalists_and_continues_an_interrupted_one(sweep):
    settings = [*QUICK, "train.learning_rate=1e-6,1e-5,1e-4,1e-2", "sweep=halving"]
    paused = sweep(*settings).json[-2]
    summary = Path(paused["path"], "summary.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"status": "running"}))
    answer = sweep(*settings, "sweep.confirm=1")
    assert seeds_by_rate(answer.json) == {rate: {42, 43} for rate in (1e-5, 1e-4, 1e-2)}
    assert sweep(*settings, "sweep.confirm=1").json == answer.json


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        ["sweep=auto", "sweep.budget=2"],
        ["sweep=tpe", "sweep.trials=3", "train.learning_rate=tag(log,interval(1e-5,1e-2))"],
        ["train.learning_rate=1e-5,1e-2", "hydra/launcher=submitit_local"],
    ],
    ids=["auto", "tpe", "submitit"],
)
def test_every_kind_of_sweep_confirms(kind, sweep):
    answer = sweep(*kind, *QUICK, "sweep.confirm=1")
    assert answer.status == 0
    assert {open_run(each["path"]).recipe.seed for each in answer.json[:2]} == {42, 43}


@pytest.mark.slow
def test_confirm_refuses_seeds_that_would_move_the_held_out_rows(sweep):
    settings = ["train.learning_rate=1e-5,1e-2", "data.split_seed=${seed}", "sweep.confirm=1"]
    answer = sweep(*settings, "merge=false")
    assert (len(answer.json), "sweep.confirm trained nothing" in answer.err) == (2, True)
    assert "add sweep.confirm" not in answer.err
