"""Finds a Hub repository's commit and files, and downloads the files that are missing.

The local cache is asked before the Hub, so that a push to the repository changes no run's id.
huggingface_hub is imported on use, because help, typos and local models should not wait for it.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from runner.config.schema import Model
from runner.errors import UserError, prefix_errors

# We download these ourselves, because transformers treats a failed download as a file that does
# not exist. tokenizer_config.json comes last, so that finding it in the cache shows that the
# others were fetched.
_TOKENIZER_FILES = ("tokenizer.json", "chat_template.jinja", "special_tokens_map.json",
                    "added_tokens.json", "generation_config.json",
                    "tokenizer_config.json")  # fmt: skip
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json",
                   "video_preprocessor_config.json")  # fmt: skip
SAFE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
NO_SAFETENSORS = "it has no safetensors. To load .bin weights, type model.allow_pickle=true"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NO_FOLDER = Path(os.devnull)


def _cached_commit(repo_id: str, revision: str | None, repo_type: str) -> str | None:
    """Returns the commit that the local cache has recorded for a branch or tag, or None."""
    from huggingface_hub import errors, resolve_revision

    try:
        cached = resolve_revision(
            repo_id, revision=revision, repo_type=repo_type, local_files_only=True
        )
    except (errors.RevisionResolutionError, errors.HFValidationError):
        return None
    return cached.resolved


def commit_of(repo_id: str, revision: str | None, repo_type: str = "model") -> str:
    """Returns the commit that a revision names. The Hub is asked only if the cache lacks it."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    if commit := _cached_commit(repo_id, revision, repo_type):
        return commit
    from runner.runs.downloads import download

    # Requesting a file records the commit in the cache, even if the repository lacks that file.
    download(repo_id, "config.json" if repo_type == "model" else "README.md", revision, repo_type)
    if commit := _cached_commit(repo_id, revision, repo_type):
        return commit
    raise UserError(f"{repo_id} was not found, on disk or on the Hub. Check the name")


def folder_of(source: str, commit: str | None) -> Path:
    """Returns a model's local folder: the cached snapshot of `commit`, or else `source` itself.

    Nothing is downloaded. If the cache has no such snapshot, the result is a path that holds no
    files, so call this again after a download.
    """
    if not commit:
        return Path(source)
    if not _COMMIT.fullmatch(commit):  # A branch or tag, in a recipe that is not pinned yet.
        return _NO_FOLDER
    from huggingface_hub import errors, snapshot_download

    try:
        # Ignoring every file turns off the check that the snapshot is complete.
        snapshot = snapshot_download(
            source, revision=commit, local_files_only=True, ignore_patterns="*"
        )
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        return _NO_FOLDER
    return Path(snapshot)


def file_stamps(model: Model, *more: Path) -> list[tuple[str, int, int]]:
    """Returns the name, size and modification time of each file of a local model.

    The files in the folders `more` are included. The result serves as a cache key. Markdown files
    are left out, and so is a Hub model, whose commit already identifies its files.
    """
    model_folders = [] if model.revision else [Path(source) for source in model.source or []]
    stamps = []
    for folder in [*model_folders, *more]:
        for file in sorted(folder.iterdir()):
            if file.suffix != ".md":
                stat = file.stat()
                stamps.append((file.name, stat.st_size, stat.st_mtime_ns))
    return stamps


def _is_known_to_be_absent(repo_id: str, commit: str, name: str) -> bool:
    """Returns whether the local cache has recorded that the commit has no file of this name."""
    from huggingface_hub import _CACHED_NO_EXIST, errors, try_to_load_from_cache

    try:
        return try_to_load_from_cache(repo_id, name, revision=commit) is _CACHED_NO_EXIST
    except errors.HFValidationError:
        return False


def _fetch(source: str, commit: str | None, name: str, show_progress: bool = False) -> bool:
    """Downloads a model's file unless it is on disk, and returns whether the model has the file."""
    if (folder_of(source, commit) / name).is_file():
        return True
    if not commit or _is_known_to_be_absent(source, commit, name):
        return False
    from runner.runs.downloads import download

    with prefix_errors("model.source"):
        return download(source, name, commit, show_progress=show_progress) is not None


def has_file(model: Model, name: str) -> bool:
    """Returns whether the base model's file of this name is on disk. Nothing is downloaded."""
    return (folder_of((model.source or [])[0], model.revision) / name).is_file()


def config_of(model: Model) -> dict[str, Any]:
    """Returns the base model's `config.json`, or `model.architecture` if there is no base.

    A damaged file gives an empty dict, because transformers will explain the damage on loading.
    """
    if not model.source:
        return model.architecture or {}
    _fetch(model.source[0], model.revision, "config.json")
    try:
        file = folder_of(model.source[0], model.revision) / "config.json"
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def has_vision_tower(model: Model) -> bool:
    return bool(model.source and config_of(model).get("vision_config"))


def fetch_tokenizer(source: str, commit: str | None) -> None:
    """Downloads a model's config and tokenizer files, unless its tokenizer is already on disk."""
    folder = folder_of(source, commit)
    if (folder / "vocab.json").is_file() or (folder / "tokenizer_config.json").is_file():
        return
    for name in ("config.json", *_TOKENIZER_FILES):
        _fetch(source, commit, name)


def fetch_processor(source: str, commit: str | None) -> None:
    """Downloads the processor files of a multimodal model, so that its export can include them."""
    for name in (*PROCESSOR_FILES, "chat_template.json"):
        _fetch(source, commit, name)


def _shards(file: Path) -> list[str]:
    """Returns the names of the shards that an index lists, or a single weight file's own name."""
    if file.suffix != ".json":
        return [file.name]
    try:
        return sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError):
        raise UserError(f"model.source: {file} is damaged.") from None


def _weight_names(model: Model) -> tuple[str, ...]:
    return (*SAFE_WEIGHTS, *_PICKLED_WEIGHTS) if model.allow_pickle else SAFE_WEIGHTS


def has_weights(model: Model) -> bool:
    """Returns whether all the base model's weights are on disk, in a format that it may load."""
    folder = folder_of((model.source or [])[0], model.revision)
    for name in _weight_names(model):
        file = folder / name
        if file.is_file() and all((folder / shard).is_file() for shard in _shards(file)):
            return True
    return False


def fetch_weights(model: Model) -> None:
    """Downloads the missing weight files of a base model from the Hub, and shows the progress."""
    if not model.source or not model.revision or has_weights(model):
        return
    source, commit = model.source[0], model.revision
    for name in _weight_names(model):
        if _fetch(source, commit, name, show_progress=not name.endswith(".json")):
            for shard in _shards(folder_of(source, commit) / name):
                _fetch(source, commit, shard, show_progress=True)
            return
    cause = "it has no weights" if model.allow_pickle else NO_SAFETENSORS
    raise UserError(f"model.source: {cause}.")
