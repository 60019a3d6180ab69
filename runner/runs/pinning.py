"""Pins what a recipe names loosely: a model's place, Hub revisions, weights and precision."""

import re
from pathlib import Path

from runner.config.input_files import absolute
from runner.config.machine import gpus
from runner.config.schema import Recipe
from runner.config.sources import Source
from runner.errors import RunFailed, RunnerError, UserError, as_sentence
from runner.runs import checkpoints, exports, hub
from runner.runs.folder import Run, open_run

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


_HUB_MODEL = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Missing(UserError):
    """This place in `model.source` does not exist, so the next one is tried."""


class Unreachable(RunFailed):
    """The Hub did not answer for this place, so the next one is tried."""


class Unmerged(UserError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"model.source: first run `python -m runner merge {folder}`.")
        self.folder = folder


def _model_of(run: Run) -> str:
    if not run.is_finished:
        raise UserError(f"model.source: the run {run.path} is {run.summary.status}; finish it.")
    if not run.model_dir.is_dir():
        raise Unmerged(run.path)
    if fault := exports.fault_in(run, run.model_dir):
        raise UserError(
            f"model.source: {run.model_dir} is damaged ({fault}). "
            f"`python -m runner merge {run.path}` rebuilds it."
        )
    return str(run.model_dir)


def run_at(place: str, output_dir: str) -> Run | None:
    """The run that a place in `model.source` names by its id, its folder or its `model/`."""
    folder = Path(absolute(place))
    if Run(folder).exists or re.fullmatch(r"r[0-9a-f]{3,}", place):
        return open_run(place, output_dir)
    is_a_runs_model = folder.name == "model" and Run(folder.parent).exists
    return open_run(folder.parent) if is_a_runs_model else None


def find_model(place: str, recipe: Recipe) -> tuple[str, str | None]:
    """A folder, or a Hub id with its commit."""
    if run := run_at(place, recipe.output_dir):
        return _model_of(run), None
    folder = Path(absolute(place))
    if (folder / "config.json").is_file():
        return str(folder), None
    if (folder / "adapter_config.json").is_file():
        raise UserError(f"model.source: {place} holds an adapter; name its run or merged model.")
    if folder.exists():
        raise UserError(f"model.source: {place} is no model folder: it has no config.json.")
    if not _HUB_MODEL.fullmatch(place) or ("/" in place and folder.parent.is_dir()):
        raise Missing(f"there is no folder {place}")
    try:
        return place, hub.commit_of(place, recipe.model.revision)
    except RunnerError as error:
        cause = f"there is no run or folder {place}, and " * ("/" not in place) + str(error)
        raise (Missing if isinstance(error, UserError) else Unreachable)(cause) from None


def _pin_source(source: Source) -> Source:
    if not source.on_hub:
        return source
    with as_sentence("data"):
        commit = hub.commit_of(source.path, source.revision, "dataset")
    return source.model_copy(update={"revision": commit})


def pin_data(recipe: Recipe) -> Recipe:
    data = recipe.data
    return recipe.replace(
        "data",
        train=[_pin_source(source) for source in data.train],
        eval=data.eval and [_pin_source(source) for source in data.eval],
        also_eval={name: list(map(_pin_source, each)) for name, each in data.also_eval.items()},
    )


def initial_weights(reference: str, output_dir: str) -> Path:
    path = Path(absolute(reference))
    with as_sentence("train.init_from"):
        folder = path.parent if path.is_file() else path
        if not (folder / checkpoints.STATE).exists():
            if path.is_file():
                return path
            run = open_run(reference, output_dir)
            try:
                return checkpoints.final_weights(run)
            except UserError as error:
                saved = checkpoints.list_checkpoints(run)
                hint = "Name one of its checkpoints." if saved else "Use model.source instead."
                raise UserError(f"{error} {hint}") from None
        if fault := checkpoints.fault_in(folder):
            raise UserError(f"{folder} is damaged: {fault}")
    return path if path.is_file() else path / checkpoints.WEIGHTS
