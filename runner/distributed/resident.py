"""Keeps an object, such as a loaded model, in this process or on rank 0 of new ranks."""

import atexit
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

from runner.config.schema import Hardware
from runner.distributed.rank_launcher import must_start_ranks, start_ranks
from runner.distributed.ranks import ProcessGroup, is_sharded, on_rank_zero
from runner.errors import REPORTED_ERRORS, RunFailed, RunnerError
from runner.system.processes import Child

T = TypeVar("T")
R = TypeVar("R")
Report = Callable[[Any], None]
"""A function that receives a call's partial results, such as pieces of text, as they come."""


def _serve(make: Callable[[], Any], pipe: Connection) -> None:
    """Runs on rank 0: makes the object, and answers calls until the caller closes the pipe."""
    held = make()
    with suppress(EOFError, ConnectionError):
        while True:
            work = pipe.recv()
            try:
                outcome = work(held, lambda item: pipe.send((False, item)))
            except RunnerError as error:
                if ProcessGroup.current().failure:
                    raise
                outcome = error
            pipe.send((True, outcome))


def _end(pipe: Connection, launcher: Child) -> None:
    pipe.close()
    wait([launcher.pipe], timeout=3)
    launcher.join(patience=1)


class Resident(Generic[T]):
    """Holds the object that `make` returns. If that needs ranks, they end when this is dropped."""

    def __init__(self, make: Callable[[], T], hardware: Hardware) -> None:
        self._launcher: Child | None = None
        if not (is_sharded(hardware) and must_start_ranks(hardware)):
            self._held = make()
            return
        self._pipe, far_end = Pipe()
        with far_end:
            job = partial(on_rank_zero, hardware, partial(_serve, make, far_end))
            self._launcher = start_ranks(job, hardware)
        self._end = weakref.finalize(self, _end, self._pipe, self._launcher)
        atexit.register(self._end)  # This must come before multiprocessing waits for the launcher.
        self.call(_nothing, None)

    def call(self, work: Callable[[T, Report | None], R], report: Report | None) -> R:
        """Returns `work(held, report)`. Across processes, `work` and its results are pickled."""
        if not self._launcher:
            return work(self._held, report)
        if not self._end.alive:
            raise RunFailed("The ranks that held the model have ended. Load it again.")
        try:
            outcome = self._call_rank_zero(self._launcher, work, report)
        except BaseException:
            self._end()
            raise
        if isinstance(outcome, RunnerError):
            raise outcome
        return outcome

    def _call_rank_zero(self, launcher: Child, work: object, report: Report | None) -> Any:
        with suppress(ConnectionError):
            self._pipe.send(work)
        while launcher.pipe not in wait([self._pipe, launcher.pipe]):
            try:
                is_last, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                break
            if is_last:
                return value
            if report:
                report(value)
        error = launcher.outcome()
        assert isinstance(error, REPORTED_ERRORS)
        raise error


def _nothing(held: object, report: Report | None) -> None:
    """Is the first call, which returns once the object is made."""
