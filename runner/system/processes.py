"""Runs jobs in child processes that send back a result or an error, and exit with their parent."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, TypeVar

from runner.errors import REPORTED_ERRORS, RunFailed, described
from runner.system import signals
from runner.system.console import ignore_stderr_errors

T = TypeVar("T")


class ChildDied(RunFailed):
    """The error for a child process that ended without sending a result or an error."""

    @classmethod
    def with_code(cls, code: int) -> "ChildDied":
        """Returns the error for an exit code, which is negative if a signal ended the process."""
        how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
        hint = " (often a lack of memory)" if code == -9 else ""
        return cls(f"Its process was ended {how}{hint}.")


def can_fork(share_imports: bool) -> bool:
    """Returns whether children are forked, as opposed to being started as new interpreters."""
    # A process that has touched CUDA, or macOS's frameworks, cannot be forked.
    return share_imports and sys.platform == "linux"


def _context(share_imports: bool) -> Any:
    """Returns the multiprocessing context: a preloaded fork server if possible, or else spawn."""
    if not can_fork(share_imports):
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["runner.system.preload_forks"])
    return context


def _exit_with_parent() -> None:
    """Waits until the parent process has ended, and then ends this process."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def outcome_of(job: Callable[[], Any]) -> Any:
    """Runs the job, and returns its result or, if it fails, the error to report."""
    try:
        with signals.raising():
            return job()
    except REPORTED_ERRORS as error:
        return error
    except Exception as error:
        traceback.print_exc()
        return RunFailed(described(error))


def set_up_child() -> None:
    """Makes this new process write only to stderr, and exit when its parent does."""
    if hasattr(os, "setpgrp"):
        # The parent forwards Ctrl-C, so a child in the terminal's process group would get it twice.
        os.setpgrp()
    os.dup2(2, 1)  # Only the parent prints results.
    ignore_stderr_errors()
    sys.stdout = sys.stderr
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _child_main(pipe: Connection, environment: dict[str, str], job: Callable[[], Any]) -> None:
    """Runs the first job in the child process, and then each job from the pipe until one fails."""
    os.environ.update(environment)
    set_up_child()
    with suppress(EOFError, ConnectionError):  # The parent has closed the pipe.
        while True:
            outcome = outcome_of(job)
            pipe.send(outcome)
            if isinstance(outcome, REPORTED_ERRORS):
                return
            job = pipe.recv()


def _is_from_main_script(job: Any) -> bool:
    if isinstance(job, partial):
        return any(map(_is_from_main_script, [job.func, *filter(callable, job.args)]))
    return job.__module__ == "__main__"


@contextmanager
def _without_main_script(job: Callable[[], Any]) -> Iterator[None]:
    """Keeps a child that is started in the block from running the user's main script again.

    The script is left in place only if the job is defined in it.
    """
    main = sys.modules["__main__"]
    if not _is_from_main_script(job):
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Child:
    """A child process that runs `job`, and then further jobs until one fails or it is joined.

    With `share_imports`, on Linux, it is forked from a server that has imported the model
    libraries.
    """

    def __init__(
        self, job: Callable[[], Any], share_imports: bool, environment: dict[str, str] | None = None
    ) -> None:
        context = _context(share_imports)
        self.pipe, child_end = context.Pipe()
        arguments = (child_end, {**os.environ, "RUNNER_CHILD": "1", **(environment or {})}, job)
        self._process = context.Process(target=_child_main, args=arguments)
        with _without_main_script(job):
            self._process.start()
        child_end.close()
        self.pid: int = self._process.pid

    def takes(self, job: Callable[[], Any]) -> bool:
        """Sends the child another job, and returns False if the child has already ended."""
        try:
            self.pipe.send(job)
        except OSError:
            return False
        return True

    def outcome(self) -> Any:
        """Waits for the current job, and returns its result or its error, which is not raised."""
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            return ChildDied.with_code(self._process.exitcode)

    def result(self) -> Any:
        """Waits for the job and ends the child. Returns the result or raises the error."""
        outcome = self.outcome()
        self.join()
        if isinstance(outcome, REPORTED_ERRORS):
            raise outcome
        return outcome

    def signal(self, number: int) -> None:
        if self._process.is_alive():
            os.kill(self.pid, number)

    def join(self, patience: float = 30) -> None:
        """Tells the child to exit and waits for it, killing it after `patience` seconds."""
        self.pipe.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def without_unsloth(job: Callable[[], T]) -> T:
    """Runs the job and returns its result, in a new process if this one has imported Unsloth.

    Unsloth patches transformers in every process that imports it.
    """
    return Child(job, share_imports=False).result() if "unsloth" in sys.modules else job()


def ended(children: Iterable[Child], timeout: float) -> list[Child]:
    """Waits up to `timeout` seconds, and returns the children whose job has finished or failed."""
    by_pipe = {child.pipe: child for child in children}
    return [by_pipe[pipe] for pipe in wait(list(by_pipe), timeout)]
