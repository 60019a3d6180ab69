"""The errors that reach a user as a short message, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class RunnerError(Exception):
    exit_status = 1


class UserError(RunnerError):
    """The input is wrong: a key, a file, or a request that this machine cannot honour."""

    exit_status = 2


class RunFailed(RunnerError):
    """A run started and could not finish."""


class Diverged(RunFailed):
    """Its arguments are what is no longer a finite number, the value, and the step."""

    def __str__(self) -> str:
        what, _, step = self.args
        return f"Non-finite {what} at step {step}; the last good checkpoint is kept."


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run. Not an Exception, so that no library's handler swallows it."""

    def __init__(self, message: str, signal_number: int = signal.SIGINT) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.exit_status = 128 + signal_number


REPORTED = (RunnerError, Interrupted)


@contextmanager
def as_sentence(place: str, *clauses: type[Exception]) -> Iterator[None]:
    """Starts an error's message with `place`. One of the `clauses` becomes a `UserError`."""
    caught: tuple[type[Exception], ...] = (RunnerError, *clauses)
    try:
        yield
    except caught as error:
        kind = type(error) if isinstance(error, RunnerError) else UserError
        raise kind(f"{place}: {error}{'.' * (str(error)[-1:] not in '.?')}") from error.__cause__


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def described(error: Exception) -> str:
    """Our own message, or else another's first line after its class."""
    return (
        str(error)
        if isinstance(error, RunnerError)
        else f"{type(error).__name__}: {first_line(error)}"
    )
