"""The model that DPO and GRPO keep near to: the run's own, as it is before its first step."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from safetensors.torch import load_file

from runner.config.schema import Hardware, Recipe
from runner.data.store import Group, StoredRows
from runner.engine.core import Step
from runner.engine.weights import Weights, save_weights, set_weights
from runner.errors import UserError
from runner.generation.answer_cache import AnswerCache
from runner.model.loader import LoadedModel, load_base, load_trained
from runner.model.plan import RunPlan, trainable
from runner.model.traits import CausalLM
from runner.runs import checksums, exports, storage
from runner.runs.cache import cache_of
from runner.runs.checkpoints import WEIGHTS
from runner.runs.folder import Run
from runner.runs.identity import library_versions

_FOLDER = "reference"
Sums = dict[int, list[float]]
"""For each pair, by its index: the summed log-probabilities of its sides."""
# A stopped run keeps each finished block.
_PAIRS_IN_A_BLOCK = 256
# The cut moves the last digits, so runs that share the sums must not cut in their own ways.
_TOKENS_PER_PASS = {"cpu": 1024, "mps": 1024, "cuda": 4096}
_DECIDE_THE_START = ("model.", "hardware.", "training_revision", "adapter.", "vocab.", "seed",
                     "data.", "train.init_from")  # fmt: skip


def sums_of(step: Step, pairs: Iterable[Group]) -> list[list[float]]:
    return [[float(side.sum()) for side in sides] for _, sides in step.log_probs(pairs)]


def with_references(group: Group, references: Iterable[object]) -> Group:
    both = zip(group.rows, references, strict=True)
    return replace(group, rows=tuple(replace(row, reference=np.asarray(x)) for row, x in both))


def _is_bare_base(recipe: Recipe) -> bool:
    """Whether switching the adapter off gives the starting model, whatever the adapter is."""
    return recipe.starts_as_base and recipe.adapter.kind != "none"


class PairReference:
    """DPO's. It is all taken before a checkpoint is restored, so no second model is needed."""

    def __init__(self, plan: RunPlan, model: CausalLM) -> None:
        recipe, hardware, padded = plan.recipe, plan.recipe.hardware, bool(plan.padded_because)
        self._step = Step(model, hardware, _TOKENS_PER_PASS[hardware.device], padded)
        self._recipe, self._cache = recipe, cache_of(recipe)
        start = plan.resolved.only("model.", "hardware.", "training_revision")
        self._key = [
            start if recipe.starts_as_base else plan.resolved.only(*_DECIDE_THE_START),
            [hardware.device, padded, self._step.group.size, recipe.adapter.kind == "none"],
            library_versions(),
        ]
        if self._step.group.leads and not recipe.starts_as_base:  # `eval` will need them.
            with storage.atomic_folder(plan.resolved.run.path / _FOLDER) as folder:
                save_weights(trainable(model), folder / WEIGHTS)
                checksums.seal(folder)

    def sums(self, rows: StoredRows, indices: Sequence[int] | None = None) -> Sums:
        indices = range(len(rows)) if indices is None else indices
        starts = range(0, len(indices), _PAIRS_IN_A_BLOCK)
        blocks = [list(indices[start : start + _PAIRS_IN_A_BLOCK]) for start in starts]
        keys = [[self._key, rows.key, block] for block in blocks]
        kept = self._step.group.share([self._cache.has("reference", key) for key in keys])
        missing = sum(
            len(block) for block, is_kept in zip(blocks, kept, strict=True) if not is_kept
        )
        progress, found = AnswerCache("Reference", missing, task="scoring"), Sums()
        with self._step.model.disable_adapter() if _is_bare_base(self._recipe) else nullcontext():
            for block, key, is_kept in zip(blocks, keys, kept, strict=True):
                compute = partial(sums_of, self._step, rows.groups(block))
                found |= zip(block, self._cached(key, is_kept, compute), strict=True)
                progress.add({index: [] for index in block if not is_kept})
        self._step.release()
        return found

    def _cached(self, key: object, is_kept: bool, compute: Callable[[], list[Any]]) -> list[Any]:
        if self._step.group.size > 1 and not is_kept:  # Every rank computes, and one writes.
            compute = compute().copy
        return self._step.group.lead(partial(self._cache.value, "reference", key, compute))


class TokenReference:
    """For GRPO's KL term. Answers are new at each step, so the starting weights are swapped in."""

    def __init__(self, recipe: Recipe, step: Step) -> None:
        self._step, self._weights = step, trainable(step.model)
        self._start = {} if _is_bare_base(recipe) else self._copy()

    def _copy(self) -> Weights:
        return {name: each.detach().to("cpu", copy=True) for name, each in self._weights.items()}

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        own = self._copy()
        set_weights(self._weights, self._start)
        try:
            yield
        finally:
            set_weights(self._weights, own)

    def add_to(self, groups: list[Group]) -> list[Group]:
        with self._swapped() if self._start else self._step.model.disable_adapter():
            found = self._step.log_probs(groups, self._step.objective.temperature)
            return [with_references(group, values) for group, values in found]


def load_reference(run: Run, hardware: Hardware | None) -> LoadedModel:
    """A finished DPO run's."""
    if run.recipe.starts_as_base:
        return load_base(run, hardware)
    if fault := checksums.fault_in(folder := run.path / _FOLDER, [WEIGHTS]):
        raise UserError(f"{folder} is damaged ({fault}), so pairs cannot be scored; see --fresh.")
    if run.adapter_dir.is_dir() and (fault := exports.fault_in(run, run.adapter_dir)):
        raise UserError(f"{run.adapter_dir} is damaged ({fault}); `merge` rebuilds it.")
    loaded, start = load_trained(run, hardware, merged=False), load_file(folder / WEIGHTS)
    set_weights({name: w for name, w in loaded.model.named_parameters() if name in start}, start)
    return replace(loaded, stamp=[loaded.stamp, _FOLDER])
