"""Pads packed rows to a few common lengths, so that attention needs only a few kernel calls.

A GPU without flash attention has no kernel for rows of different lengths, and launching one for
each row takes longer than the arithmetic of short rows. The padding follows a row's tokens, where
causal attention hides it from them.
"""

from dataclasses import dataclass

import numpy as np

# A bucket may hold this much padding: a share of its real tokens, and a fixed number on top.
_PADDING_SHARE = 0.25
_FREE_PADDING = 256


@dataclass
class Buckets:
    """Describes a second sequence that holds the same rows, padded and sorted by length."""

    lengths: list[int]
    """The padded length of each row, longest first."""
    sources: np.ndarray
    """For each token of the padded sequence, the index of the original token that fills it."""
    places: np.ndarray
    """For each original token, its index in the padded sequence."""


def _padded_lengths(longest_first: list[int]) -> list[int]:
    """Gives each row the length of the one before it, until that makes too much padding."""
    padded: list[int] = []
    width = tokens = padding = 0
    for length in longest_first:
        tokens += length
        padding += width - length
        if not padded or padding > _PADDING_SHARE * tokens + _FREE_PADDING:
            width, tokens, padding = length, length, 0
        padded.append(width)
    return padded


def bucket_rows(lengths: list[int]) -> Buckets:
    """Returns the buckets for rows of these lengths, which lie end to end in one sequence."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    padded = _padded_lengths([lengths[row] for row in order])
    starts = np.cumsum([0, *lengths])
    sources = np.zeros(sum(padded), np.int64)  # Any token can serve as padding.
    places = np.empty(sum(lengths), np.int64)
    padded_start = 0
    for row, width in zip(order, padded, strict=True):
        tokens = np.arange(starts[row], starts[row + 1])
        places[tokens] = padded_start + np.arange(lengths[row])
        sources[places[tokens]] = tokens
        padded_start += width
    return Buckets(padded, sources, places)
