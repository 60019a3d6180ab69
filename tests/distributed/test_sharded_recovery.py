"""A sharded run survives kills and changes of its ranks, and no fault leaves a rank waiting."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from runner import experiment
from runner.config.compose import compose
from runner.errors import RunFailed, UserError
from runner.runs.folder import list_runs
from runner.runs.request import Request

from support import tiny
from support.ranks import STEADY, assert_matches, sharded, two_nodes
from support.waiting import wait_for

FULL, LORA = "adapter=none", "adapter=all_linear"


def on(ranks):
    return sharded(ranks) if ranks > 1 else ["output_dir=sharded"]


@pytest.mark.parametrize("adapter", [FULL, LORA])
@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 1), (1, 2)])
@pytest.mark.sampled(2)
def test_a_checkpoint_moves_between_numbers_of_ranks(train, basics, adapter, before, after):
    settings = [*STEADY, adapter, "train.keep_best=true", "train.eval_every=3"]
    recipe = compose([*basics, *settings, *on(before)]).recipe
    assert experiment.run(recipe, Request(pause_at=0.5)).summary.status == "paused"
    run = train(*settings, *on(after))
    assert run.summary.resumed_from == 3
    assert_matches(run, train(*settings))


def test_a_backup_restores_the_sharded_state_and_a_damaged_one_is_noticed(train, basics):
    settings = [*STEADY, FULL, "backup.dir=backups", "train.eval_every=3", *sharded()]
    paused = experiment.run(compose([*basics, *settings]).recipe, Request(pause_at=0.5))
    checkpoint = paused.path / "checkpoints/checkpoint-3"
    states = torch.load(checkpoint / "optimizer.pt", weights_only=True)["optimizer"]["state"]
    assert {key for state in states.values() for key in state} == {"step"}
    (checkpoint / "optimizer.safetensors").unlink()
    run = train(*settings)
    assert run.summary.resumed_from == 3
    assert_matches(run, train(*STEADY, FULL, "train.eval_every=3"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_run_killed_at_random_ends_with_the_weights_of_an_unbroken_one(train, basics, seed):
    settings = [FULL, "train.max_steps=120", "train.save_every=3", *sharded()]
    rng = random.Random(seed)
    steps = 0

    def has_gone_on():
        runs = list_runs(Path("sharded")) if Path("sharded").exists() else []
        return runs and runs[0].summary.steps > steps

    for _ in range(3):
        command = subprocess.Popen([sys.executable, "-m", "runner", *basics, *settings])
        wait_for(has_gone_on)
        time.sleep(rng.uniform(0, 0.1))
        family = psutil.Process(command.pid).children(recursive=True)
        leader = int(next(Path("sharded/.locks").glob("r*.owner")).read_text().split()[1])
        ranks = psutil.Process(leader).parent().children()
        with suppress(psutil.NoSuchProcess):
            rng.choice([*ranks, ranks[0].parent(), command]).kill()
        assert command.wait(60) != 0
        assert not psutil.wait_procs(ranks, timeout=60)[1], family
        steps = list_runs(Path("sharded"))[0].summary.steps
    run = train(*settings)
    assert run.summary.resumed_from >= steps > 0
    unbroken = train(*settings, "output_dir=unbroken")
    tiny.assert_same_weights(run, unbroken)
    assert run.metrics == unbroken.metrics


FAULTS = """
import os, signal, torch
from transformers import TrainerCallback

class Fault(TrainerCallback):
    def __init__(self, kind, rank, training):
        self.kind, self.rank, self.training = kind, rank, training

    def on_step_begin(self, args, state, control, model, **more):
        if state.global_step == 2 and args.process_index == self.rank and os.path.exists("armed"):
            model.get_decoder().layers[1].mlp.register_forward_hook(self.strike)

    def strike(self, layer, inputs, output):
        if layer.training == self.training and os.path.exists("armed"):
            os.remove("armed")
            if self.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise {"memory": torch.OutOfMemoryError, "bug": KeyError}[self.kind]("planted")
