"""Progress on the screen: one bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from runner.console import log, screen
from runner.evaluation.metrics import METRICS
from runner.runs.folder import Run
from runner.runs.summary import Counters


class Display:
    def __init__(self, run: Run, name: str, steps: int) -> None:
        self._run, self._steps, self._status, self._next_showing = run, steps, "", 0.0
        self._live = sys.stderr.isatty() and screen.level <= logging.INFO
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(name, total=steps, status="")

    def start(self) -> None:
        if self._live:
            self._bar.start()

    def advance(self, counters: Counters, loss: float) -> None:
        step = counters.steps
        left = timedelta(seconds=round((self._steps - step) * counters.training_seconds / step))
        self._status = f"{counters.tokens_per_second:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=step, status=f"loss {loss:.4f}  {self._status}")
        if (now := time.monotonic()) >= self._next_showing:
            self._run.show_step(step)
            self._next_showing = now + 1

    def show(self, row: dict[str, Any]) -> None:
        parts = [f"step {row['step']}/{self._steps}"]
        if "loss" in row:
            parts += [f"loss {row['loss']:.4f}", self._status]
        parts += [f"{each.title} {row[name]:.4f}" for name, each in METRICS.items() if name in row]
        log.log(logging.DEBUG if self._live else logging.INFO, "  ".join(parts))

    def close(self) -> None:
        self._run.show_step(None)
        if self._live:
            self._bar.stop()
