"""Writes that appear whole or not at all, even if the power fails."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from runner.errors import RunFailed, RunnerError, UserError, first_line

_UNFINISHED = ".unfinished-"


def inside(folder: Path, *names: str) -> Path:
    """A path to write at, below a folder that may be anyone's, and so may hold links."""
    for name in names:
        if (folder := folder / name).is_symlink():
            raise UserError(
                f"{folder} is a link, and nothing is written through one. Remove it. To keep runs "
                "on another disk, set output_dir, or make the output folder itself a link."
            )
    return folder


def without_link(file: Path) -> Path:
    """For a file of our own that is written in place: removes a link that has taken its name."""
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
    for written in [*path.rglob("*"), path]:
        _flush(written)


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f"{_UNFINISHED}{path.name}-{uuid.uuid4().hex[:8]}")


def _delete(path: Path) -> None:
    if without_link(path).is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turns a full or read-only disk into a short error."""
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
    """Yields a free name; the file or folder made there then becomes `path`."""
    scratch, replaced = _scratch_beside(path), _scratch_beside(path)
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
    with atomic_path(path) as scratch:
        scratch.mkdir()
        yield scratch
        # safetensors lets only the owner read its files. The new folder shows what the umask says.
        mode = scratch.stat().st_mode & 0o666
        for file in scratch.rglob("*.safetensors"):
            with suppress(PermissionError):  # Some mounted file systems have no modes.
                file.chmod(mode)


def scratch_folder(beside: Path) -> TemporaryDirectory[str]:
    """On the same disk as the run, as the system's temporary folder may be in memory."""
    return TemporaryDirectory(prefix=_UNFINISHED, dir=beside.parent)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def remove(path: Path) -> None:
    """Renames first, so that a kill cannot leave half a folder under the real name."""
    _delete(path.rename(_scratch_beside(path)))


def leftovers(folder: Path, name: str = "") -> list[Path]:
    return sorted(folder.glob(f"{_UNFINISHED}{name}*"))


def clear_leftovers(folder: Path, name: str = "") -> None:
    """Delete what killed writers left. Only for the holder of the lock on `name`."""
    for path in leftovers(folder, name):
        _delete(path)


def set_aside(path: Path, label: str) -> Path:
    stamp = time.strftime("%Y%m%d_%H%M%S")
    return path.rename(path.with_name(f"{path.name}.{label}_{stamp}_{uuid.uuid4().hex[:4]}"))


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(next(each for each in [path, *path.parents] if each.exists())).free
