"""The table that a terminal shows while a sweep runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from runner.console import printable
from runner.errors import RunnerError
from runner.sweep.trials import Entry, Trials


def _cells(entry: Entry) -> list[str]:
    status, step, loss, held_out = "failed" if entry.error else "waiting", "", "", ""
    with suppress(RunnerError, OSError):  # The trial's process may be renaming its folder.
        if entry.run and entry.run.exists:
            summary = entry.run.summary
            latest = {key: value for row in entry.run.metrics for key, value in row.items()}
            status = "failed" if entry.error else summary.status
            step = f"{latest.get('step', 0)}/{summary.planned_steps}"
            loss, held_out = (
                f"{latest[key]:.4f}" if key in latest else "" for key in ("loss", "eval_loss")
            )
    return [*(line.partition("=")[2] for line in entry.point), status, step, loss, held_out]


@contextmanager
def live_table(trials: Trials) -> Iterator[None]:
    console = Console(stderr=True)

    def table() -> Table:
        keys = [axis.key for axis in trials.space.axes]
        shown = Table(*keys, "status", "step", "loss", "held-out loss", box=None)
        rows = [_cells(entry) for entry in trials.distinct]
        if len(rows) > console.height - 3:
            rows.sort(key=lambda cells: "running" not in cells)
        for cells in rows:
            shown.add_row(*(Text(printable(cell)) for cell in cells))
        return shown

    if not sys.stderr.isatty():
        yield
        return
    with Live(console=console, get_renderable=table, transient=True, refresh_per_second=1):
        yield
