"""Whether a run's `adapter/` and `model/` are still as they were written."""

import json
from pathlib import Path

from runner.runs import checksums
from runner.runs.checksums import CHECKSUMS
from runner.runs.folder import Run

_TEMPLATE = "chat_template.jinja"


def _needed(run: Run, folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if folder == run.adapter_dir:
        own = ["adapter_config.json", "adapter_model.safetensors"]
    elif any(folder.glob("model-*-of-*.safetensors")) or index.exists():
        own = ["config.json", index.name]
    else:
        own = ["config.json", "model.safetensors"]
    usual = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    return [*own, *usual, *[_TEMPLATE] * run.is_chat]


def _is_whole(file: Path) -> bool:
    """As far as its format tells. A shard that is missing shows in its index."""
    from safetensors import SafetensorError, safe_open

    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "np"):
                return True
        if file.suffix == ".json":
            shards = json.loads(file.read_bytes()).get("weight_map", {}).values()
            return all(_is_whole(file.with_name(name)) for name in set(shards))
        return "\0" not in (text := file.read_text(encoding="utf-8")) and bool(text)
    except (SafetensorError, OSError, ValueError, AttributeError):
        return False


def _fault_in_form(run: Run, folder: Path) -> str | None:
    """For an export without checksums, as the first release wrote them."""
    for name in _needed(run, folder):
        if not _is_whole(folder / name):
            return f"{name} is {'damaged' if (folder / name).exists() else 'missing'}"
    twins = (each / _TEMPLATE for each in (run.adapter_dir, run.model_dir))
    if run.is_chat:
        own = (folder / _TEMPLATE).read_bytes()
        if any(text != own and text.startswith(own) for text in map(_content, twins)):
            return f"{_TEMPLATE} is cut short"
    return None


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def fault_in(run: Run, folder: Path, reread: bool = False) -> str | None:
    """Unless it is to be `reread`, a large file is hashed again only once it has been touched."""
    if not folder.is_dir():
        return "it is missing"
    if not (folder / CHECKSUMS).exists():
        return _fault_in_form(run, folder)
    digest = checksums.digest_file if reread else run.cache.file_digest
    return checksums.fault_in(folder, _needed(run, folder), digest)


def is_whole(run: Run, folder: Path) -> bool:
    return not fault_in(run, folder)


def damaged(run: Run, reread: bool = False) -> list[Path]:
    """An export that is not there at all may have been removed on purpose."""
    folders = (run.adapter_dir, run.model_dir)
    return [folder for folder in folders if folder.is_dir() and fault_in(run, folder, reread)]


def added_files(folder: Path) -> list[str]:
    """What someone has put there since, and nothing would make again."""
    names = checksums.files_in(folder)
    if (folder / CHECKSUMS).exists():
        return sorted({*names} - checksums.listed_in(folder).keys())
    return [
        n for n in names if not n.endswith((".json", ".safetensors", ".jinja", ".model", ".py"))
    ]
