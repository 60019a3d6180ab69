"""A run survives a closed pipe, and saves a checkpoint when its terminal hangs up."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from runner.runs.folder import list_runs


@pytest.mark.slow
def test_a_closed_pipe_stops_no_run(basics):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "runner", *basics], stdout=writer, stderr=writer)
    (run,) = list_runs(Path("outputs"))
    assert (done.returncode, run.summary.status, run.model_dir.is_dir()) == (0, "finished", True)


@pytest.mark.parametrize("more", [[], ["-m", "seed=1,2", "sweep.workers=1"]])
@pytest.mark.sampled(1)
def test_a_hang_up_saves(basics, more):
    command = [sys.executable, "-m", "runner", *basics, "train.max_steps=100000", *more]
    terminal, own = os.openpty()
    process = subprocess.Popen(
        [*command, "train.save_every=100000"],
        stdout=own,
        stderr=own,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    os.set_blocking(terminal, False)
    while not any(len(run.metrics) > 2 for run in list_runs(Path("outputs"))):
        assert process.poll() is None
        time.sleep(0.05)
        with suppress(BlockingIOError):
            os.read(terminal, 1 << 16)
    os.close(terminal)
    os.killpg(process.pid, signal.SIGHUP)
    assert process.wait(60) == 128 + signal.SIGHUP
    (run,) = list_runs(Path("outputs"))
    assert (run.path / f"checkpoints/checkpoint-{run.summary.steps}").is_dir()
    assert run.summary.steps >= 2
