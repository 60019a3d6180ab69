"""`rm` deletes whole runs, and `clean` only older checkpoints and files that can be rebuilt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from runner.api.calls import RunReference, api_function, as_run_list, folder_or_id
from runner.export.card import is_edited
from runner.report.terminal_text import short_path
from runner.runs import cleanup, locks
from runner.runs.cleanup import Item
from runner.runs.folder import Run, find_run, run_folders
from runner.system.console import log


@dataclass(frozen=True)
class Deletion:
    """The files and folders that `rm` or `clean` has deleted, or would delete after a dry run."""

    items: list[Item]
    """The files and folders, each with its `path`, its `kind` and its size in `bytes`."""
    deleted: bool
    """Whether the listed files were deleted. It is False after a dry run, or if there were none."""
    output_dir: Path
    _plan: Callable[[], list[Item]] = field(repr=False, compare=False)
    """A function that lists what may be deleted at the moment when it is called."""

    @property
    def bytes(self) -> int:
        """The total size in bytes of the listed files and folders."""
        return sum(item.bytes for item in self.items)

    def delete(self) -> "Deletion":
        """Deletes the files and folders that a dry run listed, and returns what was really deleted.

        Another command may have started since the dry run, so the items are checked again. Nothing
        is deleted that the dry run did not list.
        """
        if self.deleted or not self.items:
            return self
        agreed = {item.path for item in self.items}
        with locks.deleting(self.output_dir):
            items = [item for item in self._plan() if item.path in agreed]
            cleanup.delete(items, self.output_dir)
        return replace(self, items=items, deleted=True)

    def as_json(self) -> dict[str, Any]:
        items = [
            {"path": str(item.path), "kind": item.kind, "bytes": item.bytes} for item in self.items
        ]
        return {"items": items, "bytes": self.bytes, "deleted": self.deleted}


def _find_runs(run: RunReference | Sequence[RunReference], output_dir: Path) -> list[Run]:
    return [find_run(folder_or_id(reference), output_dir) for reference in as_run_list(run)]


def _carry_out(plan: Callable[[], list[Item]], output_dir: Path, dry_run: bool) -> Deletion:
    """Deletes what `plan` lists, or with `dry_run` only returns that list."""
    planned = Deletion(plan(), False, output_dir, plan)
    return planned if dry_run else planned.delete()


def _log_what_is_in_use(output_dir: Path) -> None:
    all_runs = run_folders(output_dir, set_aside=True)
    for run, process in cleanup.users_of(all_runs, output_dir).items():
        log.info(f"{short_path(run.path)} is kept, as it is in use by {process}.")
    if process_using_cache := locks.any_user(output_dir):
        log.info(f"The cache is kept, as it is in use by {process_using_cache}.")


@api_function
def rm(
    run: RunReference | Sequence[RunReference],
    *,
    dry_run: bool = False,
    output_dir: str | Path = "outputs",
) -> Deletion:
    """Deletes one or more whole runs without asking, or with `dry_run` only lists them.

    A run is refused if it is in use, lies outside `output_dir`, or has other runs built on it.
    """
    folder = Path(output_dir).expanduser()
    plan = partial(cleanup.plan_removal, _find_runs(run, folder), folder)
    return _carry_out(plan, folder, dry_run)


@api_function
def clean(
    run: RunReference | Sequence[RunReference] | None = None,
    *,
    dry_run: bool = False,
    output_dir: str | Path = "outputs",
) -> Deletion:
    """Deletes older checkpoints and files that can be rebuilt, such as merged models and the cache.

    `dry_run` only lists them. With `run=None`, all runs and the cache are cleaned. An empty list of
    runs cleans nothing.
    """
    folder = Path(output_dir).expanduser()
    _log_what_is_in_use(folder)
    runs = [] if run is None else _find_runs(run, folder)

    def plan() -> list[Item]:
        if run is not None and not runs:  # `plan_cleaning` would take no runs to mean all runs.
            return []
        return cleanup.plan_cleaning(runs, folder, is_edited)

    return _carry_out(plan, folder, dry_run)
