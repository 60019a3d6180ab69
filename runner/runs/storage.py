"""Writes files and folders atomically, so that even a power failure leaves none half-written."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from runner.errors import RunFailed, RunnerError, UserError, first_line

_SCRATCH_PREFIX = ".unfinished-"


def inside(folder: Path, *names: str) -> Path:
    """Joins `names` onto `folder`, and refuses a path on which any of them is a symbolic link.

    The folder may come from someone else, and a link in it could redirect a write anywhere.
    """
    path = folder
    for name in names:
        path = path / name
        if path.is_symlink():
            raise UserError(
                f"{path} is a link, and nothing is written through one. Remove it. To keep runs "
                "on another disk, set output_dir, or make the output folder itself a link."
            )
    return path


def without_link(file: Path) -> Path:
    """Removes a symbolic link at this path, if any, and returns the path as safe to write."""
    if file.is_symlink():
        file.unlink(missing_ok=True)
    return file


def _flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_all(path: Path) -> None:
    """Forces a file, or a folder with all that it holds, out to the disk."""
    for written in [*path.rglob("*"), path]:
        _flush(written)


def _scratch_beside(path: Path) -> Path:
    """Returns an unused temporary name in the same folder as `path`."""
    return path.with_name(f"{_SCRATCH_PREFIX}{path.name}-{uuid.uuid4().hex[:8]}")


def _delete(path: Path) -> None:
    if without_link(path).is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns a disk error in the block into a short `RunFailed` that says `path` was not written."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers wrap the system's error in their own types.
        from_disk = isinstance(error, OSError) or "os error" in str(error)
        if isinstance(error, RunnerError) or not from_disk:
            raise
        cause = getattr(error, "strerror", None) or first_line(error)
        raise RunFailed(f"Could not write {path}: {cause}. Earlier files are intact.") from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a temporary path, and then moves what the block wrote there to `path`.

    The block may write a file or a folder. If the block fails, `path` is left as it was.
    """
    scratch = _scratch_beside(path)
    replaced = _scratch_beside(path)
    try:
        with explaining(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            flush_all(scratch)
            if path.is_dir():
                path.rename(replaced)
            scratch.replace(path)
            _flush(path.parent)
    finally:
        _delete(scratch)
        _delete(replaced)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty temporary folder, which replaces `path` if the block succeeds."""
    with atomic_path(path) as scratch:
        scratch.mkdir()
        yield scratch
        # safetensors lets only the owner read its files, so they are given the mode that the umask
        # allows, which is read off the new folder.
        mode = scratch.stat().st_mode & 0o666
        for file in scratch.rglob("*.safetensors"):
            with suppress(PermissionError):  # Some mounted file systems have no modes.
                file.chmod(mode)


def scratch_folder(beside: Path) -> TemporaryDirectory[str]:
    """Returns a temporary folder next to `beside`, because the system's own may be in memory."""
    return TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=beside.parent)


def write_text(path: Path, text: str) -> None:
    """Writes a UTF-8 text file atomically, and creates its folder if needed."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Deletes a file or folder. It is renamed first, so a kill leaves no part under its name."""
    _delete(path.rename(_scratch_beside(path)))


def leftovers(folder: Path, name: str = "") -> list[Path]:
    """Returns the temporary paths of unfinished writes in a folder, optionally only for `name`."""
    return sorted(folder.glob(f"{_SCRATCH_PREFIX}{name}*"))


def clear_leftovers(folder: Path, name: str = "") -> None:
    """Deletes the temporary paths that killed processes left in a folder.

    The caller must hold the lock for what is written there, or a write in progress could be
    deleted.
    """
    for path in leftovers(folder, name):
        _delete(path)


def set_aside(path: Path, label: str) -> Path:
    """Renames a path by adding `label` and the time, and returns the new path."""
    stamp = time.strftime("%Y%m%d_%H%M%S")
    return path.rename(path.with_name(f"{path.name}.{label}_{stamp}_{uuid.uuid4().hex[:4]}"))


def free_bytes(path: Path) -> int:
    """Returns the free space on the disk of `path`, which need not exist yet."""
    nearest_existing = next(folder for folder in [path, *path.parents] if folder.exists())
    return shutil.disk_usage(nearest_existing).free
