"""Plans and performs the deletions of `rm` and `clean`, never outside the output folder."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UserError
from runner.runs import checkpoints, exports, hub, locks, storage
from runner.runs.cache import Cache
from runner.runs.folder import ID_LENGTH, Run, run_folders
from runner.runs.lineage import describe_base_change

HasEditedCard = Callable[[Run, Path], bool]
"""A function that tells whether the user has edited the model card in `adapter/` or `model/`."""


@dataclass(frozen=True)
class Item:
    """A file or folder that `rm` or `clean` plans to delete."""

    path: Path
    kind: str
    """What the path holds, in words for the user, such as "run" or "older checkpoint"."""
    bytes: int
    lock: str | None = None
    """The id of the run whose file lock must be held while the path is deleted, if any."""


def disk_bytes(path: Path) -> int:
    """Returns the size of a file, or of all files in a folder. Links are not followed."""
    files = [path]
    if not path.is_symlink():
        for folder, _, names in os.walk(path):
            files += [Path(folder, name) for name in names]
    total = 0
    for file in files:
        with suppress(OSError):  # A run may be pruning its checkpoints.
            if not file.is_dir():
                total += file.lstat().st_size
    return total


def _id_of(run: Run) -> str:
    """Returns a run's id from its folder's name, because its summary may be damaged."""
    return run.path.name.partition(".old_")[0][-ID_LENGTH:]


def _is_set_aside(path: Path) -> bool:
    """Returns whether this is the folder of a run that `--fresh` has renamed."""
    return ".old_" in path.name


def users_of(runs: list[Run], output_dir: Path) -> dict[Run, str]:
    """Maps each of the runs that is training or in use to a description of the process."""
    claimed = locks.claimed_runs(output_dir)
    users = {}
    for run in runs:
        if run.path.name in claimed:
            users[run] = claimed[run.path.name]
        elif not _is_set_aside(run.path) and locks.is_held(output_dir, _id_of(run)):
            users[run] = "another process"
    return users


def _is_inside(path: Path, output_dir: Path) -> bool:
    """Returns whether a path is no link, and lies in the output folder once it is resolved."""
    return not path.is_symlink() and output_dir.resolve() in path.resolve().parents


def _inputs(run: Run, all_runs: list[Run]) -> list[Path]:
    """Returns the paths of the base model, tokenizer and initial weights that a run depends on."""
    try:
        recipe = run.stored_recipe
    except UserError:  # The recipe is damaged, but the summary still names the runs.
        lineage = str((run.read("summary.json") or {}).get("lineage"))
        return [other.path.resolve() for other in all_runs if _id_of(other) in lineage]
    tokenizer = recipe.model.tokenizer
    paths = [*(recipe.model.source or []), tokenizer and tokenizer.source, recipe.train.init_from]
    return [Path(path).resolve() for path in paths if path]


def _overlaps_any(path: Path, others: list[Path]) -> bool:
    """Returns whether `path` equals, contains or lies in one of the other paths."""
    return any(path.is_relative_to(other) or other.is_relative_to(path) for other in others)


def plan_removal(runs: list[Run], output_dir: Path) -> list[Item]:
    """Returns the folders that `rm` deletes for these runs. Nothing is deleted yet.

    A run is refused if it lies outside `output_dir`, is in use, or is needed by a run that stays.
    """
    all_runs = run_folders(output_dir, set_aside=True)
    deletable = {run.path.resolve() for run in all_runs if _is_inside(run.path, output_dir)}
    chosen = {run.path.resolve(): run for run in runs}
    staying = {run: _inputs(run, all_runs) for run in all_runs if run.path.resolve() not in chosen}
    users = users_of(runs, output_dir)
    for path, run in chosen.items():
        if path not in deletable:
            raise UserError(
                f"{run.path} is no run in {output_dir}, and nothing outside that is deleted. "
                "--output-dir names another."
            )
        if user := users.get(run):
            raise UserError(f"Run {_id_of(run)} is training or in use, by {user}. Stop that first.")
        dependents = [other for other, inputs in staying.items() if _overlaps_any(path, inputs)]
        if dependents:
            names = [
                str(other.path) if _is_set_aside(other.path) else _id_of(other)
                for other in dependents
            ]
            raise UserError(
                f"Other runs are built on {_id_of(run)}: {', '.join(names)}. "
                "To delete it, name them too."
            )
    return [
        Item(path, "run", disk_bytes(path), None if _is_set_aside(path) else _id_of(run))
        for path, run in chosen.items()
    ]


def _can_merge_again(run: Run) -> bool:
    """Returns whether merging the run's adapter again would recreate all of its `model/`."""
    with suppress(UserError):
        return (
            run.is_finished
            and not exports.added_files(run.model_dir)
            and exports.is_intact(run, run.model_dir)  # A mismatch may be the user's edit.
            and exports.is_intact(run, run.adapter_dir)
            and hub.has_weights(run.stored_recipe.model)
            and not describe_base_change(run)
        )
    return False


