"""A base that is loaded once, and lent to one run after another."""

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from transformers import PreTrainedModel

from runner.config.schema import Model, Recipe
from runner.model import runtime
from runner.runs import hub

T = TypeVar("T")
_MOST_REMEMBERED = 8
# Smaller weights are copied, as some models clamp theirs in place.
_SMALLEST_SHARED = 1024


@dataclass(frozen=True)
class LoadedBase:
    """Runs get copies that share its large frozen weights, so its own modules never change."""

    key: object
    model: PreTrainedModel
    _kept: ClassVar["LoadedBase | None"] = None
    _borrower: ClassVar[Recipe | None] = None
    _last_shape: ClassVar[object] = None
    _results: ClassVar[dict[str, Any]] = {}

    @classmethod
    @contextmanager
    def lent_to(cls, recipe: Recipe) -> Iterator[None]:
        """Inside, this recipe's base is loaded only if the process does not have it already."""
        # Freed memory is slow to get back, but another shape of run should see its own peak.
        shape = recipe.model, recipe.data, recipe.adapter, recipe.optimizer, recipe.train.batch_size
        gc.collect() if shape == cls._last_shape else runtime.release_memory()
        cls._borrower, cls._last_shape = recipe, shape
        try:
            yield
        finally:
            cls._borrower = None

    @classmethod
    def is_lent(cls) -> bool:
        return cls._borrower is not None

    @classmethod
    def remembered(cls, key: object, compute: Callable[..., T], *arguments: Any) -> T:
        """While lending: what an earlier run computed under this key. No run may change it."""
        if not cls.is_lent():
            return compute(*arguments)
        name = repr([compute.__name__, key])
        cls._results[name] = cls._results.pop(name) if name in cls._results else compute(*arguments)
        cls._results = dict(list(cls._results.items())[-_MOST_REMEMBERED:])
        return cls._results[name]

    @classmethod
    def lend(
        cls, settings: Model, options: object, load: Callable[[], PreTrainedModel]
    ) -> PreTrainedModel:
        """What `load` would return. A process never holds a base beside another model."""
        recipe = cls._borrower
        # Without an adapter every weight is trained, and none could be shared.
        keeps = recipe and recipe.model == settings and recipe.adapter.kind != "none"
        key = keeps and (settings, options, hub.stamp_of(settings))
        if cls._kept and cls._kept.key != key:
            cls._kept = None
            runtime.release_memory()
        if not (recipe and keeps):
            return load()
        cls._kept = cls._kept or cls(key, load())
        return cls._kept._copy(own_tables=recipe.adds_tokens)

    def _copy(self, own_tables: bool) -> PreTrainedModel:
        """New tokens' rows are written into the embedding and the head, so those may be copied."""
        ends = (self.model.get_input_embeddings(), self.model.get_output_embeddings())
        written = {id(weight) for layer in ends for weight in layer.parameters() if own_tables}
        shared = {}
        for weight in self.model.parameters():
            if weight.numel() >= _SMALLEST_SHARED and id(weight) not in written:
                shared[id(weight)] = copy.copy(weight)
                if scales := getattr(weight, "quant_state", None):
                    shared[id(scales)] = scales
        return copy.deepcopy(self.model, shared)
