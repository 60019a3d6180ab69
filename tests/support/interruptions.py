"""Stops a run at a chosen step, and checks that it resumes to an unbroken run's result."""

import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

from runner.engine.core import Step
from runner.errors import Interrupted
from runner.runs.folder import list_runs

from support import tiny

NOISY = ["adapter.dropout=0.2", "train.neftune_alpha=5", "train.log_every=2", "train.save_every=2"]


@contextmanager
def during_step(number, action):
    """Runs `action(stepper)` as that step begins."""
    real = Step.gradients

    def gradients(self, rows, step, backward):
        if step + 1 == number:
            action(self)
        return real(self, rows, step, backward)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Step, "gradients", gradients)
        yield


def signalled(step, number=signal.SIGINT):
    return during_step(step, lambda _: signal.raise_signal(number))


def stopped(train, step, *settings):
    with signalled(step), pytest.raises(Interrupted):
        train(*settings)
    return list_runs(Path("outputs"))[0]


def assert_unbroken(run, reference):
    tiny.assert_same_weights(run, reference)
    assert run.metrics == reference.metrics
    for name in (
        "steps",
        "tokens_seen",
        "trained_tokens",
        "train_loss",
        "eval_loss",
        "initial_eval_loss",
    ):
        assert getattr(run.summary, name) == getattr(reference.summary, name)
