"""The tables of an evaluation and of a sweep as strings, to be printed or used as a repr."""

import io
import itertools
from typing import TYPE_CHECKING, Any

from runner.report.terminal_text import aligned_lines, short_path
from runner.scoring.metrics import interval_text

if TYPE_CHECKING:
    from runner.sweeps.ranking import Ranking

UNWRAPPED_WIDTH = 200
"""The width in characters of a ranking table that is not printed to a terminal."""
_FIELDS_WITHOUT_COLUMN = ("kind", "id", "name", "intervals", "no_interval_because", "p_values")


def _model_labels(rows: list[dict[str, Any]]) -> list[str]:
    """Returns a label for each model in `eval`'s table: its run id, `base` or `model`.

    If there are several base models, each is labelled `base of ID`, after a run built on it.
    Several other models are numbered.
    """
    labels = [row["id"] or row["kind"] for row in rows]
    if labels.count("model") > 1:
        numbers = itertools.count(1)
        labels = [f"model {next(numbers)}" if label == "model" else label for label in labels]
    if labels.count("base") > 1:
        for index, label in enumerate(labels):
            if label == "base":  # A base model comes just before the first run that is built on it.
                labels[index] = f"base of {labels[index + 1]}"
    return labels


def evaluation_text(rows: list[dict[str, Any]]) -> str:
    """Returns the table of scores for the rows of `eval --json`, and one of their 95% intervals."""
    labels = _model_labels(rows)
    fields = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in fields if name not in _FIELDS_WITHOUT_COLUMN]
    scores: list[list[object]] = [["run", "name", *columns]]
    for label, row in zip(labels, rows, strict=True):
        scores.append([label, short_path(row["name"]), *map(row.get, columns)])
    lines = aligned_lines(scores)

    intervals = []
    for name in columns:
        cells = [
            interval_text(row["intervals"].get(name), row.get("no_interval_because", {}).get(name))
            for row in rows
        ]
        if any(cells):
            intervals.append([name, *(cell or None for cell in cells)])
    if intervals:
        lines += ["", *aligned_lines([["95% intervals", *labels], *intervals])]
    return "\n".join(lines)


def ranking_text(ranking: "Ranking") -> str:
    """Returns the table of a sweep's ranked trials as text without colours."""
    from rich.console import Console

    from runner.report.tables import ranking_table

    text = io.StringIO()
    Console(file=text, width=UNWRAPPED_WIDTH, force_jupyter=False).print(ranking_table(ranking))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
