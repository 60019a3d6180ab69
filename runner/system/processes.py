"""Child processes that hand back a result or an error, and never outlive their parent."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, TypeVar

from runner.errors import REPORTED, RunFailed, described
from runner.system import signals
from runner.system.console import outlive_reader

T = TypeVar("T")


class Died(RunFailed):
    """The process ended without sending a result or an error."""


def _context(share_imports: bool) -> Any:
    # A process that has touched CUDA, or macOS's frameworks, cannot be forked.
    if not share_imports or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["runner.system.preload_forks"])
    return context


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _outcome_of(job: Callable[[], Any]) -> Any:
    try:
        with signals.raising():
            return job()
    except REPORTED as error:
        return error
    except Exception as error:
        traceback.print_exc()
        return RunFailed(described(error))


def _child_main(pipe: Connection, environment: dict[str, str], job: Callable[[], Any]) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # The parent passes Ctrl-C on; from the terminal too, it would count twice.
    os.environ.update(environment)
    os.dup2(2, 1)  # Only the parent prints results.
    outlive_reader()
    sys.stdout = sys.stderr
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError):
        pipe.send(outcome := _outcome_of(job))
        while not isinstance(outcome, REPORTED):
            pipe.send(outcome := _outcome_of(pipe.recv()))


@contextmanager
def _without_main_script(job: Callable[[], Any]) -> Iterator[None]:
    """A child would run a user's script again, which only a job from that script needs."""
    main = sys.modules["__main__"]
    if getattr(job, "func", job).__module__ != "__main__":
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Child:
    """It starts on `job`, and takes further ones until one fails or it is joined."""

    def __init__(
        self, job: Callable[[], Any], share_imports: bool, environment: dict[str, str] | None = None
    ) -> None:
        context = _context(share_imports)
        self.pipe, theirs = context.Pipe()
        arguments = (theirs, {**os.environ, "RUNNER_CHILD": "1", **(environment or {})}, job)
        self._process = context.Process(target=_child_main, args=arguments)
        with _without_main_script(job):
            self._process.start()
        theirs.close()
        self.pid: int = self._process.pid

    def takes(self, job: Callable[[], Any]) -> bool:
        """Sends it another job. False if it has ended meanwhile."""
        try:
            self.pipe.send(job)
        except OSError:
            return False
        return True

    def outcome(self) -> Any:
        """Waits for the job's result, or its error as a value."""
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            code = self._process.exitcode
            how = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            hint = " (often a lack of memory)" if code == -9 else ""
            return Died(f"Its process was ended {how}{hint}.")

    def result(self) -> Any:
        outcome = self.outcome()
        self.join()
        if isinstance(outcome, REPORTED):
            raise outcome
        return outcome

    def signal(self, number: int) -> None:
        if self._process.is_alive():
            os.kill(self.pid, number)

    def join(self, patience: float = 30) -> None:
        self.pipe.close()
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def without_unsloth(job: Callable[[], T]) -> T:
    """Unsloth rewrites transformers in the process that imports it; there, a child does this."""
    return Child(job, share_imports=False).result() if "unsloth" in sys.modules else job()


def ended(children: Iterable[Child], timeout: float) -> list[Child]:
    by_pipe = {child.pipe: child for child in children}
    return [by_pipe[pipe] for pipe in wait(list(by_pipe), timeout)]
