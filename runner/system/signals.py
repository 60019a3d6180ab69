"""Handles the signals that stop a run: at once where that is safe, or after the current step."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from runner.errors import Interrupted

STOPPING = [signal.SIGINT, signal.SIGTERM]
HANG_UP = getattr(signal, "SIGHUP", None)
TIME_LIMIT = getattr(signal, "SIGUSR2", None)
"""The signal that submitit asks Slurm to send shortly before a job reaches its time limit."""
HOW_TO_CONTINUE = "Run the same command again to continue."


@contextmanager
def handling(numbers: list[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Installs the handler for these signals and SIGHUP inside the block, if on the main thread."""
    # Under nohup SIGHUP is ignored, and must stay so.
    if HANG_UP and signal.getsignal(HANG_UP) != signal.SIG_IGN:
        numbers = [*numbers, HANG_UP]
    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextmanager
def raising(message: str = f"Interrupted. {HOW_TO_CONTINUE}") -> Iterator[None]:
    """Makes a stop signal, such as Ctrl-C, raise `Interrupted(message)` in the `with` block."""

    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(message, number)

    with handling(STOPPING, interrupt):
        yield


@dataclass
class StopRequest:
    """Records whether a signal has asked the process to stop."""

    number: int = 0
    """The number of the first stop signal that arrived, or 0 if none has."""


@contextmanager
def deferring(children: Iterable[Any] = ()) -> Iterator[StopRequest]:
    """Records signals such as Ctrl-C in the yielded `StopRequest`, to stop later at a safe point.

    Each signal is passed on to the child processes as SIGTERM. A second Ctrl-C exits at once.
    """
    request = StopRequest()

    def record(number: int, frame: object) -> None:
        if request.number and number == signal.SIGINT:
            os._exit(128 + number)
        if not request.number and "RUNNER_CHILD" not in os.environ:
            with suppress(OSError):  # The terminal may be gone.
                os.write(2, b"\nSaving after this step; Ctrl-C again exits at once.\n")
        request.number = request.number or number
        for child in children:
            child.signal(signal.SIGTERM)

    numbers = [*STOPPING, TIME_LIMIT] if TIME_LIMIT else STOPPING
    with handling(numbers, record):
        yield request
