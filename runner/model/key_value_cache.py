"""The key-value cache for generating many packed rows at once, and attention over it.

The model sees only real tokens, and each row may add a different number of them in a forward pass.
So no padding is computed, and rows can be copied or dropped between two forward passes.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_SPARE_TOKENS = 32


class KeyValueCache:
    """Holds each layer's keys and values. Call `begin_pass` before each forward pass."""

    def __init__(self, device: torch.device, kernel: Callable[..., Tensor]) -> None:
        self.kernel = kernel
        """The attention function for cached keys, with the signature of torch's SDPA."""
        self.lengths = np.zeros(1, int)
        """The number of cached tokens in each row. A new cache has one empty row."""
        self._device = device
        self._layer = 0
        self._first = 0
        self._layers: list[list[Tensor]] = []
        """Each layer's keys and values, in shape (rows, heads, positions, features)."""
        self._masks: dict[tuple[int | None, int], Tensor] = {}
        self._rows = self._offsets = self._positions = self._queries = torch.zeros(0)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def select(self, rows: Sequence[int]) -> None:
        """Keeps only these rows, in this order. A row that is listed twice is copied."""
        order = np.array(rows)
        shrinks = len(rows) <= len(self.lengths)
        moved = (order != np.arange(len(order))).nonzero()[0]
        places, origins, everyone = map(self._tensor, (moved, order[moved], order))
        for layer in self._layers:
            for index, stored in enumerate(layer):
                if shrinks:  # Rows that stay in their place are not copied.
                    stored[places] = stored[origins]
                layer[index] = stored[: len(order)] if shrinks else stored[everyone]
        self.lengths = self.lengths[order]

    def begin_pass(self, counts: Sequence[int]) -> Tensor:
        """Announces how many new tokens each row adds in this pass, and returns their positions."""
        before = self.lengths[:, None]
        self.lengths = self.lengths + counts
        # Rows come sorted by length, so the rows without new tokens come first.
        self._first = int(np.flatnonzero(counts)[0])
        grid = before[self._first :] + np.arange(max(counts))
        ends = self.lengths[self._first :, None]
        rows, offsets = (grid < ends).nonzero()
        self._rows, self._offsets = self._tensor(rows), self._tensor(offsets)
        self._positions = self._tensor(grid[rows, offsets])
        # An empty query slot gets its row's last position, so that its mask is never all false.
        self._queries = self._tensor(np.minimum(grid, ends - 1).clip(0))
        self._layer = 0
        self._masks = {}
        return self._positions

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Callable[..., Tensor]
    ) -> Tensor:
        """Caches the next layer's `k` and `v`, and returns its attention output for each token."""
        keys, values = self._store(k.to(v.dtype), v)
        is_full = len(q) == self._queries.numel()  # Every row adds the same number of tokens.
        if is_full:
            queries = q.to(v.dtype).unflatten(0, self._queries.shape)
        else:
            queries = v.new_zeros(*self._queries.shape, *q.shape[1:])
            queries[self._rows, self._offsets] = q.to(v.dtype)
        # Heads that share their keys count as further queries, so the keys are never repeated.
        group = q.shape[1] // k.shape[1]
        folded = queries.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
        output = kernel(folded, keys, values, self._mask(window, group))
        output = output.unflatten(2, (-1, group)).transpose(1, 2)
        output = output.flatten(0, 1) if is_full else output[self._rows, self._offsets]
        return output.flatten(1, 2)

    def _store(self, *new: Tensor) -> list[Tensor]:
        if self._layer == len(self._layers):
            self._layers.append(
                [x.new_zeros(len(self.lengths), x.shape[1], 0, x.shape[2]) for x in new]
            )
        layer = self._layers[self._layer]
        longest = int(self.lengths.max())
        self._layer += 1
        for index, tokens in enumerate(new):
            if (missing := longest - layer[index].shape[2]) > 0:
                layer[index] = pad(layer[index], (0, 0, 0, missing + _SPARE_TOKENS + longest // 8))
            layer[index][self._first :][self._rows, :, self._positions] = tokens
        return [stored[self._first :, :, :longest] for stored in layer]

    def _mask(self, window: int | None, group: int) -> Tensor:
        if (window, group) not in self._masks:
            keys = torch.arange(int(self.lengths.max()), device=self._device)
            distance = self._queries.repeat_interleave(group, 1)[:, None, :, None] - keys
            self._masks[window, group] = (distance >= 0) & (distance < (window or len(keys)))
        return self._masks[window, group]
