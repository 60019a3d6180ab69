"""Sweeps, through real worker processes."""

import csv
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import hydra
import pytest

import runner
from runner.config.compose import Composer, compose
from runner.config.library import Library
from runner.resolve import resolve
from runner.runs import locks
from runner.runs.checkpoints import list_checkpoints
from runner.runs.folder import Run, list_runs, open_run
from runner.sweeps.live import progress_cells
from runner.sweeps.trials import Entry

from support import tiny
from support.waiting import wait_for

GRID = ["adapter.rank=2,8", "train.learning_rate=1e-5,1e-4,1e-2"]
HALVING = [
    *GRID,
    "sweep=halving",
    "train.max_steps=12",
    "sweep.rungs=[0.25,0.5]",
    "sweep.reduction=3",
]


def test_a_grid_ends_with_its_winner_and_widens_cheaply(sweep, cli, train):
    first = sweep("train.learning_rate=1e-5,1e-4")
    assert first.status == 0
    wider = sweep("train.learning_rate=1e-5,1e-4,1e-2")
    best, *others = wider.json
    # A trial's standing and the winner's interval depend on the other trials.
    for name in ("id", "scores", "elapsed_seconds"):
        assert [each[name] for each in others] == [each[name] for each in first.json]
    assert [each["eval_loss"] for each in wider.json] == sorted(
        each["eval_loss"] for each in wider.json
    )
    assert [Path(each["path"], "model").exists() for each in wider.json] == [True, True, False]
    folder = max(Path("outputs/sweeps").glob("run-grid-*"), key=os.path.getmtime)
    rows = list(csv.DictReader((folder / "leaderboard.csv").open(encoding="utf-8-sig")))
    assert [row["id"] for row in rows] == [each["id"] for each in wider.json]
    assert "edge" in (folder / "report.html").read_text()
    assert runner.run(folder / "best.yaml").id == best["id"]
    assert len(list(Path("outputs/.cache/baseline").iterdir())) == 1
    assert (
        best["id"]
        in Path(cli("report", best["id"], others[0]["id"], "--json").json["path"]).read_text()
    )


def test_halving_pauses_the_weak_and_its_winner_is_that_recipe_run_alone(sweep, train):
    trials = sweep(*HALVING, "adapter.dropout=0.1", "sweep.workers=2").json
    assert [(each["status"], each["steps"]) for each in trials] == [
        ("finished", 12),
        ("paused", 6),
        *[("paused", 3)] * 4,
    ]
    winner = open_run(trials[0]["id"])
    assert winner.recipe.train.learning_rate == 1e-2
    tiny.assert_same_weights(winner, runner.run(winner.path, ["output_dir=alone"]))
    assert sweep(*HALVING, "adapter.dropout=0.1").json == trials
    assert runner.run(trials[-1]["path"]).summary.resumed_from == 3


@pytest.mark.slow
def test_halving_also_finishes_the_leader_at_the_next_higher_rate(sweep):
    def steps_by_rate(*more):
        trials = sweep(
            "train.learning_rate=1e-5,1e-2,3,10", "sweep=halving", "merge=false", *more
        ).json
        return {open_run(each["id"]).recipe.train.learning_rate: each["steps"] for each in trials}

    assert steps_by_rate("sweep.try_higher_rate=false") == {1e-5: 1, 1e-2: 6, 3: 1, 10: 1}
    assert steps_by_rate() == {1e-5: 1, 1e-2: 6, 3: 6, 10: 1}


@pytest.mark.slow
def test_a_sweep_paused_at_later_rungs_is_compared_there(sweep):
    """The first release's rungs lay at 15% and 35%."""
    settings = ["sweep=halving", "train.max_steps=20", "merge=false"]
    stored = sweep(*settings, "train.learning_rate=1e-4,1e-2", "sweep.rungs=[0.15,0.35]").json
    assert sweep(*settings, "train.learning_rate=1e-4,1e-2").json == stored
    wider = sweep(*settings, "train.learning_rate=1e-5,1e-4,1e-2").json
    assert (wider[:2], [each["steps"] for each in wider]) == (stored, [20, 3, 3])


@pytest.mark.slow
def test_tpe_searches_a_range_prunes_and_replays(sweep, monkeypatch):
    import optuna  # The GPU bundle lacks it, and its tests import this file.

    studies, real = [], optuna.create_study
    monkeypatch.setattr(
        optuna, "create_study", lambda **k: studies.append(real(**k)) or studies[-1]
    )
    settings = [
        "sweep=tpe",
        "sweep.trials=7",
        "sweep.workers=2",
        "sweep.rungs=[0.5]",
        "train.learning_rate=tag(log,interval(1e-5,1e-2))",
    ]
    trials = sweep(*settings).json
    rates = [open_run(each["id"]).recipe.train.learning_rate for each in trials]
    assert len(set(rates)) == 7
    assert isinstance(studies[0].sampler, optuna.samplers.TPESampler)
    assert studies[0].best_value == trials[0]["eval_loss"]
    assert 1e-5 <= min(rates) < rates[0] == max(rates) <= 1e-2
    assert {each["status"] for each in trials} == {"finished", "paused"}
    assert sweep(*settings).json == trials


