"""Starts one process for each device on this machine, when no launcher such as torchrun has."""

import os
import socket
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from runner.config.schema import Hardware
from runner.engine.ranks import launched_size
from runner.errors import Interrupted, RunFailed, RunnerError, UserError
from runner.system import processes, signals

T = TypeVar("T")


def must_start_ranks(hardware: Hardware) -> bool:
    """Returns whether the recipe asks for several processes, and no launcher has started them."""
    return hardware.devices * hardware.nodes > 1 and launched_size() == 1


def _environment(rank: int, size: int, port: int) -> dict[str, str]:
    environment = {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return environment


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _root_cause(errors: dict[int, RunnerError]) -> RunnerError:
    """Picks, from the errors of several ranks, the one that most likely caused the others.

    Once one rank has failed, the others fail only because their connections break.
    """

    def likelier_cause_first(rank: int) -> tuple[bool, bool]:
        error = errors[rank]
        return not isinstance(error, processes.ChildDied), "gloo" in str(error).lower()

    rank = min(errors, key=likelier_cause_first)
    error = errors[rank]
    return error if isinstance(error, UserError) else RunFailed(f"Rank {rank}: {error}")


def run_on_each_device(job: Callable[[], T], hardware: Hardware) -> T:
    """Runs the job on every rank, and returns rank 0's result. Any failure ends all the ranks."""
    if hardware.nodes > 1:
        raise UserError(
            "hardware.nodes: start the job with torchrun, or hydra/launcher=submitit_slurm."
        )
    size = hardware.devices
    port = _free_port()
    ranks: list[processes.Child] = []
    outcomes: dict[int, Any] = {}
    errors: dict[int, RunnerError] = {}
    try:
        for rank in range(size):
            ranks.append(
                processes.Child(job, hardware.device == "cpu", _environment(rank, size, port))
            )
        with signals.deferring(ranks) as request:
            while len(outcomes) < size:
                waiting = [child for rank, child in enumerate(ranks) if rank not in outcomes]
                ended = processes.ended(waiting, timeout=3)
                if errors and not ended:
                    break
                outcomes |= {ranks.index(child): child.outcome() for child in ended}
                errors = {
                    rank: each for rank, each in outcomes.items() if isinstance(each, RunnerError)
                }
    finally:
        for rank, child in enumerate(ranks):
            child.join(patience=5 if rank in outcomes else 0)
    if stops := [each for each in outcomes.values() if isinstance(each, Interrupted)]:
        raise Interrupted(str(stops[0]), request.number or stops[0].signal_number)
    if errors:
        raise _root_cause(errors)
    return outcomes[0]
