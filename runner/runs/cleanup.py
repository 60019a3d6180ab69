"""What `rm` and `clean` may delete. Nothing outside the output folder is ever touched."""

import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from runner.errors import UserError
from runner.runs import checkpoints, exports, hub, locks, storage
from runner.runs.cache import Cache
from runner.runs.folder import ID_LENGTH, Run, run_folders
from runner.runs.lineage import base_change

CardTest = Callable[[Run, Path], bool]
"""Whether the user has edited the model card of one of a run's exports."""


@dataclass(frozen=True)
class Item:
    path: Path
    kind: str
    bytes: int
    lock: str | None = None
    """The id of the run that it belongs to."""


def disk_bytes(path: Path) -> int:
    """Links count as themselves."""
    inside = os.walk(path) if not path.is_symlink() else ()
    total = 0
    for file in [path, *(Path(folder, name) for folder, _, names in inside for name in names)]:
        with suppress(OSError):  # A run may be pruning its checkpoints.
            total += 0 if file.is_dir() else file.lstat().st_size
    return total


def _id_of(run: Run) -> str:
    """From the folder's name, as its summary may be damaged."""
    return run.path.name.partition(".old_")[0][-ID_LENGTH:]


def users_of(runs: list[Run], output_dir: Path) -> dict[Run, str]:
    """Those of the runs that are training or in use, each with the process."""
    claimed = locks.claimed_runs(output_dir)
    return {
        run: claimed.get(run.path.name, "another process")
        for run in runs
        if run.path.name in claimed
        or (".old_" not in run.path.name and locks.is_held(output_dir, _id_of(run)))
    }


def _is_inside(path: Path, output_dir: Path) -> bool:
    """And not reached through a link that leads out of it."""
    return not path.is_symlink() and output_dir.resolve() in path.resolve().parents


def _inputs(run: Run, others: list[Run]) -> list[Path]:
    """The models and weights that it is built on."""
    try:
        recipe = run.stored_recipe
    except UserError:  # Its summary still names the runs.
        lineage = str((run.read("summary.json") or {}).get("lineage"))
        return [each.path.resolve() for each in others if _id_of(each) in lineage]
    model, tokenizer = recipe.model, recipe.model.tokenizer
    named = [*(model.source or []), tokenizer and tokenizer.source, recipe.train.init_from]
    return [Path(each).resolve() for each in named if each]


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def plan_removal(runs: list[Run], output_dir: Path) -> list[Item]:
    every = run_folders(output_dir, set_aside=True)
    inside = {run.path.resolve() for run in every if _is_inside(run.path, output_dir)}
    chosen = {run.path.resolve(): run for run in runs}
    staying = {run: _inputs(run, every) for run in every if run.path.resolve() not in chosen}
    users = users_of(runs, output_dir)
    for path, run in chosen.items():
        if path not in inside:
            raise UserError(
                f"{run.path} is no run in {output_dir}, and nothing outside that is deleted. "
                "--output-dir names another."
            )
        if user := users.get(run):
            raise UserError(f"Run {_id_of(run)} is training or in use, by {user}. Stop that first.")
        if built := [each for each in staying if any(_overlap(path, x) for x in staying[each])]:
            names = (each.path if ".old_" in each.path.name else _id_of(each) for each in built)
            raise UserError(
                f"Other runs are built on {_id_of(run)}: {', '.join(map(str, names))}. "
                "To delete it, name them too."
            )
    return [
        Item(path, "run", disk_bytes(path), None if ".old_" in path.name else _id_of(run))
        for path, run in chosen.items()
    ]


def _can_merge_again(run: Run) -> bool:
    with suppress(UserError):
        return (
            run.is_finished
            and not exports.added_files(run.model_dir)
            and exports.is_whole(run, run.model_dir)  # Or else someone may have edited it.
            and exports.is_whole(run, run.adapter_dir)
            and hub.has_weights(run.stored_recipe.model)
            and not base_change(run)
        )
    return False


def _spare_in(run: Run, has_edited_card: CardTest) -> Iterator[tuple[Path, str]]:
    saved = checkpoints.list_checkpoints(run)
    while saved[1:] and checkpoints.fault_in(saved[-1]):  # A resume would fall back on these.
        saved.pop()
    yield from ((folder, "older checkpoint") for folder in saved[:-1])
    for folder in (run.path, run.path / "checkpoints"):
        yield from ((path, "unfinished write") for path in storage.leftovers(folder))
    yield from ((path, "damaged copy") for path in run.path.glob("checkpoints/*.damaged_*"))
    for folder in (run.adapter_dir, run.model_dir):
        with suppress(UserError):
            if (aside := list(run.path.glob(f"{folder.name}.damaged_*"))) and run.is_finished:
                for path in aside if exports.is_whole(run, folder) else []:
                    if not (exports.added_files(path) or has_edited_card(run, path)):
                        yield path, "damaged copy"
    is_merged = run.model_dir.is_dir() and run.adapter_dir.is_dir()
    if is_merged and _can_merge_again(run) and not has_edited_card(run, run.model_dir):
        yield run.model_dir, "merged model"


def plan_cleaning(runs: list[Run], output_dir: Path, has_edited_card: CardTest) -> list[Item]:
    """Of these runs, or else of all and the cache."""
    every = run_folders(output_dir, set_aside=True)
    needed = [path for run in every for path in _inputs(run, every)]
    users = users_of(runs or every, output_dir)
    found: list[tuple[Path, str, str | None]] = [
        (path, kind, _id_of(run))
        for run in runs or every
        if _is_inside(run.path, output_dir) and run not in users
        for path, kind in _spare_in(run, has_edited_card)
    ]
    if not runs and not locks.any_user(output_dir):  # A run reads its tokens as it goes.
        found += [(path, "cache", None) for path in Cache(output_dir.absolute()).entries()]
    return [
        Item(path, kind, disk_bytes(path), lock)
        for path, kind, lock in found
        if _is_inside(path, output_dir) and not any(_overlap(path.resolve(), x) for x in needed)
    ]


def delete(items: list[Item], output_dir: Path) -> None:
    """For items that were planned inside the same `locks.deleting` block."""
    locks.remove_stale_claims(output_dir)
    for item in items:
        run_lock = item.lock and locks.hold(output_dir, item.lock, f"Run {item.lock}", wait=False)
        with storage.explaining(item.path), run_lock or nullcontext():
            if item.path.exists():
                storage.remove(item.path)
        if item.kind == "run":
            with suppress(OSError):  # Its recipe's folder, if that is now empty.
                item.path.parent.rmdir()
