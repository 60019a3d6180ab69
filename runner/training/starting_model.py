"""The reference model of DPO and GRPO during training: the run's model before step 1."""

from collections.abc import Iterator
from contextlib import contextmanager

from runner.config.schema import Recipe
from runner.data.store import Group
from runner.distributed.tensors import Tensors, run_with_whole_tensors
from runner.engine.engine import Engine
from runner.model.plan import RunPlan
from runner.model.tensor_files import write_tensors
from runner.runs import checksums, storage
from runner.runs.cache import cache_of
from runner.runs.checkpoints import WEIGHTS
from runner.scoring.reference import REFERENCE_FOLDER, ReferenceModel, with_references

BASE_SETTINGS = ("model.", "hardware.", "training_revision")
"""The prefixes of the settings that decide what the base model computes."""
_START_SETTINGS = (*BASE_SETTINGS, "adapter.", "vocab.", "seed", "data.", "train.init_from")


def _is_base_without_adapter(recipe: Recipe) -> bool:
    """Returns whether switching the adapter off gives the model that the run started from."""
    return recipe.starts_as_base and recipe.adapter.kind != "none"


def reference_at_start(plan: RunPlan, engine: Engine) -> ReferenceModel:
    """Returns the model, with its weights before step 1, as DPO's reference model.

    The result is valid only until a checkpoint is restored. If the starting model is not simply the
    base, its trainable weights are saved in the run's folder for the `eval` command.
    """
    recipe = plan.recipe
    if recipe.starts_as_base:
        settings = plan.resolved.only(*BASE_SETTINGS)
    else:
        settings = plan.resolved.only(*_START_SETTINGS)
        weights = engine.weights()

        def write(whole: Tensors) -> None:
            with storage.atomic_folder(plan.resolved.run.path / REFERENCE_FOLDER) as folder:
                write_tensors(folder / WEIGHTS, weights, whole.__getitem__)
                checksums.seal(folder)

        run_with_whole_tensors(weights, write)
    stamp = [settings, recipe.adapter.kind == "none"]
    return ReferenceModel(engine, stamp, cache_of(recipe), _is_base_without_adapter(recipe))


class TokenReference:
    """Gives newly sampled answers the starting model's log-probabilities, for GRPO's KL term.

    The answers are not known beforehand, so the starting weights are swapped in at each step.
    """

    def __init__(self, recipe: Recipe, engine: Engine) -> None:
        self._engine = engine
        self._start = None if _is_base_without_adapter(recipe) else engine.copy_of_weights()

    @contextmanager
    def _starting_model(self) -> Iterator[None]:
        if self._start is None:
            with self._engine.model.disable_adapter():
                yield
            return
        current = self._engine.copy_of_weights()
        self._engine.load_weights(self._start)
        try:
            yield
        finally:
            self._engine.load_weights(current)

    def add_to(self, groups: list[Group]) -> list[Group]:
        with self._starting_model():
            scored = self._engine.log_probs(groups, self._engine.objective.temperature)
            return [with_references(group, log_probs) for group, log_probs in scored]
