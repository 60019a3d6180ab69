"""Pins a recipe's loose references to exact model folders, Hub commits, weights and precision."""

import os
import re
from pathlib import Path
from typing import Any

from runner.config.input_files import absolute
from runner.config.judge_entries import is_judge
from runner.config.machine import target_gpus
from runner.config.schema import Model, Recipe
from runner.config.scores import Entry
from runner.config.sources import Source
from runner.errors import RunFailed, RunnerError, UserError, prefix_errors, with_full_stop
from runner.runs import checkpoints, exports, hub
from runner.runs.cache import cache_of
from runner.runs.folder import Run, open_run
from runner.runs.identity import describe_model

# Models of these types have activations above 65,504, which is the largest fp16 number.
_OVERFLOW_IN_FP16 = ("gemma3", "qwen3_5", "gpt_oss")
_HUB_MODEL_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def overflows_in_fp16(recipe: Recipe) -> bool:
    return str(hub.config_of(recipe.model).get("model_type")).startswith(_OVERFLOW_IN_FP16)


def settle_precision(recipe: Recipe) -> Recipe:
    """Replaces `hardware.precision=auto` with fp16, or with fp32 if the base overflows in fp16.

    `model.source` must already name one exact model. Only a CUDA GPU without bf16 still has `auto`
    here, because `resolve_hardware` settles every other case.
    """
    if recipe.hardware.precision != "auto" or recipe.hardware.device != "cuda":
        return recipe
    return recipe.replace("hardware", precision="fp32" if overflows_in_fp16(recipe) else "fp16")


def precision_notice(recipe: Recipe) -> str | None:
    """Returns a warning if the base model overflows in fp16 and that affects this run, or None."""
    hardware = recipe.hardware
    if hardware.device == "cpu" or not recipe.model.source or not overflows_in_fp16(recipe):
        return None
    if hardware.precision == "fp16":
        return "This model overflows in fp16. Type hardware.precision=auto."
    if hardware.device == "cuda" and not (gpu := target_gpus()[0]).has_bf16:
        return f"This model overflows in fp16, and {gpu.name} has no bf16, so it is in fp32."
    return None


class SourceNotFound(UserError):
    """Raised when a base model in `model.source` does not exist, so that the next one is tried."""


class HubUnreachable(RunFailed):
    """Raised when the Hub fails for a base model in `model.source`, so that the next is tried."""


class RunNotMerged(UserError):
    """Raised when `model.source` names a finished run that has no merged `model/` folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(f"model.source: first run `python -m runner merge {folder}`.")
        self.folder = folder


def _merged_model_of(run: Run) -> str:
    """Returns the `model/` folder of a run that serves as a base, after verifying it."""
    if not run.is_finished:
        raise UserError(f"model.source: the run {run.path} is {run.summary.status}; finish it.")
    if not run.model_dir.is_dir():
        raise RunNotMerged(run.path)
    if fault := exports.find_damage(run, run.model_dir):
        raise UserError(
            f"model.source: {run.model_dir} is damaged ({fault}). "
            f"`python -m runner merge {run.path}` rebuilds it."
        )
    return str(run.model_dir)


def run_at(source: str, output_dir: str) -> Run | None:
    """Returns the run that an item of `model.source` names by id, folder or `model/`, or None."""
    folder = Path(absolute(source))
    if Run(folder).exists or re.fullmatch(r"r[0-9a-f]{3,}", source):
        return open_run(source, output_dir)
    is_a_runs_model = folder.name == "model" and Run(folder.parent).exists
    return open_run(folder.parent) if is_a_runs_model else None


def find_model(source: str, recipe: Recipe) -> tuple[str, str | None]:
    """Returns a base model in `model.source` as (local folder, None) or as (Hub id, commit)."""
    if run := run_at(source, recipe.output_dir):
        return _merged_model_of(run), None
    folder = Path(absolute(source))
    if (folder / "config.json").is_file():
        return str(folder), None
    if (folder / "adapter_config.json").is_file():
        raise UserError(f"model.source: {source} holds an adapter; name its run or merged model.")
    if folder.exists():
        raise UserError(f"model.source: {source} is no model folder: it has no config.json.")
    if not _HUB_MODEL_ID.fullmatch(source) or ("/" in source and folder.parent.is_dir()):
        raise SourceNotFound(f"there is no folder {source}")
    try:
        return source, hub.commit_of(source, recipe.model.revision)
    except RunnerError as error:
        cause = str(error)
        if "/" not in source:
            cause = f"there is no run or folder {source}, and {cause}"
        if isinstance(error, UserError):
            raise SourceNotFound(cause) from None
        raise HubUnreachable(cause) from None


def pinned_model(settings: Model, recipe: Recipe) -> Model:
    """Returns the settings with their only `source` pinned to a folder, or to a Hub commit."""
    source, commit = find_model((settings.source or [])[0], recipe.replace(model=settings))
    return settings.model_copy(update={"source": [source], "revision": commit})


def judge_settings(entry: dict[str, Any]) -> Model:
    """Returns the settings that load a local judge. A folder's `revision` is only its digest."""
    is_folder = os.path.isdir(entry["model"]) or os.path.isabs(entry["model"])
    return Model(source=[entry["model"]], revision=None if is_folder else entry.get("revision"))


