"""Records the base model and data that a run was made from, and detects later changes to them."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.config.schema import Recipe
from runner.config.sources import Source
from runner.errors import UserError
from runner.runs import checkpoints
from runner.runs.cache import cache_of, digest_value
from runner.runs.folder import ID_LENGTH, Run
from runner.runs.identity import ResolvedRecipe, library_versions, model_files
from runner.runs.summary import Lineage

# Only changes to these files count, because a base model's folder may gain notes and results.
_READ_BY_LIBRARIES = re.compile(r"config|token|template|vocab|merges|model|\.py$")
# These adapter keys decide how the adapter's stored weights change the base model.
_ADAPTER_FORM_KEYS = {"kind", "rank", "alpha", "dora", "rslora", "factor", "scale"}
_REMEDY = "Put it back, or run the recipe again with model.source where it now lies"


def _base_folder(recipe: Recipe) -> str | None:
    """Returns the folder of a resolved recipe's base model, or None if from the Hub or scratch."""
    return recipe.model.source[0] if recipe.model.source and not recipe.model.revision else None


def base_run(recipe: Recipe) -> Run | None:
    """Returns the run whose `model/` folder is this resolved recipe's base model, or None."""
    folder = _base_folder(recipe)
    if not folder:
        return None
    parent = Run(Path(folder).parent)
    return parent if parent.exists else None


def initial_run(recipe: Recipe) -> Run | None:
    """Returns the run that holds the weights in a resolved recipe's `train.init_from`, or None."""
    if not recipe.train.init_from:
        return None
    folders = Path(recipe.train.init_from).parents[:3]
    return next((run for run in map(Run, folders) if run.exists), None)


def lineage_of(resolved: ResolvedRecipe, **other_fields: Any) -> Lineage:
    """Returns the record of a run's base model, data files and library versions."""
    recipe = resolved.recipe
    folder = _base_folder(recipe)
    cache = cache_of(recipe)
    parent = base_run(recipe)
    hashes = {}
    for source in [*recipe.data.train, *(recipe.data.eval or [])]:
        if source.on_hub:
            hashes[source.path] = str(source.revision)
        else:
            hashes |= {str(file): cache.file_digest(file) for file in source.files()}
    return Lineage(
        base_model=recipe.model.source[0] if recipe.model.source else None,
        base_revision=resolved.settings.get("model.source"),
        base_files=model_files(folder, cache) if folder else {},
        base_run=parent.id if parent else None,
        init_from=recipe.train.init_from,
        data_hashes=hashes,
        library_versions=library_versions(),
        **other_fields,
    )


def _changed_base_files(lineage: Lineage, current: dict[str, str]) -> list[str]:
    """Returns the base model's files whose `current` digests differ from those at training time."""
    if digest_value(current) == lineage.base_revision:
        return []
    recorded = lineage.base_files
    if not recorded:  # The first release recorded only one digest for the whole folder.
        return ["its files"]
    changed = (name for name in current | recorded if current.get(name) != recorded.get(name))
    return sorted(filter(_READ_BY_LIBRARIES.search, changed))


def describe_base_change(run: Run) -> str | None:
    """Describes how a run's local base model has changed or vanished, or returns None.

    A base model from the Hub cannot change, because it is pinned by its commit.
    """
    folder = _base_folder(run.recipe)
    lineage = run.summary.lineage
    if not (folder and lineage):
        return None
    if not os.path.isdir(folder):
        parent = Run(Path(folder).parent)
        if parent.exists:
            return f"is gone from {folder}. `python -m runner merge {parent.path}` makes it again"
        return f"is gone from {folder}. {_REMEDY}"
    if changed := _changed_base_files(lineage, model_files(folder, run.cache)):
        return f"has changed since it was trained: {', '.join(changed[:3])} in {folder}. {_REMEDY}"
    return None


def require_same_base(run: Run) -> None:
    """Refuses a run whose local base model has changed or vanished since training."""
    if change := describe_base_change(run):
        raise UserError(f"The base model of run {run.id} {change}.")


def changed_files(run: Run, sources: list[Source]) -> list[Path]:
    """Returns the data sources' local files whose content matches no file that the run read."""
    recorded = set((run.summary.lineage or Lineage()).data_hashes.values())
    files = [file for source in sources if not source.on_hub for file in source.files()]
    return [file for file in files if run.cache.file_digest(file) not in recorded]


def has_lost_inputs(run: Run) -> bool:
    """Returns whether the base model or data at the recipe's paths is missing or has changed."""
    data = run.recipe.data
    try:
        return bool(
            changed_files(run, [*data.train, *(data.eval or [])]) or describe_base_change(run)
        )
    except UserError:
        return True


def cannot_resume(run: Run, cause: str) -> UserError:
    """Returns the error for an earlier release's run that cannot be resumed, with what to do."""
    saved = checkpoints.list_checkpoints(run)
    weights = shlex.quote(str(saved[-1])) if saved else "CHECKPOINT"
    run_id = run.path.name[-ID_LENGTH:]  # A run that has only backups left has no summary.
    return UserError(
        f"Run {run_id} is of an earlier release, and cannot be resumed: {cause}\n"
        f"To start a new run from its weights, add train.init_from={weights}. "
        "To start from the base, add --fresh."
    )


@contextmanager
def explaining_lost_rows(resolved: ResolvedRecipe) -> Iterator[None]:
    """Turns a `UserError` in the block into a refusal to resume a run of an older runner version.

    Such a run can be resumed only if the current code builds the same examples from its data.
    """
    try:
        yield
    except UserError as error:
        if not resolved.is_of_earlier_revision:
            raise
        raise cannot_resume(resolved.run, str(error)) from error


def _origin_mismatch(origin: Run, resolved: ResolvedRecipe, tokenizer_hash: str) -> str | None:
    """Describes how the `train.init_from` run differs from the recipe, or returns None.

    The adapter, the tokenizer and the base model are compared.
    """
    recipe = resolved.recipe
    lineage = origin.summary.lineage or Lineage()
    origin_adapter = origin.recipe.adapter.model_dump(include=_ADAPTER_FORM_KEYS)
    adapter = recipe.adapter.model_dump(include=_ADAPTER_FORM_KEYS)
    for key, value in origin_adapter.items():
        if value != adapter.get(key):
            return f"another model or adapter: adapter.{key}={value}, not {adapter.get(key)}"
    if lineage.tokenizer_hash != tokenizer_hash:
        return "another tokenizer"
    if lineage.base_revision == resolved.settings.get("model.source"):
        return None
    folder = _base_folder(recipe)
    if not folder:
        return "another base model"
    if changed := _changed_base_files(lineage, model_files(folder, cache_of(recipe))):
        return f"another base model than {folder} is now; they differ in {', '.join(changed[:3])}"
    return None


def check_initial_weights(resolved: ResolvedRecipe, tokenizer_hash: str) -> None:
    """Refuses `train.init_from` weights of a run with another adapter, tokenizer or base model.

    Such weights may have the right shapes and load without error, but would mean something else.
    """
    origin = initial_run(resolved.recipe)
    if not origin:
        return
    if mismatch := _origin_mismatch(origin, resolved, tokenizer_hash):
        raise UserError(f"train.init_from: {origin.path} has {mismatch}.")
