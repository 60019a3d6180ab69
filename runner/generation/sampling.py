"""Holds the state of each sequence being generated, and samples its next token from the logits."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from runner.data.images.tokens import ImageTokens, images_in, with_placeholders
from runner.generation.decoding_settings import Sampling
from runner.model.runtime import to_device

IMPOSSIBLE = -9999.0
"""The log-probability that stands for minus infinity, as in OpenAI's API."""


@dataclass(eq=False)
class SequenceState:
    """One sequence during generation: its prompt, the tokens generated so far, and its limits."""

    prompt: list[int]
    """The prompt's token ids, in which an image has ids of its own."""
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
    logprobs: dict[int, tuple[float, list[tuple[int, float]]]] = field(default_factory=dict)
    """By its index in `written`, each sampled token's log-probability and the likeliest tokens'.

    It is filled only if `Sampling.top_logprobs` is set.
    """

    def __post_init__(self) -> None:
        self.add([], ())  # This fills in the tokens with which all choices start.

    @cached_property
    def images(self) -> list[ImageTokens]:
        return images_in(self.prompt)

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

    `logits` may be modified in place. `stops` holds the ids of the stop tokens. Each stage works on
    the whole batch, and without log-probabilities the device is read only once, at the end.
    """
    choices = None
    if any(sequence.choices for sequence in sequences):
        choices = _NextTokensOfChoices(sequences, logits)
        choices.restrict(logits)
    if mask:
        mask(sequences, logits)
    logprobs = None if sampling.top_logprobs is None else logits.float().log_softmax(-1)
    if sampling.repetition_penalty != 1:
        seen = _as_matrix([with_placeholders(each.tokens) for each in sequences], logits.device)
        logits = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, logits)
    if sampling.temperature:
        tokens = _sample(sequences, logits / sampling.temperature, sampling)
    else:
        tokens = logits.argmax(-1)
    if logprobs is not None:
        _keep_logprobs(sequences, logprobs, tokens, sampling.top_logprobs or 0)
    picked = choices.with_shares(tokens) if choices else [(token, 1.0) for token in tokens.tolist()]
    for sequence, (token, share) in zip(sequences, picked, strict=True):
        sequence.confidence *= share
        sequence.add([token], stops)


def _keep_logprobs(
    sequences: list[SequenceState], logprobs: Tensor, tokens: Tensor, alternatives: int
) -> None:
    """Records each picked token's log-probability, and those of the likeliest allowed tokens."""
    logprobs = logprobs.nan_to_num(IMPOSSIBLE).clamp(min=IMPOSSIBLE)
    of_picked = logprobs.gather(1, tokens[:, None])[:, 0].tolist()
    top_values, top_tokens = (each.tolist() for each in logprobs.topk(alternatives))
    for row, sequence in enumerate(sequences):
        top = zip(top_tokens[row], top_values[row], strict=True)
        allowed = [(token, value) for token, value in top if value > IMPOSSIBLE]
        sequence.logprobs[len(sequence.written)] = of_picked[row], allowed


def _as_matrix(rows: list[list[int]], device: torch.device) -> Tensor:
    """Returns lists of token ids as one tensor. A shorter list is filled up with its first id."""
    matrix = np.empty((len(rows), max(map(len, rows))), np.int64)
    for filled, row in zip(matrix, rows, strict=True):
        filled[: len(row)] = row
        filled[len(row) :] = row[0]
    return to_device(matrix, device)


class _NextTokensOfChoices:
    """The tokens that continue a choice, for those sequences of a batch that have choices."""

    def __init__(self, sequences: list[SequenceState], logits: Tensor) -> None:
        allowed = {
            row: list({choice[len(sequence.written)] for choice in sequence.choices})
            for row, sequence in enumerate(sequences)
            if sequence.choices
        }
        device = logits.device
        self._rows = to_device(np.array(list(allowed)), device)
        self._tokens = _as_matrix(list(allowed.values()), device)
        counts = np.array([[len(tokens)] for tokens in allowed.values()])
        is_filler = to_device(np.arange(counts.max()) >= counts, device)
        self._shares = self._of(logits).float().masked_fill(is_filler, -torch.inf).softmax(-1)
        """The model's probability of each allowed token among them, before any penalty."""

    def _of(self, logits: Tensor) -> Tensor:
        return logits[self._rows[:, None], self._tokens].nan_to_num(0)

    def restrict(self, logits: Tensor) -> None:
        """Sets the logits of all other tokens to minus infinity, in place."""
        kept = self._of(logits)
        logits.index_fill_(0, self._rows, -torch.inf)
        logits[self._rows[:, None], self._tokens] = kept

    def with_shares(self, tokens: Tensor) -> list[tuple[int, float]]:
        """Returns each sequence's picked token with its probability, or with 1 without choices."""
        shares = self._shares.new_ones(len(tokens))
        shares[self._rows] = (self._shares * (self._tokens == tokens[self._rows, None])).sum(-1)
        # One transfer brings both, as float32 holds every token id below 16 million exactly.
        pairs = torch.stack([tokens.float(), shares], 1).tolist()
        return [(int(token), share) for token, share in pairs]


def _sample(sequences: list[SequenceState], logits: Tensor, sampling: Sampling) -> Tensor:
    """Samples one token id per row after top-k and top-p, with each sequence's random generator."""
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    cumulative = logits.softmax(-1).cumsum(-1)
    levels = np.array([[1 - sequence.random.random()] for sequence in sequences], np.float32)
    quantiles = to_device(levels, logits.device)
    # Take the first token whose cumulative probability reaches the quantile and that is not masked.
    reached = cumulative >= quantiles * cumulative[:, -1:] * (1 - 1e-6)
    return (reached & (logits > -torch.inf)).byte().argmax(-1)
