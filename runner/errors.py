"""The errors that reach a user as a short message, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RunnerError(Exception):
    """The base class of the errors that are shown to the user as a message, without a traceback."""

    exit_status = 1


class UserError(RunnerError):
    """Raised for wrong input: a key, a file, or a request that this machine cannot meet."""

    exit_status = 2


class RunFailed(RunnerError):
    """Raised when a run has started and cannot finish."""


class Diverged(RunFailed):
    """Raised when a value measured in training, such as the loss, becomes NaN or infinite.

    The arguments are the name of that quantity, its value and the step.
    """

    def __str__(self) -> str:
        what, _, step = self.args
        return f"Non-finite {what} at step {step}; the last good checkpoint is kept."


class Interrupted(KeyboardInterrupt):
    """Raised when a signal, such as Ctrl-C, stops a run.

    It is not an `Exception`, so that no library's `except Exception` swallows it.
    """

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


REPORTED_ERRORS = (RunnerError, Interrupted)
"""The errors that end a command with a short message instead of a traceback."""


@contextmanager
def prefix_errors(place: str, *other_errors: type[Exception]) -> Iterator[None]:
    """Puts `place` before the message of a `RunnerError` from the block, and a full stop after.

    `place` says where the error arose, such as a recipe key. An error of one of the types in
    `other_errors` is treated alike, and becomes a `UserError`.
    """
    caught: tuple[type[Exception], ...] = (RunnerError, *other_errors)
    try:
        yield
    except caught as error:
        kind = type(error) if isinstance(error, RunnerError) else UserError
        raise kind(f"{place}: {with_full_stop(str(error))}") from error.__cause__


def with_full_stop(message: str) -> str:
    """Returns the message with a full stop added, unless it is empty or ends in `.` or `?`."""
    if not message or message.endswith((".", "?")):
        return message
    return f"{message}."


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice closest to the word, or "" if none is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    """Returns the first line of the error's message, or its class name if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def described(error: Exception) -> str:
    """Returns a `RunnerError`'s message, or the class name and first line of any other error."""
    if isinstance(error, RunnerError):
        return str(error)
    return f"{type(error).__name__}: {first_line(error)}"
