"""Turns whole tensors into each rank's part of them, and gathers them on rank 0 one at a time.

Every function here also takes plain tensors, so its callers need not know if a model is sharded.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from runner.distributed.ranks import ProcessGroup

T = TypeVar("T")
Tensors = Mapping[str, Tensor]


def is_split(tensor: object) -> bool:
    """Returns whether this is a tensor of which each rank holds only a part."""
    return isinstance(tensor, DTensor)


def own_part(tensor: Tensor) -> Tensor:
    """Returns the values of a tensor that this rank holds."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """Returns all values of a tensor. If it is split, every rank has to make this call."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def split_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Returns a whole tensor split between the ranks as `like` is, without any communication."""
    if is_split(tensor) or not isinstance(like, DTensor):
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)


class _Borrowed(Tensors):
    """Rank 0's view of tensors that may be split. Each is gathered when it is looked up."""

    def __init__(self, tensors: Tensors, group: ProcessGroup) -> None:
        self._tensors = tensors
        self._group = group

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        if not is_split(tensor):
            return tensor.detach()
        with self._group.in_step():
            self._group.broadcast(name)
            return whole(tensor).cpu()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@contextmanager
def borrowing(tensors: Tensors) -> Iterator[Tensors]:
    """Gives rank 0 the whole tensors inside the block, while all other ranks are in `lend`."""
    group = ProcessGroup.current()
    try:
        yield _Borrowed(tensors, group)
    finally:
        if not group.failure:
            group.broadcast(None)


def lend(tensors: Tensors) -> None:
    """Sends rank 0 this rank's parts of the tensors that it asks for, until it has finished."""
    while (name := ProcessGroup.current().broadcast()) is not None:
        whole(tensors[name])


def run_with_whole_tensors(tensors: Tensors, work: Callable[[Tensors], T]) -> T:
    """Runs `work` on rank 0, with the whole tensors. Every rank returns its result or raises."""
    group = ProcessGroup.current()

    def borrow_and_work() -> T:
        with borrowing(tensors) as borrowed:
            return work(borrowed)

    if not group.is_leader:
        lend(tensors)
    return group.run_on_leader(borrow_and_work)
