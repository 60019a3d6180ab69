"""A KV cache for generating a batch of rows without padding, and attention over that cache.

The model gets the new tokens of all rows packed into one sequence, and each row may add a different
number of them. No padding goes through its layers, and rows can be copied or dropped between two
forward passes.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig

from runner.model.runtime import to_device

# A full cache grows by at least this many further positions, so that it is seldom reallocated.
_SPARE_TOKENS = 32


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


class KeyValueCache:
    """Holds every layer's keys and values for a batch of rows of different lengths.

    A new cache has one empty row. Call `begin_forward` before each forward pass; the model's layers
    then call `attend` in order.
    """

    def __init__(self, device: torch.device, kernel: Callable[..., Tensor]) -> None:
        self.kernel = kernel
        """The attention function for cached keys, with the signature of torch's SDPA."""
        self.lengths = np.zeros(1, int)
        """The number of cached tokens in each row."""
        self._device = device
        self._layers: list[list[Tensor]] = []
        """Each layer's keys and values, both of shape (rows, heads, positions, head size)."""

        # The other attributes describe the current forward pass.
        self._next_layer = 0
        self._first_active_row = 0
        # For each new token: its row, counted from the first active one, its index among that
        # row's new tokens, and its position in the row.
        self._rows = self._offsets = self._positions = torch.zeros(0)
        self._query_positions = torch.zeros(0)
        """The new tokens' positions, padded to the shape (active rows, most new tokens)."""
        self._masks: dict[tuple[int | None, int], Tensor] = {}

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._device)

    def select(self, rows: Sequence[int]) -> None:
        """Reorders the cache to hold just the given rows. A row that is listed twice is copied."""
        order = np.array(rows)
        fits_in_place = len(rows) <= len(self.lengths)
        moved = (order != np.arange(len(order))).nonzero()[0]
        destinations, origins, selected = map(self._tensor, (moved, order[moved], order))
        for layer in self._layers:
            for index, cached in enumerate(layer):
                if fits_in_place:  # Rows that keep their index are not copied.
                    cached[destinations] = cached[origins]
                    layer[index] = cached[: len(order)]
                else:
                    layer[index] = cached[selected]
        self.lengths = self.lengths[order]

    def begin_forward(self, counts: Sequence[int]) -> Tensor:
        """Prepares a forward pass in which row i adds `counts[i]` tokens, possibly zero.

        Returns the position ids of the new tokens, packed row after row.
        """
        old_lengths = self.lengths
        self.lengths = old_lengths + counts
        # Rows are sorted by length, so the rows without new tokens come first and can be skipped.
        first = self._first_active_row = int(np.flatnonzero(counts)[0])
        grid = old_lengths[first:, None] + np.arange(max(counts))
        ends = self.lengths[first:, None]
        rows, offsets = (grid < ends).nonzero()
        self._rows = self._tensor(rows)
        self._offsets = self._tensor(offsets)
        self._positions = self._tensor(grid[rows, offsets])
        # A padding query takes the position of its row's last token, so that its mask is not empty.
        self._query_positions = self._tensor(np.minimum(grid, ends - 1).clip(0))
        self._next_layer = 0
        self._masks = {}
        return self._positions

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, kernel: Callable[..., Tensor]
    ) -> Tensor:
        """Caches the next layer's new keys and values, and returns that layer's attention output.

        `q`, `k`, `v` and the result have the shape (new tokens, heads, head size). `window` is the
        layer's sliding window, and `kernel(queries, keys, values, mask)` computes the attention.
        """
        keys, values = self._store(k.to(v.dtype), v)
        grid = self._query_positions
        has_equal_counts = len(q) == grid.numel()
        if has_equal_counts:
            queries = q.to(v.dtype).unflatten(0, grid.shape)
        else:
            queries = v.new_zeros(*grid.shape, *q.shape[1:])
            queries[self._rows, self._offsets] = q.to(v.dtype)
        # Query heads that share a key head become further queries, so the keys are never repeated.
        group = q.shape[1] // k.shape[1]
        folded = queries.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
        output = kernel(folded, keys, values, self._mask(window, group))
        output = output.unflatten(2, (-1, group)).transpose(1, 2)
        output = output.flatten(0, 1) if has_equal_counts else output[self._rows, self._offsets]
        return output.flatten(1, 2)

    def _store(self, *keys_and_values: Tensor) -> list[Tensor]:
        """Appends new keys and values to the cache of the layer whose turn it is.

        Returns that layer's cached keys and values from the first row that adds tokens onward.
        """
        if self._next_layer == len(self._layers):
            rows = len(self.lengths)
            empty = [new.new_zeros(rows, new.shape[1], 0, new.shape[2]) for new in keys_and_values]
            self._layers.append(empty)
        layer = self._layers[self._next_layer]
        self._next_layer += 1
        longest = int(self.lengths.max())
        for index, new in enumerate(keys_and_values):
            missing = longest - layer[index].shape[2]
            if missing > 0:
                layer[index] = pad(layer[index], (0, 0, 0, missing + _SPARE_TOKENS + longest // 8))
            layer[index][self._first_active_row :][self._rows, :, self._positions] = new
        return [cached[self._first_active_row :, :, :longest] for cached in layer]

    def _mask(self, window: int | None, group: int) -> Tensor:
        """Returns the current forward pass's causal mask, limited to the sliding `window` if any.

        Each query is repeated `group` times, once for each query head that shares a key head.
        """
        if (window, group) not in self._masks:
            keys = torch.arange(int(self.lengths.max()), device=self._device)
            distance = self._query_positions.repeat_interleave(group, 1)[:, None, :, None] - keys
            self._masks[window, group] = (distance >= 0) & (distance < (window or len(keys)))
        return self._masks[window, group]