@pytest.mark.slow
def test_a_sweep_can_live_in_a_recipe_and_vary_a_group(cli, basics):
    Path("both.yaml").write_text(
        "sweep:\n  over:\n    adapter: [lora, dora]\n    seed: [1, 2, 3]\n"
    )
    answer = cli("recipe=both.yaml", *basics, "seed=5")
    assert answer.status == 0
    assert sorted(
        (run.recipe.adapter.dora, run.recipe.seed) for run in list_runs(Path("outputs"))
    ) == [(False, 5), (True, 5)]
    assert "best.yaml" in answer.out


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["adapter.rank=2,0"], "adapter.rank=0"),
        (["adapter.targets=q_proj,v_porj"], "v_porj"),
        (["data.train=rows.jsonl,missing.jsonl"], "missing.jsonl"),
        (["train.learning_rate=interval(0.1,1)"], "needs sweep=tpe"),
        (["data.split_seed=1,2", "sweep=halving"], "same held-out data"),
        (["data.holdout=0", "sweep=auto"], "same held-out data"),
        (["train.learning_rate=1e-4,1e-3", "sweep=auto"], "finds the rate"),
        (["sweep.budget=0.5", "sweep=auto"], "sweep.budget"),
        (["seed=range(1000000000000)"], "at most 10,000 trials"),
        (["seed=shuffle(range(1000000000000))"], "at most 10,000 trials"),
        (["train.learning_rate=range(0.1,1,1e-12)"], "at most 10,000 trials"),
        (["seed=range(1,5,0)"], "at most 10,000 trials"),
        (
            [f"{key}=range(1,1001)" for key in ("seed", "adapter.rank", "adapter.alpha")],
            "1,000,000,000",
        ),
        (["seed=range(999)", "adapter.rank=range(1,999)", "hydra/sweeper=basic"], "at most 10,000"),
        (["sweep=tpe", "sweep.trials=10001"], "sweep.trials"),
    ],
)
def test_every_trial_is_checked_before_the_first_starts(sweep, settings, cause):
    answer = sweep(*settings)
    assert (answer.status, cause in answer.err, list_runs(Path("outputs"))) == (2, True, [])


def test_cells_are_composed_as_if_alone_though_hydra_sees_each_choice_once(basics, monkeypatch):
    Path("mine.yaml").write_text("optimizer: {betas: [0.8, 0.9]}\n")
    lines = [
        ["recipe=mine.yaml", *basics, f"adapter={adapter}", change]
        for adapter in ("lora", "all_linear")
        for change in ("optimizer.betas.0=0.5", "seed=3")
    ]
    alone, calls, real = [compose(line).recipe for line in lines], [], hydra.compose
    monkeypatch.setattr(hydra, "compose", lambda *a, **k: calls.append(a) or real(*a, **k))
    composer = Composer(Library())
    assert [composer(line).recipe for line in lines] == alone
    assert len(calls) == 2


@pytest.mark.slow
def test_a_paused_trial_keeps_one_checkpoint_unless_more_are_asked_for(sweep):
    def kept(trial):
        return [each.name for each in list_checkpoints(Run(Path(trial["path"])))]

    settings = ["train.learning_rate=1e-5,1e-2", "sweep=halving", "sweep.rungs=[0.8]"]
    winner, paused = sweep(*settings, "train.save_every=2").json
    assert (kept(winner), kept(paused)) == (["checkpoint-6"], ["checkpoint-5"])
    assert not list(Path(paused["path"]).glob("[am][do]*"))
    winner, paused = sweep(
        *settings, "train.save_every=2", "train.keep_checkpoints=9", "seed=1"
    ).json
    assert kept(winner) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    assert kept(paused) == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]


def test_different_held_out_data_gives_no_winner(sweep):
    assert len(sweep("data.split_seed=1,2").json) == 2
    assert not list(Path("outputs").glob("sweeps/*/best.yaml"))


def test_a_trial_that_diverges_or_is_killed_fails_alone(sweep):
    def kill_the_long_trial():
        def running():
            return [
                run
                for run in list_runs(Path("outputs"))
                if run.summary.planned_steps > 6 and run.recipe.adapter.alpha == 32
            ]

        owner = Path(f"outputs/.locks/{wait_for(running)[0].id}.owner").read_text()
        os.kill(int(owner.split()[1]), signal.SIGKILL)

    killer = threading.Thread(target=kill_the_long_trial)
    killer.start()
    answer = sweep("train.max_steps=20000,6", "adapter.alpha=1e40,32")
    killer.join()
    assert answer.status == 1
    assert [each["status"] for each in answer.json] == ["finished", "failed", "failed", "failed"]
    table = next(Path("outputs").glob("sweeps/*/leaderboard.csv")).read_text()
    assert (table.count("SIGKILL"), table.count("Non-finite")) == (1, 2)
    assert [run.summary.status for run in list_runs(Path("outputs"))].count("failed") == 3


