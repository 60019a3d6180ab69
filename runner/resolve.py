"""Settles all that a recipe leaves open: paths, hardware, stages and Hub revisions.

`resolve` is the only way to a run's id. It trains nothing and tokenizes nothing, and it imports
the model libraries only to merge a base run that has no `model/`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from runner.config import migrations
from runner.config.compose import compose
from runner.config.input_files import with_absolute_paths
from runner.config.machine import resolve_hardware
from runner.config.overrides import quote
from runner.config.schema import STAGE_PREFIX, TRAINING_REVISION, Recipe
from runner.errors import RunFailed, RunnerError, UserError
from runner.export.rebuild import merge
from runner.runs import exports, hub, locks, trust
from runner.runs.identity import ResolvedRecipe, identify
from runner.runs.lineage import initial_run
from runner.runs.pinning import (
    Missing,
    Unmerged,
    Unreachable,
    find_model,
    initial_weights,
    pin_data,
    settle_precision,
)
from runner.system.console import log
from runner.system.processes import Child

T = TypeVar("T")
RunInSubprocess = Callable[[Callable[[], Any], Recipe], Any]
"""Runs a job for a recipe in another process, and returns its result."""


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
    """A stage inherits the output folder, the device, an earlier revision and the texts to hide."""
    lines = [f"recipe={quote(name)}"]
    if child.training_revision < TRAINING_REVISION:
        lines.append(f"{migrations.REVISION}={child.training_revision}")
    recipe = compose(lines, config_dir).recipe
    private = list(dict.fromkeys([*recipe.private, *child.private]))
    recipe = recipe.replace(output_dir=child.output_dir, merge=True, private=private)
    return recipe.replace("hardware", device=child.hardware.device)


def in_new_process(job: Callable[[], T], recipe: Recipe) -> T:
    return Child(job, share_imports=recipe.hardware.device == "cpu").result()


def _with_libraries(job: Callable[[], T], recipe: Recipe, apart: RunInSubprocess | None) -> T:
    if apart:
        return apart(job, recipe)
    # Unsloth has to be imported before transformers.
    return in_new_process(job, recipe) if recipe.hardware.backend == "unsloth" else job()


def _find_model(
    place: str, recipe: Recipe, apart: RunInSubprocess | None
) -> tuple[str, str | None]:
    try:
        return find_model(place, recipe)
    except Unmerged as unmerged:  # As after `clean`, or for a trial that did not win.
        run = trust.open_with_trust(unmerged.folder, recipe.output_dir, trust_code=False)
        _with_libraries(partial(merge, run), recipe, apart)
    return find_model(place, recipe)


def _pin_base(
    recipe: Recipe,
    config_dir: Path | None,
    stages: Sequence[str],
    on_this_machine: bool,
    apart: RunInSubprocess | None,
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
            stage = resolve(earlier, config_dir, on_this_machine, apart, [*stages, name])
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


def resolve(
    recipe: Recipe,
    config_dir: Path | None = None,
    on_this_machine: bool = True,
    apart: RunInSubprocess | None = None,
    stages: Sequence[str] = (),
) -> ResolvedRecipe | PendingStage:
    """A job that a launcher will run elsewhere keeps its hardware open until it is there.

    With `apart`, any model library is imported in that process, and not in this one.
    `stages` are the names of those that led to this recipe.
    """
    recipe = with_absolute_paths(recipe)
    locks.claim(Path(recipe.output_dir))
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
        if origin := initial_run(recipe):
            origin.claim()
    recipe = settle_precision(recipe) if on_this_machine else recipe
    if recipe.training_revision < TRAINING_REVISION:
        recipe = migrations.with_earlier_max_length(recipe, hub.config_of(recipe.model))
    resolved = identify(recipe)
    resolved.run.claim()
    return resolved
