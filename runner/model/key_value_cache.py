"""A KV cache for generating a batch of rows without padding, and attention over that cache.

The model gets the new tokens of all rows packed into one sequence, and each row may add a different
number of them. No padding goes through its layers, and rows can be copied or dropped between two
forward passes.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig

from runner.model.runtime import to_device

# A full cache grows by at least this many further positions, so that it is seldom reallocated.
_SPARE_TOKENS = 32
Kernel = Callable[..., Tensor]


def cached_values_per_token(config: PreTrainedConfig) -> int:
    """Returns how many numbers a model's KV cache holds for one token, at most.

    Every layer is counted, even one that is recurrent or that reads another layer's cache.
    """
    text_config = config.get_text_config()
    if getattr(text_config, "is_heterogeneous", False):  # Gemma 4's layers differ in their heads.
        return sum(map(_cached_values_in_layer, text_config.per_layer_config))
    return _cached_values_in_layer(text_config) * getattr(text_config, "num_hidden_layers", 1)


def _cached_values_in_layer(config: PreTrainedConfig) -> int:
    heads = getattr(config, "num_attention_heads", None) or 1
    if getattr(config, "kv_lora_rank", None):  # Latent attention expands to every query head.
        return heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    key_size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", heads) // heads
    value_size = getattr(config, "v_head_dim", None) or key_size
    # Falcon's newer architecture ignores `multi_query`, and caches its keys for every query head.
    if getattr(config, "multi_query", False) and not getattr(
        config, "new_decoder_architecture", False
    ):
        return key_size + value_size
    return (getattr(config, "num_key_value_heads", None) or heads) * (key_size + value_size)


class _Span:
    """Consecutive rows of one forward pass, whose attention is computed in one call.

    Their queries are padded to the most new tokens that one of them has.
    """

    def __init__(
        self, rows: slice, old_lengths: np.ndarray, lengths: np.ndarray, device: torch.device
    ) -> None:
        self.rows = rows
        self.longest = int(lengths[rows].max())
        grid = old_lengths[rows, None] + np.arange((lengths - old_lengths)[rows].max())
        ends = lengths[rows, None]
        # For each new token: its row within the span, its index among that row's new tokens, and
        # its position in the row.
        token_rows, offsets = (grid < ends).nonzero()
        self.token_rows = to_device(token_rows, device)
        self._offsets = to_device(offsets, device)
        self.positions = to_device(grid[token_rows, offsets], device)
        # A padding query takes the position of its row's last token, so that its mask is not empty.
        self._query_positions = to_device(np.minimum(grid, ends - 1).clip(0), device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def attend(
        self, q: Tensor, keys: Tensor, values: Tensor, window: int | None, kernel: Kernel
    ) -> Tensor:
        """Returns the attention output for the span's packed queries, given its rows' caches."""
        grid = self._query_positions
        places = self.token_rows, self._offsets
        has_equal_counts = len(q) == grid.numel()
        if has_equal_counts:
            queries = q.unflatten(0, grid.shape)
        else:
            queries = q.new_zeros(*grid.shape, *q.shape[1:])
            queries[places] = q
        # Query heads that share a key head become further queries, so the keys are never repeated.
        group = q.shape[1] // keys.shape[1]
        folded = queries.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
        output = kernel(folded, keys, values, self._mask(window, group))
        output = output.unflatten(2, (-1, group)).transpose(1, 2)
        output = output.flatten(0, 1) if has_equal_counts else output[places]
        return output.flatten(1, 2)

    def _mask(self, window: int | None, group: int) -> Tensor:
        """Returns the causal mask, limited to the sliding `window` if there is one.

        Each query is repeated `group` times, once for each query head that shares a key head.
        """
        if (window, group) not in self._masks:
            keys = torch.arange(self.longest, device=self.positions.device)
            distance = self._query_positions.repeat_interleave(group, 1)[:, None, :, None] - keys
            self._masks[window, group] = (distance >= 0) & (distance < (window or len(keys)))
        return self._masks[window, group]


class KeyValueCache:
    """Holds every layer's keys and values for a batch of rows of different lengths.

    A new cache has one empty row. Call `begin_forward` before each forward pass; the model's layers
    then call `attend` in order.
    """

    def __init__(self, device: torch.device, kernel: Kernel) -> None:
        self.kernel = kernel
        """The attention function for cached keys, with the signature of torch's SDPA."""
        self.lengths = np.zeros(1, int)
        """The number of cached tokens in each row."""
        self._device = device
        self._layers: list[list[Tensor]] = []
        """Each layer's keys and values, both of shape (rows, heads, positions, head size).

        There may be spare rows and positions. Growing in one direction drops those in the other.
        """
        self._spans: list[_Span] = []
        self._next_layer = 0

    def select(self, rows: Sequence[int], lengths: Sequence[int] | None = None) -> None:
        """Reorders the cache to hold just the given rows. A row that is listed twice is copied.

        With `lengths`, each row keeps only that many of its first tokens.
        """
        order = np.array(rows)
        moved = (order != np.arange(len(order))).nonzero()[0]
        indices = moved, order[moved], order
        destinations, origins, selected = (to_device(each, self._device) for each in indices)
        self.lengths = self.lengths[order] if lengths is None else np.array(lengths)
        longest = int(self.lengths.max())
        for layer in self._layers:
            for index, cached in enumerate(layer):
                if len(rows) > len(cached):
                    layer[index] = cached[selected, :, : _with_spare_tokens(longest)]
                elif len(moved):  # Rows that keep their index are not copied.
                    cached[destinations, :, :longest] = cached[origins, :, :longest]

    def begin_forward(self, counts: Sequence[int], breaks: Sequence[int] = ()) -> Tensor:
        """Prepares a forward pass in which row i adds `counts[i]` tokens, possibly zero.

        Returns the position ids of the new tokens, packed row after row. Attention is computed
        apart on both sides of each row index in `breaks`, which saves padding if the counts differ.
        """
        old_lengths = self.lengths
        self.lengths = old_lengths + counts
        # Rows are sorted by length, so the rows without new tokens come first and can be skipped.
        edges = [int(np.flatnonzero(counts)[0]), *breaks, len(counts)]
        self._spans = [
            _Span(slice(start, end), old_lengths, self.lengths, self._device)
            for start, end in pairwise(edges)
        ]
        self._next_layer = 0
        return _joined([span.positions for span in self._spans])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Kernel) -> Tensor:
        """Caches the next layer's new keys and values, and returns that layer's attention output.

        `q`, `k`, `v` and the result have the shape (new tokens, heads, head size). `window` is the
        layer's sliding window, and `kernel(queries, keys, values, mask)` computes the attention.
        """
        q, k = q.to(v.dtype), k.to(v.dtype)
        layer = self._next_layer_with_room(k, v)
        outputs = []
        end = 0
        for span in self._spans:
            start, end = end, end + len(span.positions)
            keys, values = (cached[span.rows, :, : span.longest] for cached in layer)
            keys[span.token_rows, :, span.positions] = k[start:end]
            values[span.token_rows, :, span.positions] = v[start:end]
            outputs.append(span.attend(q[start:end], keys, values, window, kernel))
        return _joined(outputs)

    def _next_layer_with_room(self, *keys_and_values: Tensor) -> list[Tensor]:
        """Returns the keys and values of the layer whose turn it is, with room for the new ones."""
        rows = len(self.lengths)
        if self._next_layer == len(self._layers):
            empty = [new.new_zeros(rows, new.shape[1], 0, new.shape[2]) for new in keys_and_values]
            self._layers.append(empty)
        layer = self._layers[self._next_layer]
        self._next_layer += 1
        longest = max(span.longest for span in self._spans)
        for index, cached in enumerate(layer):
            if longest > cached.shape[2]:
                missing = _with_spare_tokens(longest) - cached.shape[2]
                layer[index] = pad(cached[:rows], (0, 0, 0, missing))
        return layer


def _with_spare_tokens(length: int) -> int:
    return length + _SPARE_TOKENS + length // 8


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
