"""Generates tokens for many prompts at once, in batches that fit in memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain
from math import inf
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import GenerationConfig

from runner.config.schema import Hardware
from runner.data.images.tokens import images_in
from runner.errors import RunFailed
from runner.generation.sampling import SequenceState
from runner.model import packing, runtime, traits
from runner.model.base import context_length
from runner.model.key_value_cache import KeyValueCache, cached_values_per_token
from runner.model.loader import blank_generation_config
from runner.model.padding import TOLERANCE, padding_reason
from runner.model.padding_masks import known_padding
from runner.model.traits import CausalLM
from runner.model.vision import Features, image_padding_reason, model_inputs

SampleTokens = Callable[[list[SequenceState], Tensor], None]
"""A function that adds the next token to each sequence, given a row of logits for each."""
MOST_ROWS = {"cpu": 128, "mps": 64, "cuda": 512}
_TOKENS_PER_PASS = {"cpu": 1024, "mps": 1024, "cuda": 8192}
CACHE_SHARE_OF_FREE_MEMORY = 0.3
_CACHE_BYTES_ON_HOST = 1 << 30
_ANY_LENGTH = 1 << 30


class Decoder:
    """The decoding loop of one process. It packs rows if the model allows, or pads them."""

    ranks = 1
    """The number of processes that share the sequences of one call of `run`."""

    def __init__(self, model: CausalLM, hardware: Hardware) -> None:
        self._model = model
        self._hardware = hardware
        self._most_rows = MOST_ROWS[hardware.device]
        self._tokens_per_pass = _TOKENS_PER_PASS[hardware.device]
        self._switch = traits.rope_rescale_length(model.config) or inf
        self._features: Features = {}
        """The features of the images that are being read, which may take several passes."""

    def run(
        self, sequences: list[SequenceState], sample: SampleTokens
    ) -> Iterator[list[SequenceState]]:
        """Generates tokens until every sequence has ended, and yields each batch as it finishes."""
        self._model.eval()
        yield [sequence for sequence in sequences if sequence.done]
        # Sorting puts prompts of similar length, and the samples of one prompt, in one batch.
        left = sorted(sequences, key=lambda sequence: (len(sequence.prompt), sequence.prompt))
        while left := [sequence for sequence in left if not sequence.done]:
            batch = self._next_batch(left)
            if not self._decode(batch, sample):
                runtime.release_memory()
                if len(batch) == 1 and self._tokens_per_pass <= 64:
                    raise RunFailed(
                        f"Out of memory on a prompt of {len(batch[0].prompt):,} tokens."
                    )
                self._most_rows = max(1, len(batch) // 2)
                self._tokens_per_pass = max(64, self._tokens_per_pass // 2)
            yield [sequence for sequence in batch if sequence.done]

    @torch.no_grad()
    def _decode(self, batch: list[SequenceState], sample: SampleTokens) -> bool:
        """Generates until the batch's sequences have ended, or returns False if out of memory.

        The sequences keep the tokens that were generated before memory ran out.
        """
        packed = self._packs(batch) and reach_of(batch) <= self._switch
        try:
            with runtime.autocast(self._hardware):
                if packed:
                    self._decode_packed(batch, sample)
                else:
                    self._decode_padded(batch, sample)
        except RuntimeError as error:
            if not runtime.is_out_of_memory(error):
                raise
            return False
        return True

    @cached_property
    def _can_pack(self) -> bool:
        return not padding_reason(self._model, self._hardware, _ANY_LENGTH)

    def _packs(self, sequences: list[SequenceState]) -> bool:
        """Returns whether the model can take these sequences packed."""
        has_images = any(sequence.images for sequence in sequences)
        return not (has_images and image_padding_reason(self._model.config)) and self._can_pack

    def _next_batch(self, left: list[SequenceState]) -> list[SequenceState]:
        """Returns as many of the first sequences in `left` as can be generated together.

        A sequence that may pass the length at which RoPE rescales runs alone, as it would change
        the others' position encodings. A padded sequence goes on growing until its whole batch has
        ended, so the batch must not outgrow the model's context.
        """
        packs = self._packs(left[: self._most_rows])
        context = inf if packs else context_length(self._model.config) or inf
        room = self._cache_tokens()
        size = 1
        for sequence in left[1 : self._most_rows]:
            reach = reach_of(left[: size + 1])
            uneven = len(sequence.tokens) != len(left[0].tokens) and not packs
            if reach * (size + 1) > room or reach > min(self._switch, context):
                break
            if uneven and not self._ignores_padding:
                break
            size += 1
        return left[:size]

    def _cache_tokens(self) -> float:
        """Estimates how many tokens' keys and values fit in the memory that a batch may use."""
        bytes_per_value = runtime.DTYPES[self._hardware.precision].itemsize
        size = bytes_per_value * cached_values_per_token(self._model.config)
        if self._hardware.device != "cuda":
            return _CACHE_BYTES_ON_HOST / size
        free = runtime.device_memory(self._hardware) - torch.cuda.memory_allocated()
        return CACHE_SHARE_OF_FREE_MEMORY * free / size

    def _decode_packed(self, batch: list[SequenceState], sample: SampleTokens) -> None:
        """Generates a batch without padding, and drops each sequence from it when it ends.

        A prefix that the prompts share is computed once.
        """
        cache = packing.empty_cache(self._hardware, self._model.device)
        # Each row's last token is left out of the prefill, because its logits are needed.
        starts = [tuple(sequence.tokens[:-1]) for sequence in batch]
        distinct = list(dict.fromkeys(starts))
        with packing.prepare(self._model, self._hardware, padded=False):
            if len(batch) > 1:
                self._prefill(cache, [list(os.path.commonprefix(starts))])
            cache.select([0] * len(distinct))
            self._prefill(cache, list(map(list, distinct)))
            cache.select(list(map(distinct.index, starts)))
            while True:
                sample(batch, self._next_logits(cache, [sequence.tokens for sequence in batch]))
                runtime.drop_shape_caches(self._hardware)
                staying = without_gaps([not sequence.done for sequence in batch])
                if not staying:
                    return
                if len(staying) < len(batch):
                    cache.select(staying)
                    batch = [batch[row] for row in staying]

    def _prefill(self, cache: KeyValueCache, rows: list[list[int]]) -> None:
        """Adds each row's uncached tokens to the KV cache, in micro-batches of limited size."""
        while unfinished := int((cache.lengths < list(map(len, rows))).sum()):
            tokens_per_row = max(1, self._tokens_per_pass // unfinished)
            counts = np.clip(list(map(len, rows)) - cache.lengths, 0, tokens_per_row).tolist()
            self._forward(cache, rows, counts, [0])

    def _next_logits(self, cache: KeyValueCache, rows: list[list[int]]) -> Tensor:
        """Adds each row's uncached tokens to the KV cache, and returns its next-token logits."""
        counts = (list(map(len, rows)) - cache.lengths).tolist()
        return self._forward(cache, rows, counts, [end - 1 for end in accumulate(counts)])

    def _forward(
        self,
        cache: KeyValueCache,
        rows: list[list[int]],
        counts: list[int],
        wanted: list[int],
        breaks: Sequence[int] = (),
    ) -> Tensor:
        """Adds the rows' next `counts` tokens to the cache, and returns the `wanted` logits."""
        spans = list(zip(rows, cache.lengths.tolist(), counts, strict=True))
        ids = np.array([*chain(*(row[start : start + n] for row, start, n in spans))], np.int64)
        images = [images_in(row) for row in rows] if ids.min() < 0 else []
        with model_inputs(self._model, ids, images, self._features) as (input_ids, _):
            positions = cache.begin_forward(counts, breaks)
            logits = packing.next_token_logits(self._model, input_ids, positions, cache, wanted)
        if self._features:
            # An image is read to its end with the last of its ids, which is the lowest.
            unread = {token for row, start, count in spans for token in row[start + count :]}
            self._features = {
                first: features
                for first, features in self._features.items()
                if first - len(features) + 1 in unread
            }
        return logits

    def _tensor(self, integers: ArrayLike) -> Tensor:
        return runtime.to_device(np.asarray(integers, np.int64), self._model.device)

    def _decode_padded(self, batch: list[SequenceState], sample: SampleTokens) -> None:
        """Generates with transformers' `generate` on left-padded rows, but with our sampling."""
        rows = [sequence.tokens for sequence in batch]
        lengths = np.array([[len(row)] for row in rows])
        width = lengths.max()
        mask = np.arange(width) >= width - lengths
        ids = np.zeros(mask.shape, int)
        ids[mask] = np.concatenate(rows)
        device = self._model.device

        def steer(so_far: Tensor, logits: Tensor) -> Tensor:
            """Samples the next tokens, and returns logits that make `generate` take them."""
            places = (lengths[:, 0] + so_far.shape[1] - width).tolist()
            # A sequence is ahead of its place when `data.choices` settles several tokens at once.
            due = [
                row
                for row, sequence in enumerate(batch)
                if not sequence.done and len(sequence.tokens) == places[row]
            ]
            if due:
                sample([batch[row] for row in due], logits[self._tensor(due)].float())
            tokens = [
                [0 if sequence.done else sequence.tokens[place]]
                for sequence, place in zip(batch, places, strict=True)
            ]
            return torch.zeros_like(logits).scatter_(1, self._tensor(tokens), 1)

        def are_done(*unused: Any, **more: Any) -> Tensor:
            return torch.full([len(batch)], all(sequence.done for sequence in batch), device=device)

        config = GenerationConfig(max_new_tokens=reach_of(batch) - int(width), use_cache=True)
        # The loss that balances experts fails on a pass that has only the new tokens.
        options = {"output_router_logits": False} if traits.has_expert_loss(self._model) else {}
        images = [sequence.images for sequence in batch]
        with (
            blank_generation_config(self._model),
            model_inputs(self._model, ids, images) as (input_ids, of_images),
            known_padding(precedes_tokens=not mask.all()),
        ):
            self._model.generate(
                input_ids=input_ids,
                attention_mask=self._tensor(mask),
                generation_config=config,
                logits_processor=[steer],
                stopping_criteria=[are_done],
                **options,
                **of_images,
            )

    @cached_property
    def _ignores_padding(self) -> bool:
        """Whether left padding leaves the logits unchanged, as it may not in recurrent layers."""
        seen: list[Tensor] = []

        def note(sequences: list[SequenceState], logits: Tensor) -> None:
            seen.append(logits[0])
            for sequence in sequences:
                sequence.add([3], ())

        for prompts in ([[5, 6]], [[5, 6], [*range(5, 15)]]):
            with torch.no_grad(), runtime.autocast(self._hardware):
                self._decode_padded(
                    [SequenceState(each, 2, np.random.default_rng(0)) for each in prompts], note
                )
        alone, padded = torch.stack(seen).chunk(2)
        return bool((padded - alone).norm() <= TOLERANCE[self._hardware.precision] * alone.norm())


def reach_of(batch: list[SequenceState]) -> int:
    """Returns the most tokens that a row can reach in generation, if the batch is padded."""
    longest = max(len(sequence.prompt) + len(sequence.written) for sequence in batch)
    return longest + max(sequence.limit - len(sequence.written) for sequence in batch)


def without_gaps(stays: list[bool]) -> list[int]:
    """Returns the indices at which `stays` is true: the unfinished rows of a batch.

    The last rows take the places of finished ones, so that few rows of the KV cache move.
    """
    last = (row for row in reversed(range(len(stays))) if stays[row])
    return [row if stays[row] else next(last) for row in range(sum(stays))]
