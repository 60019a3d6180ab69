"""Settles all that a recipe leaves open: paths, hardware, stages and Hub revisions.

`resolve` is the only way to a run's id. It trains nothing and imports no model library.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from runner.config.compose import compose
from runner.config.inputs import absolute, with_absolute_paths
from runner.config.machine import gpus, resolve_hardware
from runner.config.overrides import quote
from runner.config.schema import Recipe
from runner.config.sources import Source
from runner.console import log
from runner.errors import RunFailed, RunnerError, UserError
from runner.runs import checkpoints, hub
from runner.runs.folder import Run, open_run
from runner.runs.identity import ResolvedRecipe, settings_for_id

# Their activations exceed 65,504, the largest number of fp16.
_OVERFLOWING = ("gemma3", "qwen3_5", "gpt_oss")


def overflows_in_fp16(recipe: Recipe) -> bool:
    return str(hub.config_of(recipe.model).get("model_type")).startswith(_OVERFLOWING)


def settle_precision(recipe: Recipe) -> Recipe:
    """For a recipe whose base is pinned. `resolve_hardware` has settled `auto` everywhere else."""
    if recipe.hardware.precision != "auto" or recipe.hardware.device != "cuda":
        return recipe
    return recipe.replace("hardware", precision="fp32" if overflows_in_fp16(recipe) else "fp16")


def precision_notice(recipe: Recipe) -> str | None:
    hardware = recipe.hardware
    if hardware.device == "cpu" or not recipe.model.source or not overflows_in_fp16(recipe):
        return None
    if hardware.precision == "fp16":
        return "This model overflows in fp16. Type hardware.precision=auto."
    if hardware.device == "cuda" and not gpus()[0].has_bf16:
        return f"This model overflows in fp16, and {gpus()[0].name} has no bf16, so it is in fp32."
    return None


STAGE_PREFIX = "recipe:"
_HUB_MODEL = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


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


class _Missing(UserError):
    """This place in `model.source` does not exist, so the next one is tried."""


class _Unreachable(RunFailed):
    """The Hub did not answer for this place, so the next one is tried."""


def _model_of(run: Run) -> str:
    if not run.is_finished:
        raise UserError(f"model.source: the run {run.path} is {run.summary.status}; finish it.")
    if not run.model_dir.is_dir():
        raise UserError(f"model.source: first run `python -m runner merge {run.path}`.")
    return str(run.model_dir)


def _find(place: str, recipe: Recipe) -> tuple[str, str | None]:
    """A folder, or a Hub id with its commit."""
    folder = Path(absolute(place))
    if Run(folder).exists or re.fullmatch(r"r[0-9a-f]{3,}", place):
        return _model_of(open_run(place, recipe.output_dir)), None
    if (folder / "config.json").is_file():
        return str(folder), None
    if (folder / "adapter_config.json").is_file():
        raise UserError(f"model.source: {place} holds an adapter; name its run or merged model.")
    if folder.exists():
        raise UserError(f"model.source: {place} is no model folder: it has no config.json.")
    if not _HUB_MODEL.fullmatch(place) or ("/" in place and folder.parent.is_dir()):
        raise _Missing(f"there is no folder {place}")
    try:
        return place, hub.commit_of(place, recipe.model.revision)
    except RunnerError as error:
        raise (_Missing if isinstance(error, UserError) else _Unreachable)(error) from None


def _stage_recipe(name: str, child: Recipe, config_dir: Path | None) -> Recipe:
    """A stage inherits the output folder and the device, and nothing else."""
    recipe = compose([f"recipe={quote(name)}"], config_dir).recipe
    recipe = recipe.replace(output_dir=child.output_dir, merge=True)
    return recipe.replace("hardware", device=child.hardware.device)


def _pin_base(
    recipe: Recipe, config_dir: Path | None, on_this_machine: bool, stages: tuple[str, ...]
) -> Recipe | PendingStage:
    misses: list[RunnerError] = []
    for place in recipe.model.source or []:
        if place.startswith(STAGE_PREFIX):
            name = place.removeprefix(STAGE_PREFIX)
            if name in stages:
                raise UserError(
                    f"model.source: stages form a cycle: {' -> '.join([*stages, name])}."
                )
            stage = resolve(
                _stage_recipe(name, recipe, config_dir),
                config_dir,
                on_this_machine,
                (*stages, name),
            )
            run = None if isinstance(stage, PendingStage) else stage.run
            if not (run and run.model_dir.is_dir() and run.is_finished):
                return PendingStage(recipe, name, stage.recipe)
            place = str(run.path)
        try:
            source, commit = _find(place, recipe)
        except (_Missing, _Unreachable) as miss:
            misses.append(miss)
            continue
        if misses:
            log.info(f"Base model: {source}, as {'; '.join(map(str, misses))}.")
        return recipe.replace("model", source=[source], revision=commit)
    kind = UserError if all(isinstance(miss, _Missing) for miss in misses) else RunFailed
    raise kind(f"model.source: {'; '.join(map(str, misses))}.")


def _pin_source(source: Source) -> Source:
    if not source.on_hub:
        return source
    with hub.as_sentence("data"):
        commit = hub.commit_of(source.path, source.revision, "dataset")
    return source.model_copy(update={"revision": commit})


def pin_data(recipe: Recipe) -> Recipe:
    data = recipe.data
    return recipe.replace(
        "data",
        train=[_pin_source(source) for source in data.train],
        eval=data.eval and [_pin_source(source) for source in data.eval],
    )


def _initial_weights(reference: str, output_dir: str) -> Path:
    path = Path(absolute(reference))
    if path.is_file():
        return path
    keep_best = False
    if not (path / checkpoints.STATE).exists():
        run = open_run(reference, output_dir)
        saved = checkpoints.list_checkpoints(run)
        if not run.is_finished or not saved:
            hint = "Name one of its checkpoints." if saved else "Use model.source instead."
            raise UserError(f"train.init_from: {run.path} has no final checkpoint. {hint}")
        path, keep_best = saved[-1], run.recipe.train.keep_best
    if fault := checkpoints.fault_in(path):
        raise UserError(f"train.init_from: {path} is damaged: {fault}.")
    return path / (checkpoints.BEST_WEIGHTS if keep_best else checkpoints.WEIGHTS)


def resolve(
    recipe: Recipe,
    config_dir: Path | None = None,
    on_this_machine: bool = True,
    stages: tuple[str, ...] = (),
) -> ResolvedRecipe | PendingStage:
    """A job that a launcher will run elsewhere keeps its hardware open until it is there.

    `stages` are the names of those that led to this recipe, so that a cycle is noticed.
    """
    recipe = with_absolute_paths(recipe)
    recipe = pin_data(resolve_hardware(recipe) if on_this_machine else recipe)
    if recipe.model.source:
        pinned = _pin_base(recipe, config_dir, on_this_machine, stages)
        if isinstance(pinned, PendingStage):
            return pinned
        recipe = pinned
    elif (tokenizer := recipe.model.tokenizer) and tokenizer.source:
        source, commit = _find(tokenizer.source, recipe)
        tokenizer = tokenizer.model_copy(update={"source": source})
        recipe = recipe.replace("model", tokenizer=tokenizer, revision=commit)
    if reference := recipe.train.init_from:
        weights = _initial_weights(reference, recipe.output_dir)
        recipe = recipe.replace("train", init_from=str(weights))
    recipe = settle_precision(recipe) if on_this_machine else recipe
    return ResolvedRecipe(recipe, settings_for_id(recipe))
