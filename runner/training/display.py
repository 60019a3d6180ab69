"""Progress on the screen: one bar on a terminal, plain lines anywhere else."""

import logging
import sys
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from runner.console import log, screen


class Display:
    def __init__(self, name: str, steps: int) -> None:
        self._steps, self._status = steps, ""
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
        if self._live:
            self._bar.start()

    def advance(
        self, step: int, loss: float, tokens_per_second: float, step_seconds: float
    ) -> None:
        left = timedelta(seconds=round((self._steps - step) * step_seconds))
        self._status = f"{tokens_per_second:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=step, status=f"loss {loss:.4f}  {self._status}")

    def show(self, row: dict[str, Any]) -> None:
        parts = [f"step {row['step']}/{self._steps}"]
        if "loss" in row:
            parts += [f"loss {row['loss']:.4f}", self._status]
        if "eval_loss" in row:
            parts += [
                f"held-out loss {row['eval_loss']:.4f} ({row['eval_bits_per_byte']:.3f} bits/byte)"
            ]
        log.log(logging.DEBUG if self._live else logging.INFO, "  ".join(parts))

    def close(self) -> None:
        if self._live:
            self._bar.stop()
