"""Keeps `--out` and `--plot` from overwriting a file that a run holds or reads."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from runner.config.saved import BEST, RECIPE
from runner.config.schema import Recipe
from runner.config.scores import targets_of
from runner.config.user_code import user_files
from runner.errors import UserError
from runner.runs import folder, hub
from runner.runs.checksums import digest_file
from runner.runs.folder import Run
from runner.runs.lineage import base_run, initial_run

_RUN_FILES = (folder.SUMMARY, folder.IDENTITY, folder.METRICS, folder.ROW_SCORES,
              folder.PREDICTIONS, folder.CHOICES, folder.TRAINED_WINDOWS, RECIPE,
              folder.LOG, folder.BAND_CALIBRATION, folder.TRAINED_ROWS, folder.SCHEMA)  # fmt: skip
_RUN_FOLDERS = re.compile(r"adapter|model|reference|checkpoints|gguf(-\w+)?|\.cache")


def files_read_by(recipe: Recipe) -> Iterator[Path]:
    """Yields the local paths that a recipe reads, such as its data, template, code and weights."""
    data = recipe.data
    model = recipe.model
    for source in chain(data.train, data.eval or [], *data.also_eval.values()):
        with suppress(UserError):
            listing = source.listing()
            yield from (*listing.files, *listing.left_out)
    for setting in (data.template, data.schema, recipe.vocab.tokens, recipe.train.init_from):
        if isinstance(setting, str):
            yield Path(setting)
    for target in targets_of([*recipe.scorers, *recipe.train.callbacks, *data.transforms]):
        with suppress(UserError):
            yield from user_files(target).values()
    for source_name in [*(model.source or []), model.tokenizer and model.tokenizer.source]:
        if source_name:
            yield from hub.folder_of(source_name, model.revision).glob("*")


def _with_ancestors(runs: Iterable[Run]) -> list[Run]:
    """Returns the runs, and recursively each run that gave one its base or initial weights."""
    all_runs = list(runs)
    for run in all_runs:  # The loop also visits the runs that it appends.
        recipe = run.stored_recipe
        for parent in (base_run(recipe), initial_run(recipe)):
            if parent and parent not in all_runs:
                all_runs.append(parent)
    return all_runs


def _is_same_file(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):  # `other` may be missing, or be the text of an inline template.
        return False


def _owner_of(path: Path) -> Path | None:
    """Returns the folder of the run or sweep that uses this path for its own files, or None."""
    for parent in path.parents:
        name = path.relative_to(parent).parts[0]
        is_run = (parent / RECIPE).exists() and any(
            (parent / record).exists() for record in (folder.SUMMARY, folder.IDENTITY)
        )
        if is_run and (name in _RUN_FILES or _RUN_FOLDERS.fullmatch(name)):
            return parent
        if parent.parent.name == "sweeps" and name in ("leaderboard.csv", "sweep.json", BEST):
            return parent
    return None


def require_safe_destination(
    flag: str, path: Path, runs: Iterable[Run], inputs: Iterable[Path] = ()
) -> None:
    """Refuses an output path that belongs to a run or a sweep, or that is an input file.

    The input files are `inputs`, and all that `runs` and their ancestors were trained from. `flag`
    is the command-line option that the message names.
    """
    if owner := _owner_of(path.resolve()):
        raise UserError(f"{flag} {path}: that file belongs to {owner}. Name another.")
    nearest_existing = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest_existing.is_dir():
        raise UserError(f"{flag} {path}: a part of that path is a file, not a folder.")
    if not path.is_file():
        return
    if any(_is_same_file(path, file) for file in inputs):
        raise UserError(f"{flag} {path}: that is an input file. Name another.")
    digest = digest_file(path)
    for run in _with_ancestors(runs):
        lineage = run.summary.lineage
        # A data file that has moved since training is recognized by its content.
        is_run_data = lineage and digest in lineage.data_hashes.values()
        if is_run_data or any(
            _is_same_file(path, file) for file in files_read_by(run.stored_recipe)
        ):
            raise UserError(f"{flag} {path}: that is an input file of run {run.id}. Name another.")
