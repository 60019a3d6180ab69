"""A run's checkpoints: written whole, checksummed, backed up, verified before use, pruned last."""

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
STATE = "state.json"
FILES = (WEIGHTS, BEST_WEIGHTS, OPTIMIZER, STATE, METRICS, checksums.CHECKSUMS)
_BACKUP = ".tar.gz"
_UNREADABLE = (tarfile.TarError, EOFError, zlib.error)


def by_step(folder: Path, suffix: str = "") -> list[Path]:
    """Oldest first."""
    pattern = re.compile(rf"checkpoint-(\d+){re.escape(suffix)}")
    found = [(pattern.fullmatch(path.name), path) for path in folder.glob("checkpoint-*")]
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


def list_checkpoints(run: Run) -> list[Path]:
    return by_step(run.path / "checkpoints")


def fault_in(checkpoint: Path) -> str | None:
    has_best = (checkpoint / BEST_WEIGHTS).exists()
    required = [WEIGHTS, OPTIMIZER, STATE, METRICS, *[BEST_WEIGHTS] * has_best]
    return checksums.fault_in(checkpoint, required)


def last_folder(run: Run) -> Path:
    return run.path / "checkpoints" / f"checkpoint-{run.summary.steps}"


def final_weights(run: Run) -> Path:
    """The file of those that a finished run ended with."""
    if not run.is_finished or not (folder := last_folder(run)).is_dir():
        raise UserError(f"{run.path} has no final checkpoint.")
    if fault := fault_in(folder):
        raise UserError(f"{folder} is damaged: {fault}.")
    return folder / (BEST_WEIGHTS if (folder / BEST_WEIGHTS).exists() else WEIGHTS)


def read_state(checkpoint: Path) -> dict[str, Any]:
    state, now = json.loads((checkpoint / STATE).read_bytes()), library_versions()
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(f"{checkpoint} was written by a newer release; upgrade to resume it.")
    then = state["library_versions"]
    if changed := [
        f"{name} {then[name]} -> {now.get(name)}" for name in then if then[name] != now.get(name)
    ]:
        log.warning(f"Resuming under other library versions: {', '.join(changed)}.")
    log.info(f"Resuming from step {state['steps']}.")
    return migrate_checkpoint_state(state)


def _backups_of(resolved: ResolvedRecipe) -> list[Path]:
    folder = resolved.recipe.backup.dir
    return by_step(Path(folder, resolved.id), _BACKUP) if folder else []


def has_begun(resolved: ResolvedRecipe) -> bool:
    return resolved.run.exists or bool(_backups_of(resolved))


def backed_up_state(resolved: ResolvedRecipe) -> dict[str, Any]:
    """That of the run's newest backup that can be read. Nothing is unpacked."""
    for archive in reversed(_backups_of(resolved)):
        with suppress(*_UNREADABLE, KeyError, ValueError), tarfile.open(archive, "r:gz") as tar:
            if state := tar.extractfile(f"{archive.name.removesuffix(_BACKUP)}/{STATE}"):
                return json.load(state)
    return {}


class Checkpoints:
    """Writes, backs up and finds a run's checkpoints. The caller must hold the run's lock."""

    def __init__(self, resolved: ResolvedRecipe) -> None:
        self._resolved, self._run, self._recipe = resolved, resolved.run, resolved.recipe
        self._folder = storage.inside(self._run.path, "checkpoints")
        backups = resolved.recipe.backup.dir
        self._backups = storage.inside(Path(backups), resolved.id) if backups else None
        self._background = ThreadPoolExecutor(max_workers=1)
        self._jobs: dict[str, Future[None]] = {}

    def set_aside(self) -> None:
        """For `--fresh`: renames the whole run and its backups, and deletes nothing."""
        if self._backups and self._backups.is_dir():
            storage.set_aside(self._backups, "old")
        if self._run.path.exists():
            log.info(f"The old run is now {storage.set_aside(self._run.path, 'old')}.")

    def rewind(self) -> Path | None:
        """Takes the run back to its newest usable checkpoint, or else backup, or else its start."""
        had_progress = bool(by_step(self._folder)) or len(self._run.metrics) > 1
        for folder in (self._run.path, self._folder):
            storage.clear_leftovers(folder)
        checkpoint = self._newest_usable() or self._restore_backup()
        if had_progress and not checkpoint:
            log.warning("No checkpoint is usable; starting over from step 0.")
        # Steps after the checkpoint will be taken again, and must show once.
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
        """Then removes `replaced`, and all but the newest `keep`."""
        path = self._folder / f"checkpoint-{state['steps']}"
        versions = {"format_version": FORMAT_VERSION, "library_versions": library_versions()}
        with storage.atomic_folder(path) as scratch:
            save_tensors(scratch)
            (scratch / STATE).write_text(json.dumps(versions | state, indent=2))
            shutil.copyfile(self._run.path / METRICS, scratch / METRICS)
            checksums.seal(scratch)
        if replaced and replaced != path:
            storage.remove(replaced)
        for old in by_step(self._folder)[:-keep]:
            storage.remove(old)
        if self._backups:
            # Open files stay readable even if the checkpoint is pruned meanwhile.
            files = {f"{path.name}/{file.name}": file.open("rb") for file in path.iterdir()}
            archive = self._backups / (path.name + _BACKUP)
            self._jobs[path.name] = self._background.submit(self._back_up, archive, files)

    def backup_failures(self, wait: bool) -> list[str]:
        """Each failure is reported once."""
        ended = [name for name, job in self._jobs.items() if wait or job.done()]
        errors = {name: self._jobs.pop(name).exception() for name in ended}
        return [f"{name}: {first_line(error)}" for name, error in errors.items() if error]

    def _newest_usable(self) -> Path | None:
        for checkpoint in reversed(by_step(self._folder)):
            if not (fault := fault_in(checkpoint)):
                return checkpoint
            aside = storage.set_aside(checkpoint, "damaged")
            log.warning(f"{checkpoint.name} is damaged ({fault}); set aside as {aside.name}.")
        return None

    def _back_up(self, archive: Path, files: Mapping[str, BinaryIO]) -> None:
        with ExitStack() as stack:
            files = {name: stack.enter_context(file) for name, file in files.items()}
            scratch = stack.enter_context(storage.atomic_path(archive))
            tar = stack.enter_context(tarfile.open(scratch, "w:gz", compresslevel=1))
            for name, file in files.items():
                tar.addfile(tar.gettarinfo(arcname=name, fileobj=file), file)
        storage.clear_leftovers(archive.parent)
        for old in by_step(archive.parent, _BACKUP)[: -self._recipe.backup.keep]:
            old.unlink()

    def _restore_backup(self) -> Path | None:
        for archive in reversed(_backups_of(self._resolved)):
            checkpoint = self._folder / archive.name.removesuffix(_BACKUP)
            try:
                _unpack(archive, checkpoint)
            except _UNREADABLE as error:
                log.warning(f"The backup {archive} is unusable: {first_line(error)}.")
            else:
                log.info(f"Restored {checkpoint.name} from {archive}.")
                return checkpoint
        return None


def _unpack(archive: Path, checkpoint: Path) -> None:
    """Unpacks only plain files with a checkpoint's own names, so nothing can land elsewhere."""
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
        if fault := fault_in(scratch):
            raise tarfile.TarError(fault)
