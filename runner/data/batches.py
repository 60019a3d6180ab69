"""Chooses each step's rows, and divides them between ranks and into micro-batches."""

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
    """The order of the training rows. A step's rows depend only on the seed and the step."""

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
        self._epoch = -1
        self._order = np.zeros(0, int)

    def rows(self, step: int) -> list[int]:
        """Returns the indices of the training rows in the batch of optimizer step `step`.

        Steps are counted from 0. An epoch's last batch may be short.
        """
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._epoch_order(epoch)
        return self._order[position * self._batch_size :][: self._batch_size].tolist()

    def _epoch_order(self, epoch: int) -> np.ndarray:
        picked = []
        starts = accumulate(self._sizes, initial=0)
        for start, size, quota in zip(starts, self._sizes, self._quotas, strict=False):
            if size:
                # A source gives all its rows before it repeats one, across epochs too.
                cycle, skip = divmod(epoch * quota, size)
                cycles = range(cycle, cycle + math.ceil((skip + quota) / size))
                stream = np.concatenate([_shuffled(size, self._seed, start, c) for c in cycles])
                picked.append(start + stream[skip : skip + quota])
        rows = np.concatenate(picked)
        return rows[_shuffled(len(rows), self._seed, epoch)]


def _balance(groups: Sequence[T], parts: int) -> list[list[T]]:
    """Divides groups of examples into `parts` lists with similar numbers of tokens.

    Each group, longest first, is added to the list that has the fewest tokens so far.
    """
    bins: list[list[T]] = [[] for _ in range(parts)]
    loads = [0] * parts
    for group in sorted(groups, key=len, reverse=True):
        emptiest = loads.index(min(loads))
        bins[emptiest].append(group)
        loads[emptiest] += len(group)
    return bins


def share_of(groups: Sequence[T], rank: int, ranks: int) -> list[T]:
    """Returns the groups of examples that one rank computes, balancing tokens between the ranks."""
    return _balance(groups, ranks)[rank]


def packed_micro_batches(groups: Sequence[T], tokens_per_pass: int) -> list[list[T]]:
    """Packs groups of examples into the fewest micro-batches of at most `tokens_per_pass` tokens.

    The micro-batches are evenly sized, as small ones are slow. A longer group gets one to itself.
    """
    parts = math.ceil(sum(min(len(group), tokens_per_pass) for group in groups) / tokens_per_pass)
    while True:
        micro_batches = _balance(groups, parts)
        if all(len(part) == 1 or sum(map(len, part)) <= tokens_per_pass for part in micro_batches):
            return micro_batches
        parts += 1


def padded_micro_batches(groups: Sequence[Group], tokens_per_pass: int) -> list[list[Group]]:
    """Batches examples of similar length, up to `tokens_per_pass` tokens including the padding."""
    micro_batches: list[list[Group]] = []
    for group in sorted(groups, key=lambda each: max(map(len, each.rows)), reverse=True):
        members = [*micro_batches[-1], group] if micro_batches else [group]
        lengths = [len(row) for member in members for row in member.rows]
        if not micro_batches or len(lengths) * max(lengths) > tokens_per_pass:
            micro_batches.append([])
        micro_batches[-1].append(group)
    return micro_batches


def _common_length(row: np.ndarray, other: np.ndarray) -> int:
    return int(np.append(row[: len(other)] == other[: len(row)], False).argmin())


def share_prefixes(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Finds the prefixes that packed rows have in common, so that each is computed only once.

    The two results have an entry for every token of every row: whether the token is computed, and
    its index among the computed tokens.
    """
    computed = []
    places: list[np.ndarray] = []
    used = 0
    # In sorted order, the row with the longest common prefix is one of a row's two neighbours.
    sorted_rows: list[tuple[bytes, int]] = []
    for number, row in enumerate(rows):
        key = row.astype(int).tobytes(), number
        at = bisect(sorted_rows, key)
        neighbours = sorted_rows[max(at - 1, 0) : at + 1]
        matches = [(_common_length(row, rows[index]), index) for _, index in neighbours]
        shared, other = max(matches, default=(0, 0))
        sorted_rows.insert(at, key)
        new_places = np.arange(used, used + len(row) - shared)
        used += len(new_places)
        places.append(
            np.concatenate([places[other][:shared], new_places]) if shared else new_places
        )
        computed.append(np.arange(len(row)) >= shared)
    return np.concatenate(computed), np.concatenate(places)


def pad(rows: Sequence[Example]) -> dict[str, np.ndarray]:
    """Returns the examples as a batch padded on the right, as plain transformers takes it."""
    lengths = np.array([[len(row)] for row in rows])
    mask = np.arange(lengths.max()) < lengths
    ids = np.zeros(mask.shape, int)
    ids[mask] = np.concatenate([row.own_ids for row in rows])
    labels = np.full(mask.shape, IGNORED)
    labels[mask] = np.concatenate([row.labels for row in rows])
    return {"input_ids": ids, "attention_mask": mask.astype(int), "labels": labels}
