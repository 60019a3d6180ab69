"""Attention over rows that lie side by side in one sequence, with no padding and no leak."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention as _sdpa
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from runner.config.schema import Hardware
from runner.model import unsloth_backend
from runner.model.cpu import blocked_attention, onednn
from runner.model.key_value_cache import KeyValueCache
from runner.model.traits import CausalLM, decoder_of, without_adapter_wrapper

NAME = "side_by_side"
_FEW_QUERIES = 8
_LONGEST_IN_BLOCKS, _NARROWEST_IN_BLOCKS = 1024, 512
_UNSUPPORTED = {"s_aux": "has sinks", "position_bias": "has a bias"}
# Torch 2.11 takes grouped heads unasked and has no such flag; later releases need it.
_VARLEN_HAS_GQA_FLAG = "enable_gqa" in inspect.signature(varlen_attn).parameters


class Unsupported(Exception):
    """The model needs its stock forward pass; the message says why."""


@dataclass
class Layout:
    lengths: list[int]
    on_cpu: bool = True
    edges: Any = None
    """Where the rows begin and end, on a device that has flash attention."""
    spread: Any = None
    """With a shared prefix: where each token of each whole row lies in the sequence."""
    gather: Any = None
    """The reverse: where each token of the sequence lies among the whole rows."""
    windows_seen: set[int | None] = field(default_factory=set)
    _blocks: dict[int | None, list[blocked_attention.Block]] = field(default_factory=dict)

    @classmethod
    def of(cls, lengths: list[int], hardware: Hardware, device: torch.device) -> Self:
        layout = cls(lengths, on_cpu=hardware.device == "cpu")
        if has_flash_kernel(hardware):
            layout.edges = torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32)).to(device)
        return layout

    def suits_blocks(self, q: torch.Tensor) -> bool:
        """Whether `blocked_attention` beats torch's kernel, by measurement."""
        if not self.on_cpu:
            return False
        if self.spread is not None:
            return max(self.lengths) <= 2 * _LONGEST_IN_BLOCKS
        is_wide = q.shape[1:].numel() >= _NARROWEST_IN_BLOCKS
        return (
            is_wide
            and not torch.is_autocast_enabled("cpu")
            and max(self.lengths) <= _LONGEST_IN_BLOCKS
        )

    def blocks(self, window: int | None) -> list[blocked_attention.Block]:
        if window not in self._blocks:
            places = np.arange(sum(self.lengths)) if self.spread is None else self.spread.numpy()
            self._blocks[window] = blocked_attention.blocks_of(self.lengths, places, window)
        return self._blocks[window]


def _causal_mask(length: int, window: int | None, device: torch.device) -> torch.Tensor:
    everything = torch.ones(length, length, dtype=torch.bool, device=device)
    return everything.tril().triu(1 - (window or length))


def _capped(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    cap: float,
    scale: float | None,
    dropout_p: float,
    enable_gqa: bool,
) -> torch.Tensor:
    """Attention with a cap on its scores, which no fused kernel of torch has."""
    k, v = _ungrouped(q, k, v)
    scores = torch.tanh(q @ k.mT * ((scale or q.shape[-1] ** -0.5) / cap)) * cap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32)
    return torch.nn.functional.dropout(weights, dropout_p).to(v.dtype) @ v


def _on_cache(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """For the few queries of a decoding step, a CPU takes plain products faster than its kernel."""
    if not (q.is_cpu and q.dtype == torch.float32 and q.shape[2] <= _FEW_QUERIES):
        return _sdpa(q, k, v, mask, scale=scale)
    scores = (q * (scale or q.shape[-1] ** -0.5)) @ k.mT
    return scores.where(mask, -torch.inf).softmax(-1) @ v


def _row_by_row(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: list[int],
    window: int | None,
    cap: float | None,
    **options: Any,
) -> torch.Tensor:
    # Neighbours of equal length, as blocks of text are, make one batch.
    runs = [(length, len(list(same))) for length, same in groupby(lengths)]
    sizes = [length * rows for length, rows in runs]
    pieces = zip(
        *((each.split(sizes) if len(runs) > 1 else [each]) for each in (q, k, v)), strict=True
    )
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


def _suits_flash_kernel(q: torch.Tensor, v: torch.Tensor, dropout: float) -> bool:
    head_size = q.shape[-1]
    fits = head_size == v.shape[-1] <= 256 and head_size % 8 == 0
    return bool(fits and v.dtype != torch.float32 and not dropout)


def _varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    layout: Layout,
    window: int | None,
    scale: float | None,
) -> torch.Tensor:
    edges, longest = layout.edges, max(layout.lengths)
    options = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _VARLEN_HAS_GQA_FLAG:
        options["enable_gqa"] = q.shape[1] != k.shape[1]
    return varlen_attn(q.to(v.dtype), k.to(v.dtype), v, edges, edges, longest, longest, **options)


