"""Makes a recipe's paths, hardware, base model and Hub revisions exact, and gives it a run id.

`resolve` is the only way to get a run's id. It neither trains nor tokenizes, and it imports the
model libraries only if the base model is a run whose adapter has yet to be merged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from runner.config import migrations
from runner.config.compose import compose
from runner.config.input_files import with_absolute_paths
from runner.config.machine import planning_on, resolve_hardware
from runner.config.overrides import quote
from runner.config.schema import STAGE_PREFIX, TRAINING_REVISION, Recipe
from runner.config.scores import ScoreName
from runner.errors import RunFailed, RunnerError, UserError
from runner.export.rebuild import merge
from runner.runs import exports, hub, locks, trust
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe, identify
from runner.runs.lineage import initial_run
from runner.runs.pinning import (
    HubUnreachable,
    RunNotMerged,
    SourceNotFound,
    find_model,
    initial_weights,
    pin_data,
    pin_judges,
    settle_precision,
)
from runner.system.console import log
from runner.system.processes import Child

T = TypeVar("T")
RunInSubprocess = Callable[[Callable[[], Any], Recipe], Any]
"""A function that runs a job for a recipe in another process, and returns the job's result."""


@dataclass(frozen=True)
class PendingStage:
    """The result of resolving a recipe whose base model must first be trained by another recipe."""

    recipe: Recipe
    """The recipe that is waiting for its base model."""
    name: str
    """The name by which `model.source` refers to the recipe that trains the base model."""
    stage: Recipe
    """The recipe that must be trained first, to produce the base model."""

    def based_on(self, folder: Path) -> Recipe:
        """Returns the waiting recipe with `folder` in place of `recipe:NAME` in its `model.source`.

        `folder` is the run or the model folder that stands for the result of that other recipe.
        """
        sources = self.recipe.model.source or []
        preferred = sources[: sources.index(STAGE_PREFIX + self.name)]
        return self.recipe.replace("model", source=[*preferred, str(folder)])


def _stage_recipe(name: str, child: Recipe, config_dir: Path | None) -> Recipe:
    """Composes the recipe `name`, which trains the base model of the recipe `child`.

    It inherits the child's output folder, device, secret strings to mask (`private`) and
    `training_revision`, the runner's version number of how it trains. Its model is as large as the
    child's, so it is sharded like that one if it can be.
    """
    overrides = [f"recipe={quote(name)}"]
    if child.training_revision < TRAINING_REVISION:
        overrides.append(f"{migrations.REVISION}={child.training_revision}")
    recipe = compose(overrides, config_dir).recipe
    private = list(dict.fromkeys([*recipe.private, *child.private]))
    recipe = recipe.replace(output_dir=child.output_dir, merge=True, private=private)
    recipe = recipe.replace("hardware", device=child.hardware.device)
    if child.hardware.sharding == "none":
        return recipe
    ranks = child.hardware.model_dump(include={"sharding", "devices", "nodes"})
    sharded = recipe.replace("hardware", **ranks)
    return recipe if sharded.conflicts() else sharded


def in_new_process(job: Callable[[], T], recipe: Recipe) -> T:
    return Child(job, share_imports=recipe.hardware.device == "cpu").result()


def _run_model_job(
    job: Callable[[], T], recipe: Recipe, in_subprocess: RunInSubprocess | None
) -> T:
    """Runs a job that imports the model libraries, in another process if that is required."""
    if in_subprocess:
        return in_subprocess(job, recipe)
    if recipe.hardware.backend == "unsloth":
        # This process will import Unsloth later, which has to come before transformers.
        return in_new_process(job, recipe)
    return job()


def _find_or_merge_model(
    source: str, recipe: Recipe, in_subprocess: RunInSubprocess | None
) -> tuple[str, str | None]:
    """Returns a model's folder, or its Hub id and commit. A run's adapter is merged if needed."""
    try:
        return find_model(source, recipe)
    except RunNotMerged as unmerged:  # It was cleaned, or is a trial that did not win.
        run = trust.open_with_trust(unmerged.folder, recipe.output_dir, trust_code=False)
        with planning_on(None):  # The merge happens on this machine.
            _run_model_job(partial(merge, run), recipe, in_subprocess)
    return find_model(source, recipe)


def _has_merged_model(run: Run) -> bool:
    return run.is_finished and exports.is_intact(run, run.model_dir)


