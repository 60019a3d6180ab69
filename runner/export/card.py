"""Writes the model cards in `adapter/` and `model/`. They hold no local paths and no secrets.

A card counts as edited by the user if it differs from what this module would write, and from what
run folder format 1 first held. So any change to the text makes existing cards count as edited.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.saved import RECIPE
from runner.config.schema import Recipe
from runner.config.yaml_files import (
    escape,
    read_yaml,
    recipe_settings,
    recipe_to_yaml,
    to_yaml,
    unescape,
)
from runner.export.card_metadata import origin_metadata, publishable, results_metadata
from runner.export.card_usage import usage_example
from runner.runs import storage
from runner.runs.checksums import CARD
from runner.runs.folder import Run
from runner.runs.summary import Lineage, Summary
from runner.scoring.metrics import score_lines
from runner.system.console import count, log

# The schema has no default for these sections' `kind`, but the shipped configuration does.
_DEFAULT_KINDS = {"adapter": {"kind": "lora"}, "optimizer": {"kind": "adamw"}}
_SCHEMA_PART = """## Structured answers

The model answers in JSON, and was trained and scored with the JSON Schema in `schema.json`. A
server restricts its answers only if it is given that schema.

| Server | How to give it the schema |
| --- | --- |
| vLLM | In each request, `response_format`: `{"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}` |
| llama.cpp | On the command line, `--json-schema-file schema.json` |
| Ollama | In each request, `format`: `SCHEMA` |"""  # noqa: E501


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


def _whole_recipe_part(run: Run) -> str:
    """Returns the code block with every key of the saved recipe, as earlier releases wrote it."""
    settings = unescape(read_yaml(run.path / RECIPE)) | {"private": []}
    return _fenced(to_yaml(escape(publishable(run.private, settings))))


def _recipe_part(run: Run) -> str:
    """Returns the code block with those of the run's settings that differ from the defaults."""
    recipe = run.stored_recipe
    left_out = {"sweep", "private", "output_dir"}
    changed = recipe.model_dump(exclude_defaults=True, exclude=left_out)
    changed["training_revision"] = recipe.training_revision  # This says which defaults apply.
    settings: dict[str, Any] = {}
    for name, value in recipe_settings(recipe).items():
        if isinstance(value, dict):
            value = {key: value[key] for key in value if key in changed.get(name, {})}
        if name in changed and value not in ({}, _DEFAULT_KINDS.get(name)):
            settings[name] = value
    return _fenced(to_yaml(escape(publishable(recipe.private, settings))))


def _card(run: Run, summary: Summary, folder: Path, as_first_written: bool = False) -> str:
    """Returns a card's text. `as_first_written` gives that of earlier releases, to recognize it."""
    recipe = run.stored_recipe
    lineage = summary.lineage or Lineage()
    is_adapter = folder == run.adapter_dir
    public = partial(publishable, recipe.private)
    metadata = origin_metadata(recipe, summary, lineage, is_adapter)
    usage = []
    if not as_first_written:
        metadata |= _license_metadata(recipe) | results_metadata(recipe, summary)
        usage = ["## Usage", usage_example(run, summary, is_adapter)]
    origin = lineage.model_dump(exclude_none=True, exclude={"base_files"})
    origin["data_hashes"] = [{public(name): digest} for name, digest in lineage.data_hashes.items()]
    title = re.sub(r"[^\w .-]", lambda match: f"&#{ord(match[0])};", public(summary.name))
    parts = [
        f"---\n{to_yaml(metadata)}---",
        f"# {title}",
        f"{'An adapter' if is_adapter else 'A model'} from Recipe Runner's run {summary.id}: "
        f"{summary.steps:,} steps on {summary.train_examples:,} examples.",
        *usage,
        *([_SCHEMA_PART] if recipe.data.schema else []),
        "## Scores",
        _scores_part(summary),
        "## Lineage",
        _fenced(to_yaml(public(origin))),
        "## Recipe",
        _whole_recipe_part(run) if as_first_written else _recipe_part(run),
    ]
    return "\n\n".join(parts) + "\n"


def _license_metadata(recipe: Recipe) -> dict[str, str]:
    return {"license": recipe.license} if recipe.license else {}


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
    written = (_card(run, run.summary, export, as_first) for as_first in (False, True))
    return file.read_text(encoding="utf-8", errors="replace") not in written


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


def _changing_parts(run: Run) -> dict[str, str]:
    """Returns the parts of a card that may change after training. One that it lacks is empty."""
    recipe, summary = run.stored_recipe, run.summary
    metadata = {"license": _license_metadata(recipe), "results": results_metadata(recipe, summary)}
    parts = {name: to_yaml(fields) if fields else "" for name, fields in metadata.items()}
    # The recipe comes first, because it repeats the line with the licence.
    return {"recipe": _recipe_part(run), "scores": _scores_part(summary)} | parts


def _update_edited(card: Path, old: dict[str, str], new: dict[str, str], whole_recipe: str) -> None:
    """Replaces those changing parts of an edited card that the user has left as they were."""
    _replace_part(card, whole_recipe, new["recipe"])
    is_replaced = {
        name: bool(old[name]) and _replace_part(card, old[name], new[name]) for name in new
    }
    if not is_replaced["scores"]:
        log.warning(f"The scores in {card} were edited, so they are not updated.")
    if new["license"] != old["license"] and not is_replaced["license"]:
        has_own = b"\nlicense:" in card.read_bytes().partition(b"\n---")[0]
        first_key = "---\nlibrary_name:"
        with_license = first_key.replace("\n", "\n" + new["license"])
        if has_own or not _replace_part(card, first_key, with_license):
            log.warning(f"The metadata of {card} was edited, so its licence is not updated.")


@contextmanager
def updating_cards(run: Run) -> Iterator[None]:
    """Updates the model cards with any scores and recipe that the `with` block saves in the run.

    The user's edits to a card are kept.
    """
    folders = (run.adapter_dir, run.model_dir)
    edited = [folder for folder in folders if is_edited(run, folder)]
    old, whole_recipe = _changing_parts(run), _whole_recipe_part(run)
    yield
    for folder in folders:
        if folder.is_symlink() or not folder.is_dir():
            continue
        if folder in edited:
            _update_edited(folder / CARD, old, _changing_parts(run), whole_recipe)
        else:
            write_card(run, run.summary, folder)


def set_license(run: Run, license: str | None) -> None:
    """Stores another licence in a finished run's recipe and model cards."""
    with run.writing(), updating_cards(run):
        saved = run.stored_recipe.replace(license=license)
        storage.write_text(run.path / RECIPE, recipe_to_yaml(saved))