def _pin_judge(entry: Entry, recipe: Recipe) -> Any:
    if not is_judge(entry) or "endpoint" in entry:
        return entry
    try:
        model = pinned_model(judge_settings(entry), recipe)
    except RunnerError as error:
        cause = with_full_stop(str(error).removeprefix("model.source: "))
        kind = UserError if isinstance(error, UserError) else RunFailed
        raise kind(f"The model of the judge: {cause}") from None
    (source,) = model.source or []
    revision = describe_model(source, model.revision, cache_of(recipe))
    return entry | {"model": source, "revision": revision}


def pin_judges(recipe: Recipe) -> Recipe:
    """Gives each local judge an exact `model`, and as its `revision` a commit or a digest."""
    if not recipe.judges:
        return recipe
    if recipe.rewards:
        rewards = [_pin_judge(entry, recipe) for entry in recipe.rewards]
        recipe = recipe.replace("objective", rewards=rewards)
    return recipe.replace(metrics=[_pin_judge(entry, recipe) for entry in recipe.metrics])


def _pin_source(source: Source) -> Source:
    if not source.on_hub:
        return source
    with prefix_errors("data"):
        commit = hub.commit_of(source.path, source.revision, "dataset")
    return source.model_copy(update={"revision": commit})


def pin_data(recipe: Recipe) -> Recipe:
    """Returns the recipe with the revision of each Hub data set pinned to a commit."""
    data = recipe.data
    return recipe.replace(
        "data",
        train=[_pin_source(source) for source in data.train],
        eval=data.eval and [_pin_source(source) for source in data.eval],
        also_eval={
            name: [_pin_source(source) for source in sources]
            for name, sources in data.also_eval.items()
        },
    )


def _final_weights_of(run: Run) -> Path:
    """Returns the file of a run's final weights, or raises with advice on what to name instead."""
    try:
        return checkpoints.final_weights(run)
    except UserError as error:
        has_checkpoints = bool(checkpoints.list_checkpoints(run))
        hint = "Name one of its checkpoints." if has_checkpoints else "Use model.source instead."
        raise UserError(f"{error} {hint}") from None


def initial_weights(reference: str, output_dir: str) -> Path:
    """Returns the weights file for `train.init_from`, which names a file, a checkpoint or a run."""
    path = Path(absolute(reference))
    with prefix_errors("train.init_from"):
        folder = path.parent if path.is_file() else path
        is_checkpoint = (folder / checkpoints.STATE).exists()
        fault = checkpoints.find_damage(folder) if is_checkpoint else None
        if fault:
            raise UserError(f"{folder} is damaged: {fault}")
        if path.is_file():
            return path
        if is_checkpoint:
            return path / checkpoints.WEIGHTS
        return _final_weights_of(open_run(reference, output_dir))
