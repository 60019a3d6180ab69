"""Keeps a base model in memory, so that a sweep's worker loads it once for many runs."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from transformers import PreTrainedModel

from runner.config.schema import Model, Recipe
from runner.model import runtime
from runner.model.traits import embedding_and_head
from runner.runs import hub

T = TypeVar("T")
_MAX_CACHED_RESULTS = 8
# Weights with fewer elements are copied and not shared, as some models clamp them in place.
_SMALLEST_SHARED = 1024


@dataclass(frozen=True)
class LoadedBase:
    """A base model that stays loaded in this process, for one run after another.

    Each run gets a copy of the modules that shares the large frozen weights, so adding an adapter
    never changes the cached model.
    """

    key: object
    """The model settings, loading options and file times with which the model was loaded."""
    model: PreTrainedModel
    _kept: ClassVar["LoadedBase | None"] = None
    """The one base model that this process has cached, if any."""
    _borrower: ClassVar[Recipe | None] = None
    """The recipe whose run is using the cache inside a `lent_to` block, or else None."""
    _last_shape: ClassVar[object] = None
    """The previous run's settings that decide how much memory a run uses."""
    _results: ClassVar[dict[str, Any]] = {}
    """The cached results of `remembered`, with the least recently used first."""

    @classmethod
    @contextmanager
    def lent_to(cls, recipe: Recipe) -> Iterator[None]:
        """Lets the recipe's run reuse, inside the block, a base model that is already loaded."""
        # Memory that was returned to the system is slow to get back. It is returned only before a
        # run with other memory needs, whose reported peak should be its own.
        shape = recipe.model, recipe.data, recipe.adapter, recipe.optimizer, recipe.train.batch_size
        if shape == cls._last_shape:
            gc.collect()
        else:
            runtime.release_memory()
        cls._last_shape = shape
        cls._borrower = recipe
        try:
            yield
        finally:
            cls._borrower = None

    @classmethod
    def remembered(cls, key: object, compute: Callable[..., T], *arguments: Any) -> T:
        """Returns `compute(*arguments)`, cached under `key` if called inside a `lent_to` block.

        Later runs get the very same object, so callers must not modify the result.
        """
        if cls._borrower is None:
            return compute(*arguments)
        name = repr([compute.__name__, key])
        result = cls._results.pop(name) if name in cls._results else compute(*arguments)
        cls._results[name] = result
        cls._results = dict(list(cls._results.items())[-_MAX_CACHED_RESULTS:])
        return result

    @classmethod
    def lend(
        cls, settings: Model, options: object, load: Callable[[], PreTrainedModel]
    ) -> PreTrainedModel:
        """Returns the model that `load()` gives, as a copy of the cached base where possible.

        `options` holds whatever affects loading besides `settings`. A cached base that does not
        match is freed first, so that the process never holds two models.
        """
        recipe = cls._borrower
        # Without an adapter every weight is trained, so no weight could be shared.
        if recipe is None or recipe.model != settings or recipe.adapter.kind == "none":
            cls._free_cached_base()
            return load()
        key = (settings, options, hub.file_stamps(settings))
        if cls._kept is None or cls._kept.key != key:
            cls._free_cached_base()
            cls._kept = cls(key, load())
        return cls._kept._copy(copy_embeddings=recipe.adds_tokens)

    @classmethod
    def _free_cached_base(cls) -> None:
        if cls._kept:
            cls._kept = None
            runtime.release_memory()

    def _copy(self, copy_embeddings: bool) -> PreTrainedModel:
        """Returns a copy of the model that shares its large weights with the cached one.

        `copy_embeddings` gives the copy its own input embedding and head, which a run needs if it
        writes the rows of new tokens into them.
        """
        unshared: set[int] = set()
        if copy_embeddings:
            for layer in embedding_and_head(self.model):
                unshared.update(map(id, layer.parameters()))
        shared = {}
        for weight in self.model.parameters():
            if weight.numel() >= _SMALLEST_SHARED and id(weight) not in unshared:
                shared[id(weight)] = copy.copy(weight)
                if quant_state := getattr(weight, "quant_state", None):
                    shared[id(quant_state)] = quant_state
        return copy.deepcopy(self.model, shared)
