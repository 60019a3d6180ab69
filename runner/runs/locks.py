"""Locks that the system releases when their process dies, so a stale one cannot exist.

A lock lets one process write. A claim only says that a process is using a run or the cache, so
that `rm` and `clean` keep it, and any number of processes may have one.
"""

import os
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from runner.errors import RunFailed, RunnerError
from runner.runs import storage
from runner.system.console import log

_DELETING, _CLAIM = "clean", "using-"


class Busy(RunFailed):
    """Another process holds the lock."""


def _file(output_dir: Path, name: str) -> Path:
    # Outside the run's folder, which --fresh renames.
    return output_dir / ".locks" / f"{name}.lock"


def _owner(file: Path) -> str:
    try:
        return file.with_suffix(".owner").read_text(errors="replace")
    except OSError:
        return "another process"


@contextmanager
def hold(output_dir: Path, name: str, what: str, wait: bool) -> Iterator[None]:
    from filelock import FileLock, Timeout

    storage.inside(output_dir, ".locks")
    path = _file(output_dir, name)
    try:
        lock = FileLock(storage.without_link(path))
        # `is_held` takes the lock for an instant, so one try is not enough.
        lock.acquire(timeout=1)
    except Timeout:
        holder = _owner(path)
        if not wait:
            raise Busy(f"{what} is in use by {holder}. Wait for it to end, or stop it.") from None
        log.info(f"Waiting for {what}, in use by {holder}.")
        lock.acquire()
    except OSError as error:
        raise RunFailed(f"Could not write in {output_dir}: {error.strerror or error}.") from None
    try:
        with suppress(OSError):
            owner = storage.without_link(path.with_suffix(".owner"))
            owner.write_text(f"process {os.getpid()} on {platform.node()}")
        yield
    finally:
        lock.release()


def is_held(output_dir: Path, name: str) -> bool:
    from filelock import FileLock, Timeout

    path = _file(output_dir, name)
    try:
        # Trying a lock empties its file, and no lock is ever taken through a link.
        if path.exists() and not (path.is_symlink() or path.parent.is_symlink()):
            with FileLock(path, timeout=0):
                pass
    except Timeout:
        return True
    except OSError:
        pass  # A read-only copy, which nobody can be training in.
    return False


def _held(output_dir: Path, prefix: str = "") -> Iterator[Path]:
    files = output_dir.glob(f".locks/{prefix}*.lock")
    return (file for file in files if file.stem != _DELETING and is_held(output_dir, file.stem))


@contextmanager
def deleting(output_dir: Path) -> Iterator[None]:
    """Nothing can be claimed meanwhile, so what is found to be unused stays so."""
    with hold(output_dir, _DELETING, "`rm` or `clean`", wait=True):
        yield


@dataclass
class _Claims:
    """Those of one command. For each output folder, a locked file lists the runs."""

    name: str = field(default_factory=lambda: _CLAIM + uuid.uuid4().hex)
    locks: ExitStack = field(default_factory=ExitStack)
    runs: dict[Path, set[str]] = field(default_factory=dict)

    def add(self, output_dir: Path, run: str) -> None:
        file = _file(output_dir, self.name)
        with deleting(output_dir):
            if output_dir not in self.runs:
                self.locks.callback(_remove_claim, file)
                self.locks.enter_context(hold(output_dir, self.name, "", wait=True))
                self.runs[output_dir] = {""}
            with file.with_suffix(".runs").open("a", encoding="utf-8") as listing:
                print(run, file=listing)
        self.runs[output_dir].add(run)


def _remove_claim(file: Path) -> None:
    for suffix in (".runs", ".owner", ".lock"):
        with suppress(OSError):
            file.with_suffix(suffix).unlink()


def remove_stale_claims(output_dir: Path) -> None:
    """Those of killed commands. For the holder of `deleting`."""
    for file in output_dir.glob(f".locks/{_CLAIM}*.lock"):
        if not is_held(output_dir, file.stem):
            _remove_claim(file)


_current: ContextVar[_Claims | None] = ContextVar("claims", default=None)


@contextmanager
def claiming() -> Iterator[None]:
    """Whatever is claimed inside stays so until the outermost such block ends."""
    if _current.get():
        yield
        return
    token = _current.set(claims := _Claims())
    try:
        with claims.locks:
            yield
    finally:
        _current.reset(token)


def claim(output_dir: Path, run: str = "") -> None:
    """Claims the folder's cache, and the run whose folder has this name."""
    claims, output_dir = _current.get(), output_dir.resolve()
    if claims and run not in claims.runs.get(output_dir, ()):
        with suppress(OSError, RunnerError):  # Where nothing can be written, nothing is deleted.
            claims.add(output_dir, run)


def claimed_runs(output_dir: Path) -> dict[str, str]:
    """The name of each claimed run's folder, with a process that is using it."""
    found: dict[str, str] = {}
    for file in _held(output_dir, _CLAIM):
        with suppress(OSError):  # Its command may just have ended.
            names = file.with_suffix(".runs").read_text(encoding="utf-8").splitlines()
            found |= dict.fromkeys(filter(None, names), _owner(file))
    return found


def any_user(output_dir: Path) -> str | None:
    """A process that holds any lock or claim there, and so may be reading the cache."""
    return next(map(_owner, _held(output_dir)), None)
