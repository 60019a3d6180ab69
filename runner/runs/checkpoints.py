"""Writes, backs up, verifies and prunes a run's checkpoint folders.

A checkpoint is written atomically and with checksums, and older ones are removed only afterwards.
"""

import json
import re
import shutil
import tarfile
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from runner.config.migrations import migrate_checkpoint_state
from runner.errors import UserError, first_line
from runner.runs import checksums, storage
from runner.runs.folder import METRICS, Run
from runner.runs.identity import ResolvedRecipe, library_versions
from runner.runs.summary import FORMAT_VERSION
from runner.system.console import log

WEIGHTS = "weights.safetensors"
BEST_WEIGHTS = "best_weights.safetensors"
OPTIMIZER = "optimizer.pt"
SHARDED_STATE = "optimizer.safetensors"
"""The optimizer's state for the weights that were sharded, which `OPTIMIZER` then leaves out."""
STATE = "state.json"
FILES = (WEIGHTS, BEST_WEIGHTS, OPTIMIZER, SHARDED_STATE, STATE, METRICS, checksums.CHECKSUMS)
_BACKUP_SUFFIX = ".tar.gz"
_ARCHIVE_ERRORS = (tarfile.TarError, EOFError, zlib.error)


def _checkpoints_in(folder: Path, suffix: str = "") -> list[Path]:
    """Returns the paths named `checkpoint-STEP` plus `suffix` in a folder, oldest first."""
    pattern = re.compile(rf"checkpoint-(\d+){re.escape(suffix)}")
    numbered = []
    for path in folder.glob("checkpoint-*"):
        if match := pattern.fullmatch(path.name):
            numbered.append((int(match[1]), path))
    return [path for _, path in sorted(numbered)]


def list_checkpoints(run: Run) -> list[Path]:
    """Returns the run's checkpoint folders, oldest first, without verifying them."""
    return _checkpoints_in(run.path / "checkpoints")


def find_damage(checkpoint: Path) -> str | None:
    """Describes the first missing or damaged file of a checkpoint, or returns None."""
    optional = [name for name in (BEST_WEIGHTS, SHARDED_STATE) if (checkpoint / name).exists()]
    return checksums.find_damage(checkpoint, [WEIGHTS, OPTIMIZER, STATE, METRICS, *optional])


def last_checkpoint(run: Run) -> Path:
    """Returns the checkpoint folder for the last step in the run's summary. It may not exist."""
    return run.path / "checkpoints" / f"checkpoint-{run.summary.steps}"


def final_weights(run: Run) -> Path:
    """Returns a finished run's verified weights file: the best weights if kept, else the last."""
    if not run.is_finished or not last_checkpoint(run).is_dir():
        raise UserError(f"{run.path} has no final checkpoint.")
    folder = last_checkpoint(run)
    if fault := find_damage(folder):
        raise UserError(f"{folder} is damaged: {fault}.")
    return folder / (BEST_WEIGHTS if (folder / BEST_WEIGHTS).exists() else WEIGHTS)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Returns a checkpoint's state for resuming, and warns if library versions have changed."""
    state = json.loads((checkpoint / STATE).read_bytes())
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(f"{checkpoint} was written by a newer release; upgrade to resume it.")
    installed = library_versions()
    changes = [
        f"{name} {version} -> {installed.get(name)}"
        for name, version in state["library_versions"].items()
        if version != installed.get(name)
    ]
    if changes:
        log.warning(f"Resuming under other library versions: {', '.join(changes)}.")
    log.info(f"Resuming from step {state['steps']}.")
    return migrate_checkpoint_state(state)


def _backups_of(resolved: ResolvedRecipe) -> list[Path]:
    """Returns the run's backup archives in `backup.dir`, oldest first."""
    folder = resolved.recipe.backup.dir
    return _checkpoints_in(Path(folder, resolved.id), _BACKUP_SUFFIX) if folder else []


def has_begun(resolved: ResolvedRecipe) -> bool:
    """Returns whether training of this recipe has started: it has a summary or a backup."""
    return resolved.run.exists or bool(_backups_of(resolved))


def backed_up_state(resolved: ResolvedRecipe) -> dict[str, Any]:
    """Returns the training state (such as the step) in the run's newest readable backup, or {}.

    No file is written.
    """
    for archive in reversed(_backups_of(resolved)):
        with suppress(*_ARCHIVE_ERRORS, KeyError, ValueError), tarfile.open(archive, "r:gz") as tar:
            if state := tar.extractfile(f"{archive.name.removesuffix(_BACKUP_SUFFIX)}/{STATE}"):
                return json.load(state)
    return {}


