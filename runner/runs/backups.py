"""Copies of checkpoints as `.tar.gz` files in another folder, and restoring from them."""

import shutil
import tarfile
import zlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from runner.config.schema import Backup
from runner.console import log
from runner.errors import first_line
from runner.runs import checkpoints, storage
from runner.runs.folder import Run

SUFFIX = ".tar.gz"


class Backups:
    def __init__(self, settings: Backup, run_id: str) -> None:
        self.folder = Path(settings.dir) / run_id if settings.dir else None
        self._keep = settings.keep
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._jobs: dict[str, Future[None]] = {}

    def start(self, checkpoint: Path) -> None:
        if self.folder:
            # Open files stay readable even if the checkpoint is pruned meanwhile.
            files = {
                f"{checkpoint.name}/{file.name}": file.open("rb") for file in checkpoint.iterdir()
            }
            archive = self.folder / (checkpoint.name + SUFFIX)
            self._jobs[checkpoint.name] = self._writer.submit(self._write, archive, files)

    def _write(self, archive: Path, files: Mapping[str, BinaryIO]) -> None:
        with ExitStack() as stack:
            for file in files.values():
                stack.enter_context(file)
            scratch = stack.enter_context(storage.atomic_path(archive))
            tar = stack.enter_context(tarfile.open(scratch, "w:gz", compresslevel=1))
            for name, file in files.items():
                tar.addfile(tar.gettarinfo(arcname=name, fileobj=file), file)
        storage.clear_leftovers(archive.parent)
        for old in checkpoints.by_step(archive.parent, SUFFIX)[: -self._keep]:
            old.unlink()

    def failures(self, wait: bool = False) -> list[str]:
        """Each failure is reported once."""
        ended = [name for name, job in self._jobs.items() if wait or job.done()]
        errors = {name: self._jobs.pop(name).exception() for name in ended}
        return [f"{name}: {first_line(error)}" for name, error in errors.items() if error]

    def set_aside(self) -> None:
        if self.folder and self.folder.is_dir():
            storage.set_aside(self.folder, "old")

    def restore(self, run: Run) -> Path | None:
        for archive in reversed(checkpoints.by_step(self.folder, SUFFIX) if self.folder else []):
            checkpoint = run.path / "checkpoints" / archive.name.removesuffix(SUFFIX)
            try:
                _unpack(archive, checkpoint)
            except (tarfile.TarError, EOFError, zlib.error) as error:
                log.warning(f"The backup {archive} is unusable: {first_line(error)}.")
            else:
                log.info(f"Restored {checkpoint.name} from {archive}.")
                return checkpoint
        return None


def _unpack(archive: Path, checkpoint: Path) -> None:
    """Only plain files with a checkpoint's own names: nothing can land anywhere else."""
    allowed = {f"{checkpoint.name}/{name}": name for name in checkpoints.FILES}
    with storage.atomic_folder(checkpoint) as scratch, tarfile.open(archive, "r|gz") as tar:
        for member in tar:
            if member.isdir():
                continue
            content = tar.extractfile(member) if member.isfile() else None
            if content is None or member.name not in allowed:
                raise tarfile.TarError(f"{member.name!r} is no file of a checkpoint")
            with (scratch / allowed[member.name]).open("wb") as file:
                shutil.copyfileobj(content, file)
        if fault := checkpoints.fault_in(scratch):
            raise tarfile.TarError(fault)
