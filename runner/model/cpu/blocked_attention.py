"""Attention on a CPU, for a block of queries at a time against only the keys that they see.

Torch's own CPU kernel scores every pair in a row of up to 512 tokens, though half are masked, and
it needs a copy of a shared opening for each row.
"""

from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

QUERIES_PER_BLOCK = 96
# With more keys, a block's weights are computed again for the backward pass, to save memory.
MOST_KEYS_KEPT = 320


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: slice | Tensor
    mask: Tensor
    """To add to the scores: queries by 1 by keys."""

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
    """A block scores the keys of all its rows, so only short rows share one."""
    edges, end = [0], 0
    for size in sizes.tolist():
        parts = -(-size // QUERIES_PER_BLOCK)
        if end > edges[-1] and end + size - edges[-1] > QUERIES_PER_BLOCK:
            edges.append(end)
        edges += [end + size * part // parts for part in range(1, parts + 1) if parts > 1]
        end += size
    return sorted({*edges, end})


def blocks_of(lengths: list[int], places: np.ndarray, window: int | None) -> list[Block]:
    """`places` holds where each token of each row lies in the sequence."""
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
    """The query heads that share a key head lie together, and make one product."""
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
    """All are tokens by heads by values."""
    return _Attention.apply(q, k, v, blocks, scale or q.shape[-1] ** -0.5).to(v.dtype)
