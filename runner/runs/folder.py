"""A run's folder: finding it and reading it."""

import json
import logging
import logging.handlers
import operator
import os
import re
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.private import SHORTEST_INSIDE_A_WORD, hide, public_name
from runner.config.saved import RECIPE, output_dir_around, read_saved_recipe, slug
from runner.config.schema import Recipe
from runner.errors import UserError
from runner.runs import locks, storage
from runner.runs.cache import Cache
from runner.runs.summary import FORMAT_VERSION, RowScores, Summary
from runner.system.console import count, log, warn_once

ID_LENGTH = 13
ROW_SCORES, PREDICTIONS, CHOICES = "row_scores.json", "predictions.json", "choices.json"
TRAINED_WINDOWS = "trained_windows.json"
_RESTORE = "The command that trained the run writes it again."
SUMMARY, IDENTITY, METRICS = "summary.json", "identity.json", "metrics.jsonl"
LOG = "run.log"
_ID = re.compile(r"[\w-]+")
_STEP, _FOLDERS = ".step", "*/*-r" + "[0-9a-f]" * (ID_LENGTH - 1)


def read_json(file: Path) -> Any:
    """None if it cannot be read."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def read_metrics(file: Path) -> tuple[list[dict[str, Any]], list[int]]:
    """The rows, and the numbers of the lines that hold none."""
    rows, bad = [], []
    # What follows the last line break was cut off by a kill.
    for number, line in enumerate(file.read_bytes().split(b"\n")[:-1] if file.exists() else [], 1):
        try:
            rows.append((row := json.loads(line)) | {"step": operator.index(row["step"])})
        except (ValueError, TypeError, KeyError):
            bad += [number] * bool(line.strip())
    return rows, bad


@dataclass(frozen=True)
class Run:
    path: Path
    trusted: bool = field(default=False, compare=False)
    """Whether the user has allowed its model to run code, where its recipe asks for that."""

    def __repr__(self) -> str:
        try:
            summary = self.summary
        except UserError:
            return f"Run({str(self.path)!r})"
        before = {name: f"{value:.4f} -> " for name, value in summary.initial_scores.items()}
        scores = (f"{name}: {before.get(name, '')}{x:.4f}" for name, x in summary.scores.items())
        title = f"Run {summary.id} ({summary.name}), {summary.status} at step {summary.steps:,}"
        return "\n  ".join([title, *scores, str(self.path)])

    @property
    def id(self) -> str:
        return str(self.summary.id)

    @property
    def output_dir(self) -> Path:
        """A run that was copied out on its own keeps its cache and its lock in itself."""
        stored = read_json(self.path / SUMMARY)
        name = stored.get("name") if isinstance(stored, dict) else self.path.parent.name
        return output_dir_around(self.path, name) or self.path

    @property
    def cache(self) -> Cache:
        return Cache(self.output_dir)

    @property
    def adapter_dir(self) -> Path:
        return self.path / "adapter"

    @property
    def model_dir(self) -> Path:
        return self.path / "model"

    @property
    def stored_recipe(self) -> Recipe:
        return read_saved_recipe(self.path / RECIPE)

    @property
    def recipe(self) -> Recipe:
        """To use the run by. Unless it is trusted, this allows its model no code."""
        recipe = self.stored_recipe.replace(output_dir=str(self.output_dir))
        forbidden = {} if self.trusted else {"trust_remote_code": False, "allow_pickle": False}
        return recipe.replace("model", **forbidden)

    @property
    def identity(self) -> dict[str, Any] | None:
        """What its id is the hash of, if that can be read."""
        return self.read(IDENTITY)

    @property
    def row_scores(self) -> RowScores:
        """Empty for a run of the first release."""
        with suppress(ValueError):
            expected = self.exists and bool(self.summary.intervals)
            return RowScores.model_validate(self.read(ROW_SCORES, expected))
        return RowScores()

    def read(self, name: str, expected: bool = False) -> Any:
        """What one of its JSON files holds, or None if that cannot be read."""
        if (found := read_json(file := self.path / name)) is None and (expected or file.exists()):
            warn_once(f"{file} is {'damaged' if file.exists() else 'missing'}. {_RESTORE}")
        return found

    @property
    def exists(self) -> bool:
        return (self.path / SUMMARY).exists()

    @property
    def is_finished(self) -> bool:
        return self.exists and self.summary.status == "finished"

    def require_finished(self) -> None:
        if (summary := self.summary).status != "finished":
            command = shlex.join(["python", "-m", "runner", f"recipe={self.path}"])
            raise UserError(f"Run {summary.id} is {summary.status}. To finish it:\n  {command}")

    @property
    def is_chat(self) -> bool:
        data = self.summary.data
        return bool(data and data.template)

    @property
    def summary(self) -> Summary:
        file = self.path / SUMMARY
        try:
            stored = json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{self.path} was written by a newer release; upgrade to open it.")
            summary = Summary.model_validate(stored)
            if not _ID.fullmatch(str(summary.id)):  # Files are named for it.
                raise ValueError(summary.id)
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{file} is damaged. Delete it and run the recipe again.") from None
        summary.path = str(self.path)
        if summary.status == "running" and not locks.is_held(self.output_dir, str(summary.id)):
            summary.status = "interrupted"
        return summary

    @property
    def metrics(self) -> list[dict[str, Any]]:
        rows, bad = read_metrics(file := self.path / METRICS)
        if bad:
            warn_once(f"{file}:{bad[0]} is damaged; {count(len(bad), 'line')} left out.")
        elif self.is_finished and all(row["step"] < self.summary.steps for row in rows):
            warn_once(f"{file} ends before the run's last step. {_RESTORE}")
        return rows

    @property
    def live_step(self) -> int:
        """How far a running run is, between its logged steps; else 0."""
        return read_json(self.path / _STEP) or 0

    def show_step(self, step: int | None) -> None:
        """Only a sweep's live table reads it, so a failed write is ignored. None clears it."""
        with suppress(OSError):
            if step:
                storage.without_link(self.path / _STEP).write_text(str(step))
            else:
                (self.path / _STEP).unlink()

    @property
    def private(self) -> list[str]:
        """The texts to keep out of its records."""
        try:
            return self.stored_recipe.private
        except UserError:
            return []

    def claim(self) -> None:
        """Keeps `rm` and `clean` from it, until the command ends."""
        locks.claim(self.output_dir, self.path.name)

    def save_summary(self, summary: Summary) -> None:
        text = json.dumps(summary.without(self.private).as_json(), indent=2)
        storage.write_text(self.path / SUMMARY, text + "\n")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For work on a finished run: holds its lock, and adds to its log."""
        with locks.hold(self.output_dir, self.id, f"Run {self.id}", wait=True), RunLog() as run_log:
            run_log.write_to(self)
            with redirect_stdout(sys.stderr):  # Whatever a library prints is no result.
                yield


class _PrivateFormatter(logging.Formatter):
    def __init__(self, private: list[str]) -> None:
        super().__init__()
        # Hiding a value such as `1` would hide steps and losses, and keep no secret.
        self._private = [text for text in private if len(text) >= SHORTEST_INSIDE_A_WORD]

    def format(self, record: logging.LogRecord) -> str:
        message = hide(self._private, super().format(record))
        return f"{self.formatTime(record)} {record.levelname} {message}"


class RunLog(logging.handlers.MemoryHandler):
    """Keeps messages until the run has a folder to write them to."""

    def __init__(self) -> None:
        super().__init__(capacity=1)
        self.opened = time.monotonic()

    def __enter__(self) -> "RunLog":
        log.addHandler(self)
        return self

    def write_to(self, run: Run) -> None:
        path = storage.without_link(run.path / LOG)
        file = logging.FileHandler(path, encoding="utf-8", errors="replace")
        file.setFormatter(_PrivateFormatter(run.private))
        self.setTarget(file)
        self.flush()

    def __exit__(self, *error: object) -> None:
        log.removeHandler(self)
        with suppress(OSError):
            if self.target:
                self.target.close()
            self.close()


def _label(recipe: Recipe) -> str:
    adapter = recipe.adapter
    kind: str = "full" if adapter.kind == "none" else adapter.kind
    if adapter.kind == "lora":
        kind = f"{'dora' if adapter.dora else 'lora'}-r{adapter.rank}"
    return f"{recipe.objective.kind}-{kind}-lr{recipe.train.learning_rate:.3g}".removeprefix("sft-")


def run_for(recipe: Recipe, run_id: str) -> Run:
    """The folder that has this id, under whatever name, or else the one to create."""
    output_dir = Path(recipe.output_dir)
    found = sorted(output_dir.glob(f"*/*-{run_id}"))
    names = slug(public_name(recipe)), f"{_label(recipe)}-{run_id}"
    path = storage.inside(output_dir, *(found[0].parts[-2:] if found else names))
    return Run(path, trusted=recipe.model.trust_remote_code or recipe.model.allow_pickle)


def run_folders(output_dir: Path, set_aside: bool = False) -> list[Run]:
    """Whole or not, and if asked those too that `--fresh` has set aside."""
    patterns = [_FOLDERS, *[f"{_FOLDERS}.old_*"] * set_aside]
    found = (path for pattern in patterns for path in output_dir.absolute().glob(pattern))
    return [Run(path) for path in sorted(found) if path.is_dir()]


def list_runs(output_dir: Path) -> list[Run]:
    return [run for run in run_folders(output_dir) if run.exists]


def find_run(reference: str | Path, output_dir: str | Path) -> Run:
    """By its folder, or by a unique prefix of its id. It may have lost its summary."""
    path = Path(reference).expanduser().resolve()
    if any((path / name).exists() for name in (SUMMARY, IDENTITY)):
        return Run(path)
    matches = [
        run
        for run in run_folders(Path(output_dir))
        if reference and run.path.name[-ID_LENGTH:].startswith(str(reference))
    ]
    if len(matches) > 1:
        ids = ", ".join(run.path.name[-ID_LENGTH:] for run in matches[:5])
        raise UserError(f"{reference} matches {len(matches)} runs ({ids}); type more of the id.")
    if not matches:
        hint = _runs_named(str(reference), Path(output_dir))
        raise UserError(f"{reference} is no run folder, and no run id in {output_dir}. {hint}")
    return matches[0]


def open_run(reference: str | Path, output_dir: str | Path = "outputs") -> Run:
    run = find_run(reference, output_dir)
    run.claim()
    if not run.exists:
        raise UserError(f"{run.path / SUMMARY} is missing. {_RESTORE}")
    return run


def _runs_named(name: str, output_dir: Path) -> str:
    named = [run for run in list_runs(output_dir) if run.path.parent.name == slug(name)]
    if finished := [run.id for run in named if run.summary.status == "finished"]:
        more = ", ..." * (len(finished) > 5)
        return f"Finished runs of that recipe: {', '.join(finished[:5])}{more}."
    return "`python -m runner runs` lists them."


def tracker_folder(output_dir: Path) -> Path:
    return Path(os.environ.get("TRACKIO_DIR") or storage.inside(output_dir, ".trackio"))


def mlflow_database(output_dir: Path) -> str:
    path = str(storage.inside(output_dir, "mlflow.db"))
    return "sqlite:///" + path.replace("%", "%25").replace("?", "%3F")