"""


def fault(kind, rank, training=True):
    Path("faults.py").write_text(FAULTS)
    Path("armed").touch()
    entry = f"_target_:faults.Fault,kind:{kind},rank:{rank},training:{training}"
    return [FULL, f"train.callbacks={{{entry}}}", "train.save_every=2"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("kind", "training", "message"),
    [
        ("kill", True, "SIGKILL"),
        ("kill", False, "SIGKILL"),
        ("memory", True, "Out of memory.*hardware.tokens_per_pass=[0-9]"),
        ("bug", True, "KeyError: 'planted'"),
        ("bug", False, "KeyError: 'planted'"),
    ],
)
@pytest.mark.sampled(2)
def test_a_fault_inside_a_pass_ends_the_job_with_that_ranks_error(
    train, kind, training, message, rank
):
    settings = [*fault(kind, rank, training), "train.batch_size=8", *sharded()]
    with pytest.raises(RunFailed, match=f"Rank {rank}: .*{message}"):
        train(*settings)
    assert train(*settings).summary.resumed_from >= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rows", "advice"),
    [("llama", 1, "data.max_length"), ("mixtral", 8, "train.batch_size")],
)
def test_smaller_micro_batches_are_not_advised_where_there_can_be_none(
    train, models, kind, rows, advice
):
    settings = [*fault("memory", 1), f"model.source={models(kind)}", f"train.batch_size={rows}"]
    with pytest.raises(RunFailed, match=f"gradient_checkpointing=true.* a lower {advice}"):
        train(*settings, *sharded())


def test_a_rank_that_runs_out_of_memory_in_scoring_goes_on_with_smaller_micro_batches(train):
    settings = [*STEADY, *fault("memory", 1, training=False), "hardware.tokens_per_pass=500"]
    run = train(*settings, *sharded())
    assert not Path("armed").exists()
    assert_matches(run, train(*settings))


def test_an_error_in_loading_reaches_the_user(train, models):
    weights = tiny.new_model("llama").state_dict()
    del weights["model.norm.weight"]
    tiny.new_model("llama").save_pretrained("broken", state_dict=weights)
    tiny.tokenizer().save_pretrained("broken")
    with pytest.raises(UserError, match="weights are missing"):
        train("model.source=broken", *sharded())


@pytest.mark.slow
def test_ctrl_c_saves_a_sharded_run(train, basics):
    settings = [*basics, FULL, "train.max_steps=20000", "train.save_every=10000", *sharded()]
    command = subprocess.Popen(
        [sys.executable, "-m", "runner", *settings], stderr=subprocess.PIPE, start_new_session=True
    )
    wait_for(lambda: any(file.stat().st_size > 300 for file in Path().glob("*/*/*/metrics.jsonl")))
    os.killpg(command.pid, signal.SIGINT)
    assert b"and saved" in command.communicate(timeout=60)[1]
    (run,) = list_runs(Path("sharded"))
    assert (command.returncode, run.summary.status) == (130, "interrupted")
    assert (run.path / f"checkpoints/checkpoint-{run.summary.steps}").is_dir()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_torchrun_nodes_lose_a_rank_end_identical_and_evaluate(train, basics):
    settings = [FULL, "train.max_steps=60", "train.save_every=5", "hardware.sharding=fsdp"]
    settings += ["metrics=[chrf]", "data.max_new_tokens=3"]
    nodes = two_nodes([*basics, *settings])
    wait_for(lambda: list(Path("outputs").glob("*/*/checkpoints/checkpoint-*")))
    psutil.Process(nodes[1].pid).children()[0].kill()
    assert [node.wait(60) for node in nodes] == [1, 1]

    def outputs_of(arguments):
        nodes = two_nodes(arguments)
        first, second = (node.communicate(timeout=240)[0] for node in nodes)
        assert ([node.returncode for node in nodes], second) == ([0, 0], b"")
        return first

    assert outputs_of([*basics, *settings])
    (run,) = list_runs(Path("outputs"))
    assert 0 < run.summary.resumed_from < 60
    assert (run.path / "checkpoints/checkpoint-60/optimizer.safetensors").exists()
    unbroken = train(*settings, *sharded())
    tiny.assert_same_weights(run, unbroken)
    assert run.summary.scores == unbroken.summary.scores
    assert f"{run.summary.eval_loss:.4f}".encode() in outputs_of(["eval", run.id, "hardware=fsdp"])