def _older_checkpoints(run: Run) -> list[Path]:
    """Returns the checkpoints before the newest undamaged one, which no resume would use."""
    saved = checkpoints.list_checkpoints(run)
    while len(saved) > 1 and checkpoints.find_damage(saved[-1]):
        saved.pop()
    return saved[:-1]


def _replaced_exports(run: Run, has_edited_card: HasEditedCard) -> Iterator[Path]:
    """Yields the damaged copies that were kept when a run's `adapter/` or `model/` was rebuilt.

    A copy is left out if the user has added files to it or edited its model card.
    """
    for folder in (run.adapter_dir, run.model_dir):
        copies = list(run.path.glob(f"{folder.name}.damaged_*"))
        with suppress(UserError):
            if copies and run.is_finished and exports.is_intact(run, folder):
                for copy in copies:
                    if not (exports.added_files(copy) or has_edited_card(run, copy)):
                        yield copy


def _cleanable_paths(run: Run, has_edited_card: HasEditedCard) -> Iterator[tuple[Path, str]]:
    """Yields each path in a run's folder that can be deleted without loss, with what it holds."""
    for path in _older_checkpoints(run):
        yield path, "older checkpoint"
    for folder in (run.path, run.path / "checkpoints"):
        for path in storage.leftovers(folder):
            yield path, "unfinished write"
    for path in run.path.glob("checkpoints/*.damaged_*"):
        yield path, "damaged copy"
    for path in _replaced_exports(run, has_edited_card):
        yield path, "damaged copy"
    is_merged = run.model_dir.is_dir() and run.adapter_dir.is_dir()
    if is_merged and _can_merge_again(run) and not has_edited_card(run, run.model_dir):
        yield run.model_dir, "merged model"


def plan_cleaning(runs: list[Run], output_dir: Path, has_edited_card: HasEditedCard) -> list[Item]:
    """Returns what `clean` deletes in these runs or, if none is given, in all runs and the cache.

    Whatever is in use, or is an input of any run, is left out. Nothing is deleted yet.
    """
    all_runs = run_folders(output_dir, set_aside=True)
    needed = [path for run in all_runs for path in _inputs(run, all_runs)]
    users = users_of(runs or all_runs, output_dir)
    candidates: list[tuple[Path, str, str | None]] = []
    for run in runs or all_runs:
        if _is_inside(run.path, output_dir) and run not in users:
            for path, kind in _cleanable_paths(run, has_edited_card):
                candidates.append((path, kind, _id_of(run)))
    # A run reads its tokens from the cache for as long as it trains.
    if not runs and not locks.any_user(output_dir):
        candidates += [(path, "cache", None) for path in Cache(output_dir.absolute()).entries()]
    return [
        Item(path, kind, disk_bytes(path), lock)
        for path, kind, lock in candidates
        if _is_inside(path, output_dir) and not _overlaps_any(path.resolve(), needed)
    ]


def delete(items: list[Item], output_dir: Path) -> None:
    """Deletes the paths that `rm` or `clean` chose.

    Call this in the same `locks.deleting` block in which they were chosen.
    """
    locks.remove_stale_claims(output_dir)
    for item in items:
        run_lock = item.lock and locks.hold(output_dir, item.lock, f"Run {item.lock}", wait=False)
        with storage.explaining(item.path), run_lock or nullcontext():
            if item.path.exists():
                storage.remove(item.path)
        if item.kind == "run":
            with suppress(OSError):  # The recipe's folder is removed only if it is empty.
                item.path.parent.rmdir()
