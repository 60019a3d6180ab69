"""Several processes on one run: starting them, as torchrun would, and giving each its part."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any, TypeVar

from runner import processes, signals
from runner.config.schema import Hardware
from runner.console import screen
from runner.errors import REPORTED, Interrupted, RunFailed, RunnerError, UserError
from runner.training.process_group import ProcessGroup, launched_size

T = TypeVar("T")


def on_rank_zero(hardware: Hardware, work: Callable[[], T]) -> T:
    """Rank 0 does the work. The others run each job that it sends, until its outcome comes."""
    group = ProcessGroup.join(hardware)
    if not group.leads:
        screen.setLevel(logging.ERROR)
        with redirect_stdout(sys.stderr):
            while callable(message := group.share()):
                message()
        return message
    try:
        return group.share(work())
    except REPORTED as error:
        with suppress(RuntimeError):  # The others may have ended with the same error.
            if group.listening:
                group.share(error)
        raise


def are_missing(hardware: Hardware) -> bool:
    """Whether the recipe asks for several processes, and no launcher has started them."""
    return hardware.devices * hardware.nodes > 1 and launched_size() == 1


def _environment(rank: int, size: int, port: int) -> dict[str, str]:
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return (loopback if "GLOO_SOCKET_IFNAME" not in os.environ else {}) | {
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _root_cause(errors: dict[int, RunnerError]) -> RunnerError:
    """When one rank fails, the others fail too, on their broken connections."""

    def blame(rank: int) -> tuple[bool, bool]:
        error = errors[rank]
        return not isinstance(error, processes.Died), "gloo" in str(error).lower()

    error = errors[rank := min(errors, key=blame)]
    return error if isinstance(error, UserError) else RunFailed(f"Rank {rank}: {error}")


def run_on_each_device(job: Callable[[], T], hardware: Hardware) -> T:
    """The leader's result. The first failure ends all ranks."""
    if hardware.nodes > 1:
        raise UserError(
            "hardware.nodes: start the job with torchrun, or hydra/launcher=submitit_slurm."
        )
    size, port = hardware.devices, _free_port()
    ranks: list[processes.Child] = []
    outcomes: dict[int, Any] = {}
    errors: dict[int, RunnerError] = {}

    def pass_on(number: int) -> None:
        for child in ranks:
            child.signal(signal.SIGTERM)

    try:
        for rank in range(size):
            ranks.append(
                processes.Child(job, hardware.device == "cpu", _environment(rank, size, port))
            )
        with signals.deferring(pass_on) as request:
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
