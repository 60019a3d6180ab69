"""Defines the settings that steer decoding, whether a model runs here or behind an endpoint."""

from dataclasses import dataclass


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
    top_logprobs: int | None = None
    """With a number, each token's log-probability is kept, with that many alternatives."""
