"""Locks that the system releases when their process dies, so a stale one cannot exist."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runner.console import log
from runner.errors import RunFailed


class Busy(RunFailed):
    """Another process holds the lock."""


def _file(output_dir: Path, name: str) -> Path:
    # Outside the run's folder, which --fresh renames.
    return output_dir / ".locks" / f"{name}.lock"


@contextmanager
def hold(output_dir: Path, name: str, what: str, wait: bool) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path = _file(output_dir, name)
    lock, owner = FileLock(path), path.with_suffix(".owner")
    try:
        # `is_held` takes the lock for an instant, so one try is not enough.
        lock.acquire(timeout=1)
    except Timeout:
        holder = owner.read_text(errors="replace") if owner.exists() else "another process"
        if not wait:
            raise Busy(f"{what} is in use by {holder}. Wait for it to end, or stop it.") from None
        log.info(f"Waiting for {what}, in use by {holder}.")
        lock.acquire()
    except OSError as error:
        raise RunFailed(f"Could not write in {output_dir}: {error.strerror or error}.") from None
    try:
        with suppress(OSError):
            owner.write_text(f"process {os.getpid()} on {platform.node()}")
        yield
    finally:
        lock.release()


def any_held(output_dir: Path) -> bool:
    return any(is_held(output_dir, file.stem) for file in output_dir.glob(".locks/*.lock"))


def is_held(output_dir: Path, name: str) -> bool:
    from filelock import FileLock, Timeout

    path = _file(output_dir, name)
    try:
        if path.exists():
            with FileLock(path, timeout=0):
                pass
    except Timeout:
        return True
    except OSError:
        pass  # A read-only copy, which nobody can be training in.
    return False
