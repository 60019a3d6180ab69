"""Keeps `--out` and `--plot` from overwriting a file that a run holds or reads."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from runner.config.saved import BEST, RECIPE
from runner.config.schema import Recipe
from runner.config.scores import targets_of
from runner.config.user_code import own_files
from runner.errors import UserError
from runner.runs import folder, hub
from runner.runs.checksums import digest_file
from runner.runs.folder import Run
from runner.runs.lineage import base_run, initial_run

_OWN_FILES = (folder.SUMMARY, folder.IDENTITY, folder.METRICS, folder.ROW_SCORES,
              folder.PREDICTIONS, folder.CHOICES, folder.TRAINED_WINDOWS, RECIPE,
              folder.LOG)  # fmt: skip
_OWN_FOLDERS = re.compile(r"adapter|model|reference|checkpoints|gguf(-\w+)?|\.cache")


def files_read_by(recipe: Recipe) -> Iterator[Path]:
    """Its data, template, tokens, code, starting weights and base, as far as they are here."""
    data, model = recipe.data, recipe.model
    for source in chain(data.train, data.eval or [], *data.also_eval.values()):
        with suppress(UserError):
            listing = source.listing()
            yield from (*listing.files, *listing.left_out)
    named = [data.template, recipe.vocab.tokens, recipe.train.init_from]
    yield from (Path(each) for each in named if isinstance(each, str))
    for target in targets_of([*recipe.scorers, *recipe.train.callbacks]):
        with suppress(UserError):
            yield from own_files(target).values()
    for source_name in [*(model.source or []), model.tokenizer and model.tokenizer.source]:
        if source_name:
            yield from hub.folder_of(source_name, model.revision).glob("*")


def _with_stages(runs: Iterable[Run]) -> list[Run]:
    """The runs, and all that they are built on or were started from."""
    found = list(runs)
    for run in found:
        recipe = run.stored_recipe
        earlier = base_run(recipe), initial_run(recipe)
        found += [each for each in earlier if each and each not in found]
    return found


def _is_same_file(path: Path, other: Path) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):  # An inline template, for one, is no file's name.
        return False


def _owner_of(path: Path) -> Path | None:
    """The folder of a run or a sweep that keeps one of its own files at this path."""
    for parent in path.parents:
        name = path.relative_to(parent).parts[0]
        is_run = (parent / RECIPE).exists() and any(
            (parent / each).exists() for each in (folder.SUMMARY, folder.IDENTITY)
        )
        if is_run and (name in _OWN_FILES or _OWN_FOLDERS.fullmatch(name)):
            return parent
        if parent.parent.name == "sweeps" and name in ("leaderboard.csv", BEST):
            return parent
    return None


def require_free(flag: str, path: Path, runs: Iterable[Run], inputs: Iterable[Path] = ()) -> None:
    """`inputs` are the files that the command reads, beside those of its runs."""
    if owner := _owner_of(path.resolve()):
        raise UserError(f"{flag} {path}: that file belongs to {owner}. Name another.")
    if not next(each for each in path.absolute().parents if each.exists()).is_dir():
        raise UserError(f"{flag} {path}: a part of that path is a file, not a folder.")
    if not path.is_file():
        return
    if any(_is_same_file(path, each) for each in inputs):
        raise UserError(f"{flag} {path}: that is an input file. Name another.")
    digest = digest_file(path)
    for run in _with_stages(runs):
        lineage = run.summary.lineage
        # Data that has moved since is known by its content.
        has_moved = lineage and digest in lineage.data_hashes.values()
        if has_moved or any(_is_same_file(path, x) for x in files_read_by(run.stored_recipe)):
            raise UserError(f"{flag} {path}: that is an input file of run {run.id}. Name another.")
