"""A Hub repository's commit and files. The local cache comes first, so a push changes no id.

Importing huggingface_hub takes time, so that is left until a file is missing.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from runner.config.schema import Model
from runner.errors import UserError, as_sentence

# Transformers takes a file that it failed to get for one that does not exist. The last of these
# stands for all in the cache.
_TOKENIZER_FILES = ("tokenizer.json", "chat_template.jinja", "special_tokens_map.json",
                    "added_tokens.json", "generation_config.json",
                    "tokenizer_config.json")  # fmt: skip
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json",
                   "video_preprocessor_config.json")  # fmt: skip
SAFE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
NO_SAFETENSORS = "it has no safetensors. To load .bin weights, type model.allow_pickle=true"


def _repository(repo_id: str, repo_type: str = "model") -> Path:
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{user_cache}/huggingface"
    cache = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    name = "--".join([f"{repo_type}s", *repo_id.split("/")])
    return Path(os.path.expandvars(cache or f"{home}/hub")).expanduser() / name


def commit_of(repo_id: str, revision: str | None, repo_type: str = "model") -> str:
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    reference = _repository(repo_id, repo_type) / "refs" / (revision or "main")
    if not reference.is_file():
        from runner.runs.downloads import download

        # Asking records the commit even where the repository has no such file.
        download(
            repo_id, "config.json" if repo_type == "model" else "README.md", revision, repo_type
        )
        if not reference.is_file():
            raise UserError(f"{repo_id} was not found, on disk or on the Hub. Check the name")
    return reference.read_text().strip()


def folder_of(source: str, commit: str | None) -> Path:
    """Where the files of a pinned model are, or will be."""
    return _repository(source) / "snapshots" / commit if commit else Path(source)


def stamp_of(model: Model, *more: Path) -> list[tuple[str, int, int]]:
    """Changes with any file of a model that is a folder, or of further folders."""
    folders = [Path(source) for source in model.source or [] if not model.revision]
    files = [file for folder in [*folders, *more] for file in sorted(folder.iterdir())]
    return [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.suffix != ".md"]


def _fetch(source: str, commit: str | None, name: str, shown: bool = False) -> bool:
    """Whether the model has such a file. If so, it is now on disk."""
    if (folder_of(source, commit) / name).is_file():
        return True
    if not commit or (_repository(source) / ".no_exist" / commit / name).exists():
        return False
    from runner.runs.downloads import download

    with as_sentence("model.source"):
        return download(source, name, commit, shown=shown) is not None


def has_file(model: Model, name: str) -> bool:
    return (folder_of((model.source or [])[0], model.revision) / name).is_file()


def config_of(model: Model) -> dict[str, Any]:
    """The base's `config.json`. Transformers will say what is wrong with a damaged one."""
    if not model.source:
        return model.architecture or {}
    _fetch(model.source[0], model.revision, "config.json")
    try:
        file = folder_of(model.source[0], model.revision) / "config.json"
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def fetch_tokenizer(source: str, commit: str | None) -> None:
    cached = (folder_of(source, commit) / name for name in ("vocab.json", _TOKENIZER_FILES[-1]))
    if not any(file.is_file() for file in cached):
        for name in ("config.json", *_TOKENIZER_FILES):
            _fetch(source, commit, name)


def fetch_processor(source: str, commit: str | None) -> None:
    """A multimodal model's files for images and sound, which its export keeps."""
    for name in (*PROCESSOR_FILES, "chat_template.json"):
        _fetch(source, commit, name)


def _shards(file: Path) -> list[str]:
    if file.suffix != ".json":
        return [file.name]
    try:
        return sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError):
        raise UserError(f"model.source: {file} is damaged.") from None


def _weight_names(model: Model) -> tuple[str, ...]:
    return SAFE_WEIGHTS + _PICKLED_WEIGHTS * model.allow_pickle


def has_weights(model: Model) -> bool:
    folder = folder_of((model.source or [])[0], model.revision)
    return any(
        file.is_file() and all((folder / shard).is_file() for shard in _shards(file))
        for file in (folder / name for name in _weight_names(model))
    )


def fetch_weights(model: Model) -> None:
    if not model.source or not model.revision or has_weights(model):
        return
    source, commit = model.source[0], model.revision
    for name in _weight_names(model):
        if _fetch(source, commit, name, shown=not name.endswith(".json")):
            for shard in _shards(folder_of(source, commit) / name):
                _fetch(source, commit, shard, shown=True)
            return
    cause = "it has no weights" if model.allow_pickle else NO_SAFETENSORS
    raise UserError(f"model.source: {cause}.")
