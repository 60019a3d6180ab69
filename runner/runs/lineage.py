"""What a run was made from, and whether that is still what lies on disk."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runner.config.schema import Recipe
from runner.config.sources import Source
from runner.errors import UserError
from runner.runs import checkpoints
from runner.runs.cache import cache_of, digest_value
from runner.runs.folder import ID_LENGTH, Run
from runner.runs.identity import ResolvedRecipe, library_versions, model_files
from runner.runs.summary import Lineage

# A base's folder may gain notes and results, which no library reads.
_READ_BY_LIBRARIES = re.compile(r"config|token|template|vocab|merges|model|\.py$")
_SHAPES_THE_UPDATE = {"kind", "rank", "alpha", "dora", "rslora", "factor", "scale"}


def _base_folder(recipe: Recipe) -> str | None:
    return recipe.model.source[0] if recipe.model.source and not recipe.model.revision else None


def base_run(recipe: Recipe) -> Run | None:
    """The run whose `model/` is this pinned recipe's base."""
    folder = _base_folder(recipe)
    return parent if folder and (parent := Run(Path(folder).parent)).exists else None


def initial_run(recipe: Recipe) -> Run | None:
    """The run that holds the weights of this pinned recipe's `train.init_from`."""
    around = Path(recipe.train.init_from).parents[:3] if recipe.train.init_from else ()
    return next((run for run in map(Run, around) if run.exists), None)


def lineage_of(resolved: ResolvedRecipe, **known: str | None) -> Lineage:
    recipe = resolved.recipe
    folder, cache, hashes = _base_folder(recipe), cache_of(recipe), {}
    parent = base_run(recipe)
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
        **known,
    )


def _differences(then: Lineage, now: dict[str, str]) -> list[str]:
    if digest_value(now) == then.base_revision:
        return []
    if not then.base_files:  # The first release kept one digest for them all.
        return ["its files"]
    changed = (name for name in now | then.base_files if now.get(name) != then.base_files.get(name))
    return sorted(filter(_READ_BY_LIBRARIES.search, changed))


def base_change(run: Run) -> str | None:
    """What has become of a base that is a folder. One on the Hub is pinned by its commit."""
    folder, then = _base_folder(run.recipe), run.summary.lineage
    if not (folder and then):
        return None
    if not os.path.isdir(folder):
        parent = Run(Path(folder).parent)
        remedy = f"`python -m runner merge {parent.path}` makes it again" if parent.exists else ""
        return f"is gone from {folder}. {remedy or _REMEDY}"
    if changed := _differences(then, model_files(folder, run.cache)):
        return f"has changed since it was trained: {', '.join(changed[:3])} in {folder}. {_REMEDY}"
    return None


_REMEDY = "Put it back, or run the recipe again with model.source where it now lies"


def require_same_base(run: Run) -> None:
    if change := base_change(run):
        raise UserError(f"The base model of run {run.id} {change}.")


def changed_files(run: Run, sources: list[Source]) -> list[Path]:
    """Those of the sources' files that the run did not read as they are now."""
    read = set((run.summary.lineage or Lineage()).data_hashes.values())
    files = [file for each in sources if not each.on_hub for file in each.files()]
    return [file for file in files if run.cache.file_digest(file) not in read]


def has_lost_inputs(run: Run) -> bool:
    """Whether its base or its data is no longer where its recipe says."""
    data = run.recipe.data
    try:
        return bool(changed_files(run, [*data.train, *(data.eval or [])]) or base_change(run))
    except UserError:
        return True


def cannot_resume(run: Run, cause: str) -> UserError:
    saved = checkpoints.list_checkpoints(run)
    weights = shlex.quote(str(saved[-1])) if saved else "CHECKPOINT"
    run_id = run.path.name[-ID_LENGTH:]  # A run that is known by its backups has no summary.
    return UserError(
        f"Run {run_id} is of an earlier release, and cannot be resumed: {cause}\n"
        f"To start a new run from its weights, add train.init_from={weights}. "
        "To start from the base, add --fresh."
    )


@contextmanager
def explaining_lost_rows(resolved: ResolvedRecipe) -> Iterator[None]:
    """An earlier revision's run cannot be resumed if today's code does not make the same rows."""
    try:
        yield
    except UserError as error:
        if not resolved.is_of_earlier_revision:
            raise
        raise cannot_resume(resolved.run, str(error)) from error


def check_initial_weights(resolved: ResolvedRecipe, tokenizer_hash: str) -> None:
    """Weights of the same shapes would load, and mean something else."""
    recipe = resolved.recipe
    if not (origin := initial_run(recipe)):
        return
    then, folder = origin.summary.lineage or Lineage(), _base_folder(recipe)
    theirs, ours = (
        each.adapter.model_dump(include=_SHAPES_THE_UPDATE) for each in (origin.recipe, recipe)
    )
    if other := next((key for key in theirs if theirs[key] != ours.get(key)), None):
        cause = f"another model or adapter: adapter.{other}={theirs[other]}, not {ours.get(other)}"
    elif then.tokenizer_hash != tokenizer_hash:
        cause = "another tokenizer"
    elif then.base_revision == resolved.settings.get("model.source"):
        return
    elif not folder:
        cause = "another base model"
    elif changed := _differences(then, model_files(folder, cache_of(recipe))):
        cause = f"another base model than {folder} is now; they differ in {', '.join(changed[:3])}"
    else:
        return
    raise UserError(f"train.init_from: {origin.path} has {cause}.")
