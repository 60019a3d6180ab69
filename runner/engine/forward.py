"""Runs the model on one micro-batch, either packed into one sequence or padded into a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.config.schema import Hardware
from runner.data import batches
from runner.data.store import IGNORED, Example
from runner.model import packing, runtime, traits
from runner.model.padding_masks import known_padding
from runner.model.shards import shards_of
from runner.model.traits import CausalLM
from runner.model.vision import model_inputs

LossOf = Callable[[Any, Tensor], Tensor]
"""A function that takes the loss from the model's output and the micro-batch's attention mask."""
# Sharing a smaller part of the tokens saves less than it costs to copy them out for attention.
_LEAST_SHARED = 0.02


class ForwardPass:
    """Computes, for each trained token of some examples, the model's output that predicts it."""

    def __init__(
        self, model: CausalLM, hardware: Hardware, padded: bool, neftune_alpha: float = 0
    ) -> None:
        self._model = model
        self._hardware = hardware
        self._device = model.device
        self._padded = padded
        self._neftune_alpha = neftune_alpha
        self._has_noise = bool(neftune_alpha) or traits.has_dropout(model)
        self._rope_switch = traits.rope_rescale_length(model.config)
        self._is_sharded = bool(shards_of(model))

    def rescales_positions(self, rows: Sequence[Example]) -> bool:
        """Returns whether a row is so long that RoPE rescales the positions of its whole batch."""
        return bool(self._rope_switch and max(map(len, rows)) > self._rope_switch)

    def targets(self, rows: Sequence[Example]) -> Tensor:
        return self._tensor(np.concatenate([row.targets for row in rows]))

    def states(self, rows: Sequence[Example]) -> Tensor:
        """Returns the model's output for each token that the loss covers.

        That is the last hidden state in a packed micro-batch, and the logits in a padded one.
        """
        self._reset_dynamic_rope(rows)
        return self._states(rows)

    def _states(self, rows: Sequence[Example]) -> Tensor:
        if self._padded:
            return self._padded_output(rows, with_loss=False)[0]
        return self._packed_states(rows)

    def model_loss(
        self, rows: Sequence[Example], with_logits: bool, loss_of: LossOf
    ) -> tuple[Tensor | None, Tensor]:
        """Returns the trained tokens' logits if asked for, and the model's own mean loss."""
        self._reset_dynamic_rope(rows)
        logits, output, mask = self._padded_output(rows, with_loss=True, with_logits=with_logits)
        return logits, loss_of(output, mask)

    def _reset_dynamic_rope(self, rows: Sequence[Example]) -> None:
        """Resets dynamic RoPE before a long row, by running the model on two tokens.

        Dynamic RoPE would otherwise keep the scale of a longer row from a previous forward pass.
        The ranks of a sharded model all make this pass, as one of them may have such a row.
        """
        may_rescale = self._is_sharded or self.rescales_positions(rows)
        if may_rescale and traits.rope_type(self._model.config) == "dynamic":
            start = rows[0].input_ids[:2]
            with torch.no_grad():
                self._states([Example(start, start)])

    def _padded_output(
        self, rows: Sequence[Example], with_loss: bool, with_logits: bool = True
    ) -> tuple[Any, Any, Tensor]:
        """Returns the trained tokens' logits if asked for, the model's output, and its mask."""
        arrays = batches.pad(rows)
        ids = arrays.pop("input_ids")
        inputs: dict[str, Any] = self._tensors(arrays)
        if not with_loss:
            del inputs["labels"]
            if traits.has_expert_loss(self._model):
                inputs["output_router_logits"] = False
        with ExitStack() as stack:
            images = [row.images for row in rows]
            input_ids, of_images = stack.enter_context(model_inputs(self._model, ids, images))
            stack.enter_context(self._noise_and_autocast(np.array([[len(row)] for row in rows])))
            if self._hardware.device != "cpu":
                stack.enter_context(known_padding(precedes_tokens=False))
            output = self._model(input_ids=input_ids, **inputs, **of_images, use_cache=False)
        logits = None
        if with_logits:  # Indexing with a mask on the device would wait for it.
            trained = np.nonzero(arrays["labels"][:, 1:] != IGNORED)
            logits = output.logits[tuple(self._tensor(index.copy()) for index in trained)]
        return logits, output, inputs["attention_mask"]

    def _needed_lengths(self, rows: Sequence[Example]) -> list[int]:
        """Returns how many tokens of each row to run: usually those before its last label."""
        lengths = [len(row) for row in rows]
        if self.rescales_positions(rows):  # RoPE's scale then depends on the whole length.
            return lengths
        needed = [int((row.labels != IGNORED).nonzero()[0][-1]) for row in rows]
        if len(rows) > 1 and {length + 1 for length in needed} == set(lengths) == {lengths[0]}:
            return lengths  # These are whole blocks of text, and kernels prefer 128 tokens to 127.
        return needed

    def _packed_states(self, rows: Sequence[Example]) -> Tensor:
        lengths = self._needed_lengths(rows)
        row_ids = [row.own_ids[:length] for row, length in zip(rows, lengths, strict=True)]
        next_labels = [
            np.append(row.labels[1:], IGNORED)[:length]
            for row, length in zip(rows, lengths, strict=True)
        ]
        is_noisy = self._has_noise and self._model.training
        computed, places = self._share_prefixes(row_ids, is_noisy)
        spread = gather = None
        if not computed.all():
            spread = self._tensor(places)
            gather = self._tensor(computed.nonzero()[0])
        layout = packing.layout_of(lengths, self._hardware, self._device, spread, gather)
        positions = self._tensor(np.concatenate([np.arange(n) for n in lengths])[computed])
        wanted = self._tensor(places[np.concatenate(next_labels) != IGNORED])
        images = [row.images for row in rows]
        with model_inputs(self._model, np.concatenate(row_ids)[computed], images) as (ids, _):
            if not is_noisy:
                states = packing.fused_hidden_states(
                    self._model, self._hardware, ids, positions, layout, wanted
                )
                if states is not None:
                    return states
            row_lengths = np.repeat([len(row) for row in rows], lengths)[computed]
            with self._noise_and_autocast(row_lengths[None]):
                return packing.hidden_states(self._model, ids, positions, layout, wanted)

    def _share_prefixes(
        self, row_ids: list[np.ndarray], is_noisy: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Finds the prefixes that rows share, so that each is computed once, if that saves enough.

        Returns a mask of the tokens to compute, and each token's index in the packed sequence.
        Equal tokens give equal states only without dropout or NEFTune.
        """
        if not is_noisy:
            computed, places = batches.share_prefixes(row_ids)
            if computed.mean() <= 1 - _LEAST_SHARED:
                return computed, places
        tokens = sum(map(len, row_ids))
        return np.ones(tokens, bool), np.arange(tokens)

    @contextmanager
    def _noise_and_autocast(self, row_lengths: np.ndarray) -> Iterator[None]:
        """Applies autocast, and in training NEFTune, scaled by the length of each token's row."""

        def add_noise(module: torch.nn.Module, inputs: object, embedded: Tensor) -> Tensor:
            size = self._neftune_alpha / np.sqrt(row_lengths * embedded.shape[-1], dtype=np.float32)
            noise = torch.empty_like(embedded).uniform_(-1, 1) * self._tensor(size)[..., None]
            return embedded + noise.to(embedded.dtype)

        with ExitStack() as stack, runtime.autocast(self._hardware):
            if self._neftune_alpha and self._model.training:
                embedding = self._model.get_input_embeddings()
                # The noise comes first, so that an image's features replace it.
                stack.enter_context(embedding.register_forward_hook(add_noise, prepend=True))
            yield

    def _tensor(self, array: np.ndarray) -> Tensor:
        return runtime.to_device(array, self._device)

    def _tensors(self, arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
        return {name: self._tensor(array) for name, array in arrays.items()}
