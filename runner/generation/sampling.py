"""Holds the state of each sequence being generated, and samples its next token from the logits."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Sampling:
    """The decoding settings for generation, named as in transformers' `GenerationConfig`."""

    max_new_tokens: int = 256
    temperature: float | None = None
    """The temperature, where 0 is greedy. With None, chat models are greedy and others sample."""
    top_p: float = 1.0
    top_k: int = 50
    repetition_penalty: float = 1.0
    seed: int = 0


@dataclass(eq=False)
class SequenceState:
    """One sequence during generation: its prompt, the tokens generated so far, and its limits."""

    prompt: list[int]
    limit: int
    """The maximum number of tokens to generate after the prompt."""
    random: np.random.Generator
    """This sequence's own random generator, so that its samples do not depend on its batch."""
    choices: list[list[int]] = field(default_factory=list)
    """The token ids of each answer that is still allowed. If empty, generation is unconstrained."""
    on_token: Callable[[list[int]], None] | None = None
    """A callback for streaming, which gets all generated tokens whenever more are added."""
    written: list[int] = field(default_factory=list)
    """The token ids generated so far, without the prompt."""
    done: bool = False
    """Whether generation has ended: at a stop token, at the limit, or with a complete choice."""
    confidence: float = 1.0
    """The probability of `written`, if each step's softmax covers only the tokens of `choices`."""

    def __post_init__(self) -> None:
        self.add([], ())  # This fills in the tokens with which all choices start.

    @property
    def tokens(self) -> list[int]:
        """The prompt's token ids followed by the generated ones."""
        return self.prompt + self.written

    def add(self, tokens: list[int], stops: Sequence[int]) -> None:
        """Appends generated tokens, and marks the sequence as done if it ends with them.

        If the answer must be one of `choices`, those that no longer match are dropped, and the
        prefix that the remaining ones share is filled in, as it needs no sampling.
        """
        self.written += tokens
        if self.choices:
            length = len(self.written)
            self.choices = [choice for choice in self.choices if choice[:length] == self.written]
            self.written = list(cast(list[int], os.path.commonprefix(self.choices)))
            self.done = len(self.choices) == 1 or self.written in self.choices
        elif tokens:
            self.done = tokens[-1] in stops or len(self.written) >= self.limit
        if self.on_token:
            self.on_token(self.written)


Mask = Callable[[list[SequenceState], Tensor], None]
"""A function that sets the logits of the tokens that may not come next to minus infinity."""


def sample_next_tokens(
    sequences: list[SequenceState],
    logits: Tensor,
    sampling: Sampling,
    stops: Sequence[int],
    mask: Mask | None = None,
) -> None:
    """Picks the next token of each sequence from its row of `logits`, and appends it.

    `logits` may be modified in place. `stops` holds the ids of the stop tokens.
    """
    shares = list(map(_shares_of_choices, sequences, logits))
    for sequence, row, allowed in zip(sequences, logits, map(list, shares), strict=True):
        if sampling.repetition_penalty != 1:
            penalize = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
            seen = torch.tensor([sequence.tokens], device=row.device)
            row[:] = penalize(seen, row[None])[0]
        if allowed:
            allowed_logits = row[allowed].nan_to_num(0)
            row.fill_(-torch.inf)
            row[allowed] = allowed_logits
    if mask:
        mask(sequences, logits)
    if sampling.temperature:
        tokens = _sample(sequences, logits / sampling.temperature, sampling)
    else:
        tokens = logits.argmax(-1)
    for sequence, token, share_of in zip(sequences, tokens.tolist(), shares, strict=True):
        sequence.confidence *= share_of.get(token, 1)
        sequence.add([token], stops)


def _shares_of_choices(sequence: SequenceState, logits: Tensor) -> dict[int, float]:
    """Returns the model's probability of each token that continues a choice, among those tokens."""
    if not sequence.choices:
        return {}
    allowed = list({choice[len(sequence.written)] for choice in sequence.choices})
    shares = logits[allowed].float().nan_to_num(0).softmax(-1)
    return dict(zip(allowed, shares.tolist(), strict=True))


def _sample(sequences: list[SequenceState], logits: Tensor, sampling: Sampling) -> Tensor:
    """Samples one token id per row after top-k and top-p, with each sequence's random generator."""
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    cumulative = logits.softmax(-1).cumsum(-1)
    quantiles = cumulative.new_tensor([[1 - sequence.random.random()] for sequence in sequences])
    # Take the first token whose cumulative probability reaches the quantile and that is not masked.
    reached = cumulative >= quantiles * cumulative[:, -1:] * (1 - 1e-6)
    return (reached & (logits > -torch.inf)).byte().argmax(-1)
