"""The CPU threads of a sweep's trials: a share of the cores, or the number that the user states."""

import os
from contextlib import closing
from pathlib import Path

import pytest
import torch

import runner
from runner.config import machine
from runner.config.compose import compose
from runner.model import base, runtime
from runner.model.loaded_base import LoadedBase
from runner.resolve import resolve
from runner.runs.folder import open_run
from runner.runs.request import Request
from runner.sweeps import workers
from runner.sweeps.launchers import Job
from runner.system.processes import Child

from support import tiny
from support.preference_rows import DPO, PAIRS


@pytest.fixture(autouse=True)
def own_threads_afterwards():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture
def wide(monkeypatch, models):
    """Small tensors get only one thread. This width also leaves each a part of a vector."""
    sizes = {"hidden_size": 200, "intermediate_size": 1033, "num_attention_heads": 4}
    monkeypatch.setitem(tiny.KINDS, "wide", ("llama", {**sizes, "num_hidden_layers": 2}))
    return models("wide")


def assert_trials_are_as_if_alone(sweep, train, *settings):
    rates = "train.learning_rate=1e-3,3e-3,1e-2"
    answer = sweep(*settings, rates, "sweep=halving", "sweep.workers=2")
    assert answer.status == 0
    winner = open_run(answer.json[0]["path"])
    settings = (*settings, f"train.learning_rate={winner.recipe.train.learning_rate}")
    alone = train(*settings, "output_dir=alone")
    tiny.assert_same_weights(winner, alone)
    assert tiny.losses(winner) == tiny.losses(alone)
    assert winner.summary.scores == alone.summary.scores
    return winner, settings


@pytest.mark.slow
def test_with_stated_threads_a_winner_matches_its_recipe_alone_where_threads_change_the_bits(
    sweep, train, models, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    norms = f"model.source={models('gpt2')}", "adapter=none"
    winner, settings = assert_trials_are_as_if_alone(sweep, train, *norms)
    on_one = train(*settings, "hardware.threads=1", "output_dir=one")
    with pytest.raises(AssertionError):
        tiny.assert_same_weights(winner, on_one)


@pytest.mark.parametrize(
    ("threads", "settings"),
    [
        (5, ["adapter=all_linear"]),
        (16, ["adapter=all_linear", "adapter.rank=1"]),
        (2, ["adapter=dora"]),
        (3, ["adapter=lokr"]),
        (7, ["adapter=all_linear", "hardware.precision=bf16"]),
        (3, ["adapter=all_linear", *DPO]),
    ],
)
@pytest.mark.sampled(1)
def test_a_winner_matches_its_recipe_alone_with_any_adapter_and_stated_threads(
    threads, settings, wide, sweep, train, monkeypatch
):
    tiny.write_rows("pairs.jsonl", PAIRS)
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    assert_trials_are_as_if_alone(sweep, train, f"model.source={wide}", *settings)


@pytest.mark.parametrize(
    ("overrides", "variable", "jobs", "expected"),
    [
        ([], "", 1, 8),
        ([], "", 2, 4),
        ([], "", 3, 2),
        ([], "", 16, 1),
        ([], "6", 4, 6),
        (["hardware.threads=3"], "6", 4, 3),
        (["hardware.devices=2"], "", 2, 2),
        (["hardware.devices=2"], "1", 1, 4),
    ],
)
def test_a_job_gets_its_share_of_the_cores_unless_threads_are_stated(
    overrides, variable, jobs, expected, basics, monkeypatch
):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    recipe = compose([*basics, *overrides]).recipe

    def threads():
        return machine.threads_per_rank(recipe.hardware, recipe.hardware.devices)

    assert workers._work(threads, recipe, jobs) == expected
    assert machine.CONCURRENT_JOBS not in os.environ


@pytest.mark.parametrize(
    ("overrides", "variable", "expected"),
    [([], "", 4), (["adapter=none"], "", 4), (["hardware.threads=2"], "", 2), ([], "4", 1)],
)
def test_there_is_a_worker_for_each_core_or_stated_share(
    basics, monkeypatch, overrides, variable, expected
):
    monkeypatch.setattr(workers, "usable_cores", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    recipe = compose([*basics, *overrides]).recipe
    assert workers.default_workers([recipe], bytes_per_trial=1) == expected


@pytest.fixture
def cores(monkeypatch):
    """The number of usable cores, in a test where no number of threads is stated."""
    if machine.usable_cores() == 1:
        pytest.skip("needs two cores")
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    return machine.usable_cores()


def test_trials_share_the_cores_and_nothing_stored_depends_on_it(cores, sweep, monkeypatch):
    started, start = [], Child.__init__
    monkeypatch.setattr(Child, "__init__", lambda *a, **k: started.append(1) or start(*a, **k))
    halving = ["train.learning_rate=1e-5,1e-4,1e-2", "sweep=halving", "sweep.rungs=[0.5]"]
    winner, *paused = sweep(*halving, "sweep.workers=2").json
    # The winner alone goes on from the rung, with all cores, in a worker that is already there.
    assert [trial["threads"] for trial in (winner, *paused)] == [cores, cores // 2, cores // 2]
    assert len(started) == 2

    (best,) = Path("outputs/sweeps").glob("*/best.yaml")
    assert compose([f"recipe={best}"]).recipe.hardware.threads is None
    assert open_run(paused[0]["id"]).recipe.hardware.threads is None
    one_at_a_time = sweep(*halving, "sweep.workers=1").json
    assert [trial["id"] for trial in one_at_a_time] == [trial["id"] for trial in (winner, *paused)]
    assert list(Path("outputs/sweeps").glob("*/best.yaml")) == [best]
    resumed = runner.run(paused[0]["path"]).summary
    assert (resumed.resumed_from, resumed.threads) == (3, cores)


class ReportsItsWorker(Job):
    """A job that loads its base, and returns its threads, its process and the base's uses."""

    def __call__(self):
        with runtime.configured(self.recipe.hardware):
            base.load_base(self.recipe, None)
            LoadedBase._kept.model.uses = getattr(LoadedBase._kept.model, "uses", 0) + 1
            return torch.get_num_threads(), os.getpid(), LoadedBase._kept.model.uses


def test_a_warm_worker_changes_its_threads_and_keeps_its_base(cores, basics):
    job = ReportsItsWorker(resolve(compose(basics).recipe).recipe, Request())
    together, alone = {}, {}
    with closing(workers.Workers(limit=2)) as pool:
        pool.launch([job, job], together.__setitem__)
        pool.launch([job], alone.__setitem__)
    assert [threads for threads, _, _ in together.values()] == [cores // 2, cores // 2]
    assert alone[0] == (cores, together[0][1], 2)
