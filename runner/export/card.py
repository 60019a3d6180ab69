"""The model card in `adapter/` and `model/`. It is made to be published: no paths, no secrets."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from runner.config.private import hide
from runner.config.saved import RECIPE
from runner.config.yaml_files import escape, read_yaml, to_yaml, unescape
from runner.runs import storage
from runner.runs.checksums import CARD
from runner.runs.folder import Run
from runner.runs.summary import Lineage, Summary
from runner.scoring.metrics import score_lines
from runner.system.console import log

_SECRET_KEY = re.compile(r"(^|_)(token|secret|password|api_key)$")
_SECRET_VALUE = re.compile(r"\b(hf_|sk-)[\w-]{16,}|(?<=://)[^/\s]+@")


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _public(item) for key, item in value.items() if not _SECRET_KEY.search(key)}
    if isinstance(value, list):
        return [_public(item) for item in value]
    if isinstance(value, str):
        path = PurePath(value)
        return path.name if path.is_absolute() else _SECRET_VALUE.sub("[removed]", value)
    return value


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def _shown(private: list[str], value: Any) -> Any:
    return _public(hide(private, value))


def _scores_part(summary: Summary) -> str:
    if not summary.scores:
        return "No data was held out."
    rows = [("Score", "Before", "After", "95% interval"), ("---",) * 4, *score_lines(summary)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows)


def _recipe_part(run: Run) -> str:
    """From the file as it is stored, so that a card of any release can be recognised."""
    settings = unescape(read_yaml(run.path / RECIPE)) | {"private": []}
    return _fenced(to_yaml(escape(_shown(run.private, settings))))


def _card(run: Run, summary: Summary, folder: Path) -> str:
    recipe, lineage = run.stored_recipe, summary.lineage or Lineage()
    is_adapter, public = folder == run.adapter_dir, partial(_shown, recipe.private)
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["recipe-runner", *({recipe.adapter.kind} - {"none"})],
    }
    if recipe.model.revision and recipe.model.source == public(recipe.model.source or []):
        metadata["base_model"] = lineage.base_model
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
    if datasets := [s.path for s in recipe.data.train if s.on_hub and s.path == public(s.path)]:
        metadata["datasets"] = datasets
    origin = lineage.model_dump(exclude_none=True, exclude={"base_files"})
    origin["data_hashes"] = [{public(name): digest} for name, digest in lineage.data_hashes.items()]
    title = re.sub(r"[^\w .-]", lambda found: f"&#{ord(found[0])};", public(summary.name))
    parts = [
        f"---\n{to_yaml(metadata)}---",
        f"# {title}",
        f"{'An adapter' if is_adapter else 'A model'} from Recipe Runner's run {summary.id}: "
        f"{summary.steps:,} steps on {summary.train_examples:,} examples.",
        "## Scores",
        _scores_part(summary),
        "## Lineage",
        _fenced(to_yaml(public(origin))),
        "## Recipe",
        _recipe_part(run),
    ]
    return "\n\n".join(parts) + "\n"


def write_card(run: Run, summary: Summary, folder: Path) -> None:
    """For an export that was just written."""
    storage.write_text(folder / CARD, _card(run, summary, folder))


def is_edited(run: Run, folder: Path) -> bool:
    """Whether the card in this export, or in a set-aside copy of it, holds the user's own words."""
    file, export = folder / CARD, run.path / folder.name.partition(".")[0]
    if not file.is_file():
        return False
    return file.read_text(encoding="utf-8", errors="replace") != _card(run, run.summary, export)


def _replace_part(file: Path, old: str, new: str) -> bool:
    """False if the user has changed that part. Every other byte of the file stays as it is."""
    content = file.read_bytes()
    for line_end in ("\n", "\r\n"):
        before, after = (part.replace("\n", line_end).encode() for part in (old, new))
        if before in content:
            with storage.atomic_path(file) as scratch:
                scratch.write_bytes(content.replace(before, after, 1))
            return True
    return False


@contextmanager
def updating_cards(run: Run) -> Iterator[None]:
    """Brings the cards' scores and recipe up to date with what the block saves in the run."""
    old_scores, old_recipe = _scores_part(run.summary), _recipe_part(run)
    yield
    summary = run.summary
    for folder in (run.adapter_dir, run.model_dir):
        if folder.is_symlink() or not folder.is_dir():
            continue
        if not (card := folder / CARD).is_file():
            write_card(run, summary, folder)
            continue
        _replace_part(card, old_recipe, _recipe_part(run))
        if not _replace_part(card, old_scores, _scores_part(summary)):
            log.warning(f"The scores in {card} were edited, so they are not updated.")
