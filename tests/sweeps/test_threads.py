"""A trial has the threads of its recipe run alone, and so its bits. Idle threads give way."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from runner.config import machine
from runner.config.compose import compose
from runner.runs.folder import open_run
from runner.runs.request import Request
from runner.sweeps import scheduling, workers
from runner.sweeps.launchers import Job
from runner.system import openmp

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


@pytest.mark.parametrize("asked", ["", "3"])
@pytest.mark.sampled(1)
def test_a_winner_matches_its_recipe_alone_where_threads_change_the_bits(
    asked, sweep, train, models, monkeypatch
):
    if not asked and machine.usable_cores() == 1:
        pytest.skip("needs two cores")
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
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
def test_a_winner_matches_its_recipe_alone_with_any_adapter_and_threads(
    threads, settings, wide, sweep, train, monkeypatch
):
    tiny.write_rows("pairs.jsonl", PAIRS)
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    assert_trials_are_as_if_alone(sweep, train, f"model.source={wide}", *settings)


@pytest.mark.parametrize(
    ("typed", "asked", "slots", "crowded", "advice"),
    [
        ([], "", 8, True, "Each has 8 threads"),
        ([], "", 2, True, ""),
        ([], "", 1, False, ""),
        ([], "1", 8, False, ""),
        (["hardware.threads=2"], "", 4, False, ""),
        (["hardware.threads=2"], "1", 8, True, ""),
        (["hardware.devices=2"], "1", 2, True, ""),
    ],
)
def test_when_trials_have_more_threads_than_cores(
    typed, asked, slots, crowded, advice, basics, monkeypatch
):
    for module in (machine, scheduling):
        monkeypatch.setattr(module, "usable_cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    recipe = compose([*basics, *typed]).recipe
    assert scheduling.are_crowded([Job(recipe, Request())], slots) == crowded
    assert scheduling.advice_on_threads(recipe.hardware, slots).split(",")[0].strip() == advice


@pytest.mark.parametrize(
    ("typed", "expected"), [([], 4), (["adapter=none"], 4), (["hardware.threads=2"], 2)]
)
def test_there_is_a_worker_for_each_core_or_stated_share(basics, monkeypatch, typed, expected):
    monkeypatch.setattr(workers, "usable_cores", lambda: 4)
    recipe = compose([*basics, *typed]).recipe
    assert workers.default_workers([recipe], bytes_per_trial=1) == expected


class WatchesTheFlag(Job):
    """The first ends once the second has looked. The second then waits to be alone."""

    def __call__(self):
        flag, looked = Path(os.environ[openmp.CROWDED]), Path("looked").absolute()
        at_first = flag.is_file()
        if self.quiet:
            looked.touch()
        for _ in range(600):
            if not flag.is_file() if self.quiet else looked.exists():
                break
            time.sleep(0.1)
        return at_first, flag.is_file()


def test_trials_are_crowded_until_one_is_left(basics, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(machine.usable_cores()))
    jobs = [WatchesTheFlag(compose(basics).recipe, Request(), quiet) for quiet in (False, True)]
    seen, launcher = {}, workers.Workers(limit=2)
    try:
        launcher.launch(jobs, seen.__setitem__)
    finally:
        launcher.close()
    assert seen == {0: (True, True), 1: (True, False)}


COUNT_SLEEPS = """
import json, os, pathlib, psutil, resource, time
from runner import openmp
openmp.prefer_sleep()
import torch
from runner.config.schema import Hardware
from runner.model.runtime import configured

def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        torch.ones(1 << 16)
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

with configured(Hardware(device="cpu", threads=2)):
    crowded, threads = sleeps(), psutil.Process().num_threads()
    os.remove("flag")
    while psutil.Process().num_threads() > threads - len(os.sched_getaffinity(0)) - 1:
        time.sleep(0.1)
    print(json.dumps([torch.get_num_threads(), crowded, sleeps()]))
"""


@pytest.mark.skipif(sys.platform != "linux" or machine.usable_cores() < 2, reason="GNU's OpenMP")
def test_idle_threads_sleep_while_crowded_and_then_spin_again(here):
    Path("flag").touch()
    environment = os.environ | {openmp.CROWDED: "flag", "GOMP_SPINCOUNT": "infinite"}
    script = [sys.executable, "-c", COUNT_SLEEPS]
    shown = subprocess.check_output(script, env=environment, timeout=120)
    threads, crowded, alone = json.loads(shown)
    assert threads == 2
    assert alone < 20 < 50 < crowded


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, ["1000", "3000"]),
        ({"GOMP_SPINCOUNT": "7"}, ["7"]),
        ({"OMP_WAIT_POLICY": "active"}, ["None"]),
    ],
)
def test_idle_threads_soon_sleep_unless_the_user_says_otherwise(own, expected):
    environment = {key: value for key, value in os.environ.items() if key != "GOMP_SPINCOUNT"}
    script = "import os, runner; print(os.environ.get('GOMP_SPINCOUNT'))"
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment | own)
    assert shown.decode().strip() in expected


@pytest.mark.parametrize(
    ("load", "expected"),
    [("1/120", 3000), ("2/120", 1000), ("11/120", 1000), ("0/0", 1000), (None, 1000)],
)
def test_they_sleep_soonest_unless_nothing_else_is_known_to_run(load, expected, tmp_path):
    if load:
        (tmp_path / "loadavg").write_text(f"1.01 0.50 0.31 {load} 4211\n")
    assert openmp.spin_count(tmp_path / "loadavg") == expected
