"""Which rows make up a step, and how a step is shared between devices and cut into passes."""

import math
from bisect import bisect
from collections.abc import Sequence, Sized
from itertools import accumulate
from typing import TypeVar

import numpy as np

from runner.config.schema import Recipe
from runner.data.store import IGNORED, Example, Group

T = TypeVar("T", bound=Sized)


def _shuffled(size: int, *seed: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes; its newer generators may.
    return np.random.RandomState(seed).permutation(size)


class Batches:
    """The rows of a step depend on the seed and the step alone."""

    def __init__(self, recipe: Recipe, source_sizes: list[int]) -> None:
        self._seed, self._batch_size = recipe.seed, recipe.train.batch_size
        self._sizes = self._quotas = source_sizes
        weights = [source.weight for source in recipe.data.train if source.weight]
        if weights:
            shares = (weight / sum(weights) for weight in weights)
            self._quotas = [max(1, round(share * sum(source_sizes))) for share in shares]
        self.steps_per_epoch = math.ceil(sum(self._quotas) / self._batch_size)
        by_epochs = math.ceil(round((recipe.train.epochs or 1) * self.steps_per_epoch, 6))
        self.steps = recipe.train.max_steps or max(1, by_epochs)
        self._epoch, self._order = -1, np.zeros(0, int)

    def rows(self, step: int) -> list[int]:
        """`step` counts from 0. An epoch's last step takes the rows that are left."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._epoch_order(epoch)
        return self._order[position * self._batch_size :][: self._batch_size].tolist()

    def _epoch_order(self, epoch: int) -> np.ndarray:
        drawn, starts = [], accumulate(self._sizes, initial=0)
        for start, size, quota in zip(starts, self._sizes, self._quotas, strict=False):
            if size:
                # A source gives all its rows before it repeats one, across epochs too.
                cycle, skip = divmod(epoch * quota, size)
                cycles = range(cycle, cycle + math.ceil((skip + quota) / size))
                stream = np.concatenate([_shuffled(size, self._seed, start, c) for c in cycles])
                drawn.append(start + stream[skip : skip + quota])
        rows = np.concatenate(drawn)
        return rows[_shuffled(len(rows), self._seed, epoch)]


def _balance(groups: Sequence[T], parts: int) -> list[list[T]]:
    """Longest first, each into the emptiest part."""
    bins: list[list[T]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for group in sorted(groups, key=len, reverse=True):
        emptiest = loads.index(min(loads))
        bins[emptiest].append(group)
        loads[emptiest] += len(group)
    return bins


def share_of(groups: Sequence[T], rank: int, ranks: int) -> list[T]:
    return _balance(groups, ranks)[rank]


def packed_passes(groups: Sequence[T], tokens_per_pass: int) -> list[list[T]]:
    """As few as fit, and of even size: a small pass uses the processor poorly."""
    parts = math.ceil(sum(min(len(group), tokens_per_pass) for group in groups) / tokens_per_pass)
    while True:
        passes = _balance(groups, parts)
        if all(len(part) == 1 or sum(map(len, part)) <= tokens_per_pass for part in passes):
            return passes
        parts += 1


def padded_passes(groups: Sequence[Group], tokens_per_pass: int) -> list[list[Group]]:
    """Rows of like length together; padding counts against the limit."""
    passes: list[list[Group]] = []
    for group in sorted(groups, key=lambda each: max(map(len, each.rows)), reverse=True):
        lengths = [
            len(row) for each in [*(passes[-1] if passes else []), group] for row in each.rows
        ]
        if not passes or len(lengths) * max(lengths) > tokens_per_pass:
            passes.append([])
        passes[-1].append(group)
    return passes


def _common_length(row: np.ndarray, other: np.ndarray) -> int:
    return int(np.append(row[: len(other)] == other[: len(row)], False).argmin())


def share_prefixes(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For rows side by side: which tokens are computed, and where among those each token lies.

    What any two rows start with is computed once.
    """
    computed, places, used = [], list[np.ndarray](), 0
    in_order: list[tuple[bytes, int]] = []  # A row's longest match is one of its two neighbours.
    for number, row in enumerate(rows):
        at = bisect(in_order, key := (row.astype(int).tobytes(), number))
        matches = ((_common_length(row, rows[n]), n) for _, n in in_order[max(at - 1, 0) : at + 1])
        length, other = max(matches, default=(0, 0))
        in_order.insert(at, key)
        own = np.arange(used, used := used + len(row) - length)
        places.append(np.concatenate([places[other][:length], own]) if length else own)
        computed.append(np.arange(len(row)) >= length)
    return np.concatenate(computed), np.concatenate(places)


def pad(rows: Sequence[Example]) -> dict[str, np.ndarray]:
    """The inputs of a stock forward pass."""
    lengths = np.array([[len(row)] for row in rows])
    mask = np.arange(lengths.max()) < lengths
    ids, labels = np.zeros(mask.shape, int), np.full(mask.shape, IGNORED)
    ids[mask] = np.concatenate([row.input_ids for row in rows])
    labels[mask] = np.concatenate([row.labels for row in rows])
    return {"input_ids": ids, "attention_mask": mask.astype(int), "labels": labels}
