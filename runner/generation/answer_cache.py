"""Saves generated answers to disk as they finish, so that an interrupted job can continue."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from runner.generation.row_progress import RowProgress
from runner.runs import locks, storage
from runner.runs.cache import digest_value


class Generated(NamedTuple):
    """The answer to one prompt, as token ids."""

    tokens: list[int]
    confidence: float | None
    """The answer's probability among the allowed answers, or None if any answer was allowed."""


class JobAnswers:
    """The finished answers to one list of prompts, including those saved before an interruption."""

    def __init__(self, title: str, task: str, total: int, file: TextIO | None) -> None:
        self.rows: dict[int, Generated] = {}
        """The answer to each finished prompt, by the prompt's index."""
        self._file = file
        for line in file or []:
            with suppress(ValueError, TypeError):  # A killed process may have left half a line.
                rows, checksum = json.loads(line)
                if checksum == digest_value(rows):
                    self.rows |= {row: Generated(*answer) for row, answer in rows}
        self._progress = RowProgress(title, task, total, cached=len(self.rows))

    def add(self, rows: dict[int, Generated]) -> None:
        if not rows:
            return
        self.rows |= rows
        if self._file:
            pairs = list(rows.items())
            print("\n" + json.dumps([pairs, digest_value(pairs)]), file=self._file, flush=True)
        self._progress.advance(len(rows))


@dataclass(frozen=True)
class AnswerCache:
    """Says where one model's generated answers are saved, and how progress is labelled."""

    title: str = ""
    """The label of the progress messages. If it is empty, the job's start is not logged."""
    folder: Path | None = None
    """The folder that the answers are saved in. If it is None, they are not saved."""
    model: Any = None
    """A cache key that differs between any two models that could answer differently."""
    title_if_long: str = ""
    """Without a `title`, the label of progress messages that only a long job logs."""

    @contextmanager
    def open(self, job: Any, total: int) -> Iterator[JobAnswers]:
        """Locks and reads the file of saved answers for `job`, the prompts and decoding settings.

        `total` is the number of prompts, for the progress messages.
        """
        with ExitStack() as stack:
            file = None
            if self.folder:
                name = digest_value([self.model, job, Generated._fields])[:24]
                stack.enter_context(locks.hold(self.folder, name, "these answers", wait=True))
                with storage.explaining(self.folder):
                    path = storage.without_link(self.folder / name)
                    file = stack.enter_context(path.open("a+", errors="replace"))
                file.seek(0)
            task = "answering" if self.title else ""
            yield JobAnswers(self.title or self.title_if_long, task, total, file)
