"""Tables, sizes and paths as plain text, for the terminal and for the reprs of results."""

import os
from collections.abc import Iterable
from pathlib import Path

from runner.system.console import printable


def _cell_text(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) < 100 else f"{value:,.0f}"
    if type(value) is int:
        return f"{value:,}"
    return str(value)


def aligned_lines(rows: Iterable[Iterable[object]]) -> list[str]:
    """Returns one line for each row, in aligned columns.

    No cell is wrapped or cut, so that ids and paths can be copied.
    """
    cells = [[printable(_cell_text(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def size_text(size: int) -> str:
    """Returns a number of bytes as text in kB, MB or GB, such as `1.5 GB` or `15 GB`."""
    if size >= 10**9:
        figure, unit = size / 10**9, "GB"
    elif size >= 10**6:
        figure, unit = size / 10**6, "MB"
    else:
        figure, unit = size / 10**3, "kB"
    decimals = 1 if figure < 10 else 0
    return f"{figure:,.{decimals}f} {unit}"


def short_path(path: str | Path) -> str:
    """Returns the path relative to the working folder if it lies inside, or else unchanged."""
    return os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else str(path)
