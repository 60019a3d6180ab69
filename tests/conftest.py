import importlib.util
import json
import os
import random
import sys
from collections import defaultdict
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass

import pytest

# No test may need the network, and the workers of pytest-xdist share the cores.
os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "WANDB_MODE": "offline"}
os.environ.pop("TRACKIO_DIR", None)

# TensorBoard and rouge-score load absl, which keeps the stderr that it finds and closes it when
# Hydra sets up logging. That must not be pytest's capture.
with suppress(ImportError), redirect_stderr(sys.__stderr__):
    importlib.import_module("absl.logging")

from hypothesis import settings

import runner
import runner.system.preload
from runner.cli.main import main

from support import tiny

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `sampled(n)`, all but n cases are slow. The choice is always the same."""
    cases = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            cases[item.function, mark.args[0]].append(item)
    for (function, quick), each in cases.items():
        for item in random.Random(function.__name__).sample(each, len(each))[quick:]:
            item.add_marker("slow")


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU; `make test` simulates one")
    if item.get_closest_marker("unsloth") and not importlib.util.find_spec("unsloth"):
        pytest.skip("needs Unsloth; run `make test-unsloth`")


@pytest.fixture(autouse=True)
def trust_record(tmp_path_factory, monkeypatch):
    """Each test is a new user, who has trusted nothing yet."""
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
    return folder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """`models("llama")` is the folder of a tiny model of that kind."""
    root = tmp_path_factory.mktemp("models")
    return lambda kind: tiny.model_folder(root, kind)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder but for `rows.jsonl`."""
    monkeypatch.chdir(tmp_path)
    tiny.write_rows("rows.jsonl", tiny.CONVERSATIONS)
    return tmp_path


@pytest.fixture
def basics(here, models):
    """The overrides for a few steps of LoRA on a tiny Llama."""
    return [
        f"model.source={models('llama')}",
        *("data.train=rows.jsonl", "data.holdout=0.2", "hardware.device=cpu", "tracker=none"),
        *("train.batch_size=4", "train.max_steps=6", "train.learning_rate=1e-2"),
        "train.log_every=1",
    ]


@pytest.fixture
def train(basics):
    return lambda *overrides, **options: runner.run(None, [*basics, *overrides], **options)


@dataclass
class Answer:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(here, capfd):
    def call(*arguments):
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return Answer(status, *capfd.readouterr())

    return call


@pytest.fixture
def sweep(cli, basics):
    def call(*settings):
        typed = {each.partition("=")[0] for each in settings}
        return cli(
            "-m",
            *(each for each in basics if each.partition("=")[0] not in typed),
            *settings,
            "--json",
        )

    return call