@pytest.mark.slow
def test_each_trial_reports_its_own_peak_memory(sweep):
    sweep("adapter.rank=8192,2,3,4,5,6", "sweep.workers=1", "train.max_steps=1", "merge=false")
    peaks = {
        run.recipe.adapter.rank: run.summary.peak_memory_mb for run in list_runs(Path("outputs"))
    }
    assert peaks.pop(8192) > max(peaks.values()) + 30
    assert max(peaks.values()) < min(peaks.values()) + 15


def test_the_live_table_moves_between_logged_steps(train):
    run = train("train.log_every=4", "train.eval_every=100", "merge=false")
    assert not list(run.path.glob(".*"))
    metrics = run.path / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:2]))
    run.save_summary(run.summary.model_copy(update={"status": "running", "steps": 0}))
    run.write_live_step(5)
    with locks.hold(run.output_dir, run.id, "", wait=False):
        cells = progress_cells(Entry((), resolve(run.recipe), run))
    start, logged = run.metrics
    assert cells == [
        "running",
        "5/6",
        f"{logged['loss']:.4f} at 4",
        f"{start['eval_loss']:.4f} at 0",
    ]


def test_a_sweep_killed_halfway_continues_to_the_same_end(sweep, basics):
    command = [
        sys.executable,
        "-m",
        "runner",
        "-m",
        *basics[:5],
        "train.batch_size=4",
        "train.log_every=1",
        *HALVING,
    ]
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    wait_for(lambda: len(list(Path("outputs").glob("*/*/checkpoints/checkpoint-3"))) >= 3)
    process.kill()
    process.wait()
    resumed, unbroken = sweep(*HALVING).json, sweep(*HALVING, "output_dir=unbroken").json
    assert resumed[0]["resumed_from"] == 6
    for name in ("id", "steps", "eval_loss"):
        assert [each[name] for each in resumed] == [each[name] for each in unbroken]
    tiny.assert_same_weights(Run(Path(resumed[0]["path"])), Run(Path(unbroken[0]["path"])))


@pytest.mark.parametrize("status", ["running", "interrupted"])
@pytest.mark.sampled(1)
def test_a_trial_that_was_stopped_while_it_paused_takes_its_place_again(sweep, status):
    """Its checkpoint and its summary are at the rung, but it had yet to record that it paused."""
    settings = ["adapter.rank=2", *HALVING[1:]]
    unbroken = sweep(*settings).json
    stopped = open_run(unbroken[1]["id"])
    assert (stopped.summary.status, stopped.summary.steps) == ("paused", 3)
    metrics = stopped.metrics
    stopped.save_summary(stopped.summary.model_copy(update={"status": status}))
    resumed = sweep(*settings).json
    for name in ("id", "status", "steps", "eval_loss"):
        assert [each[name] for each in resumed] == [each[name] for each in unbroken]
    assert stopped.metrics == metrics


@pytest.mark.parametrize("folder", ["recipes", "outputs/sweeps/kept"])
@pytest.mark.sampled(1)
def test_best_yaml_trains_in_a_clone_under_the_same_id(cli, here, models, monkeypatch, folder):
    first, clone = here / "first", here / "elsewhere" / "clone"
    shutil.copytree(models("llama"), first / "base")
    (first / "recipes").mkdir()
    shutil.move("rows.jsonl", first)
    monkeypatch.chdir(first)
    shared = "data: {train: rows.jsonl}\ntrain: {max_steps: 2}\ntracker: {kind: none}\n"
    Path("recipes/stage.yaml").write_text(shared + "model: {source: base}\n")
    Path("recipes/mine.yaml").write_text(shared + "model: {source: 'recipe:stage'}\n")
    winner = cli("-m", "recipe=mine", "adapter.rank=2,4", "--json").json[0]
    (best,) = first.glob("outputs/sweeps/*/best.yaml")
    assert str(here) not in best.read_text()

    shutil.copytree(first, clone, ignore=shutil.ignore_patterns("outputs"))
    (clone / folder).mkdir(parents=True, exist_ok=True)
    shutil.copy(best, clone / folder)
    monkeypatch.chdir(clone)
    found = cli(f"recipe={folder}/best.yaml", "--json").json
    assert (found["id"], Path(found["path"]).is_relative_to(clone)) == (winner["id"], True)
    monkeypatch.chdir(here)
    assert cli(f"recipe={best}", "--json").json["path"] == winner["path"]


def test_values_that_give_the_same_run_are_one_trial_and_a_note_says_so(sweep):
    Path("mine.yaml").write_text("defaults:\n  - override /adapter: all_linear\n")
    answer = sweep("recipe=mine.yaml", "adapter=lora,all_linear", "merge=false")
    assert len(answer.json) == 1
    assert "adapter=all_linear is the same run as adapter=lora" in answer.err
