"""The optimizers other than AdamW, and the learning-rate schedules."""

import pytest
import torch

from support import tiny


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw_8bit", 0.01), ("prodigy", 1)])
def test_other_optimizers_train(train, optimizer, rate):
    extra = ["optimizer.initial_step=1e-3"] if optimizer == "prodigy" else []
    run = train(f"optimizer={optimizer}", f"train.learning_rate={rate}", "adapter=none", *extra)
    assert run.summary.eval_loss < run.summary.initial_eval_loss - 0.1
    assert tiny.losses(run, "effective_learning_rate")[:1] == ([1e-3] if extra else [])
    saved = torch.load(run.path / "checkpoints/checkpoint-6/optimizer.pt", weights_only=True)
    assert ("torch.uint8" in str(saved["optimizer"]["state"])) == (optimizer == "adamw_8bit")


def test_schedules_and_their_floor(train):
    assert set(tiny.losses(train("train.schedule=constant"), "learning_rate")) == {0.01}
    run = train("train.schedule=cosine", "train.floor_ratio=0.2")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6, eta_min=0.002)
    for rate in tiny.losses(run, "learning_rate"):
        assert rate == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_8_bit_adamw_does_not_depend_on_earlier_runs_in_the_process(train):
    """An earlier model's embedding may have the position or the address of another weight."""
    import bitsandbytes

    settings = ["adapter=none", "optimizer=adamw_8bit", "train.max_steps=3"]
    reference = train(*settings, "output_dir=first")
    manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(manager.index2config, (0, 1), {"optim_bits": 32})
        tiny.assert_same_weights(train(*settings), reference)
