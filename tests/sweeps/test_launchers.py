"""Sweeps through Hydra's launchers and sweepers, and the resources that Slurm is asked for."""

from pathlib import Path

import pytest

from runner.config.compose import compose
from runner.runs.folder import list_runs
from runner.sweeps.launchers import ask_for_resources

from support.config_files import save


@pytest.mark.slow
def test_halving_through_submitit_picks_the_local_winner(sweep):
    settings = [
        "train.learning_rate=1e-4,1e-2",
        "sweep=halving",
        "sweep.rungs=[0.5]",
        "merge=false",
    ]
    launched = sweep(*settings, "hydra/launcher=submitit_local").json
    local = sweep(*settings, "output_dir=local").json
    for name in ("id", "status", "eval_loss"):
        assert [each[name] for each in launched] == [each[name] for each in local]
    assert len(list(Path("outputs/sweeps/.launcher").rglob("*_result.pkl"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_runs_a_sweep_from_a_teams_own_files(sweep, launcher):
    save({
        "team/base.yaml": "defaults:\n  - train: ???\nhydra:\n  searchpath: [file://more]\n",
        "more/train/small.yaml": "warmup_ratio: 0.5\n",
        "more/train/large.yaml": "warmup_ratio: 0.2\n",
    })  # fmt: skip
    settings = [
        "-cp",
        "team",
        "-cn",
        "base",
        "train=glob(*)",
        "data.train.0.weight=2",
        "merge=false",
    ]
    trials = sweep(*settings, f"hydra/launcher={launcher}").json
    assert [trial["status"] for trial in trials] == ["finished", "finished"]
    assert sorted(run.recipe.train.warmup_ratio for run in list_runs(Path("outputs"))) == [0.2, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["train.learning_rate=1e-4,1e-2", "sweep=halving", "sweep.rungs=[0.5]"],
        ["train.learning_rate=interval(1e-4,1e-2)", "sweep=tpe", "sweep.trials=3"],
        ["sweep=auto", "sweep.budget=2"],
    ],
    ids=["halving", "tpe", "auto"],
)
def test_every_search_through_joblib_gives_the_local_trials(sweep, settings):
    settings = [*settings, "sweep.workers=2", "merge=false"]
    launched = sweep(*settings, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2").json
    local = sweep(*settings, "output_dir=local").json
    for name in ("id", "status", "eval_loss"):
        assert [each[name] for each in launched] == [each[name] for each in local]


CALLBACK = """
import os
from hydra.experimental.callback import Callback

class Notes(Callback):
    def note(self, text):
        with open("notes", "a") as file:
            print(text, file=file)

    def on_run_start(self, config, **_):
        self.note("run")

    def on_multirun_start(self, config, **_):
        self.note("sweep")

    def on_job_start(self, config, **_):
        self.note(f"{config.seed}:{os.environ['TEAM']}")
"""


def test_hydras_callbacks_and_variables_see_each_run(train, sweep, monkeypatch):
    settings = "callbacks: {own: {_target_: hydra_notes.Notes}}, job: {env_set: {TEAM: ours}}"
    save({"hydra_notes.py": CALLBACK, "mine.yaml": f"hydra: {{{settings}}}\nmerge: false\n"})
    monkeypatch.syspath_prepend(Path.cwd())
    assert train("recipe=mine.yaml", "seed=1").is_finished
    assert sweep("recipe=mine.yaml", "seed=1,2,3").status == 0
    assert Path("notes").read_text().split() == [
        "run",
        "1:ours",
        "sweep",
        "1:ours",
        "2:ours",
        "3:ours",
    ]


def test_hydras_own_sweeper_still_works(sweep):
    swept = ["adapter.rank=2,4", "adapter=glob(dora)", "optimizer.betas.0=0.5"]
    assert sweep(*swept, "hydra/sweeper=basic").status == 0
    recipes = [run.recipe for run in list_runs(Path("outputs"))]
    assert sorted(recipe.adapter.rank for recipe in recipes) == [2, 4]
    assert {(recipe.adapter.dora, recipe.optimizer.betas[0]) for recipe in recipes} == {(True, 0.5)}


def test_slurm_resources_come_from_the_hardware_profile(here):
    composed = compose(
        [
            "recipe=lokr_phi2",
            "hardware.nodes=3",
            "hydra/launcher=submitit_slurm",
            "hydra.launcher.cpus_per_task=9",
        ]
    )
    launcher = composed.hydra.launcher
    ask_for_resources(launcher, composed.recipe.hardware)
    assert (
        launcher.nodes,
        launcher.tasks_per_node,
        launcher.gpus_per_node,
        launcher.cpus_per_task,
    ) == (3, 2, 2, 9)
    assert launcher.max_num_timeout > 0


@pytest.mark.parametrize(
    ("overrides", "cores", "gigabytes"),
    [
        (["hardware=bf16", "hardware.devices=2"], 8, 64),
        (["hydra.launcher.gres=gpu:1"], 4, 32),
        (["hardware=bf16", "hydra.launcher.mem_gb=10", "hardware.threads=2"], 2, 10),
        (
            ["hardware=bf16", "hydra.launcher.mem_per_gpu=9G", "hydra.launcher.cpus_per_gpu=3"],
            None,
            None,
        ),
        (["hardware=cpu"], 1, None),
    ],
)
def test_gpu_jobs_ask_for_cores_and_memory(here, overrides, cores, gigabytes):
    composed = compose(["recipe=instruct_lora", "hydra/launcher=submitit_slurm", *overrides])
    launcher = composed.hydra.launcher
    ask_for_resources(launcher, composed.recipe.hardware)
    assert (launcher.cpus_per_task, launcher.mem_gb) == (cores, gigabytes)
