"""One forward and backward pass over some rows: side by side, or padded as the model ships."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting

from runner.config.schema import Hardware
from runner.data import batches
from runner.data.store import IGNORED, Example
from runner.model import unsloth_backend
from runner.model.memory import LOGITS_PER_CHUNK
from runner.model.runtime import autocast
from runner.model.traits import has_expert_loss, without_adapter_wrapper
from runner.training import attention

Backward = Callable[[Any], None] | None
_SHORTEST_SHARED_PREFIX = 8


class Passes(ABC):
    def __init__(self, model: Any, hardware: Hardware, neftune_alpha: float = 0) -> None:
        self.model, self.hardware, self._neftune_alpha = model, hardware, neftune_alpha
        self._inner = without_adapter_wrapper(model)
        self._device = model.device

    @abstractmethod
    def cut(self, rows: Sequence[Example], tokens_per_pass: int) -> list[list[Example]]: ...

    @abstractmethod
    def loss_sum(self, rows: Sequence[Example], backward: Backward = None) -> Any:
        """Summed over trained tokens. `backward` is called on parts that add up to it."""

    def _tensor(self, array: np.ndarray) -> Any:
        return torch.from_numpy(array).to(self._device)

    @contextmanager
    def _forward_context(self, row_lengths: np.ndarray) -> Iterator[None]:
        """`row_lengths` holds, for each token, the length of its own row, which scales NEFTune."""

        def add_noise(module: Any, inputs: Any, embedded: Any) -> Any:
            size = self._neftune_alpha / np.sqrt(row_lengths * embedded.shape[-1], dtype=np.float32)
            noise = torch.empty_like(embedded).uniform_(-1, 1) * self._tensor(size)[..., None]
            return embedded + noise.to(embedded.dtype)

        noisy = self._neftune_alpha and self.model.training
        hook = noisy and self._inner.get_input_embeddings().register_forward_hook(add_noise)
        try:
            with autocast(self.hardware):
                yield
        finally:
            if hook:
                hook.remove()


class PaddedPasses(Passes):
    def cut(self, rows: Sequence[Example], tokens_per_pass: int) -> list[list[Example]]:
        # The loss that balances experts is no sum over tokens, so a cut would change it.
        if has_expert_loss(self.model) and self.model.training:
            return [list(rows)] if rows else []
        return batches.padded_passes(rows, tokens_per_pass)

    def loss_sum(self, rows: Sequence[Example], backward: Backward = None) -> Any:
        lengths = np.array([[len(row)] for row in rows])
        mask = np.arange(lengths.max()) < lengths
        ids, labels = np.zeros(mask.shape, int), np.full(mask.shape, IGNORED)
        ids[mask] = np.concatenate([row.input_ids for row in rows])
        labels[mask] = np.concatenate([row.labels for row in rows])
        inputs = {"input_ids": ids, "attention_mask": mask.astype(int), "labels": labels}
        options = {"use_cache": False}
        if has_expert_loss(self.model) and not self.model.training:
            options["output_router_logits"] = False
        with self._forward_context(lengths):
            mean = self.model(**{k: self._tensor(v) for k, v in inputs.items()}, **options).loss
        total = mean * sum(len(row.targets) for row in rows)
        if backward:
            backward(total)
        return total.detach()


class PackedPasses(Passes):
    def __init__(self, model: Any, hardware: Hardware, neftune_alpha: float = 0) -> None:
        super().__init__(model, hardware, neftune_alpha)
        self._head = self._inner.get_output_embeddings()
        vocabulary_size = self._inner.config.get_text_config().vocab_size
        self._chunk = max(1, LOGITS_PER_CHUNK[hardware.device] // vocabulary_size)
        rates = [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]
        settings = self._inner.config.get_text_config().to_dict()
        rates += [rate for name, rate in settings.items() if "dropout" in name]
        self._has_noise = bool(neftune_alpha or any(rates))

    def cut(self, rows: Sequence[Example], tokens_per_pass: int) -> list[list[Example]]:
        return batches.packed_passes(rows, tokens_per_pass)

    def _shared_prefix(self, rows: list[np.ndarray]) -> int:
        """Tokens that all rows start with are computed once, unless each needs its own noise."""
        if len(rows) == 1 or (self._has_noise and self.model.training):
            return 0
        shortest = min(map(len, rows))
        same = (np.stack([row[:shortest] for row in rows]) == rows[0][:shortest]).all(0)
        length = shortest if same.all() else int(same.argmin())
        return length if length >= _SHORTEST_SHARED_PREFIX else 0

    def hidden_states(
        self, rows: list[np.ndarray], whole_lengths: list[int] | None = None
    ) -> tuple[Any, np.ndarray, attention.Layout]:
        """The sequence's last hidden states, and where each token of each row lies in them."""
        lengths, prefix = [len(row) for row in rows], self._shared_prefix(rows)
        positions = np.concatenate([np.arange(length) for length in lengths])
        computed = (positions >= prefix) | (np.arange(len(positions)) < prefix)
        places = np.where(positions < prefix, positions, computed.cumsum() - 1)
        layout = attention.Layout(lengths, on_cpu=self.hardware.device == "cpu")
        if attention.has_flash_kernel(self.hardware):
            layout.edges = self._tensor(np.cumsum([0, *lengths], dtype=np.int32))
        if prefix:
            layout.spread, layout.gather = self._tensor(places), self._tensor(computed.nonzero()[0])
        with self._forward_context(np.repeat(whole_lengths or lengths, lengths)[computed][None]):
            output = self._inner.base_model(
                input_ids=self._tensor(np.concatenate(rows)[computed][None]),
                position_ids=self._tensor(positions[computed][None]),
                use_cache=False,
                row_layout=layout,
            )
        return output.last_hidden_state.squeeze(0), places, layout

    def logits(self, hidden: Any) -> Any:
        with autocast(self.hardware):
            return self._head(hidden).float()

    def loss_sum(self, rows: Sequence[Example], backward: Backward = None) -> Any:
        # A row ends with the token that predicts its last label; nothing later matters.
        ends = [int((row.labels != IGNORED).nonzero()[0][-1]) for row in rows]
        if len(rows) > 1 and {end + 1 for end in ends} == {len(row) for row in rows} == {
            len(rows[0])
        }:
            ends = [end + 1 for end in ends]  # Whole blocks: kernels prefer 128 to 127.
        inputs = [row.input_ids[:end] for row, end in zip(rows, ends, strict=True)]
        shifted = (np.append(row.labels[1:], IGNORED) for row in rows)
        labels = np.concatenate([each[:end] for each, end in zip(shifted, ends, strict=True)])
        hidden, places, _ = self.hidden_states(inputs, [len(row) for row in rows])
        hidden = hidden.index_select(0, self._tensor(places[labels != IGNORED]))
        targets = self._tensor(labels[labels != IGNORED])
        # Each chunk of logits is taken, differentiated and freed before the next.
        chunks = [
            part.requires_grad_(bool(backward)) for part in hidden.detach().split(self._chunk)
        ]
        total = torch.zeros((), device=self._device)
        for chunk, wanted in zip(chunks, targets.split(self._chunk), strict=True):
            loss = torch.nn.functional.cross_entropy(self.logits(chunk), wanted, reduction="sum")
            if backward:
                backward(loss)
            total += loss.detach()
        if backward and hidden.requires_grad:
            hidden.backward(torch.cat([chunk.grad for chunk in chunks]))
        return total


def tune_for_passes(model: Any, hardware: Hardware, padded: bool) -> ExitStack:
    """Changes the model for our passes. Closing the stack gives the stock model back."""
    stack = ExitStack()
    if not padded:
        inner = without_adapter_wrapper(model)
        stack.callback(inner.set_attn_implementation, inner.config._attn_implementation)
        inner.set_attn_implementation(attention.NAME)
    elif hardware.device != "cpu" and not attention.has_flash_kernel(hardware):
        stack.enter_context(attention.ungrouped_stock_attention())
    # PEFT would copy each adapter's input to float32, only for autocast to copy it back.
    # Its helper fails on the layer that trains new tokens, so it gets the others one by one.
    for layer in model.modules() if hardware.precision != "fp32" else []:
        if hasattr(layer, "cast_input_dtype_enabled"):
            stack.enter_context(disable_input_dtype_casting(layer))
    if hardware.backend == "unsloth":
        unsloth_backend.back_to_training(model, hardware)
    return stack
