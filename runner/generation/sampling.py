"""An answer while it is written, and how its next token is chosen from the logits."""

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
    max_new_tokens: int = 256
    temperature: float | None = None
    """0 is greedy. By default, chat models are greedy and text models sample."""
    top_p: float = 1.0
    top_k: int = 50
    repetition_penalty: float = 1.0
    seed: int = 0


@dataclass(eq=False)
class Draft:
    prompt: list[int]
    limit: int
    """The most tokens that it may write."""
    random: np.random.Generator
    """Its own, so that the other rows of its batch cannot change what it draws."""
    choices: list[list[int]] = field(default_factory=list)
    """If there are any, it writes one of them. Those that it has departed from are dropped."""
    on_token: Callable[[list[int]], None] | None = None
    written: list[int] = field(default_factory=list)
    done: bool = False

    def __post_init__(self) -> None:
        self.add([], ())

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.written

    def add(self, tokens: list[int], stops: Sequence[int]) -> None:
        self.written += tokens
        if self.choices:
            at = len(self.written)
            self.choices = [each for each in self.choices if each[:at] == self.written]
            # What all the remaining choices go on with needs no drawing.
            self.written = list(cast(list[int], os.path.commonprefix(self.choices)))
            self.done = len(self.choices) == 1 or self.written in self.choices
        elif tokens:
            self.done = tokens[-1] in stops or len(self.written) >= self.limit
        if self.on_token:
            self.on_token(self.written)


def draw(drafts: list[Draft], logits: Tensor, sampling: Sampling, stops: Sequence[int]) -> None:
    """Adds a token to each draft."""
    for draft, row in zip(drafts, logits, strict=True):
        if sampling.repetition_penalty != 1:
            seen = torch.tensor([draft.tokens], device=row.device)
            row[:] = RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(seen, row[None])[
                0
            ]
        if draft.choices:
            allowed = [*{each[len(draft.written)] for each in draft.choices}]
            kept = row[allowed].nan_to_num(0)
            row.fill_(-torch.inf)[allowed] = kept
    if sampling.temperature:
        logits = logits / sampling.temperature
        if sampling.top_k:
            logits = TopKLogitsWarper(sampling.top_k)(None, logits)
        if sampling.top_p < 1:
            logits = TopPLogitsWarper(sampling.top_p)(None, logits)
        totals = logits.softmax(-1).cumsum(-1)
        shares = totals.new_tensor([[1 - draft.random.random()] for draft in drafts])
        # The first token that reaches the share, and has any chance at all.
        reached = totals >= shares * totals[:, -1:] * (1 - 1e-6)
        tokens = (reached & (logits > -torch.inf)).byte().argmax(-1)
    else:
        tokens = logits.argmax(-1)
    for draft, token in zip(drafts, tokens.tolist(), strict=True):
        draft.add([token], stops)
