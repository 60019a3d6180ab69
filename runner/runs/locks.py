"""File locks that the operating system releases when their process dies, so none goes stale.

A lock lets one process write. A claim only says that a process is using a run or the cache, so that
`rm` and `clean` keep it, and any number of processes may claim the same run.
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

_DELETION_LOCK = "clean"
_CLAIM_PREFIX = "using-"


class Busy(RunFailed):
    """Raised when another process holds a lock and the caller has chosen not to wait."""


def _lock_file(output_dir: Path, name: str) -> Path:
    # A lock lies outside its run's folder, because --fresh renames that folder.
    return output_dir / ".locks" / f"{name}.lock"


def _owner(file: Path) -> str:
    """Returns a description of the process that holds this lock file, for messages."""
    try:
        return file.with_suffix(".owner").read_text(errors="replace")
    except OSError:
        return "another process"


@contextmanager
def hold(output_dir: Path, name: str, what: str, wait: bool) -> Iterator[None]:
    """Holds the output folder's lock `name` during the block.

    If another process holds the lock, this waits for it or, without `wait`, raises `Busy`. `what`
    names the locked thing in messages.
    """
    from filelock import FileLock, Timeout

    storage.inside(output_dir, ".locks")
    path = _lock_file(output_dir, name)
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
    """Returns whether any process holds the output folder's lock `name`."""
    from filelock import FileLock, Timeout

    path = _lock_file(output_dir, name)
    try:
        # Links are skipped, because trying a lock empties its file and `hold` never uses a link.
        if path.exists() and not (path.is_symlink() or path.parent.is_symlink()):
            with FileLock(path, timeout=0):
                pass
    except Timeout:
        return True
    except OSError:
        pass  # The folder is read-only, so nobody can be training in it.
    return False


def _held_locks(output_dir: Path, prefix: str = "") -> Iterator[Path]:
    """Returns the held lock files whose names start with `prefix`, except the one of `deleting`."""
    files = output_dir.glob(f".locks/{prefix}*.lock")
    return (
        file for file in files if file.stem != _DELETION_LOCK and is_held(output_dir, file.stem)
    )


@contextmanager
def deleting(output_dir: Path) -> Iterator[None]:
    """Keeps other commands from marking runs as in use, so that unused runs are safe to delete."""
    with hold(output_dir, _DELETION_LOCK, "`rm` or `clean`", wait=True):
        yield


@dataclass
class _Claims:
    """The runs that one command has marked as in use, so that `rm` and `clean` keep them.

    In each output folder, the command holds one lock, and lists its runs in a file beside the lock.
    """

    name: str = field(default_factory=lambda: _CLAIM_PREFIX + uuid.uuid4().hex)
    locks: ExitStack = field(default_factory=ExitStack)
    runs: dict[Path, set[str]] = field(default_factory=dict)

    def add(self, output_dir: Path, run: str) -> None:
        file = _lock_file(output_dir, self.name)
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
    """Removes the files in which killed commands had marked runs as in use.

    Call this inside a `with deleting(...)` block.
    """
    for file in output_dir.glob(f".locks/{_CLAIM_PREFIX}*.lock"):
        if not is_held(output_dir, file.stem):
            _remove_claim(file)


_current_claims: ContextVar[_Claims | None] = ContextVar("claims", default=None)


@contextmanager
def claiming() -> Iterator[None]:
    """Marks the span of one command, for which `claim` protects runs from `rm` and `clean`.

    The protection lasts until the outermost such `with` block ends.
    """
    if _current_claims.get():
        yield
        return
    claims = _Claims()
    token = _current_claims.set(claims)
    try:
        with claims.locks:
            yield
    finally:
        _current_claims.reset(token)


def claim(output_dir: Path, run: str = "") -> None:
    """Protects the output folder's cache, and the run folder named `run`, from `rm` and `clean`.

    The protection lasts until the enclosing `with claiming()` block ends. Outside such a block,
    this does nothing.
    """
    claims = _current_claims.get()
    output_dir = output_dir.resolve()
    if claims and run not in claims.runs.get(output_dir, ()):
        # A folder that cannot be written needs no claim, because nothing there can be deleted.
        with suppress(OSError, RunnerError):
            claims.add(output_dir, run)


def claimed_runs(output_dir: Path) -> dict[str, str]:
    """Maps the folder name of each run that is marked as in use to a description of its process."""
    users: dict[str, str] = {}
    for file in _held_locks(output_dir, _CLAIM_PREFIX):
        with suppress(OSError):  # The claiming command may just have ended.
            names = file.with_suffix(".runs").read_text(encoding="utf-8").splitlines()
            users |= dict.fromkeys(filter(None, names), _owner(file))
    return users


def any_user(output_dir: Path) -> str | None:
    """Describes a process that is using the output folder's runs or cache, or returns None."""
    return next(map(_owner, _held_locks(output_dir)), None)
