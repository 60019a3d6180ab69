"""Sweeps through Hydra's launchers and sweepers, and the resources that Slurm is asked for."""

from pathlib import Path

import pytest

from runner.config.compose import compose
from runner.runs.folder import list_runs
from runner.sweeps.launchers import ask_for_resources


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


def test_hydras_own_sweeper_still_works(sweep):
    assert sweep("adapter.rank=2,4", "hydra/sweeper=basic").status == 0
    assert sorted(run.recipe.adapter.rank for run in list_runs(Path("outputs"))) == [2, 4]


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
