"""Sharding over two GPUs. Without them, `make test` runs these on simulated T4s and A100s."""

from pathlib import Path

import pytest
import torch

from runner import experiment
from runner.config.compose import compose
from runner.config.machine import gpus
from runner.runs.request import Request

from support import tiny
from support.ranks import STEADY, assert_matches, sharded

pytestmark = pytest.mark.gpu
CUDA = "hardware.device=cuda"


@pytest.fixture(autouse=True)
def two_gpus():
    if len(gpus()) < 2:
        pytest.skip("needs two GPUs")


def test_full_tuning_in_float32_continues_on_one_gpu_as_if_unbroken(train, basics):
    settings = [*STEADY, CUDA, "hardware.precision=fp32", "adapter=none", "train.eval_every=3"]
    settings += ["train.keep_best=true"]
    recipe = compose([*basics, *settings, *sharded()]).recipe
    assert experiment.run(recipe, Request(pause_at=0.5)).summary.status == "paused"
    assert_matches(train(*settings, "output_dir=sharded"), train(*settings))


@pytest.mark.parametrize("adapter", ["none", "dora"])
def test_16_bits_with_a_rank_that_has_no_rows_and_with_answers(train, adapter):
    settings = [*STEADY, CUDA, f"adapter={adapter}", "train.batch_size=19", "train.max_steps=3"]
    settings += ["samples.prompts=[the]", "samples.max_new_tokens=2", "merge=false"]
    settings += ["metrics=[chrf]", "data.max_new_tokens=2"]
    run, reference = train(*settings, *sharded()), train(*settings)
    assert run.id == reference.id
    for name in ("loss", "eval_loss"):
        assert tiny.losses(run, name) == pytest.approx(tiny.losses(reference, name), abs=0.03)
    assert tiny.losses(run, "grad_norm") == pytest.approx(
        tiny.losses(reference, "grad_norm"), rel=0.05
    )
    assert "chrf" in run.summary.scores


OVERFLOW = """
import torch
from transformers import TrainerCallback

class Overflow(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **more):
        def spoil(weight):
            if state.global_step == 1 and args.process_index == 1:
                weight.grad.to_local()[0] = torch.inf
        model.model.norm.weight.register_post_accumulate_grad_hook(spoil)

    def on_step_end(self, args, state, control, model, **more):
        with open(f"sums-{args.process_index}", "a") as file:
            print(model.model.norm.weight.detach().to_local().sum().item(), file=file)
"""


def test_an_fp16_overflow_in_one_ranks_part_makes_all_ranks_skip_the_step(train):
    Path("mine.py").write_text(OVERFLOW)
    settings = [CUDA, "hardware.precision=fp16", "adapter=none", "train.max_steps=4"]
    run = train(*settings, "train.callbacks={_target_:mine.Overflow}", *sharded())
    for rank in (0, 1):
        first, second, third, _ = Path(f"sums-{rank}").read_text().split()
        assert first == second != third
    assert all(torch.isfinite(weight).all() for weight in tiny.weights(run).values())
