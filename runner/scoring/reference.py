"""The cache of a reference model's log-probabilities, which DPO compares the policy with.

Training and `eval` both compute them before the policy is needed, so two models are never in
memory.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from runner.data.store import Group, StoredRows
from runner.engine.engine import Engine
from runner.generation.row_progress import RowProgress
from runner.runs.cache import Cache
from runner.runs.identity import library_versions

Sums = dict[int, list[float]]
"""For each preference pair, by its index, the summed log-probability of each of its answers."""

REFERENCE_FOLDER = "reference"
"""Where a run keeps its starting weights, if the model that it started from is not its base."""

# Each finished block is cached, so an interrupted run loses at most one.
_GROUPS_IN_A_BLOCK = 256
# The size of a micro-batch changes the last digits, so all runs that share the cache use these.
_MICRO_BATCH_TOKENS = {"cpu": 1024, "mps": 1024, "cuda": 4096}


def sums_of(engine: Engine, groups: Iterable[Group]) -> list[list[float]]:
    return [[float(row.sum()) for row in rows] for _, rows in engine.log_probs(groups)]


def with_references(group: Group, references: Iterable[object]) -> Group:
    """Returns the group with `references`, the reference model's log-probabilities, on its rows."""
    pairs = zip(group.rows, references, strict=True)
    rows = tuple(replace(row, reference=np.asarray(reference)) for row, reference in pairs)
    return replace(group, rows=rows)


@dataclass(frozen=True)
class ReferenceModel:
    """Gives DPO the reference model's summed log-probability of each answer.

    The sums are read from a cache, or computed with the weights that the engine holds now.
    """

    engine: Engine
    stamp: object
    """A cache key that identifies the weights that the engine holds."""
    cache: Cache
    without_adapter: bool = False
    """Whether to switch the adapter off, so that runs with different adapters share the cache."""

    def sums(self, rows: StoredRows, indices: Sequence[int] | None = None) -> Sums:
        """Returns each answer's summed log-probability under the reference model, pair by pair.

        `indices` selects the preference pairs of `rows`; by default all are scored.
        """
        device = self.engine.hardware.device
        engine = self.engine.with_micro_batches_of(_MICRO_BATCH_TOKENS[device])
        if indices is None:
            indices = range(len(rows))
        starts = range(0, len(indices), _GROUPS_IN_A_BLOCK)
        blocks = [list(indices[start : start + _GROUPS_IN_A_BLOCK]) for start in starts]
        model_key = [self.stamp, device, engine.padded, engine.group.size, library_versions()]
        keys = [[model_key, rows.key, block] for block in blocks]
        cached = engine.group.broadcast([self.cache.has("reference", key) for key in keys])
        missing = [block for block, is_cached in zip(blocks, cached, strict=True) if not is_cached]
        progress = RowProgress("Reference", "scoring", sum(map(len, missing)))
        sums: Sums = {}
        with engine.model.disable_adapter() if self.without_adapter else nullcontext():
            for block, key, is_cached in zip(blocks, keys, cached, strict=True):
                compute = partial(sums_of, engine, rows.groups(block))
                sums |= zip(block, self._through_cache(key, is_cached, compute), strict=True)
                if not is_cached:
                    progress.advance(len(block))
        engine.release()
        return sums

    def _through_cache(
        self, key: object, is_cached: bool, compute: Callable[[], list[list[float]]]
    ) -> list[list[float]]:
        group = self.engine.group
        if group.size > 1 and not is_cached:
            # All ranks have to take part in computing, and only rank 0 touches the cache.
            result = compute()
            return group.run_on_leader(lambda: self.cache.value("reference", key, lambda: result))
        return group.run_on_leader(partial(self.cache.value, "reference", key, compute))
