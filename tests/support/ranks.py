"""Runs on two ranks, and their comparison with a run in one process."""

import os
import socket
import subprocess
import sys

import pytest

from support import tiny

TWO = ["hardware.devices=2", "output_dir=two"]
# With its usual epsilon, Adam would blow up the rounding of gradients that are nearly zero.
STEADY = ["optimizer.epsilon=1e-5", "train.learning_rate=3e-3", "hardware.tokens_per_pass=50"]


def assert_matches(run, reference):
    assert run.id == reference.id
    for name in ("loss", "eval_loss", "grad_norm"):
        assert tiny.losses(run, name) == pytest.approx(tiny.losses(reference, name), abs=2e-5)
    assert run.summary.tokens_seen == reference.summary.tokens_seen
    tiny.assert_same_weights(run, reference, tolerance=2e-5)


def sharded(ranks=2):
    return ["hardware.sharding=fsdp", f"hardware.devices={ranks}", "output_dir=sharded"]


def two_nodes(arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--local-addr=127.0.0.1",
    ]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return [
        subprocess.Popen(
            [*torchrun, f"--node-rank={node}", "-m", "runner", *arguments],
            env=environment,
            stdout=subprocess.PIPE,
        )
        for node in (0, 1)
    ]
