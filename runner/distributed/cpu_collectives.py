"""FSDP's two collectives for CPU ranks, as direct exchanges between each pair of ranks.

Gloo's own go through a temporary copy of the whole unit, and its reduce-scatter sends all of it.
FSDP takes these classes through `set_custom_all_gather` and `set_custom_reduce_scatter`.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed


def _partners(group: Any) -> Iterator[tuple[int, int]]:
    """Yields, for each round of an exchange, the rank to send to and the rank to receive from."""
    rank, size = group.rank(), group.size()
    for distance in range(1, size):
        yield (rank + distance) % size, (rank - distance) % size


def _exchange(sent: Tensor, receiver: int, received: Tensor, sender: int, group: Any) -> None:
    sending = distributed.isend(sent, receiver, group)
    distributed.recv(received, sender, group)
    sending.wait()


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()].copy_(input_tensor)
        for receiver, sender in _partners(group):
            _exchange(input_tensor, receiver, parts[sender], sender, group)


class SumScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, **unused: object
    ) -> None:
        parts = input_tensor.view(group.size(), -1)
        total = parts[group.rank()]
        for receiver, sender in _partners(group):
            _exchange(parts[receiver], receiver, output_tensor, sender, group)
            total += output_tensor
        output_tensor.copy_(total)