class Checkpoints:
    """Writes, backs up and finds a run's checkpoints. The caller must hold the run's lock."""

    def __init__(self, resolved: ResolvedRecipe) -> None:
        self._resolved = resolved
        self._run = resolved.run
        self._folder = storage.inside(self._run.path, "checkpoints")
        backups = resolved.recipe.backup.dir
        self._backup_folder = storage.inside(Path(backups), resolved.id) if backups else None
        self._background = ThreadPoolExecutor(max_workers=1)
        self._backup_jobs: dict[str, Future[None]] = {}

    def set_aside(self) -> None:
        """Renames the run's folder and its backups for `--fresh`, so that nothing is deleted."""
        if self._backup_folder and self._backup_folder.is_dir():
            storage.set_aside(self._backup_folder, "old")
        if self._run.path.exists():
            log.info(f"The old run is now {storage.set_aside(self._run.path, 'old')}.")

    def rewind(self) -> Path | None:
        """Rewinds the run to its newest usable checkpoint, and returns that checkpoint's folder.

        If no checkpoint is usable, a backup is restored. If no backup is usable either, the run
        starts again at step 0 and the result is None.
        """
        had_progress = bool(_checkpoints_in(self._folder)) or len(self._run.metrics) > 1
        for folder in (self._run.path, self._folder):
            storage.clear_leftovers(folder)
        checkpoint = self._newest_usable() or self._restore_backup()
        if had_progress and not checkpoint:
            log.warning("No checkpoint is usable; starting over from step 0.")
        # The steps after the checkpoint will be repeated, and must not be in the metrics twice.
        metrics = (checkpoint / METRICS).read_text(encoding="utf-8") if checkpoint else ""
        storage.write_text(self._run.path / METRICS, metrics)
        return checkpoint

    def write(
        self,
        state: dict[str, Any],
        save_tensors: Callable[[Path], None],
        keep: int,
        replaced: Path | None,
    ) -> None:
        """Writes a checkpoint, removes old ones, and starts its backup in the background.

        The checkpoint folder `replaced`, if given, is removed, and so are all but the newest `keep`
        checkpoints.
        """
        path = self._folder / f"checkpoint-{state['steps']}"
        versions = {"format_version": FORMAT_VERSION, "library_versions": library_versions()}
        with storage.atomic_folder(path) as scratch:
            save_tensors(scratch)
            (scratch / STATE).write_text(json.dumps(versions | state, indent=2))
            shutil.copyfile(self._run.path / METRICS, scratch / METRICS)
            checksums.seal(scratch)
        if replaced and replaced != path:
            storage.remove(replaced)
        for old in _checkpoints_in(self._folder)[:-keep]:
            storage.remove(old)
        if self._backup_folder:
            # Open files stay readable even if the checkpoint is pruned meanwhile.
            files = {f"{path.name}/{file.name}": file.open("rb") for file in path.iterdir()}
            archive = self._backup_folder / (path.name + _BACKUP_SUFFIX)
            self._backup_jobs[path.name] = self._background.submit(self._back_up, archive, files)

    def backup_failures(self, wait: bool) -> list[str]:
        """Returns a message for each backup that has failed since the last call.

        With `wait`, this first waits for the backups that are still being written.
        """
        failures = []
        for name, job in list(self._backup_jobs.items()):
            if wait or job.done():
                del self._backup_jobs[name]
                if error := job.exception():
                    failures.append(f"{name}: {first_line(error)}")
        return failures

    def _newest_usable(self) -> Path | None:
        """Returns the newest undamaged checkpoint, and renames any damaged ones that are newer."""
        for checkpoint in reversed(_checkpoints_in(self._folder)):
            fault = find_damage(checkpoint)
            if not fault:
                return checkpoint
            aside = storage.set_aside(checkpoint, "damaged")
            log.warning(f"{checkpoint.name} is damaged ({fault}); set aside as {aside.name}.")
        return None

    def _back_up(self, archive: Path, files: Mapping[str, BinaryIO]) -> None:
        """Writes a checkpoint's files into a backup archive, closes them, and prunes older backups.

        The files are passed already open, so that they stay readable if the checkpoint is deleted
        while this runs in the background.
        """
        with ExitStack() as stack:
            files = {name: stack.enter_context(file) for name, file in files.items()}
            scratch = stack.enter_context(storage.atomic_path(archive))
            tar = stack.enter_context(tarfile.open(scratch, "w:gz", compresslevel=1))
            for name, file in files.items():
                tar.addfile(tar.gettarinfo(arcname=name, fileobj=file), file)
        storage.clear_leftovers(archive.parent)
        for old in _checkpoints_in(archive.parent, _BACKUP_SUFFIX)[
            : -self._resolved.recipe.backup.keep
        ]:
            old.unlink()

    def _restore_backup(self) -> Path | None:
        """Unpacks the newest usable backup and returns its checkpoint folder, or None."""
        for archive in reversed(_backups_of(self._resolved)):
            checkpoint = self._folder / archive.name.removesuffix(_BACKUP_SUFFIX)
            try:
                _unpack(archive, checkpoint)
            except _ARCHIVE_ERRORS as error:
                log.warning(f"The backup {archive} is unusable: {first_line(error)}.")
            else:
                log.info(f"Restored {checkpoint.name} from {archive}.")
                return checkpoint
        return None


def _unpack(archive: Path, checkpoint: Path) -> None:
    """Unpacks a backup archive into a checkpoint folder, and verifies its checksums.

    Only regular files with a checkpoint's file names are accepted, so that an archive cannot write
    anywhere else.
    """
    allowed = {f"{checkpoint.name}/{name}": name for name in FILES}
    with storage.atomic_folder(checkpoint) as scratch, tarfile.open(archive, "r|gz") as tar:
        for member in tar:
            if member.isdir():
                continue
            content = tar.extractfile(member) if member.isfile() else None
            if content is None or member.name not in allowed:
                raise tarfile.TarError(f"{member.name!r} is no file of a checkpoint")
            with (scratch / allowed[member.name]).open("wb") as file:
                shutil.copyfileobj(content, file)
        if fault := find_damage(scratch):
            raise tarfile.TarError(fault)
