"""A job's answers so far: noted on disk, so that a stopped job goes on, and counted aloud."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from runner.runs import locks, storage
from runner.runs.cache import digest_value
from runner.system.console import count, log

_SECONDS_BETWEEN_REPORTS = 10


class AnswerCache:
    """The tokens of each row that has its answer."""

    def __init__(
        self, title: str, total: int, file: TextIO | None = None, task: str = "answering"
    ) -> None:
        self.rows: dict[int, list[int]] = {}
        self._title, self._total, self._file = title, total, file
        for line in file or []:
            with suppress(ValueError, TypeError):  # A kill may have cut it short.
                rows, checksum = json.loads(line)
                self.rows |= dict(rows) if checksum == digest_value(rows) else {}
        self._kept, self._began = len(self.rows), time.monotonic()
        self._reported = self._began
        if title and self._kept < total:
            kept = f"; {self._kept:,} are kept from before" * bool(self._kept)
            log.info(f"{title}: {task} {count(total, 'row')}{kept}.")

    def add(self, rows: dict[int, list[int]]) -> None:
        if not rows:
            return
        self.rows |= rows
        if self._file:
            pairs = list(rows.items())
            print("\n" + json.dumps([pairs, digest_value(pairs)]), file=self._file, flush=True)
        now, done = time.monotonic(), len(self.rows)
        if self._title and now - self._reported > _SECONDS_BETWEEN_REPORTS and done < self._total:
            seconds = (now - self._began) / (done - self._kept) * (self._total - done)
            left, self._reported = timedelta(seconds=round(seconds)), now
            log.info(f"{self._title}: {done:,}/{self._total:,} rows, {left} left")


@dataclass(frozen=True)
class Journal:
    title: str = ""
    """Without one, nothing is said."""
    folder: Path | None = None
    """Without one, nothing is kept."""
    model: Any = None
    """Tells this model from any that would answer otherwise."""

    @contextmanager
    def open(self, job: Any, total: int) -> Iterator[AnswerCache]:
        with ExitStack() as stack:
            file = None
            if self.folder:
                name = digest_value([self.model, job])[:24]
                stack.enter_context(locks.hold(self.folder, name, "these answers", wait=True))
                with storage.explaining(self.folder):
                    path = storage.without_link(self.folder / name)
                    file = stack.enter_context(path.open("a+", errors="replace"))
                file.seek(0)
            yield AnswerCache(self.title, total, file)
