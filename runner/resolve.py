"""Settles all that a recipe leaves open: paths, hardware, stages, Hub revisions and corrections.

`resolve` is the only way to a run's id. It trains nothing, and imports the model libraries only
the first time that it meets a base and its data.
"""

import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from runner.config.compose import compose
from runner.config.inputs import with_absolute_paths
from runner.config.machine import resolve_hardware
from runner.config.overrides import quote
from runner.config.schema import Recipe
from runner.console import log
from runner.errors import RunFailed, RunnerError, UserError
from runner.export.making import merge
from runner.imports import import_quietly
from runner.processes import Child
from runner.runs import exports
from runner.runs.cache import cache_of
from runner.runs.corrections import FAULTS, corrections_for
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe, settings_for_id
from runner.runs.pinning import (
    Missing,
    Unmerged,
    Unreachable,
    find_model,
    initial_weights,
    pin_data,
    settle_precision,
)

T = TypeVar("T")
Apart = Callable[[Callable[[], Any], Recipe], Any]
"""Runs a job for a recipe in another process, and returns its result."""
STAGE_PREFIX = "recipe:"
_DECIDE_CORRECTIONS = ("model.", "data.", "vocab.", "adapter.kind", "adapter.targets",
                       "adapter.experts", "adapter.dora", "adapter.modules_to_save",
                       "hardware.backend", "objective.kind")  # fmt: skip


@dataclass(frozen=True)
class PendingStage:
    """The recipe's base is a stage that has no finished model yet."""

    recipe: Recipe
    name: str
    stage: Recipe

    def based_on(self, folder: Path) -> Recipe:
        """The recipe with this run or model folder in the stage's place."""
        places = self.recipe.model.source or []
        earlier = places[: places.index(STAGE_PREFIX + self.name)]
        return self.recipe.replace("model", source=[*earlier, str(folder)])


def _stage_recipe(name: str, child: Recipe, config_dir: Path | None) -> Recipe:
    """A stage inherits the output folder and the device, and nothing else."""
    recipe = compose([f"recipe={quote(name)}"], config_dir).recipe
    recipe = recipe.replace(output_dir=child.output_dir, merge=True)
    return recipe.replace("hardware", device=child.hardware.device)


def in_new_process(job: Callable[[], T], recipe: Recipe) -> T:
    return Child(job, share_imports=recipe.hardware.device == "cpu").result()


def _with_libraries(job: Callable[[], T], recipe: Recipe, apart: Apart | None) -> T:
    if apart:
        return apart(job, recipe)
    # Unsloth has to be imported before transformers.
    return in_new_process(job, recipe) if recipe.hardware.backend == "unsloth" else job()


def _find_model(place: str, recipe: Recipe, apart: Apart | None) -> tuple[str, str | None]:
    try:
        return find_model(place, recipe)
    except Unmerged as unmerged:  # As after `clean`, or for a trial that did not win.
        _with_libraries(partial(merge, Run(unmerged.folder)), recipe, apart)
    return find_model(place, recipe)


def _pin_base(
    recipe: Recipe,
    config_dir: Path | None,
    stages: dict[str, Recipe],
    on_this_machine: bool,
    apart: Apart | None,
) -> Recipe | PendingStage:
    misses: list[RunnerError] = []
    for place in recipe.model.source or []:
        if place.startswith(STAGE_PREFIX):
            name = place.removeprefix(STAGE_PREFIX)
            if name in stages:
                raise UserError(
                    f"model.source: stages form a cycle: {' -> '.join([*stages, name])}."
                )
            earlier = _stage_recipe(name, recipe, config_dir)
            stage = resolve(earlier, config_dir, on_this_machine, apart, stages | {name: recipe})
            run = None if isinstance(stage, PendingStage) else stage.run
            if not (run and run.is_finished and exports.is_whole(run, run.model_dir)):
                return PendingStage(recipe, name, stage.recipe)
            place = str(run.path)
        try:
            source, commit = _find_model(place, recipe, apart)
        except (Missing, Unreachable) as miss:
            misses.append(miss)
            continue
        if misses:
            log.info(f"Base model: {source}, as {'; '.join(map(str, misses))}.")
        return recipe.replace("model", source=[source], revision=commit)
    kind = UserError if all(isinstance(miss, Missing) for miss in misses) else RunFailed
    raise kind(f"model.source: {'; '.join(map(str, misses))}.")


def _find_corrections(uncorrected: ResolvedRecipe) -> list[str]:
    with redirect_stdout(sys.stderr):
        import_quietly("runner.model.corrections")
        from runner.model.corrections import find_corrections

        return find_corrections(uncorrected)


def _corrections(
    recipe: Recipe, settings: dict[str, Any], apart: Apart | None, waiting: Iterable[Recipe]
) -> list[str]:
    """Cached, so that a finished run is handed back without importing torch."""

    def find() -> list[str]:
        from runner.data.scan import scan_data

        for each in (*waiting, recipe):  # A bad row should not wait for torch to be imported.
            scan_data(each)
        job = partial(_find_corrections, ResolvedRecipe(recipe, settings))
        return _with_libraries(job, recipe, apart)

    deciding = {key: settings[key] for key in settings if key.startswith(_DECIDE_CORRECTIONS)}
    key = [sorted(FAULTS), deciding, "adapter.dropout" in settings]
    return sorted([*corrections_for(recipe), *cache_of(recipe).value("corrections", key, find)])


def resolve(
    recipe: Recipe,
    config_dir: Path | None = None,
    on_this_machine: bool = True,
    apart: Apart | None = None,
    stages: dict[str, Recipe] | None = None,
) -> ResolvedRecipe | PendingStage:
    """A job that a launcher will run elsewhere keeps its hardware open until it is there.

    With `apart`, any model library is imported in that process, and not in this one.
    `stages` are those that led to this recipe, each with the recipe that is built on it.
    """
    recipe, stages = with_absolute_paths(recipe), stages or {}
    recipe = pin_data(resolve_hardware(recipe) if on_this_machine else recipe)
    if recipe.model.source:
        pinned = _pin_base(recipe, config_dir, stages, on_this_machine, apart)
        if isinstance(pinned, PendingStage):
            return pinned
        recipe = pinned
    elif (tokenizer := recipe.model.tokenizer) and tokenizer.source:
        source, commit = _find_model(tokenizer.source, recipe, apart)
        tokenizer = tokenizer.model_copy(update={"source": source})
        recipe = recipe.replace("model", tokenizer=tokenizer, revision=commit)
    if reference := recipe.train.init_from:
        weights = initial_weights(reference, recipe.output_dir)
        recipe = recipe.replace("train", init_from=str(weights))
    recipe = settle_precision(recipe) if on_this_machine else recipe
    settings = settings_for_id(recipe)
    if corrections := _corrections(recipe, settings, apart, stages.values()):
        settings["corrections"] = corrections
    return ResolvedRecipe(recipe, settings)
