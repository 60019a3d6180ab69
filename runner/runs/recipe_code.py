"""Lists the custom code of a recipe or model that needs the user's consent, without running it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config import keys
from runner.config.judge_entries import is_judge
from runner.config.schema import Model, Recipe
from runner.config.scores import args_of, targets_of
from runner.config.user_code import user_files
from runner.errors import UserError
from runner.runs import hub
from runner.runs.cache import Cache
from runner.runs.checksums import digest_file
from runner.runs.folder import read_json
from runner.runs.permissions import Permission, record_folder

# A model can name code to import in each of these files, under the given key.
_CODE_KEY_BY_FILE = {
    "config.json": "auto_map",
    "tokenizer_config.json": "auto_map",
    "adapter_config.json": "megatron_config",
}
_DEFAULT_HYDRA_TARGETS = (".BasicLauncher", ".BasicSweeper", ".RecipeSweeper")
_ROLES = {
    "train.callbacks": "callback",
    "objective.rewards": "reward",
    "metrics": "metric",
    "data.transform": "transform",
}


def _code_references(folder: Path) -> dict[str, Any]:
    """Returns the settings by which a model folder's config files name code, by file name."""
    references = {}
    for name, key in _CODE_KEY_BY_FILE.items():
        settings = read_json(folder / name)
        if isinstance(settings, dict) and settings.get(key):
            references[name] = settings[key]
    return references


def has_code(folder: Path) -> bool:
    """Returns whether loading the model or adapter in this folder could run code that it names."""
    return bool(_code_references(folder)) or (folder / "custom_generate").is_dir()


def _describe_code(folder: Path) -> list[Any]:
    """Returns what identifies a model folder's code: its references and its files' digests."""
    files = sorted(file for file in folder.rglob("*.py") if file.is_file())
    return [
        _code_references(folder),
        {str(file.relative_to(folder)): digest_file(file) for file in files},
    ]


def export_permissions(folder: Path) -> list[Permission]:
    """Returns what the user must approve to run the code in a run's `adapter/` or `model/`."""
    if not has_code(folder):
        return []
    return [Permission(f"the code in {folder}", _describe_code(folder))]


def _source_permissions(model: Model, source: str) -> Iterator[Permission]:
    """Yields what the user must approve for one model's remote code and for its pickled weights."""
    if not (model.trust_remote_code or model.allow_pickle):
        return
    # A local model folder is loaded in preference to a Hub model of the same name.
    revision = None if Path(source, "config.json").is_file() else model.revision
    if model.trust_remote_code and revision:
        hub.fetch_tokenizer(source, revision)
    folder = hub.folder_of(source, revision)
    hub_reference = [source, revision] if revision or not folder.is_dir() else None
    if model.trust_remote_code and (has_code(folder) or not (folder / "config.json").exists()):
        key = "model.trust_remote_code"
        content = [key, hub_reference or _describe_code(folder)]
        yield Permission(f"the code that comes with {source} ({key})", content, key)
    has_safetensors = any((folder / name).is_file() for name in hub.SAFE_WEIGHTS)
    if model.allow_pickle and model.source and not has_safetensors:
        key = "model.allow_pickle"
        cache = Cache(record_folder().parent)
        pickles = sorted(folder.glob("*.bin*"))
        content = [key, hub_reference or [cache.file_digest(file) for file in pickles]]
        yield Permission(f"the pickled weights of {source} ({key})", content, key)


def model_permissions(model: Model) -> Iterator[Permission]:
    """Yields what the user must approve to load a base model's remote code and pickled weights.

    A model that has no pinned Hub commit and is not on disk cannot be inspected, so it is assumed
    to have whichever of the two `model.trust_remote_code` and `model.allow_pickle` allow.
    """
    if model.source:
        for source in model.source:
            yield from _source_permissions(model, source)
    elif model.tokenizer and model.tokenizer.source:
        yield from _source_permissions(model, model.tokenizer.source)


def _module_digests(target: str) -> dict[str, str] | None:
    """Returns the digests of the user's modules that `target` imports, or None if it is missing."""
    try:
        return {module: digest_file(file) for module, file in user_files(target).items()}
    except UserError:
        return None


def calls_endpoint(entry: Any) -> bool:
    return is_judge(entry) and "endpoint" in entry


def entry_permissions(key: str, entries: list[Any]) -> Iterator[Permission]:
    """Yields what the user must approve to run each `_target_` among metrics, rewards or callbacks.

    A function of an installed library needs consent too, because it may do anything, and so does
    a judge's endpoint, which is sent the rows. `key` is the recipe key that lists them.
    """
    for entry in entries:
        if calls_endpoint(entry):
            description = f"the endpoint {entry['endpoint']}, with {entry['model']} as a judge"
            content = [entry[name] for name in ("endpoint", "model", "rubric")]
            yield Permission(description, content, key)
        for target in targets_of([entry]):
            digests = _module_digests(target)
            if digests is not None:
                call = entry
                if key in ("metrics", "objective.rewards"):
                    call = [target, args_of(entry)] if args_of(entry) else target
                yield Permission(f"the {_ROLES[key]} {target}", [call, digests], key)


def is_in_working_folder(entry: Any) -> bool:
    """Returns whether a metric, reward or callback is the user's code in the working folder."""
    with suppress(UserError):
        files = [file for target in targets_of([entry]) for file in user_files(target).values()]
        return bool(files) and all(file.is_relative_to(Path.cwd()) for file in files)
    return False


def code_entries(recipe: Recipe) -> dict[str, list[Any]]:
    """Returns the recipe's callbacks, rewards, metrics and transforms, by recipe key."""
    return {
        "train.callbacks": recipe.train.callbacks,
        "objective.rewards": recipe.rewards,
        "metrics": recipe.metrics,
        "data.transform": recipe.data.transforms,
    }


def fetch_permissions(recipe: Recipe) -> list[Permission]:
    """Returns what the user must approve for the URLs in a recipe's data to be fetched."""
    data = recipe.data
    if data.images != "fetch":
        return []
    sources = [
        source.path for source in chain(data.train, data.eval or [], *data.also_eval.values())
    ]
    return [Permission("the download of the images that its rows name", sources, "data.images")]


def scorer_permissions(recipe: Recipe) -> list[Permission]:
    """Returns what the user must approve for the data, the rewards and the metrics in scoring."""
    transforms = entry_permissions("data.transform", recipe.data.transforms)
    rewards = entry_permissions("objective.rewards", recipe.rewards)
    metrics = entry_permissions("metrics", recipe.metrics)
    return [*transforms, *fetch_permissions(recipe), *rewards, *metrics]


def recipe_permissions(recipe: Recipe) -> list[Permission]:
    """Returns what the user must approve for the recipe's callbacks, rewards, metrics and model."""
    callbacks = entry_permissions("train.callbacks", recipe.train.callbacks)
    return [*callbacks, *scorer_permissions(recipe), *model_permissions(recipe.model)]


def hydra_permissions(settings: DictConfig) -> Iterator[Permission]:
    """Yields what the user must approve for each custom Hydra launcher, sweeper or callback."""
    hydra: Any = OmegaConf.to_container(settings)
    for key, target in keys.flatten(hydra, "hydra.").items():
        if key.endswith("._target_") and not str(target).endswith(_DEFAULT_HYDRA_TARGETS):
            key = key.removesuffix("._target_")
            yield Permission(f"{target} ({key})", [key, target, _module_digests(str(target))], key)
