"""Attention over packed rows: several rows in one sequence, none of which sees another."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as _sdpa
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from runner.config.schema import Hardware
from runner.model.key_value_cache import KeyValueCache
from runner.model.length_buckets import bucket_rows
from runner.model.runtime import to_device

NAME = "packed_rows"
_UNSUPPORTED = {"s_aux": "has sinks", "position_bias": "has a bias"}
# Torch 2.11 accepts grouped heads without a flag, and later releases need one.
_VARLEN_HAS_GQA_FLAG = "enable_gqa" in inspect.signature(varlen_attn).parameters

FastKernel: TypeAlias = Callable[[Tensor, Tensor, Tensor, int | None, float | None], Tensor | None]
"""An attention kernel of q, k, v, window and scale. It returns None for shapes that it declines."""


class Unsupported(Exception):
    """The model's attention cannot run on packed rows. The message gives the reason."""


@dataclass
class Layout:
    """Describes where the rows of a micro-batch lie in the packed sequence."""

    lengths: list[int]
    on_cpu: bool = True
    edges: Tensor | None = None
    """The cumulative row lengths that flash attention takes, on a device that has that kernel."""
    spread: Tensor | None = None
    """With shared prefixes, the index in the packed sequence of each token of each full row."""
    gather: Tensor | None = None
    """The index of each packed token among the tokens of all full rows, laid end to end.

    It is set only if rows share a prefix, which the packed sequence then holds once.
    """
    fast_kernel: FastKernel | None = None
    """A kernel for this layout that is tried before the general ones."""
    windows_seen: set[int | None] = field(default_factory=set)
    """The sliding windows that the layers asked for. It is empty if no layer used the layout."""
    _bucketed: "Layout | None" = None

    def in_buckets(self, device: torch.device) -> "Layout":
        """Returns a layout that spreads the same tokens into rows of a few padded lengths."""
        if len(set(self.lengths)) == 1:
            return self
        if self._bucketed is None:
            buckets = bucket_rows(self.lengths)
            sources, places = to_device(buckets.sources, device), to_device(buckets.places, device)
            self._bucketed = Layout(
                buckets.lengths,
                on_cpu=self.on_cpu,
                spread=sources if self.spread is None else self.spread[sources],
                gather=places if self.gather is None else places[self.gather],
            )
        return self._bucketed


def _causal_mask(length: int, window: int | None, device: torch.device) -> Tensor:
    everything = torch.ones(length, length, dtype=torch.bool, device=device)
    return everything.tril().triu(1 - (window or length))


def _capped(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    cap: float,
    scale: float | None,
    dropout_p: float,
    enable_gqa: bool,
) -> Tensor:
    """Computes attention with a soft cap on its scores, which none of torch's fused kernels has."""
    k, v = _ungrouped(q, k, v)
    scores = torch.tanh(q @ k.mT * ((scale or q.shape[-1] ** -0.5) / cap)) * cap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32)
    return torch.nn.functional.dropout(weights, dropout_p).to(v.dtype) @ v


def _row_by_row(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: list[int],
    window: int | None,
    cap: float | None,
    **options: Any,
) -> Tensor:
    """Calls torch's attention once for each row of a packed sequence.

    Neighbouring rows of equal length share one call.
    """
    runs = [(length, len(list(same))) for length, same in groupby(lengths)]
    sizes = [length * rows for length, rows in runs]
    pieces = [(q, k, v)]
    if len(runs) > 1:
        pieces = list(zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True))
    outputs = []
    for (length, rows), piece in zip(runs, pieces, strict=True):
        needs_mask = cap or (window and length > window)
        mask = _causal_mask(length, window, q.device) if needs_mask else None
        batched = (each.unflatten(0, (rows, length)).transpose(1, 2) for each in piece)
        if cap:  # The scores are computed again for the backward pass, not kept for every layer.
            output = checkpoint(_capped, *batched, mask, cap, use_reentrant=False, **options)
        else:
            output = _sdpa(*batched, attn_mask=mask, is_causal=mask is None, **options)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def has_flash_kernel(hardware: Hardware) -> bool:
    in_16_bits = hardware.device == "cuda" and hardware.precision != "fp32"
    return in_16_bits and torch.cuda.get_device_capability()[0] >= 8


