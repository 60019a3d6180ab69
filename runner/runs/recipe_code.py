"""Finds the code that a recipe or a model's folder would run, without running any of it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from runner.config import keys
from runner.config.schema import Model, Recipe
from runner.config.scores import targets_of
from runner.config.user_code import own_files
from runner.errors import UserError
from runner.runs import hub
from runner.runs.cache import Cache
from runner.runs.checksums import digest_file
from runner.runs.folder import read_json
from runner.runs.permissions import Permission, record_folder

# Files in which a model names code to import, and the keys that do it.
_NAMES_CODE = {
    "config.json": "auto_map",
    "tokenizer_config.json": "auto_map",
    "adapter_config.json": "megatron_config",
}
_HYDRAS_OWN = (".BasicLauncher", ".BasicSweeper", ".RecipeSweeper")
_ROLES = {"train.callbacks": "callback", "objective.rewards": "reward", "metrics": "metric"}


def _named_in(folder: Path) -> dict[str, Any]:
    stored = {name: read_json(folder / name) for name in _NAMES_CODE}
    return {
        name: settings[_NAMES_CODE[name]]
        for name, settings in stored.items()
        if isinstance(settings, dict) and settings.get(_NAMES_CODE[name])
    }


def has_code(folder: Path) -> bool:
    return bool(_named_in(folder)) or (folder / "custom_generate").is_dir()


def _code_in(folder: Path) -> list[Any]:
    files = sorted(file for file in folder.rglob("*.py") if file.is_file())
    return [_named_in(folder), {str(file.relative_to(folder)): digest_file(file) for file in files}]


def of_export(folder: Path) -> list[Permission]:
    return [Permission(f"the code in {folder}", _code_in(folder))] if has_code(folder) else []


def of_model(model: Model) -> Iterator[Permission]:
    """A model that is not pinned yet, and not on disk, may have any code."""
    tokenizer = model.tokenizer and model.tokenizer.source
    for source in model.source or ([tokenizer] if tokenizer else []):
        folder = hub.folder_of(source, model.revision)
        on_hub = [source, model.revision] if model.revision or not folder.is_dir() else None
        if model.trust_remote_code and model.revision:
            hub.fetch_tokenizer(source, model.revision)
        if model.trust_remote_code and (has_code(folder) or not (folder / "config.json").exists()):
            key = "model.trust_remote_code"
            content = [key, on_hub or _code_in(folder)]
            yield Permission(f"the code that comes with {source} ({key})", content, key)
        has_safetensors = any((folder / name).is_file() for name in hub.SAFE_WEIGHTS)
        if model.allow_pickle and model.source and not has_safetensors:
            key, digest = "model.allow_pickle", Cache(record_folder().parent).file_digest
            content = [key, on_hub or list(map(digest, sorted(folder.glob("*.bin*"))))]
            yield Permission(f"the pickled weights of {source} ({key})", content, key)


def _digests_behind(target: str) -> dict[str, str] | None:
    """Of the user's modules that it imports. None if there is no such module to import."""
    try:
        return {module: digest_file(file) for module, file in own_files(target).items()}
    except UserError:
        return None


def of_entries(key: str, entries: list[Any]) -> Iterator[Permission]:
    """Of metrics, rewards or callbacks. A library's function counts too: it may do anything."""
    for entry in entries:
        for target in targets_of([entry]):
            if (digests := _digests_behind(target)) is not None:
                call = entry if key == "train.callbacks" else target
                yield Permission(f"the {_ROLES[key]} {target}", [call, digests], key)


def is_in_working_folder(entry: Any) -> bool:
    with suppress(UserError):
        files = [file for target in targets_of([entry]) for file in own_files(target).values()]
        return bool(files) and all(file.is_relative_to(Path.cwd()) for file in files)
    return False


def entries_of(recipe: Recipe) -> dict[str, list[Any]]:
    """Its callbacks, rewards and metrics, by their keys."""
    return {
        "train.callbacks": recipe.train.callbacks,
        "objective.rewards": recipe.rewards,
        "metrics": recipe.metrics,
    }


def of_scorers(recipe: Recipe) -> list[Permission]:
    rewards = of_entries("objective.rewards", recipe.rewards)
    return [*rewards, *of_entries("metrics", recipe.metrics)]


def of_recipe(recipe: Recipe) -> list[Permission]:
    callbacks = of_entries("train.callbacks", recipe.train.callbacks)
    return [*callbacks, *of_scorers(recipe), *of_model(recipe.model)]


def of_hydra(settings: DictConfig) -> Iterator[Permission]:
    """Launchers, sweepers and callbacks other than the default ones."""
    hydra: Any = OmegaConf.to_container(settings)
    for key, target in keys.flatten(hydra, "hydra.").items():
        if key.endswith("._target_") and not str(target).endswith(_HYDRAS_OWN):
            key = key.removesuffix("._target_")
            yield Permission(f"{target} ({key})", [key, target, _digests_behind(str(target))], key)
