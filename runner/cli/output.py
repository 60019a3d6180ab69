"""Results on stdout, and what to type next on stderr."""

import json
import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.system.console import log, printable

_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))


def print_json(value: Any) -> None:
    valid = json.loads(json.dumps(value), parse_constant=lambda _: None)  # JSON has no NaN.
    print(json.dumps(valid, indent=2 if sys.stdout.isatty() else None))


def print_rows(rows: Iterable[Iterable[object]]) -> None:
    """Aligned columns, never wrapped or cut, so that ids and paths can be copied."""
    cells = [[printable(cell_text(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def print_prose(*lines: str) -> None:
    """Wraps at spaces, as a terminal would break a line in the middle of a figure."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for line in map(printable, lines):
        print(textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False))


def suggest(*commands: list[str]) -> None:
    sys.stdout.flush()
    lines = (f"python -m runner {shlex.join(command)}" for command in commands)
    log.info("Next: " + "\n      ".join(lines))


def cell_text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) < 100 else f"{value:,.0f}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def size_text(size: int) -> str:
    unit, name = next((unit, name) for unit, name in _UNITS if size >= unit or name == "kB")
    return f"{size / unit:,.{int(size < 10 * unit)}f} {name}"


def short_path(path: str | Path) -> str:
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)
