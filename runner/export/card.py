"""Writes the model cards in `adapter/` and `model/`. They hold no local paths and no secrets.

A card counts as edited by the user if it differs from what this module would write. So any change
to the generated text makes the cards of existing runs count as edited.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from runner.config.private import hide
from runner.config.saved import RECIPE
from runner.config.schema import Recipe
from runner.config.yaml_files import escape, read_yaml, to_yaml, unescape
from runner.runs import storage
from runner.runs.checksums import CARD
from runner.runs.folder import Run
from runner.runs.summary import Lineage, Summary
from runner.scoring.metrics import score_lines
from runner.system.console import count, log

_SECRET_KEY = re.compile(r"(^|_)(token|secret|password|api_key)$")
_SECRET_VALUE = re.compile(r"\b(hf_|sk-)[\w-]{16,}|(?<=://)[^/\s]+@")
_SCHEMA_PART = """## Structured answers

The model answers in JSON, and was trained and scored with the JSON Schema in `schema.json`. A
server restricts its answers only if it is given that schema.

| Server | How to give it the schema |
| --- | --- |
| vLLM | In each request, `response_format`: `{"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}` |
| llama.cpp | On the command line, `--json-schema-file schema.json` |
| Ollama | In each request, `format`: `SCHEMA` |"""  # noqa: E501


def _without_secrets(value: Any) -> Any:
    """Returns the value without what looks like a credential, and with paths cut to file names."""
    if isinstance(value, dict):
        return {
            key: _without_secrets(item)
            for key, item in value.items()
            if not _SECRET_KEY.search(key)
        }
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str):
        path = PurePath(value)
        return path.name if path.is_absolute() else _SECRET_VALUE.sub("[removed]", value)
    return value


def _publishable(private: list[str], value: Any) -> Any:
    """Returns the value without credentials, absolute paths and the strings in `private`.

    Those are the recipe's values that must not be shared, such as environment variables.
    """
    return _without_secrets(hide(private, value))


def _fenced(text: str) -> str:
    """Returns YAML text as a Markdown code block, whose fence no backticks in the text can end."""
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def _scores_part(summary: Summary) -> str:
    if not summary.scores:
        return "No data was held out."
    rows = [("Score", "Before", "After", "95% interval"), ("---",) * 4, *score_lines(summary)]
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in rows)
    overlaps = [
        f"{count(number, 'row')} of {f'the set `{name}`' if name else 'the held-out set'} had a "
        "prompt that this run or an earlier stage trained on, so its scores may be too good."
        for name, number in summary.overlap.items()
        if number
    ]
    return "\n\n".join([table, *overlaps])


def _recipe_part(run: Run) -> str:
    """Returns the card's code block with the run's recipe.

    The saved recipe is not upgraded to the current schema, so that a model card from an older
    release does not count as edited by the user.
    """
    settings = unescape(read_yaml(run.path / RECIPE)) | {"private": []}
    return _fenced(to_yaml(escape(_publishable(run.private, settings))))


def _front_matter(recipe: Recipe, lineage: Lineage, is_adapter: bool) -> dict[str, Any]:
    """Returns the model card's YAML metadata, which the Hub reads.

    It leaves out a base model or data set whose name holds a credential, an absolute path or a
    value from the recipe's `private` list, such as an environment variable's.
    """
    public = partial(_publishable, recipe.private)
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["recipe-runner"],
    }
    if recipe.adapter.kind != "none":
        metadata["tags"].append(recipe.adapter.kind)
    if recipe.model.revision and recipe.model.source == public(recipe.model.source or []):
        metadata["base_model"] = lineage.base_model
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
    on_hub = [source.path for source in recipe.data.train if source.on_hub]
    if datasets := [path for path in on_hub if path == public(path)]:
        metadata["datasets"] = datasets
    return metadata


def _card(run: Run, summary: Summary, folder: Path) -> str:
    recipe = run.stored_recipe
    lineage = summary.lineage or Lineage()
    is_adapter = folder == run.adapter_dir
    public = partial(_publishable, recipe.private)
    metadata = _front_matter(recipe, lineage, is_adapter)
    origin = lineage.model_dump(exclude_none=True, exclude={"base_files"})
    origin["data_hashes"] = [{public(name): digest} for name, digest in lineage.data_hashes.items()]
    title = re.sub(r"[^\w .-]", lambda match: f"&#{ord(match[0])};", public(summary.name))
    parts = [
        f"---\n{to_yaml(metadata)}---",
        f"# {title}",
        f"{'An adapter' if is_adapter else 'A model'} from Recipe Runner's run {summary.id}: "
        f"{summary.steps:,} steps on {summary.train_examples:,} examples.",
        *([_SCHEMA_PART] if recipe.data.schema else []),
        "## Scores",
        _scores_part(summary),
        "## Lineage",
        _fenced(to_yaml(public(origin))),
        "## Recipe",
        _recipe_part(run),
    ]
    return "\n\n".join(parts) + "\n"


def write_card(run: Run, summary: Summary, folder: Path) -> None:
    """Writes the run's model card into an export folder, replacing any card that is there."""
    storage.write_text(folder / CARD, _card(run, summary, folder))


def is_edited(run: Run, folder: Path) -> bool:
    """Returns whether the user has edited the model card in `folder`.

    The folder is the run's `adapter/` or `model/`, or a renamed one such as `model.damaged_*`.
    """
    file = folder / CARD
    export = run.path / folder.name.partition(".")[0]
    if not file.is_file():
        return False
    return file.read_text(encoding="utf-8", errors="replace") != _card(run, run.summary, export)


def _replace_part(file: Path, old: str, new: str) -> bool:
    """Replaces the first `old` in a file with `new`, or returns False if `old` is not in the file.

    Every other byte, and the file's kind of line ending, stay as they are.
    """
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
    """Updates the model cards with any scores and recipe that the `with` block saves in the run.

    The user's edits to a card are kept.
    """
    old_scores, old_recipe = _scores_part(run.summary), _recipe_part(run)
    yield
    summary = run.summary
    for folder in (run.adapter_dir, run.model_dir):
        if folder.is_symlink() or not folder.is_dir():
            continue
        card = folder / CARD
        if not card.is_file():
            write_card(run, summary, folder)
            continue
        _replace_part(card, old_recipe, _recipe_part(run))
        if not _replace_part(card, old_scores, _scores_part(summary)):
            log.warning(f"The scores in {card} were edited, so they are not updated.")