def flash_takes_head_size(size: int) -> bool:
    # Torch refuses the backward pass of 200 to 224 on sm86, sm89 and sm120, such as an RTX 4090.
    return size <= 256 and size % 8 == 0 and not 192 < size <= 224


def _flash_kernel_supports(q: Tensor, v: Tensor, dropout: float) -> bool:
    fits = q.shape[-1] == v.shape[-1] and flash_takes_head_size(q.shape[-1])
    return bool(fits and v.dtype != torch.float32 and not dropout)


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    window: int | None,
    scale: float | None,
) -> Tensor:
    edges, longest = layout.edges, max(layout.lengths)
    options = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _VARLEN_HAS_GQA_FLAG:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    return varlen_attn(q.to(v.dtype), k.to(v.dtype), v, edges, edges, longest, longest, **options)


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, Any]:
    """Returns the keys and values, repeated so that each query head has its own.

    On a GPU, only flash attention takes grouped heads. Without it, torch falls back to a kernel
    whose memory grows with the square of a row's length.
    """
    groups = q.shape[1] // k.shape[1]
    if groups == 1:
        return k, v
    return k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)


@contextmanager
def ungrouped_sdpa() -> Iterator[None]:
    """Makes transformers' SDPA attention repeat grouped heads, for padded batches on older GPUs.

    Transformers leaves the heads grouped whenever a batch needs no mask; see `_ungrouped`.
    """
    original = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(
        module: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: Any,
        **options: Any,
    ) -> Any:
        without_groups = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
        return original(without_groups, query, *_ungrouped(query, key, value), *args, **options)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = original


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    row_layout: Layout | KeyValueCache | None = None,
    **others: Any,
) -> tuple[Any, None]:
    """The attention function that transformers calls in each layer while rows are packed."""
    if row_layout is None or attention_mask is not None:
        raise Unsupported("its attention builds its own mask")
    for name, trait in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise Unsupported(f"its attention {trait}")
    q, k, v = (each.transpose(1, 2).squeeze(0) for each in (query, key, value))
    if isinstance(row_layout, KeyValueCache):
        kernel = row_layout.kernel
        if softcap:
            kernel = partial(_capped, cap=softcap, dropout_p=0, enable_gqa=False)
        return row_layout.attend(q, k, v, sliding_window, partial(kernel, scale=scaling))[
            None
        ], None
    row_layout.windows_seen.add(sliding_window)
    if row_layout.fast_kernel and not (softcap or dropout):
        output = row_layout.fast_kernel(q, k, v, sliding_window, scaling)
        if output is not None:
            return output[None], None
    has_flash = row_layout.edges is not None
    uses_flash = has_flash and not softcap and _flash_kernel_supports(q, v, dropout)
    if not (uses_flash or row_layout.on_cpu):
        row_layout = row_layout.in_buckets(q.device)
    if row_layout.spread is not None:
        q, k, v = (heads.index_select(0, row_layout.spread) for heads in (q, k, v))
    if uses_flash:
        output = _varlen(q, k, v, row_layout, sliding_window, scaling)
    else:
        if not row_layout.on_cpu:
            k, v = _ungrouped(q, k, v)
        options = {"scale": scaling, "dropout_p": dropout, "enable_gqa": q.shape[1] != k.shape[1]}
        output = _row_by_row(q, k, v, row_layout.lengths, sliding_window, softcap, **options)
    if row_layout.gather is not None:
        output = output.index_select(0, row_layout.gather)
    return output[None], None


AttentionInterface.register(NAME, packed_attention)
