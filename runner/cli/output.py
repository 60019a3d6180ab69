"""Prints results on stdout, and suggestions for the next command on stderr."""

import json
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import Any, TextIO

from runner.report.terminal_text import aligned_lines
from runner.system.console import log, printable


def print_json(value: Any) -> None:
    """Prints a value as JSON, indented only on a terminal. NaN and infinities become null."""
    valid = json.loads(json.dumps(value), parse_constant=lambda _: None)
    print(json.dumps(valid, indent=2 if sys.stdout.isatty() else None))


def print_rows(rows: Iterable[Iterable[object]], file: TextIO | None = None) -> None:
    """Prints rows in aligned columns, to stdout unless `file` is given."""
    for line in aligned_lines(rows):
        print(line, file=file)


def print_prose(*lines: str) -> None:
    """Prints lines of prose wrapped at spaces, since a terminal would wrap inside a number."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for line in map(printable, lines):
        print(textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False))


def suggest(*commands: list[str]) -> None:
    """Logs the commands that the user may want to run next. Each is a list of arguments."""
    sys.stdout.flush()
    lines = (f"python -m runner {shlex.join(command)}" for command in commands)
    log.info("Next: " + "\n      ".join(lines))