def _pin_base(
    recipe: Recipe,
    config_dir: Path | None,
    stages: Sequence[str],
    on_this_machine: bool,
    in_subprocess: RunInSubprocess | None,
) -> Recipe | PendingStage:
    """Returns the recipe with `model.source` pinned to the first of its entries that is available.

    If that entry names another recipe that has no merged model yet, a `PendingStage` is returned
    instead.
    """
    failures: list[RunnerError] = []
    for entry in recipe.model.source or []:
        if entry.startswith(STAGE_PREFIX):
            name = entry.removeprefix(STAGE_PREFIX)
            if name in stages:
                raise UserError(
                    f"model.source: stages form a cycle: {' -> '.join([*stages, name])}."
                )
            stage_recipe = _stage_recipe(name, recipe, config_dir)
            stage = resolve(
                stage_recipe, config_dir, on_this_machine, in_subprocess, [*stages, name]
            )
            if isinstance(stage, PendingStage) or not _has_merged_model(stage.run):
                return PendingStage(recipe, name, stage.recipe)
            entry = str(stage.run.path)
        try:
            source, commit = _find_or_merge_model(entry, recipe, in_subprocess)
        except (SourceNotFound, HubUnreachable) as failure:
            failures.append(failure)
            continue
        if failures:
            log.info(f"Base model: {source}, as {'; '.join(map(str, failures))}.")
        return recipe.replace("model", source=[source], revision=commit)
    message = f"model.source: {'; '.join(map(str, failures))}."
    if all(isinstance(failure, SourceNotFound) for failure in failures):
        raise UserError(message)
    raise RunFailed(message)


def _pin_tokenizer(recipe: Recipe, in_subprocess: RunInSubprocess | None) -> Recipe:
    """Pins the pretrained tokenizer of a recipe that trains from scratch, if it names one."""
    tokenizer = recipe.model.tokenizer
    if not (tokenizer and tokenizer.source):
        return recipe
    source, commit = _find_or_merge_model(tokenizer.source, recipe, in_subprocess)
    tokenizer = tokenizer.model_copy(update={"source": source})
    return recipe.replace("model", tokenizer=tokenizer, revision=commit)


def _pin_initial_weights(recipe: Recipe) -> Recipe:
    """Pins `train.init_from` to a weights file, and protects that file's run from deletion."""
    if not recipe.train.init_from:
        return recipe
    weights = initial_weights(recipe.train.init_from, recipe.output_dir)
    recipe = recipe.replace("train", init_from=str(weights))
    if origin := initial_run(recipe):
        origin.claim()
    return recipe


def _linked_images(recipe: Recipe) -> dict[str, str]:
    """Returns digests that cover the image files which the rows name, by their key in the id.

    That takes a reading of the data, which is spared for a model that takes no images.
    """
    if not hub.has_vision_tower(recipe.model):
        return {}
    from runner.data.scan import linked_images_digest
    from runner.scoring.sets import linked_images_of_set

    digests = {"data.image_files": linked_images_digest(recipe)}
    if steering_set := ScoreName.parse(recipe.train.best_by).held_out_set:
        digests["data.also_eval.image_files"] = linked_images_of_set(recipe, steering_set)
    return {key: digest for key, digest in digests.items() if digest}


def resolve(
    recipe: Recipe,
    config_dir: Path | None = None,
    on_this_machine: bool = True,
    in_subprocess: RunInSubprocess | None = None,
    stages: Sequence[str] = (),
) -> ResolvedRecipe | PendingStage:
    """Pins a recipe's paths, hardware, base model and data, and returns it with its run id.

    If another recipe must train the base model first, a `PendingStage` is returned instead. Without
    `on_this_machine`, `auto` hardware settings are kept, for a job that a launcher will run
    elsewhere. `in_subprocess` runs any adapter merge, so that this process imports no model
    library. `stages` names the recipes whose `model.source` led to this one, to detect a cycle.
    """
    if recipe.data.shots:
        raise UserError(
            "data.shots is for a model that is not trained, as in `eval MODEL data.shots=5`. "
            "To train, leave it out."
        )
    recipe = with_absolute_paths(recipe)
    locks.claim(Path(recipe.output_dir))
    if on_this_machine:
        recipe = resolve_hardware(recipe)
    recipe = pin_judges(pin_data(recipe))
    if recipe.model.source:
        pinned = _pin_base(recipe, config_dir, stages, on_this_machine, in_subprocess)
        if isinstance(pinned, PendingStage):
            return pinned
        recipe = pinned
    else:
        recipe = _pin_tokenizer(recipe, in_subprocess)
    recipe = _pin_initial_weights(recipe)
    if on_this_machine:
        recipe = settle_precision(recipe)
    if recipe.training_revision < TRAINING_REVISION:
        recipe = migrations.with_earlier_max_length(recipe, hub.config_of(recipe.model))
    resolved = identify(recipe, _linked_images(recipe))
    resolved.run.claim()
    return resolved
