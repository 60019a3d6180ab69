"""Several processes on one run: starting them, joining them in a group, and who does what.

A lone process is a group of one, and imports no torch for it.
"""

import datetime
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, ClassVar, TypeVar

from runner.config.machine import gpus
from runner.config.schema import Hardware
from runner.errors import REPORTED, Interrupted, RunFailed, RunnerError, UserError
from runner.system import processes, signals
from runner.system.console import screen

T = TypeVar("T")
# The others wait while rank 0 prepares data or merges. A dead rank is noticed at once.
_TIMEOUT = datetime.timedelta(hours=12)
_VALUES_IN_A_BUCKET = 1 << 24


def launched_size() -> int:
    """How many processes torchrun, accelerate or the runner itself has started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_leader() -> bool:
    return launched_size() == 1 or int(os.environ.get("RANK", 0)) == 0


@dataclass
class ProcessGroup:
    rank: int = 0
    size: int = 1
    listening: bool = True
    """Whether the other ranks wait for a message from rank 0, rather than for gradients."""
    _joined: ClassVar["ProcessGroup | None"] = None

    @classmethod
    def current(cls) -> "ProcessGroup":
        return cls._joined or cls()

    @classmethod
    def join(cls, hardware: Hardware) -> "ProcessGroup":
        if launched_size() == 1:
            return cls()
        for engine in ("FSDP", "DEEPSPEED"):
            if os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true":
                raise UserError(f"Sharding with {engine} is not supported; launch without it.")
        if hardware.backend == "unsloth":
            raise UserError("hardware: Unsloth runs on one device only. Type hardware=auto.")
        import torch.distributed as distributed

        if not distributed.is_initialized():
            on_cuda = hardware.device in ("auto", "cuda") and gpus()
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if on_cuda else "gloo", timeout=_TIMEOUT
            )
        cls._joined = cls(distributed.get_rank(), distributed.get_world_size())
        return cls._joined

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank. If it is an error, every rank raises it."""
        box = [message]
        if self.size > 1:
            import torch

            torch.distributed.broadcast_object_list(box)
        if isinstance(box[0], REPORTED):
            raise box[0]
        return box[0]

    def lead(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work; all get its result, or its error."""
        try:
            outcome: object = work() if self.leads else None
        except REPORTED as error:
            outcome = error
        return self.share(outcome)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """All ranks train inside. After an error here, they can no longer be told anything."""
        self.listening = False
        yield
        self.listening = True

    def add_up(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        import torch

        totals = torch.tensor(numbers, dtype=torch.float64)
        torch.distributed.all_reduce(totals)
        return totals.tolist()

    def gather(self, own: dict[Any, T]) -> dict[Any, T]:
        """The items of all ranks, on every rank."""
        parts = [own] * self.size
        if self.size > 1:
            import torch

            torch.distributed.all_gather_object(parts, own)
        return {key: value for part in parts for key, value in part.items()}

    def add_up_gradients(self, parameters: list[Any]) -> None:
        """Once a step, so that ranks may make any number of passes, or none."""
        if self.size == 1:
            return
        import torch

        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        ends = accumulate(parameter.numel() for parameter in parameters)
        for _, members in groupby(parameters, lambda _: next(ends) // _VALUES_IN_A_BUCKET):
            bucket = [parameter.grad for parameter in members]
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            torch.distributed.all_reduce(flat)
            for gradient, total in zip(
                bucket, flat.split([g.numel() for g in bucket]), strict=True
            ):
                gradient.copy_(total.view_as(gradient))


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
