"""Pins what a recipe starts from: the base model, Hub data sets and `train.init_from`."""

import re
from collections.abc import Callable
from pathlib import Path

from runner.config.inputs import absolute
from runner.config.schema import Recipe
from runner.config.sources import Source
from runner.console import log
from runner.errors import RunFailed, RunnerError, UserError
from runner.runs import checkpoints, hub
from runner.runs.folder import Run, open_run

STAGE_PREFIX = "recipe:"
_HUB_MODEL = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class _Missing(UserError):
    """Not here, so the next place in `model.source` may be tried."""


class _Unreachable(RunFailed):
    """Likewise, but through no fault of the recipe."""


def _model_of(run: Run) -> str:
    if run.summary.status != "finished":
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


def _pin_base(recipe: Recipe, stage: Callable[[str], Run]) -> Recipe:
    misses: list[RunnerError] = []
    for place in recipe.model.source or []:
        if place.startswith(STAGE_PREFIX):
            place = str(stage(place.removeprefix(STAGE_PREFIX)).path)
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
        if run.summary.status != "finished" or not saved:
            hint = "Name one of its checkpoints." if saved else "Use model.source instead."
            raise UserError(f"train.init_from: {run.path} has no final checkpoint. {hint}")
        path, keep_best = saved[-1], run.recipe.train.keep_best
    if fault := checkpoints.fault_in(path):
        raise UserError(f"train.init_from: {path} is damaged: {fault}.")
    return path / (checkpoints.BEST_WEIGHTS if keep_best else checkpoints.WEIGHTS)


def pin_model(recipe: Recipe, stage: Callable[[str], Run]) -> Recipe:
    """`stage` gives the finished run of a recipe that `model.source` names."""
    if recipe.model.source:
        recipe = _pin_base(recipe, stage)
    elif (tokenizer := recipe.model.tokenizer) and tokenizer.source:
        source, commit = _find(tokenizer.source, recipe)
        tokenizer = tokenizer.model_copy(update={"source": source})
        recipe = recipe.replace("model", tokenizer=tokenizer, revision=commit)
    if reference := recipe.train.init_from:
        weights = _initial_weights(reference, recipe.output_dir)
        recipe = recipe.replace("train", init_from=str(weights))
    return recipe
