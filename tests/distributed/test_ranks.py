"""Several processes on one run, all on loopback."""

import os
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

import runner
from runner import experiment
from runner.config.compose import compose
from runner.distributed import rank_launcher
from runner.errors import Interrupted, RunFailed
from runner.runs.folder import list_runs
from runner.runs.request import Request
from runner.training import launch

from support import tiny
from support.gradients import CPU
from support.ranks import STEADY, TWO, assert_matches, two_nodes
from support.waiting import wait_for


@pytest.mark.parametrize("trainer", ["hf", "sft"])
@pytest.mark.parametrize("adapter", ["all_linear", "none"])
@pytest.mark.sampled(2)
def test_two_processes_match_one(train, trainer, adapter):
    # 20 rows in steps of 19 leave a step with fewer rows than ranks.
    settings = [
        *STEADY,
        f"trainer={trainer}",
        f"adapter={adapter}",
        "train.batch_size=19",
        "train.max_steps=4",
    ]
    Path("ranks.py").write_text(
        "from transformers import TrainerCallback\nclass Note(TrainerCallback):\n"
        "    def on_step_end(self, args, *unused, **more):\n"
        "        open(f'rank-{args.process_index}-of-{args.world_size}', 'w').close()\n"
    )
    noted = ["train.callbacks={_target_:ranks.Note}"] if adapter == "none" else []
    two = train(*settings, *noted, *TWO)
    assert {path.name for path in Path().glob("rank-*")} == {
        "rank-0-of-2",
        "rank-1-of-2",
    } or not noted
    assert_matches(two, train(*settings, *noted))


def train_from_unequal_weights(overrides):
    """Runs on each rank, where it shifts all weights by the rank's number and forbids DDP."""
    real = launch._load

    def load(plan):
        plan, model = real(plan)
        for weight in model.parameters():
            weight.data = weight.data + int(os.environ["RANK"])
        return plan, model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "_load", load)
        patch.setattr(torch.nn.parallel.DistributedDataParallel, "__init__", None)
        runner.run(None, overrides)


def test_ranks_start_from_the_weights_of_rank_0_without_ddp(train, basics):
    settings = [*STEADY, "train.max_steps=2", "merge=false"]
    job = partial(train_from_unequal_weights, [*basics, *settings, *TWO])
    rank_launcher.run_on_each_device(job, CPU.model_copy(update={"devices": 2}))
    assert_matches(*list_runs(Path("two")), train(*settings))


@pytest.mark.gpu
def test_two_gpus_match_one(train):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    settings = [*STEADY, "hardware.device=cuda", "hardware.precision=fp32"]
    assert_matches(train(*settings, *TWO), train(*settings))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
@pytest.mark.sampled(1)
def test_a_checkpoint_moves_between_numbers_of_devices(train, basics, before, after):
    recipe = compose([*basics, *STEADY, *TWO, f"hardware.devices={before}"]).recipe
    assert experiment.run(recipe, Request(pause_at=0.5)).summary.status == "paused"
    run = train(*STEADY, *TWO, f"hardware.devices={after}")
    assert run.summary.resumed_from == 3
    assert_matches(run, train(*STEADY, "train.eval_every=3"))


def test_lokr_prodigy_runs_on_two(here, models):
    run = runner.run(
        "lokr_prodigy",
        [
            f"model.source={models('llama')}",
            "train.max_steps=3",
            "hardware=cpu",
            "tracker=none",
            "data.max_length=256",
            *TWO,
        ],
    )
    assert (run.summary.status, len(tiny.losses(run, "effective_learning_rate"))) == ("finished", 3)


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_the_scoring_on_both(train):
    """The metric sends it while step 1 is scored, and the samples that follow are never written."""
    Path("stopper.py").write_text(
        "import signal\nfrom pathlib import Path\n"
        "def score(prediction, reference):\n"
        "    has_begun = any(map(Path.read_text, Path('two').glob('*/*/metrics.jsonl')))\n"
        "    if has_begun and Path('armed').exists():\n"
        "        Path('armed').unlink()\n"
        "        signal.raise_signal(signal.SIGTERM)\n"
        "    return len(prediction)\n"
    )
    settings = [*STEADY, "metrics=[{_target_:stopper.score}]", "train.best_by=score"]
    settings += ["train.max_steps=2", "train.eval_every=1", "data.max_new_tokens=2"]
    settings += ["samples.prompts=[the]", "samples.max_new_tokens=2"]
    Path("armed").touch()
    with pytest.raises(Interrupted):
        train(*settings, *TWO)
    (stopped,) = list_runs(Path("two"))
    assert (stopped.summary.steps, [row["step"] for row in stopped.metrics]) == (1, [0])
    assert_matches(train(*settings, *TWO), train(*settings))


def test_a_dead_rank_ends_the_job_with_its_error(train):
    def kill_rank_one():
        wait_for(lambda: list(Path("two").glob("*/*/checkpoints/checkpoint-*")))
        leader = psutil.Process(
            int(next(Path("two/.locks").glob("r*.owner")).read_text().split()[1])
        )
        (other,) = (each for each in leader.parent().children() if each != leader)
        other.kill()

    killer = threading.Thread(target=kill_rank_one)
    killer.start()
    with pytest.raises(RunFailed, match=r"Rank 1: .*SIGKILL"):
        train(*TWO, "train.max_steps=20000", "train.save_every=2")
    killer.join()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.slow
def test_two_torchrun_nodes_lose_a_rank_and_still_end_identical(train, basics):
    settings = ["adapter.dropout=0.1", "train.max_steps=60", "train.save_every=5"]
    nodes = two_nodes([*basics, *settings])
    wait_for(lambda: list(Path("outputs").glob("*/*/checkpoints/checkpoint-*")))
    psutil.Process(nodes[1].pid).children()[0].send_signal(signal.SIGKILL)
    assert [node.wait(60) for node in nodes] == [1, 1]
    nodes = two_nodes([*basics, *settings])
    assert [bool(node.communicate(timeout=240)[0]) for node in nodes] == [True, False]
    assert [node.returncode for node in nodes] == [0, 0]
    (run,) = list_runs(Path("outputs"))
    assert 0 < run.summary.resumed_from < 60
    tiny.assert_same_weights(run, train(*settings, *TWO))
