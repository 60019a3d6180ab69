"""Runs a model on many drafts at once, until each has ended."""

import os
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate, chain
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from runner.config.schema import Hardware
from runner.errors import RunFailed
from runner.generation.sampling import Draft
from runner.model import packing, runtime, traits
from runner.model.base import context_length
from runner.model.key_value_cache import KeyValueCache
from runner.model.loader import blank_generation_config
from runner.model.padding import TOLERANCE, padding_reason
from runner.model.traits import CausalLM

Draw = Callable[[list[Draft], Tensor], None]
_MOST_ROWS = {"cpu": 128, "mps": 64, "cuda": 512}
_TOKENS_PER_PASS = {"cpu": 1024, "mps": 1024, "cuda": 8192}
_CACHE_BYTES_ON_HOST = 1 << 30
_ANY_LENGTH = 1 << 30


class Decoder:
    def __init__(self, model: CausalLM, hardware: Hardware) -> None:
        self._model, self._hardware = model, hardware
        self._most_rows = _MOST_ROWS[hardware.device]
        self._tokens_per_pass = _TOKENS_PER_PASS[hardware.device]
        self._switch = traits.rope_switch(model.config) or inf

    def run(self, drafts: list[Draft], draw: Draw) -> Iterator[list[Draft]]:
        """Yields the drafts, a finished batch at a time."""
        self._model.eval()
        yield [draft for draft in drafts if draft.done]
        # Prompts of like length go together, and the samples of one prompt side by side.
        left = sorted(drafts, key=lambda draft: (len(draft.prompt), draft.prompt))
        while left := [draft for draft in left if not draft.done]:
            batch = self._next_batch(left)
            if not self._decode(batch, draw):
                runtime.release_memory()
                if len(batch) == 1 and self._tokens_per_pass <= 64:
                    raise RunFailed(
                        f"Out of memory on a prompt of {len(batch[0].prompt):,} tokens."
                    )
                self._most_rows = max(1, len(batch) // 2)
                self._tokens_per_pass = max(64, self._tokens_per_pass // 2)
            yield [draft for draft in batch if draft.done]

    @torch.no_grad()
    def _decode(self, batch: list[Draft], draw: Draw) -> bool:
        """False if memory ran out. The drafts keep what they have written."""
        own = self._has_own_attention and _reach(batch) <= self._switch
        try:
            with runtime.autocast(self._hardware):
                (self._side_by_side if own else self._stock)(batch, draw)
        except RuntimeError as error:
            if not runtime.is_out_of_memory(error):
                raise
            return False
        return True

    @cached_property
    def _has_own_attention(self) -> bool:
        return not padding_reason(self._model, self._hardware, _ANY_LENGTH)

    def _next_batch(self, left: list[Draft]) -> list[Draft]:
        # A row past the switch changes the others' positions, and a padded row runs on to the end.
        context = inf if self._has_own_attention else context_length(self._model.config) or inf
        room, size = self._cache_tokens(), 1
        for draft in left[1 : self._most_rows]:
            reach = _reach(left[: size + 1])
            uneven = len(draft.tokens) != len(left[0].tokens) and not self._has_own_attention
            if reach * (size + 1) > room or reach > min(self._switch, context):
                break
            if uneven and not self._ignores_padding:
                break
            size += 1
        return left[:size]

    def _cache_tokens(self) -> float:
        """How many tokens' keys and values a batch may hold. It is rough, for any architecture."""
        config, on_cuda = self._model.config.get_text_config(), self._hardware.device == "cuda"
        heads = getattr(config, "num_attention_heads", None) or 1
        shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
        width = runtime.DTYPES[self._hardware.precision].itemsize * shared
        size = (
            2 * width * getattr(config, "hidden_size", 1) * getattr(config, "num_hidden_layers", 1)
        )
        if not on_cuda:
            return _CACHE_BYTES_ON_HOST / size
        return 0.3 * (runtime.device_memory(self._hardware) - torch.cuda.memory_allocated()) / size

    def _side_by_side(self, batch: list[Draft], draw: Draw) -> None:
        """What prompts share is computed once, and a row leaves as soon as it ends."""
        cache = KeyValueCache(self._model.device)
        # Each row keeps its last token, whose logits it needs.
        starts = [tuple(draft.tokens[:-1]) for draft in batch]
        distinct = list(dict.fromkeys(starts))
        with packing.prepare(self._model, self._hardware, padded=False):
            self._fill(cache, [list(os.path.commonprefix(starts))] if batch[1:] else [[]])
            cache.select([0] * len(distinct))
            self._fill(cache, list(map(list, distinct)))
            cache.select(list(map(distinct.index, starts)))
            while True:
                states = self._forward(cache, [draft.tokens for draft in batch], _ANY_LENGTH)
                draw(batch, traits.logits_of(self._model, states))
                runtime.drop_shape_caches(self._hardware)
                if not (staying := _without_gaps([not draft.done for draft in batch])):
                    return
                if len(staying) < len(batch):
                    cache.select(staying)
                    batch = [batch[row] for row in staying]

    def _fill(self, cache: KeyValueCache, rows: list[list[int]]) -> None:
        while behind := int((cache.lengths < list(map(len, rows))).sum()):
            self._forward(cache, rows, max(1, self._tokens_per_pass // behind))

    def _forward(self, cache: KeyValueCache, rows: list[list[int]], most: int) -> Tensor:
        """Takes in up to `most` new tokens of each row, and returns the states of the last ones."""
        new = [row[at : at + most] for row, at in zip(rows, cache.lengths.tolist(), strict=True)]
        counts, ids = list(map(len, new)), torch.tensor([*chain(*new)], device=self._model.device)
        states = packing.hidden_states(self._model, ids, cache.begin_pass(counts), cache)
        return states[[end - 1 for end in accumulate(counts)]]

    def _stock(self, batch: list[Draft], draw: Draw) -> None:
        """The model's own `generate` on rows padded at the left, told which tokens to take."""
        rows = [draft.tokens for draft in batch]
        lengths = np.array([[len(row)] for row in rows])
        mask = np.arange(width := lengths.max()) >= width - lengths
        ids, device = np.zeros(mask.shape, int), self._model.device
        ids[mask] = np.concatenate(rows)

        def steer(so_far: Tensor, logits: Tensor) -> Tensor:
            places = (lengths[:, 0] + so_far.shape[1] - width).tolist()
            due = [n for n, d in enumerate(batch) if not d.done and len(d.tokens) == places[n]]
            if due:
                draw([batch[n] for n in due], logits[due].float())
            taken = [[0 if d.done else d.tokens[at]] for d, at in zip(batch, places, strict=True)]
            return torch.zeros_like(logits).scatter_(1, torch.tensor(taken, device=device), 1)

        def are_done(*unused: Any, **more: Any) -> Tensor:
            return torch.full([len(batch)], all(draft.done for draft in batch), device=device)

        config = GenerationConfig(max_new_tokens=_reach(batch) - int(width), use_cache=True)
        with blank_generation_config(self._model):
            self._model.generate(
                input_ids=torch.tensor(ids, device=device),
                attention_mask=torch.tensor(mask, device=device).long(),
                generation_config=config,
                logits_processor=[steer],
                stopping_criteria=[are_done],
            )

    @cached_property
    def _ignores_padding(self) -> bool:
        """A recurrent layer may take padding for text. Then only rows of one length go together."""
        seen: list[Tensor] = []

        def note(drafts: list[Draft], logits: Tensor) -> None:
            seen.append(logits[0])
            for draft in drafts:
                draft.add([3], ())

        for prompts in ([[5, 6]], [[5, 6], [*range(5, 15)]]):
            with torch.no_grad(), runtime.autocast(self._hardware):
                self._stock([Draft(each, 2, np.random.default_rng(0)) for each in prompts], note)
        alone, padded = torch.stack(seen).chunk(2)
        return bool((padded - alone).norm() <= TOLERANCE[self._hardware.precision] * alone.norm())


def _reach(batch: list[Draft]) -> int:
    """The most positions that these drafts can come to, if all start as far on as the longest."""
    longest = max(len(draft.prompt) + len(draft.written) for draft in batch)
    return longest + max(draft.limit - len(draft.written) for draft in batch)


def _without_gaps(stays: list[bool]) -> list[int]:
    """The rows that stay. The last ones fill the gaps, so that few are moved."""
    last = (row for row in reversed(range(len(stays))) if stays[row])
    return [row if stays[row] else next(last) for row in range(sum(stays))]
