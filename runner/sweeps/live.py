"""The table that a terminal shows while a sweep runs."""

import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from runner.errors import RunnerError
from runner.scoring.metrics import metric_named
from runner.sweeps.formatting import short_names
from runner.sweeps.trials import Entry, Trials
from runner.system.console import printable


def _latest(metrics: list[dict[str, Any]], name: str, step: int) -> str:
    """Returns metric `name`'s last value as text, for the sweep's progress table.

    The step at which it was logged is added, unless that is the trial's current `step`.
    """
    row = next((row for row in reversed(metrics) if name in row), None)
    if row is None:
        return ""
    text = f"{row[name]:.4f}"
    return text if row["step"] == step else f"{text} at {row['step']}"


def progress_cells(entry: Entry) -> list[str]:
    """Returns a trial's status for the table, and its step and latest losses once it has begun."""
    run = entry.run
    with suppress(RunnerError, OSError):  # The trial's process may be renaming its folder.
        if run and run.exists:
            summary, metrics = run.summary, run.metrics
            logged = metrics[-1]["step"] if metrics else 0
            step = max(logged, run.live_step if summary.status == "running" else summary.steps)
            return [
                "failed" if entry.error else summary.status,
                f"{step}/{summary.planned_steps}",
                _latest(metrics, "loss", step),
                _latest(metrics, entry.recipe.objective.scores[0], step),
            ]
    return ["failed" if entry.error else "waiting"]


def live_table(trials: Trials) -> AbstractContextManager[Any]:
    """Returns a context that shows the trials' progress on stderr, if that is a terminal."""
    console = Console(stderr=True)

    def draw() -> Table:
        keys = short_names(trials.axes)
        title = metric_named(trials.space.first.recipe.objective.scores[0]).title
        table = Table(*keys.values(), "status", "step", "loss", title, box=None)
        rows = [
            [*(entry.values.get(key, "") for key in keys), *progress_cells(entry)]
            for entry in trials.distinct
        ]
        if len(rows) > console.height - 3:
            rows.sort(key=lambda cells: "running" not in cells)
        for cells in rows:
            table.add_row(*(Text(printable(cell)) for cell in cells))
        return table

    if not sys.stderr.isatty():
        return nullcontext()
    return Live(console=console, get_renderable=draw, transient=True, refresh_per_second=1)
