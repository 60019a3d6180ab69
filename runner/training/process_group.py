"""The processes that train one run together. A lone process is a group of one, without torch."""

import datetime
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from runner.config.machine import gpus
from runner.config.schema import Hardware
from runner.errors import REPORTED, UserError

T = TypeVar("T")
# The others wait while rank 0 prepares data or merges. A dead rank is noticed at once.
_TIMEOUT = datetime.timedelta(hours=12)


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

    def add_up_gradients(self, parameters: list[Any]) -> None:
        """Once a step, so that ranks may make any number of passes, or none."""
        if self.size == 1:
            return
        import torch

        for parameter in parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        bucket: list[Any] = []
        size = 0
        for parameter in parameters:
            bucket.append(parameter.grad)
            size += parameter.numel()
            if size >= 1 << 24 or parameter is parameters[-1]:
                flat = torch.cat([gradient.flatten() for gradient in bucket])
                torch.distributed.all_reduce(flat)
                for gradient, total in zip(
                    bucket, flat.split([g.numel() for g in bucket]), strict=True
                ):
                    gradient.copy_(total.view_as(gradient))
                bucket, size = [], 0
