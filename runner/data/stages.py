"""Remembers what a run has trained on, so that a later stage never holds those rows out.

A stage is a run whose model another run starts from, through `model.source` or `train.init_from`.
A run's folder keeps the hashes of its own training rows together with those of all its stages, and
a copy of what each of its direct stages had, which outlives that stage's folder.
"""

import glob
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from runner.config.schema import Recipe
from runner.config.sources import Source
from runner.errors import RunnerError
from runner.runs import storage
from runner.runs.folder import ID_LENGTH, TRAINED_ROWS, Run
from runner.runs.lineage import changed_files
from runner.runs.summary import Lineage
from runner.runs.trust import require_for_transforms
from runner.system.console import warn_once

NOTHING = np.zeros(0, np.uint64)
_RUN_FOLDER = re.compile(rf".*-r[0-9a-f]{{{ID_LENGTH - 1}}}")
ReadHashes = Callable[[Recipe], np.ndarray]
"""Reads a recipe's data, and returns the hashes of its training rows and of its stages'."""


def union(hashes: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([NOTHING, *hashes]))


def _load(files: Iterable[Path]) -> np.ndarray | None:
    """Returns the hashes in the first of these files that can be read, or None."""
    for file in files:
        with suppress(OSError, ValueError, EOFError):
            hashes = np.load(file, mmap_mode="r")
            if hashes.dtype == np.uint64 and hashes.ndim == 1:
                return np.array(hashes)
    return None


def save_hashes(file: Path, hashes: np.ndarray) -> None:
    with storage.atomic_path(file) as scratch, scratch.open("wb") as stream:
        np.save(stream, hashes)


def _copy_name(stage: Path) -> str:
    return f"trained_rows.{stage.name[-ID_LENGTH:]}.npy"


def _stage_folders(recipe: Recipe) -> list[Path]:
    """Returns the folders of the runs that a resolved recipe starts from, even if they are gone."""
    candidates = []
    if recipe.model.source and not recipe.model.revision:
        base = Path(recipe.model.source[0])
        candidates.append([base, base.parent] if base.name == "model" else [base])
    if recipe.train.init_from:
        candidates.append(list(Path(recipe.train.init_from).parents[:3]))

    def is_stage(folder: Path) -> bool:
        is_gone = not folder.exists() and bool(_RUN_FOLDER.fullmatch(folder.name))
        return is_gone or Run(folder).exists or (folder / TRAINED_ROWS).exists()

    return [folder for each in candidates for folder in [*filter(is_stage, each)][:1]]


def _with_files_of(run: Run, later: Recipe) -> Recipe:
    """Returns the run's recipe, reading each moved file from where a later recipe has it."""
    recorded = (run.summary.lineage or Lineage()).data_hashes
    files = [file for source in later.data.local_sources for file in source.files()]
    by_digest = {run.cache.file_digest(file): str(file) for file in files}

    def found(source: Source) -> Source:
        path = by_digest.get(recorded.get(source.path, ""), source.path)
        return source.model_copy(update={"path": path})

    recipe = run.recipe.replace(output_dir=later.output_dir)
    return recipe.replace("data", train=list(map(found, recipe.data.train)))


def _read_again(folder: Path, later: Recipe, read_hashes: ReadHashes) -> np.ndarray:
    """Works out the hashes of a run that kept none, as those of earlier releases, from its data."""
    run = Run(folder)
    advice = "so held-out rows may be among them. To be sure, set data.eval."
    try:
        transforms = run.recipe.data.transforms
        require_for_transforms(
            run, [each for each in transforms if each not in later.data.transforms]
        )
        recipe = _with_files_of(run, later)
        has_changed = changed_files(run, recipe.data.train)
        if has_changed or recipe.data.eval:  # Every row that is there now counts as trained.
            recipe = recipe.replace("data", eval=None, holdout=0.0, group_by=None)
        if has_changed:
            recipe = recipe.replace("data", max_rows=None)
            warn_once(
                f"{has_changed[0]} has changed since the earlier stage {folder.name} was trained. "
                f"Rows that it has lost since then are not known, {advice}"
            )
        return read_hashes(recipe)
    except RunnerError as error:
        warn_once(
            f"The rows that the earlier stage {folder.name} trained on are not known, {advice} "
            f"{error}"
        )
        return NOTHING


def hashes_of(run: Run, read_hashes: ReadHashes) -> np.ndarray:
    """Returns what a run and its stages have trained on, or nothing if that cannot be known."""
    hashes = _load([run.path / TRAINED_ROWS])
    if hashes is not None:
        return hashes
    data = run.recipe.data
    with suppress(RunnerError):
        require_for_transforms(run, data.transforms)
        needs_download = any(source.on_hub for source in [*data.train, *(data.eval or [])])
        if not (needs_download or changed_files(run, data.train)):
            return read_hashes(run.recipe)
    return NOTHING


def hashes_by_stage(recipe: Recipe, read_hashes: ReadHashes) -> dict[str, np.ndarray]:
    """Returns what each direct stage of a resolved recipe has trained on, its own stages included.

    The keys are the names under which a run keeps its copies.
    """
    output_dir = Path(recipe.output_dir)
    by_stage = {}
    for folder in _stage_folders(recipe):
        name = _copy_name(folder)
        hashes = _load([folder / TRAINED_ROWS])
        if hashes is None:
            copies = sorted(output_dir.glob(f"*/*/{glob.escape(name)}"))
            hashes = _load([output_dir / name, *copies])
        by_stage[name] = _read_again(folder, recipe, read_hashes) if hashes is None else hashes
    return by_stage


def remember(run: Run, trained: np.ndarray, by_stage: dict[str, np.ndarray]) -> None:
    """Writes what the run and its stages train on into the run's folder."""
    save_hashes(run.path / TRAINED_ROWS, trained)
    for name, hashes in by_stage.items():
        if len(hashes):
            save_hashes(run.path / name, hashes)
