"""Tells runs from the other models that `eval`, `generate` and `serve` take, and sets those up."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.api.calls import RunReference, compose_call, folder_or_id, open_for_loading
from runner.config.answer_schema import AUTO
from runner.config.compose import with_overrides
from runner.config.input_files import with_absolute_paths
from runner.config.judge_entries import endpoint_url
from runner.config.model_settings import Vocab
from runner.config.overrides import quote
from runner.config.saved import slug
from runner.config.schema import Hardware, Model, Recipe
from runner.config.sources import HUB_ID
from runner.endpoints.api_keys import allow_key_for
from runner.endpoints.connection import require_client
from runner.errors import RunnerError, UserError, prefix_errors, with_full_stop
from runner.runs.folder import RUN_NAME, Run, find_run
from runner.runs.pinning import HubUnreachable, SourceNotFound, pinned_model
from runner.runs.prompted_model import PromptedModel
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.shots import shots_for

_LOADING_KEYS = (
    "model.revision",
    "model.trust_remote_code",
    "model.allow_pickle",
    "model.processor_args",
)
_TEMPLATE_KEYS = ("data.template", "data.template_args")


@dataclass(frozen=True)
class ModelName:
    """A model that the user has named, and that is no run here."""

    name: str
    endpoint: str | None = None


def key_of(override: str) -> str:
    """Returns an override's key, which for any setting of the processor is that of them all."""
    key = override.lstrip("+~").partition("=")[0]
    return "model.processor_args" if key.startswith("model.processor_args.") else key


def is_about_prompting(word: str) -> bool:
    """Returns whether a word of the command line sets how a model that is no run is prompted."""
    return bool(re.match(r"\+*(recipe|data(\.[\w.]+)?|model\.[\w.]+)=", word))


def is_only_for_models(override: str) -> bool:
    """Returns whether an override of `eval` applies to no run, but to the models beside it."""
    return key_of(override) in ("data.shots", *_LOADING_KEYS)


def _is_run(reference: RunReference, output_dir: str | Path) -> bool:
    try:
        find_run(folder_or_id(reference), output_dir)
    except UserError:
        return False
    return True


def _is_meant_as_run(reference: RunReference, output_dir: str | Path) -> bool:
    """Returns whether a name stands for a run, even one that is missing or mistyped.

    Such a name is never looked up on the Hub, where anyone could publish a model under it.
    """
    name = str(folder_or_id(reference))
    if isinstance(reference, Run) or _is_run(reference, output_dir):
        return True
    if Path(name).expanduser().joinpath("config.json").is_file():
        return False
    is_recipe_name = not HUB_ID.fullmatch(name) and Path(output_dir, slug(name)).is_dir()
    return not name or is_recipe_name or bool(RUN_NAME.fullmatch(Path(name).name))


def _at_endpoint(
    references: Sequence[RunReference], output_dir: str | Path, endpoint: str
) -> list[RunReference | ModelName]:
    """Gives the endpoint each name that is nothing on this machine, or else the last name."""
    with prefix_errors("--endpoint", ValueError):
        url = endpoint_url(endpoint)
    require_client()
    allow_key_for(url)
    is_here = [
        _is_run(each, output_dir) or Path(folder_or_id(each), "config.json").is_file()
        for each in references
    ]
    if all(is_here):
        is_here[-1] = False
    return [
        each if here else ModelName(each.id if isinstance(each, Run) else str(each), url)
        for each, here in zip(references, is_here, strict=True)
    ]


def open_models(
    references: Sequence[RunReference],
    output_dir: str | Path,
    trust_code: bool,
    endpoint: str | None = None,
) -> list[Run | ModelName]:
    """Opens each run among the references, and returns the other ones as names."""
    located = _at_endpoint(references, output_dir, endpoint) if endpoint else references
    models: list[Run | ModelName] = []
    for each in located:
        if isinstance(each, ModelName):
            models.append(each)
        elif _is_meant_as_run(each, output_dir):
            models.append(open_for_loading(each, output_dir, trust_code))
        else:
            models.append(ModelName(str(each)))
    return list(dict.fromkeys(models))


