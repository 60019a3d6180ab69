"""Stops a run at a chosen step, and checks that it resumes to an unbroken run's result."""

import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from runner.engine.engine import Engine
from runner.errors import Interrupted
from runner.runs.folder import list_runs

from support import tiny

TRL_FIGURES = ("mean_token_accuracy", "entropy", "num_tokens")
NOISY = ["adapter.dropout=0.2", "train.neftune_alpha=5", "train.log_every=2", "train.save_every=2"]
NOISY += ["train.max_steps=9", "train.eval_every=4"]


@contextmanager
def during_step(number, action):
    """Runs `action(engine)` as that step begins."""
    real = Engine.gradients

    def gradients(self, rows, step, backward):
        if step + 1 == number:
            action(self)
        return real(self, rows, step, backward)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "gradients", gradients)
        yield


def signalled(step, number=signal.SIGINT):
    return during_step(step, lambda _: signal.raise_signal(number))


def stopped(train, step, *settings):
    with signalled(step), pytest.raises(Interrupted):
        train(*settings)
    return list_runs(Path("outputs"))[0]


def assert_unbroken(run, reference):
    tiny.assert_same_weights(run, reference)
    metrics = run.metrics
    if (run.recipe.trainer.kind, reference.recipe.trainer.kind) == ("sft", "hf"):
        metrics = [{name: row[name] for name in row if name not in TRL_FIGURES} for row in metrics]
    assert metrics == reference.metrics
    for name in (
        "steps",
        "tokens_seen",
        "trained_tokens",
        "train_loss",
        "eval_loss",
        "initial_eval_loss",
    ):
        assert getattr(run.summary, name) == getattr(reference.summary, name)
