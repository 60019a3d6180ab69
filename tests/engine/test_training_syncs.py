"""A training step waits for a GPU a fixed number of times."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from runner.config.schema import Hardware
from runner.data.store import Group
from runner.engine.engine import Engine
from runner.engine.objectives import CrossEntropy, Dpo, Grpo

from support import tiny
from support.gradients import alone, some_rows
from support.syncs import recorded_syncs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("padded", [False, True], ids=["packed", "padded"])
@pytest.mark.parametrize(
    "objective", [CrossEntropy(), Dpo(0.1), Grpo(0.1)], ids=["sft", "dpo", "grpo"]
)
def test_the_engine_waits_once_for_each_logged_value(objective, padded):
    rows = [
        replace(row, reference=-np.ones(len(row.targets), np.float32), advantage=0.5)
        for row in some_rows()[:4]
    ]
    is_paired = isinstance(objective, Dpo)
    groups = [Group(tuple(rows[:2])), Group(tuple(rows[2:]))] if is_paired else alone(rows)
    model = get_peft_model(tiny.new_model("gemma3"), LoraConfig(target_modules="all-linear")).cuda()
    hardware = Hardware(device="cuda", precision="fp16")
    for tokens_per_pass in (4096, 32):
        engine = Engine(
            model, hardware, tokens_per_pass, padded, objective=objective, neftune_alpha=1
        )
        with recorded_syncs() as syncs:
            engine.gradients(groups, 0, torch.Tensor.backward)
        engine.release()
        assert len(syncs) == len(["loss", *objective.figures, "gradient norm"]), syncs


@pytest.mark.parametrize(
    "settings",
    [
        ["adapter=lora"],
        ["adapter=none", "hardware.tokens_per_pass=64", "hardware.gradient_checkpointing=true"],
    ],
    ids=["one micro-batch", "several, and all layers"],
)
def test_a_whole_step_waits_at_most_six_times(train, settings, monkeypatch):
    """In fp16, the loss scaler adds its waits to those for the loss and the gradients' norm."""
    real = Engine.gradients
    with ExitStack() as stack:
        recorded = []

        def gradients(engine, groups, step, backward):
            if step == 1:  # The first step also creates the optimizer's state.
                recorded.append(stack.enter_context(recorded_syncs()))
            if step == 2:
                stack.close()
            return real(engine, groups, step, backward)

        monkeypatch.setattr(Engine, "gradients", gradients)
        on_card = ["hardware.device=cuda", "hardware.precision=fp16", "data.holdout=0"]
        train(*on_card, *settings, "train.max_steps=3", "merge=false")
    assert 2 <= len(recorded[0]) <= 6, recorded[0]