def recipe_for_models(
    name: str, overrides: Sequence[str], output_dir: str | Path, trust_code: bool, is_eval: bool
) -> Recipe:
    """Composes the data and the metrics for models that have no run beside them to take these from.

    Without training data, the rows of `data.eval` stand in for it, and give `data.choices=auto`.
    `name` is the first model's, which may be a mistyped run.
    """
    keys = list(map(key_of, overrides))
    for key, line in zip(keys, overrides, strict=True):
        is_data = key in ("recipe", "data") or key.startswith("data.")
        if not (is_data or key in _LOADING_KEYS or (is_eval and key == "metrics")):
            raise UserError(
                f"{line}: a model that is no run takes only recipe, {'metrics, ' * is_eval}"
                f"{', '.join(_LOADING_KEYS)}, and keys under data and hardware."
            )
    lines = [line for line in overrides if not is_only_for_models(line)]
    lines.append(f"output_dir={quote(str(output_dir))}")
    _, composed = compose_call(lines, None, trust_code=trust_code, trains=False)
    recipe = composed.recipe
    data = recipe.data
    if not any(key in ("recipe", "data") or key.startswith("data.train") for key in keys):
        if is_eval and not data.eval:
            raise UserError(
                f"{name} is no run folder and no run id; `python -m runner runs` lists the runs. "
                "If it is a model, name the rows to score with data.eval=FILE or recipe=NAME."
            )
        if not data.eval and AUTO in (data.choices, data.schema):
            key = "data.choices" if data.choices else "data.schema"
            raise UserError(f"{key}=auto needs answers to learn from; add data.train=FILE.")
        if "data.shots" in keys and "data.shots=0" not in overrides:
            raise UserError("data.shots takes its rows from data.train; add data.train=FILE.")
        recipe = recipe.replace("data", train=data.eval or data.train)
    if not (is_eval or {"recipe", "data.holdout"} & set(keys)):
        recipe = recipe.replace("data", holdout=0.0)
    # These keys steer training by a score, which may not be among those asked for now.
    recipe = recipe.replace("train", best_by="eval_loss", keep_best=False, patience=None)
    return with_absolute_paths(recipe.replace("sweep", metric="auto"))


def _pinned(name: str, settings: Model, recipe: Recipe) -> Model:
    try:
        return pinned_model(settings, recipe)
    except RunnerError as error:
        cause = with_full_stop(str(error).removeprefix("model.source: "))
        if not isinstance(error, SourceNotFound | HubUnreachable):
            raise UserError(cause) from None
        raise type(error)(
            f"{name} is no run folder, no run id in {Path(recipe.output_dir).name} and no model: "
            f"{cause} `python -m runner runs` lists the runs."
        ) from None


def refuse_local_settings(overrides: Sequence[str]) -> None:
    """Refuses overrides that have no effect if every model is behind an endpoint."""
    for key in map(key_of, overrides):
        if key.startswith(("hardware", "model.", *_TEMPLATE_KEYS)):
            raise UserError(f"{key} has no effect on a model behind an endpoint.")


def prompted_model(
    model: ModelName,
    recipe: Recipe,
    overrides: Sequence[str],
    trust_code: bool,
    scored: Sequence[HeldOutSet] = (),
) -> PromptedModel:
    """Sets a model up with the `data` of a recipe, and with the overrides that are only for it.

    It keeps its own chat template, unless an override names another. No shot has a prompt of the
    `scored` sets.
    """
    settings = Model(source=[model.name], trust_remote_code=trust_code)
    if own_lines := list(filter(is_only_for_models, overrides)):
        changed = with_overrides(recipe.replace(model=settings), own_lines)
        settings = changed.model
        recipe = recipe.replace("data", shots=changed.data.shots)
    if not model.endpoint:
        settings = _pinned(model.name, settings, recipe)
    shots = shots_for(recipe, scored)
    if "data.template" not in map(key_of, overrides):
        recipe = recipe.replace("data", template="auto")
    recipe = recipe.replace(model=settings, hardware=Hardware(), vocab=Vocab())
    return PromptedModel(model.name, recipe, model.endpoint, shots)