def _ungrouped(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[Any, Any]:
    """K and V, repeated for each query head.

    On a GPU, only flash attention takes grouped heads. Without it, torch falls back to a kernel
    whose memory grows with the square of a row's length.
    """
    groups = q.shape[1] // k.shape[1]
    return (
        (k, v) if groups == 1 else (k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1))
    )


@contextmanager
def ungrouped_stock_attention() -> Iterator[None]:
    """For padded rows: transformers leaves heads grouped whenever a batch needs no mask."""
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def attend(
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *args: Any,
        **options: Any,
    ) -> Any:
        without_groups = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
        return stock(without_groups, query, *_ungrouped(query, key, value), *args, **options)

    ALL_ATTENTION_FUNCTIONS["sdpa"] = attend
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = stock


def side_by_side_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    row_layout: Layout | KeyValueCache | None = None,
    **others: Any,
) -> tuple[Any, None]:
    if row_layout is None or attention_mask is not None:
        raise Unsupported("its attention builds its own mask")
    for name, trait in _UNSUPPORTED.items():
        if others.get(name) is not None:
            raise Unsupported(f"its attention {trait}")
    q, k, v = (each.transpose(1, 2).squeeze(0) for each in (query, key, value))
    if isinstance(row_layout, KeyValueCache):
        capped = partial(_capped, cap=softcap or 0, dropout_p=0, enable_gqa=False)
        kernel = partial(capped if softcap else _on_cache, scale=scaling)
        return row_layout.attend(q, k, v, sliding_window, kernel)[None], None
    row_layout.windows_seen.add(sliding_window)
    if row_layout.suits_blocks(q) and not (softcap or dropout):
        blocks = row_layout.blocks(sliding_window)
        return blocked_attention.attend(q, k, v, blocks, scaling)[None], None
    if row_layout.spread is not None:
        q, k, v = (each.index_select(0, row_layout.spread) for each in (q, k, v))
    if row_layout.edges is not None and not softcap and _suits_flash_kernel(q, v, dropout):
        output = _varlen(q, k, v, row_layout, sliding_window, scaling)
    else:
        if not row_layout.on_cpu:
            k, v = _ungrouped(q, k, v)
        options = {"scale": scaling, "dropout_p": dropout, "enable_gqa": q.shape[1] != k.shape[1]}
        output = _row_by_row(q, k, v, row_layout.lengths, sliding_window, softcap, **options)
    if row_layout.gather is not None:
        output = output.index_select(0, row_layout.gather)
    return output.unsqueeze(0), None


def hidden_states(
    model: CausalLM, ids: torch.Tensor, positions: torch.Tensor, layout: Layout | KeyValueCache
) -> torch.Tensor:
    """The last hidden states of tokens that lie side by side, in a model that is prepared."""
    output = decoder_of(model)(
        input_ids=ids[None], position_ids=positions[None], use_cache=False, row_layout=layout
    )
    return output.last_hidden_state.squeeze(0)


def prepare(model: CausalLM, hardware: Hardware, padded: bool) -> ExitStack:
    """Changes the model for the step's passes. Closing the stack gives the stock model back."""
    stack = ExitStack()
    if not padded:
        inner = without_adapter_wrapper(model)
        stack.callback(inner.set_attn_implementation, inner.config._attn_implementation)
        inner.set_attn_implementation(NAME)
        if (hardware.device, hardware.precision) == ("cpu", "fp32"):
            stack.enter_context(onednn.in_linear_layers(model))
    elif hardware.device != "cpu" and not has_flash_kernel(hardware):
        stack.enter_context(ungrouped_stock_attention())
    # PEFT would copy each adapter's input to float32, only for autocast to copy it back.
    # Its helper fails on the layer that trains new tokens, so it gets the others one by one.
    for layer in model.modules() if hardware.precision != "fp32" else []:
        if hasattr(layer, "cast_input_dtype_enabled"):
            stack.enter_context(disable_input_dtype_casting(layer))
    if hardware.backend == "unsloth":
        unsloth_backend.back_to_training(model, hardware)
    return stack


AttentionInterface.register(NAME, side_by_side_attention)
