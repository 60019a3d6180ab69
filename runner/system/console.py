"""Logs messages for the user. They go to stderr, and also to `run.log` while a run is open."""

import functools
import io
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("runner")
log.setLevel(logging.DEBUG)
log.propagate = False


def printable(text: str) -> str:
    """Returns the text with control characters escaped, so that it cannot control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    """Returns the number with its noun in the singular or plural, as in "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # `sys.stderr` is looked up each time, because a progress bar replaces it while it is shown.
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@functools.cache
def warn_once(message: str) -> None:
    """Logs a warning, unless the same message has been logged by this function before."""
    log.warning(message)


@contextmanager
def without_repeats() -> Iterator[None]:
    """Logs each distinct message only once within this context."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


class _ErrorIgnoringFile(io.FileIO):
    """A file that discards what it fails to write, instead of raising an error."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def ignore_stderr_errors() -> None:
    """Makes stderr ignore write errors, so that a closed pipe or terminal does not stop a run."""
    stream = sys.__stderr__
    if stream and stream is sys.stderr:
        raw = io.BufferedWriter(_ErrorIgnoringFile(stream.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


screen = _StderrHandler(logging.INFO)
"""The log handler that prints messages to stderr."""
log.addHandler(screen)
