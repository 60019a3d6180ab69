"""Attention over rows that lie side by side in one sequence, with no padding and no leak."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from transformers import AttentionInterface

NAME = "side_by_side"
_UNSUPPORTED = {"softcap": "caps its scores", "s_aux": "has sinks", "position_bias": "has a bias"}


class Unsupported(Exception):
    """The model needs its stock forward pass; the message says why."""


@dataclass
class Layout:
    lengths: list[int]
    spread: Any = None
    """With a shared prefix: where each token of each whole row lies in the sequence."""
    gather: Any = None
    """The reverse: where each token of the sequence lies among the whole rows."""
    windows_seen: set[int | None] = field(default_factory=set)


def _row_by_row(
    q: Any, k: Any, v: Any, lengths: list[int], window: int | None, **options: Any
) -> Any:
    # Neighbours of equal length, as blocks of text are, make one batch.
    runs = [(length, len(list(same))) for length, same in groupby(lengths)]
    sizes = [length * rows for length, rows in runs]
    pieces = zip(
        *((each.split(sizes) if len(runs) > 1 else [each]) for each in (q, k, v)), strict=True
    )
    outputs = []
    for (length, rows), piece in zip(runs, pieces, strict=True):
        mask = None
        if window and length > window:
            mask = (
                torch.ones(length, length, dtype=torch.bool, device=q.device)
                .tril()
                .triu(1 - window)
            )
        batched = (each.unflatten(0, (rows, length)).transpose(1, 2) for each in piece)
        output = torch.nn.functional.scaled_dot_product_attention(
            *batched, attn_mask=mask, is_causal=mask is None, **options
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _has_varlen_kernel(v: Any, head_size: int, dropout: float) -> bool:
    return bool(
        v.is_cuda
        and v.dtype != torch.float32
        and not dropout
        and head_size == v.shape[-1] <= 256
        and head_size % 8 == 0
        and torch.cuda.get_device_capability(v.device)[0] >= 8
    )


def _varlen(q: Any, k: Any, v: Any, lengths: list[int], window: int | None, **options: Any) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    edges = torch.tensor([0, *lengths]).cumsum(0).to(v.device, torch.int32, non_blocking=True)
    longest, reach = max(lengths), (window - 1 if window else -1, 0)
    q, k = q.to(v.dtype), k.to(v.dtype)
    return varlen_attn(q, k, v, edges, edges, longest, longest, window_size=reach, **options)


def side_by_side_attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    row_layout: Layout | None = None,
    **others: Any,
) -> tuple[Any, None]:
    if row_layout is None or attention_mask is not None:
        raise Unsupported("its attention builds its own mask")
    for name, trait in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise Unsupported(f"its attention {trait}")
    row_layout.windows_seen.add(sliding_window)
    q, k, v = (each.transpose(1, 2).squeeze(0) for each in (query, key, value))
    if row_layout.spread is not None:
        q, k, v = (each.index_select(0, row_layout.spread) for each in (q, k, v))
    options = {"scale": scaling, "enable_gqa": q.shape[1] != k.shape[1]}
    if _has_varlen_kernel(v, q.shape[-1], dropout):
        output = _varlen(q, k, v, row_layout.lengths, sliding_window, **options)
    else:
        output = _row_by_row(
            q, k, v, row_layout.lengths, sliding_window, dropout_p=dropout, **options
        )
    if row_layout.gather is not None:
        output = output.index_select(0, row_layout.gather)
    return output.unsqueeze(0), None


AttentionInterface.register(NAME, side_by_side_attention)
