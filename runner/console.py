"""Messages for the user. They go to stderr, and to `run.log` while a run is open."""

import logging
import re
import sys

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


screen = _Stderr(logging.INFO)
log.addHandler(screen)
