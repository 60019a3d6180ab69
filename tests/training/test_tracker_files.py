"""The files that W&B and trackio leave on disk."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest


def test_wandb_offline(train):
    run = train("tracker=wandb")
    (record,) = run.path.glob(f"wandb/offline-run-*/run-{run.id}_*.wandb")
    assert b"eval_bits_per_byte" in record.read_bytes()


@pytest.mark.slow
def test_trackio_keeps_no_write_ahead_log(basics):
    subprocess.run([sys.executable, "-m", "runner", *basics, "tracker=trackio"], check=True)
    with closing(sqlite3.connect("outputs/.trackio/recipe-runner.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)
