"""Messages for the user. They go to stderr, and to `run.log` while a run is open."""

import functools
import io
import logging
import re
import sys
from typing import Any

log = logging.getLogger("runner")
log.setLevel(logging.DEBUG)
log.propagate = False


def printable(text: str) -> str:
    """Users' text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # Looked up each time, as a progress bar replaces the stream while it is shown.
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)


class _Unfailing(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def outlive_reader() -> None:
    """From now on, a closed pipe or terminal loses the messages, and not the work."""
    if (stream := sys.__stderr__) and stream is sys.stderr:
        raw = io.BufferedWriter(_Unfailing(stream.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


screen = _Stderr(logging.INFO)
log.addHandler(screen)
