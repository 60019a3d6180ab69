"""Checks whether a run's exports, `adapter/` and `model/`, are still as they were written."""

import json
from pathlib import Path

from runner.runs import checksums
from runner.runs.checksums import CHECKSUMS
from runner.runs.folder import Run

_TEMPLATE = "chat_template.jinja"
_EXPORT_SUFFIXES = (".json", ".safetensors", ".jinja", ".model", ".py")


def _required_files(run: Run, folder: Path) -> list[str]:
    """Returns the names of the files that a run's `adapter/` or `model/` folder must have."""
    index = folder / "model.safetensors.index.json"
    if folder == run.adapter_dir:
        names = ["adapter_config.json", "adapter_model.safetensors"]
    elif any(folder.glob("model-*-of-*.safetensors")) or index.exists():
        names = ["config.json", index.name]
    else:
        names = ["config.json", "model.safetensors"]
    names += ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    if run.is_chat:
        names.append(_TEMPLATE)
    return names


def _is_well_formed(file: Path) -> bool:
    """Returns whether a file can be parsed, and for a weights index, whether its shards can too."""
    from safetensors import SafetensorError, safe_open

    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "np"):
                return True
        if file.suffix == ".json":
            shards = json.loads(file.read_bytes()).get("weight_map", {}).values()
            return all(_is_well_formed(file.with_name(name)) for name in set(shards))
        text = file.read_text(encoding="utf-8")
        return bool(text) and "\0" not in text
    except (SafetensorError, OSError, ValueError, AttributeError):
        return False


def _is_template_truncated(run: Run, folder: Path) -> bool:
    """Returns whether one chat template of `adapter/` and `model/` is only the other's start.

    `folder` says which of the run's two folders to check.
    """
    template = (folder / _TEMPLATE).read_bytes()
    for export in (run.adapter_dir, run.model_dir):
        if (export / _TEMPLATE).is_file():
            other = (export / _TEMPLATE).read_bytes()
            if other != template and other.startswith(template):
                return True
    return False


def _check_without_checksums(run: Run, folder: Path) -> str | None:
    """Describes a missing or malformed file in a run's `adapter/` or `model/`, or returns None.

    This is for folders written by the runner's first release, which wrote no checksums.
    """
    for name in _required_files(run, folder):
        if not _is_well_formed(folder / name):
            return f"{name} is {'damaged' if (folder / name).exists() else 'missing'}"
    if run.is_chat and _is_template_truncated(run, folder):
        return f"{_TEMPLATE} is cut short"
    return None


def find_damage(run: Run, folder: Path, reread: bool = False) -> str | None:
    """Describes what is missing or damaged in a run's `adapter/` or `model/`, or returns None.

    A large file's cached digest is used while the file is unchanged. With `reread`, every file is
    hashed again.
    """
    if not folder.is_dir():
        return "it is missing"
    if not (folder / CHECKSUMS).exists():
        return _check_without_checksums(run, folder)
    digest = checksums.digest_file if reread else run.cache.file_digest
    return checksums.find_damage(folder, _required_files(run, folder), digest)


def is_intact(run: Run, folder: Path) -> bool:
    """Returns whether a run's `adapter/` or `model/` folder exists and is undamaged."""
    return not find_damage(run, folder)


def damaged(run: Run, reread: bool = False) -> list[Path]:
    """Returns those of the run's `adapter/` and `model/` folders that are damaged.

    A missing folder does not count, because it may have been removed on purpose.
    """
    folders = (run.adapter_dir, run.model_dir)
    return [folder for folder in folders if folder.is_dir() and find_damage(run, folder, reread)]


def added_files(folder: Path) -> list[str]:
    """Returns the files that someone added to `adapter/` or `model/`, which a rebuild loses."""
    names = checksums.files_in(folder)
    if (folder / CHECKSUMS).exists():
        return sorted(set(names) - checksums.read_checksums(folder).keys())
    return [name for name in names if not name.endswith(_EXPORT_SUFFIXES)]
