"""Attention on a CPU that scores a block of queries against only the keys that the block can see.

Torch's own CPU kernel scores every pair of tokens in a row of up to 512, although half of the pairs
are masked. It also needs a copy of a shared prefix for each row.
"""

import math
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

QUERIES_PER_BLOCK = 96
# By measurement, torch's kernel is faster for longer rows, and for narrower models.
_LONGEST_ROW, _NARROWEST_MODEL = 1024, 512
# With more keys, a block's weights are computed again for the backward pass, to save memory.
MOST_KEYS_KEPT = 320


@dataclass(frozen=True)
class Block:
    """A range of queries, and the keys that at least one of those queries attends to."""

    queries: slice
    keys: slice | Tensor
    mask: Tensor
    """The additive attention mask, of shape (queries, 1, keys)."""

    def weights(self, q: Tensor, k: Tensor) -> Tensor:
        scores = q @ k.mT
        scores.unflatten(1, (len(self.mask), -1)).add_(self.mask)
        return scores.softmax(-1)

    def queries_of(self, grouped: Tensor) -> Tensor:
        return grouped[:, self.queries].flatten(1, 2)

    def keys_of(self, heads: Tensor) -> Tensor:
        is_view = isinstance(self.keys, slice)
        return (heads[self.keys] if is_view else heads.index_select(0, self.keys)).transpose(0, 1)

    def add_to_keys(self, heads: Tensor, part: Tensor) -> None:
        if isinstance(self.keys, slice):
            heads[self.keys].add_(part.transpose(0, 1))
        else:
            heads.index_add_(0, self.keys, part.transpose(0, 1).contiguous())


def _edges(sizes: np.ndarray) -> list[int]:
    """Returns the token indices at which to cut packed rows of these lengths into query blocks.

    Only short rows share a block, because a block is scored against the keys of all its rows.
    """
    edges, end = [0], 0
    for size in sizes.tolist():
        parts = math.ceil(size / QUERIES_PER_BLOCK)
        if end > edges[-1] and end + size - edges[-1] > QUERIES_PER_BLOCK:
            edges.append(end)
        if parts > 1:
            edges += [end + size * part // parts for part in range(1, parts + 1)]
        end += size
    return sorted({*edges, end})


def blocks_of(lengths: list[int], places: np.ndarray, window: int | None) -> list[Block]:
    """Divides a packed sequence into blocks of queries, each with the keys that it attends to.

    `places` gives the index in that sequence of every token of every row. `window` is the layer's
    sliding window.
    """
    row_of = np.repeat(np.arange(len(lengths)), lengths)
    first = np.unique(places, return_index=True)[1]
    holds = np.zeros((len(lengths), len(first)), bool)
    holds[row_of, places] = True
    rows, positions = row_of[first], np.concatenate([np.arange(n) for n in lengths])[first]
    blocks = []
    for own in starmap(slice, pairwise(_edges(np.bincount(rows)))):
        distance = positions[own, None] - positions
        seen = holds[rows[own]] & (distance >= 0) & (distance < (window or np.inf))
        keys = np.flatnonzero(seen.any(0))
        is_range = len(keys) == keys[-1] + 1 - keys[0]
        mask = torch.where(torch.from_numpy(seen[:, None, keys]), 0, -torch.inf).contiguous()
        taken = slice(keys[0], keys[-1] + 1) if is_range else torch.from_numpy(keys)
        blocks.append(Block(own, taken, mask))
    return blocks


def _by_key_head(heads: Tensor, key_heads: int) -> Tensor:
    """Groups the query heads by their key head, so that each group needs one matrix product."""
    return heads.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _by_token(parts: list[Tensor], heads: int) -> Tensor:
    groups = heads // len(parts[0])
    return torch.cat([each.unflatten(1, (-1, groups)).transpose(0, 1) for each in parts]).flatten(
        1, 2
    )


class _Attention(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], scale: float
    ) -> Tensor:
        grouped, outputs, kept = _by_key_head(q * scale, k.shape[1]), [], []
        for block in blocks:
            weights = block.weights(block.queries_of(grouped), block.keys_of(k))
            outputs.append(weights @ block.keys_of(v))
            kept.append(weights if weights.shape[-1] <= MOST_KEYS_KEPT else None)
        ctx.save_for_backward(grouped, k, v, *kept)
        ctx.blocks, ctx.scale = blocks, scale
        return _by_token(outputs, q.shape[1])

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grouped, k, v, *kept = ctx.saved_tensors
        grad_grouped = _by_key_head(grad, k.shape[1])
        grad_q, grad_k, grad_v = [], k.new_zeros(k.shape), v.new_zeros(v.shape)
        for block, weights in zip(ctx.blocks, kept, strict=True):
            queries, keys = block.queries_of(grouped), block.keys_of(k)
            weights = block.weights(queries, keys) if weights is None else weights
            own = block.queries_of(grad_grouped)
            block.add_to_keys(grad_v, weights.mT @ own)
            scores = (own @ block.keys_of(v).mT).mul_(weights)
            scores.addcmul_(weights, scores.sum(-1, keepdim=True), value=-1)  # Through the softmax.
            block.add_to_keys(grad_k, scores.mT @ queries)
            grad_q.append(scores @ keys)
        return _by_token(grad_q, grad.shape[1]).mul_(ctx.scale), grad_k, grad_v, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], scale: float | None) -> Tensor:
    """Computes attention block by block. All tensors have the shape (tokens, heads, features)."""
    return _Attention.apply(q, k, v, blocks, scale or q.shape[-1] ** -0.5).to(v.dtype)


class BlockedKernel:
    """The CPU attention kernel for one packed micro-batch, which works on blocks of queries.

    The blocks are worked out once for each sliding window, and reused by the model's layers.
    """

    def __init__(self, lengths: list[int], spread: Tensor | None) -> None:
        self._lengths = lengths
        self._spread = spread
        self._blocks_by_window: dict[int | None, list[Block]] = {}

    def is_faster(self, q: Tensor) -> bool:
        """Returns whether block-wise attention beats torch's kernel for the queries `q`.

        Measured thresholds on the rows' length and the model's width decide that.
        """
        if self._spread is not None:
            return max(self._lengths) <= 2 * _LONGEST_ROW
        is_wide = q.shape[1:].numel() >= _NARROWEST_MODEL
        is_short = max(self._lengths) <= _LONGEST_ROW
        return is_wide and is_short and not torch.is_autocast_enabled("cpu")

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, scale: float | None
    ) -> Tensor | None:
        if not self.is_faster(q):
            return None
        if window not in self._blocks_by_window:
            places = np.arange(sum(self._lengths)) if self._spread is None else self._spread.numpy()
            self._blocks_by_window[window] = blocks_of(self._lengths, places, window)
        return attend(q, k, v, self._blocks_by_window[window], scale)
