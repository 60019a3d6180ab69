"""Signals to stop: an exception where stopping is safe, a request where work is under way."""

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
"""What submitit asks Slurm to send shortly before a job's time is up."""
HOW_TO_CONTINUE = "Run the same command again to continue."


@contextmanager
def _handling(numbers: list[signal.Signals], react: Callable[[int, Any], None]) -> Iterator[None]:
    if HANG_UP and signal.getsignal(HANG_UP) != signal.SIG_IGN:  # Under nohup, it is to go on.
        numbers = [*numbers, HANG_UP]
    on_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, react) for number in numbers if on_main}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


@contextmanager
def raising(message: str = f"Interrupted. {HOW_TO_CONTINUE}") -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise Interrupted(message, number)

    with _handling(STOPPING, interrupt):
        yield


@dataclass
class StopRequest:
    number: int = 0


@contextmanager
def deferring(children: Iterable[Any] = ()) -> Iterator[StopRequest]:
    """Notes the first signal, for the block to act on, and passes it on to the children.

    A second Ctrl-C exits at once.
    """
    request = StopRequest()

    def note(number: int, frame: object) -> None:
        if request.number and number == signal.SIGINT:
            os._exit(128 + number)
        if not request.number and "RUNNER_CHILD" not in os.environ:
            with suppress(OSError):  # The terminal may be gone.
                os.write(2, b"\nSaving after this step; Ctrl-C again exits at once.\n")
        request.number = request.number or number
        for child in children:
            child.signal(signal.SIGTERM)

    with _handling(STOPPING + ([TIME_LIMIT] if TIME_LIMIT else []), note):
        yield request
