"""A broken library or a missing API key is reported before any weights are loaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import tiny


@pytest.mark.slow
def test_a_broken_torchvision_is_explained(basics):
    Path("site/torchvision-0.1.dist-info").mkdir(parents=True)
    Path("site/torchvision-0.1.dist-info/METADATA").write_text("Name: torchvision\nVersion: 0.1\n")
    Path("site/torchvision.py").write_text("raise RuntimeError('operator nms does not exist')")
    done = subprocess.run(
        [sys.executable, "-m", "runner", *basics],
        env=os.environ | {"PYTHONPATH": str(Path("site").absolute())},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "torchvision 0.1 does not work with torch 2." in done.stderr


@pytest.mark.slow
def test_wandb_without_a_key_stops_before_the_weights_are_read(basics, here):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("WANDB")
    }
    without_key = {"HOME": str(here), "NETRC": "none", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    tiny.new_model("llama").config.save_pretrained("weightless")
    tiny.tokenizer().save_pretrained("weightless")
    done = subprocess.run(
        [sys.executable, "-m", "runner", *basics, "tracker=wandb", "model.source=weightless"],
        env=environment | without_key,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "WANDB_MODE=offline" in done.stderr) == (2, True)
