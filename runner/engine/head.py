"""Applies the output layer a chunk of tokens at a time, so that all logits never exist at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from runner.config.schema import Hardware
from runner.model import runtime, traits
from runner.model.compilation import for_any_length
from runner.model.memory import LOGITS_PER_CHUNK
from runner.model.traits import CausalLM, LogitScaling


@dataclass
class TokenStatistics:
    """Sums over trained tokens, from which TRL's `mean_token_accuracy` and `entropy` follow."""

    correct: Tensor | float = 0.0
    """The number of tokens that were the model's most likely choice."""
    entropy: Tensor | float = 0.0
    """The summed entropy of the model's predictions, in nats."""

    def add(self, correct: Tensor, entropy: Tensor) -> None:
        self.correct += correct.sum()
        self.entropy += entropy.sum()


def _chunk_loss(
    output: Tensor, targets: Tensor, scaling: LogitScaling, temperature: float, measure: bool
) -> tuple[Tensor, ...]:
    """Returns the targets' log-probabilities, given the head's output for a chunk of tokens.

    With `measure`, it also returns whether each target is the likeliest token, and each entropy.
    """
    logits = scaling.apply(output.float())
    if temperature != 1:
        logits = logits / temperature
    # A softmax in slices of the vocabulary is no faster, and would differ from transformers'.
    log_probs = logits.log_softmax(-1)
    of_targets = -nll_loss(log_probs, targets, reduction="none")
    if not measure:
        return (of_targets,)
    log_probs = log_probs.detach()
    # A token that the model rules out gives 0 times infinity, which counts as 0.
    return of_targets, logits.argmax(-1) == targets, -log_probs.exp().mul_(log_probs).nansum(-1)


class ChunkedHead:
    """Turns last hidden states into target tokens' log-probabilities, a chunk at a time.

    A padded micro-batch has been through the model's head already, so for it the input is logits
    instead.
    """

    def __init__(self, model: CausalLM, hardware: Hardware, states_are_logits: bool) -> None:
        self._model = model
        self._hardware = hardware
        self._states_are_logits = states_are_logits
        vocabulary_size = model.config.get_text_config().vocab_size
        self.tokens_per_chunk = max(1, LOGITS_PER_CHUNK[hardware.device] // vocabulary_size)
        self._scaling = LogitScaling() if states_are_logits else traits.logit_scaling(model.config)
        self._chunk_loss: Callable[..., tuple[Tensor, ...]] = _chunk_loss

    @cached_property
    def _compiled_chunk_loss(self) -> Callable[..., tuple[Tensor, ...]]:
        return for_any_length(_chunk_loss)

    @contextmanager
    def compiled(self) -> Iterator[None]:
        """Compiles all that follows the head's matrix product, inside the block."""
        self._chunk_loss = self._compiled_chunk_loss
        try:
            yield
        finally:
            self._chunk_loss = _chunk_loss

    def is_frozen(self, states: Tensor) -> bool:
        """Returns whether the head has no trained weights. `states` gives its input's shape."""
        return not self._output(states[:0].detach()).requires_grad

    def log_probs(
        self,
        states: Tensor,
        targets: Tensor,
        temperature: float = 1,
        backward: Callable[[Tensor, slice], None] | None = None,
        statistics: TokenStatistics | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns each target's log-probability, and the gradient of each chunk of `states`.

        `backward` is called with a chunk's log-probabilities and its range of tokens, and has to
        backpropagate from them. Without it, no gradients are computed.
        """
        chunks = states.detach().split(self.tokens_per_chunk)
        results = []
        for number, chunk in enumerate(chunks):
            start = number * self.tokens_per_chunk
            tokens = slice(start, start + len(chunk))
            with torch.set_grad_enabled(backward is not None):
                chunk.requires_grad_(backward is not None)
                log_probs = self._of_chunk(chunk, targets[tokens], temperature, statistics)
            if backward:
                backward(log_probs, tokens)
            results.append(log_probs.detach())
        return torch.cat(results), [chunk.grad for chunk in chunks]

    def _of_chunk(
        self,
        states: Tensor,
        targets: Tensor,
        temperature: float,
        statistics: TokenStatistics | None,
    ) -> Tensor:
        log_probs, *figures = self._chunk_loss(
            self._output(states), targets, self._scaling, temperature, bool(statistics)
        )
        if statistics:
            statistics.add(*figures)
        return log_probs

    def _output(self, states: Tensor) -> Tensor:
        if self._states_are_logits:
            return states
        with runtime.autocast(self._hardware):
            return self._model.get_output_embeddings()(states)
