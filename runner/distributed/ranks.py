"""The communication between the ranks of one run.

A single process is a group of one rank, and imports no torch for it.
"""

import datetime
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, ClassVar, TypeVar

from runner.config.machine import gpus
from runner.config.schema import Hardware
from runner.errors import REPORTED_ERRORS, UserError
from runner.system.console import screen

T = TypeVar("T")
# The others wait while rank 0 prepares data or merges. Gloo notices a dead rank at once.
_TIMEOUT = datetime.timedelta(hours=12)
_VALUES_IN_A_BUCKET = 1 << 24


def launched_size() -> int:
    """Returns how many processes torchrun, accelerate or the runner itself has started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank_count(hardware: Hardware) -> int:
    """Returns how many ranks a job has: those that were started, or else those it asks for."""
    return launched_size() if launched_size() > 1 else hardware.devices * hardware.nodes


def is_sharded(hardware: Hardware) -> bool:
    """Returns whether each rank holds only a part of the model. A single rank holds all of it."""
    return hardware.sharding == "fsdp" and rank_count(hardware) > 1


def idle_sharding_notice(hardware: Hardware) -> str | None:
    if hardware.sharding == "none" or is_sharded(hardware):
        return None
    return "One device holds the whole model. hardware.devices=N shards it over N."


def is_leader() -> bool:
    return launched_size() == 1 or int(os.environ.get("RANK", 0)) == 0


@dataclass
class ProcessGroup:
    """The ranks of a run. Every rank must call its methods in the same order."""

    rank: int = 0
    size: int = 1
    failure: BaseException | None = None
    """The error that has put this rank out of step with the others, if one has."""
    _joined: ClassVar["ProcessGroup | None"] = None

    @classmethod
    def current(cls) -> "ProcessGroup":
        return cls._joined or cls()

    @classmethod
    def join(cls, hardware: Hardware) -> "ProcessGroup":
        """Connects this process to the other ranks that its launcher has started, if any."""
        if launched_size() == 1:
            return cls()
        for engine in ("FSDP", "DEEPSPEED"):
            if os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true":
                raise UserError(
                    f"accelerate's {engine} is not supported. Launch without it, and type "
                    "hardware=fsdp to shard the model."
                )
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
    def is_leader(self) -> bool:
        return self.rank == 0

    def broadcast(self, message: Any = None) -> Any:
        """Returns rank 0's message on every rank. If it is an error, all ranks raise it."""
        box = [message]
        if self.size > 1:
            import torch

            with self.in_step():
                torch.distributed.broadcast_object_list(box)
        if isinstance(box[0], REPORTED_ERRORS):
            raise box[0]
        return box[0]

    def run_on_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone. Every rank returns its result, or raises its error."""
        try:
            outcome: object = work() if self.is_leader else None
        except REPORTED_ERRORS as error:
            outcome = error
        return self.broadcast(outcome)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Marks a `with` block in which the other ranks rely on this one's next collective call.

        After an error in the block, nobody knows which call they wait in. Any further communication
        then raises that error again, so that this process ends, and with it the job.
        """
        if self.failure:
            raise self.failure
        try:
            yield
        except BaseException as error:
            if self.size > 1:
                self.failure = self.failure or error
            raise

    def sum(self, *numbers: float) -> list[float]:
        """Returns each of the numbers summed over all ranks."""
        return self._reduce(numbers, "SUM")

    def maximum(self, number: int) -> int:
        """Returns the largest of all ranks' numbers."""
        return round(self._reduce([number], "MAX")[0])

    def _reduce(self, numbers: Sequence[float], operation: str) -> list[float]:
        if self.size == 1:
            return list(numbers)
        import torch

        values = torch.tensor(numbers, dtype=torch.float64)
        with self.in_step():
            torch.distributed.all_reduce(values, getattr(torch.distributed.ReduceOp, operation))
        return values.tolist()

    def gather(self, local: dict[Any, T]) -> dict[Any, T]:
        """Returns the union of all ranks' dictionaries, on every rank."""
        parts = [local] * self.size
        if self.size > 1:
            import torch

            with self.in_step():
                torch.distributed.all_gather_object(parts, local)
        return {key: value for part in parts for key, value in part.items()}

    def run_and_gather(self, work: Callable[[], dict[Any, T]]) -> dict[Any, T]:
        """Runs `work` on every rank and gathers the results. An error on one is raised on all."""
        outcome: Any
        try:
            outcome = work()
        except REPORTED_ERRORS as error:
            outcome = error
        results: dict[Any, T] = {}
        for outcome_of_rank in self.gather({self.rank: outcome}).values():
            if isinstance(outcome_of_rank, REPORTED_ERRORS):
                raise outcome_of_rank
            results |= outcome_of_rank
        return results

    def copy_from_leader(self, tensors: list[Any]) -> None:
        """Overwrites every rank's tensors with those of rank 0, so that all start out equal."""
        if self.size == 1:
            return
        import torch

        for tensor in tensors:
            received = tensor.data.contiguous()
            # Every backend can send bytes, whatever the tensor's type.
            torch.distributed.broadcast(received.view(-1).view(torch.uint8), src=0)
            if not tensor.is_contiguous():
                tensor.data.copy_(received)

    def sum_gradients(self, parameters: list[Any]) -> None:
        """Sums the gradients over all ranks.

        This happens once a step, because DDP's hooks would hang when the ranks run unequal numbers
        of micro-batches.
        """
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
            totals = flat.split([gradient.numel() for gradient in bucket])
            for gradient, total in zip(bucket, totals, strict=True):
                gradient.copy_(total.view_as(gradient))


def on_rank_zero(hardware: Hardware, work: Callable[[], T]) -> T:
    """Runs `work` on rank 0, while the other ranks run each job that it broadcasts to them."""
    if hardware.sharding == "fsdp":
        # Torch reads this when it is imported, here or in the ranks that this process starts.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    group = ProcessGroup.join(hardware)
    if not group.is_leader:
        screen.setLevel(logging.ERROR)
        with redirect_stdout(sys.stderr):
            while callable(message := group.broadcast()):
                message()
        return message
    try:
        return group.broadcast(work())
    except REPORTED_ERRORS as error:
        with suppress(RuntimeError):  # The others may have ended with the same error.
            if not group.failure:
                group.broadcast(error)
        raise


def once_if_sharded(chosen: dict[str, Any], command: Callable[[], None]) -> None:
    """Runs a command that loads a model, with the `chosen` values of keys under `hardware`.

    If a launcher such as torchrun has started ranks to shard the model over, only rank 0 runs it.
    """
    if chosen.get("sharding") == "fsdp":
        on_rank_zero(Hardware.model_validate(chosen), command)
    else:
        command()
