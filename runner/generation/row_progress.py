"""Logs the progress of a long job over many rows."""

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from runner.system.console import count, log

_SECONDS_BETWEEN_REPORTS = 10
T = TypeVar("T")


class RowProgress:
    """Logs how many rows are done and how long the rest will take. An empty title logs nothing.

    With an empty `task`, the start is not logged, so that a short job passes in silence.
    """

    def __init__(self, title: str, task: str, total: int, cached: int = 0) -> None:
        self._title = title
        self._total = total
        self._cached = self._done = cached
        self._began = self._reported = time.monotonic()
        if title and task and cached < total:
            note = f"; {cached:,} are kept from before" if cached else ""
            log.info(f"{title}: {task} {count(total, 'row')}{note}.")

    def advance(self, rows: int) -> None:
        self._done += rows
        now = time.monotonic()
        is_due = now - self._reported > _SECONDS_BETWEEN_REPORTS
        if self._title and rows and is_due and self._done < self._total:
            seconds_per_row = (now - self._began) / (self._done - self._cached)
            left = timedelta(seconds=round(seconds_per_row * (self._total - self._done)))
            log.info(f"{self._title}: {self._done:,}/{self._total:,} rows, {left} left")
            self._reported = now

    def following(self, rows: Iterable[T], block: int) -> Iterator[T]:
        """Yields rows that are computed `block` at a time, and counts each block as done."""
        for number, row in enumerate(rows, 1):
            yield row
            if number % block == 0:
                self.advance(block)
