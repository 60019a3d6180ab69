"""Finds run folders, and reads a run's recipe, summary and metrics from its folder."""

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
SUMMARY = "summary.json"
IDENTITY = "identity.json"
METRICS = "metrics.jsonl"
LOG = "run.log"
ROW_SCORES = "row_scores.json"
PREDICTIONS = "predictions.json"
CHOICES = "choices.json"
SCHEMA = "schema.json"
TRAINED_WINDOWS = "trained_windows.json"
TRAINED_ROWS = "trained_rows.npy"
BAND_CALIBRATION = "band_calibration.json"
RUN_NAME = re.compile(r"(?i)r[0-9a-f]*|(.*-)?r(?=[a-z]*\d)[0-9a-z]{11,13}(\.old_.*)?")
"""The shape of a run's id, of a prefix of it and of its folder's name, even with a typo."""
_LIVE_STEP = ".step"
_HOW_TO_RESTORE = "The command that trained the run writes it again."
_SAFE_ID = re.compile(r"[\w-]+")
_RUN_FOLDER_GLOB = "*/*-r" + "[0-9a-f]" * (ID_LENGTH - 1)


def read_json(file: Path) -> Any:
    """Returns the content of a JSON file, or None if the file is missing or damaged."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def read_metrics(file: Path) -> tuple[list[dict[str, Any]], list[int]]:
    """Returns the rows of a `metrics.jsonl` file, and the numbers of its damaged lines."""
    if not file.exists():
        return [], []
    rows = []
    damaged_lines = []
    # Any text after the last line break is a row that a killed process left incomplete.
    for number, line in enumerate(file.read_bytes().split(b"\n")[:-1], 1):
        try:
            row = json.loads(line)
            rows.append(row | {"step": operator.index(row["step"])})
        except (ValueError, TypeError, KeyError):
            if line.strip():
                damaged_lines.append(number)
    return rows, damaged_lines


@dataclass(frozen=True)
class Run:
    """A training run's folder. No property is cached: every access reads the files again."""

    path: Path
    trusted: bool = field(default=False, compare=False)
    """Whether the user allows the remote code and pickled weights that the recipe asks for."""

    def __repr__(self) -> str:
        try:
            summary = self.summary
        except UserError:
            return f"Run({str(self.path)!r})"
        lines = [f"Run {summary.id} ({summary.name}), {summary.status} at step {summary.steps:,}"]
        for name, score in summary.scores.items():
            if name in summary.initial_scores:
                lines.append(f"{name}: {summary.initial_scores[name]:.4f} -> {score:.4f}")
            else:
                lines.append(f"{name}: {score:.4f}")
        return "\n  ".join([*lines, str(self.path)])

    @property
    def id(self) -> str:
        return str(self.summary.id)

    @property
    def output_dir(self) -> Path:
        """The output folder that holds this run, and also its cache and its locks.

        For a run that was copied out of its output folder, this is the run's own folder.
        """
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
        """The recipe in `recipe.yaml`, even if it enables code that the user has not allowed."""
        return read_saved_recipe(self.path / RECIPE)

    @property
    def recipe(self) -> Recipe:
        """The recipe to load the run with. Remote code and pickles are off without user consent."""
        recipe = self.stored_recipe.replace(output_dir=str(self.output_dir))
        forbidden = {} if self.trusted else {"trust_remote_code": False, "allow_pickle": False}
        return recipe.replace("model", **forbidden)

    @property
    def identity(self) -> dict[str, Any] | None:
        """The settings that were hashed into the run's id, or None if they cannot be read."""
        return self.read(IDENTITY)

    @property
    def row_scores(self) -> RowScores:
        """The score of each held-out row. A run stored by the runner's first release has none."""
        with suppress(ValueError):
            expected = self.exists and self.summary.has_row_scores
            return RowScores.model_validate(self.read(ROW_SCORES, expected))
        return RowScores()

    def read(self, name: str, expected: bool = False) -> Any:
        """Returns the content of one of the run's JSON files, or None if it cannot be read.

        A damaged file gets a warning, and so does a missing file that is `expected`.
        """
        file = self.path / name
        content = read_json(file)
        if content is None and (expected or file.exists()):
            warn_once(f"{file} is {'damaged' if file.exists() else 'missing'}. {_HOW_TO_RESTORE}")
        return content

    @property
    def exists(self) -> bool:
        """Whether the run's folder has a `summary.json`, as it does once the run has started."""
        return (self.path / SUMMARY).exists()

    @property
    def is_finished(self) -> bool:
        return self.exists and self.summary.status == "finished"

    def require_finished(self) -> None:
        summary = self.summary
        if summary.status != "finished":
            command = shlex.join(["python", "-m", "runner", f"recipe={self.path}"])
            raise UserError(f"Run {summary.id} is {summary.status}. To finish it:\n  {command}")

    @property
    def trained_dir(self) -> Path:
        """The export that training writes: `adapter/`, or `model/` if there is no adapter."""
        return self.model_dir if self.recipe.adapter.kind == "none" else self.adapter_dir

    @property
    def is_chat(self) -> bool:
        """Whether the run's data was formatted with a chat template."""
        data = self.summary.data
        return bool(data and data.template)

    @property
    def summary(self) -> Summary:
        """The run's `summary.json`. A running run whose process has died reads as interrupted."""
        file = self.path / SUMMARY
        try:
            stored = json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{self.path} was written by a newer release; upgrade to open it.")
            summary = Summary.model_validate(stored)
            if not _SAFE_ID.fullmatch(str(summary.id)):  # The id becomes part of file names.
                raise ValueError(summary.id)
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(f"{file} is damaged. Delete it and run the recipe again.") from None
        summary.path = str(self.path)
        if summary.status == "running" and not locks.is_held(self.output_dir, str(summary.id)):
            summary.status = "interrupted"
        return summary

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of the run's `metrics.jsonl`. Damaged lines are left out with a warning."""
        file = self.path / METRICS
        rows, damaged_lines = read_metrics(file)
        if damaged_lines:
            lines = count(len(damaged_lines), "line")
            warn_once(f"{file}:{damaged_lines[0]} is damaged; {lines} left out.")
        elif self.is_finished and all(row["step"] < self.summary.steps for row in rows):
            warn_once(f"{file} ends before the run's last step. {_HOW_TO_RESTORE}")
        return rows

    @property
    def live_step(self) -> int:
        """The step that the run has reached while it is training, or 0 if it is not training."""
        return read_json(self.path / _LIVE_STEP) or 0

    def write_live_step(self, step: int | None) -> None:
        """Writes the current step to a file for a sweep's progress table. None removes the file.

        A failed write is ignored, because nothing else reads the file.
        """
        with suppress(OSError):
            if step:
                storage.without_link(self.path / _LIVE_STEP).write_text(str(step))
            else:
                (self.path / _LIVE_STEP).unlink()

    @property
    def private(self) -> list[str]:
        """The secret strings that must be masked in the run's summary, log and reports."""
        try:
            return self.stored_recipe.private
        except UserError:
            return []

    def claim(self) -> None:
        """Protects the run from `rm` and `clean` until the current command ends."""
        locks.claim(self.output_dir, self.path.name)

    def save_summary(self, summary: Summary, private: list[str] | None = None) -> None:
        """Writes `summary.json`, masking the secrets in `private`, or by default the recipe's."""
        if private is None:
            private = self.private
        text = json.dumps(summary.without(private).as_json(), indent=2)
        storage.write_text(self.path / SUMMARY, text + "\n")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Holds the run's lock and logs to `run.log`, while the caller changes a finished run."""
        with locks.hold(self.output_dir, self.id, f"Run {self.id}", wait=True), RunLog() as run_log:
            run_log.write_to(self)
            with redirect_stdout(sys.stderr):  # Libraries print, and stdout is only for results.
                yield


class _PrivateFormatter(logging.Formatter):
    """Formats a line of `run.log`, and masks the recipe's secret strings in it."""

    def __init__(self, private: list[str]) -> None:
        super().__init__()
        # Hiding a value such as `1` would garble steps and losses, and protect no secret.
        self._private = [text for text in private if len(text) >= SHORTEST_INSIDE_A_WORD]

    def format(self, record: logging.LogRecord) -> str:
        message = hide(self._private, super().format(record))
        return f"{self.formatTime(record)} {record.levelname} {message}"


class RunLog(logging.handlers.MemoryHandler):
    """A logging handler that writes `run.log`, and buffers messages until the run has a folder."""

    def __init__(self) -> None:
        super().__init__(capacity=1)
        self.opened = time.monotonic()

    def __enter__(self) -> "RunLog":
        log.addHandler(self)
        return self

    def write_to(self, run: Run) -> None:
        """Sends the buffered messages, and all later ones, to this run's `run.log`."""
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


def _folder_label(recipe: Recipe) -> str:
    """Returns the readable start of a run folder's name, such as `lora-r16-lr0.0002`."""
    adapter = recipe.adapter
    kind: str = "full" if adapter.kind == "none" else adapter.kind
    if adapter.kind == "lora":
        kind = f"{'dora' if adapter.dora else 'lora'}-r{adapter.rank}"
    return f"{recipe.objective.kind}-{kind}-lr{recipe.train.learning_rate:.3g}".removeprefix("sft-")


def run_for(recipe: Recipe, run_id: str) -> Run:
    """Returns the stored run with this id, whatever its name, or else the run to be created."""
    output_dir = Path(recipe.output_dir)
    if existing := sorted(output_dir.glob(f"*/*-{run_id}")):
        names = existing[0].parts[-2:]
    else:
        names = slug(public_name(recipe)), f"{_folder_label(recipe)}-{run_id}"
    path = storage.inside(output_dir, *names)
    return Run(path, trusted=recipe.model.trust_remote_code or recipe.model.allow_pickle)


def run_folders(output_dir: Path, set_aside: bool = False) -> list[Run]:
    """Returns every run in the output folder, even one that has no summary.

    With `set_aside`, the old runs that `--fresh` has renamed are included.
    """
    paths = list(output_dir.absolute().glob(_RUN_FOLDER_GLOB))
    if set_aside:
        paths += output_dir.absolute().glob(f"{_RUN_FOLDER_GLOB}.old_*")
    return [Run(path) for path in sorted(paths) if path.is_dir()]


def list_runs(output_dir: Path) -> list[Run]:
    """Returns the runs in the output folder that have a summary."""
    return [run for run in run_folders(output_dir) if run.exists]


def find_run(reference: str | Path, output_dir: str | Path) -> Run:
    """Returns the run that a folder or a unique id prefix names, even if it has no summary."""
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
        hint = _hint_for_unknown_run(str(reference), Path(output_dir))
        raise UserError(f"{reference} is no run folder, and no run id in {output_dir}. {hint}")
    return matches[0]


def open_run(reference: str | Path, output_dir: str | Path = "outputs") -> Run:
    """Finds a run by folder or id prefix, protects it from deletion, and requires its summary."""
    run = find_run(reference, output_dir)
    run.claim()
    if not run.exists:
        raise UserError(f"{run.path / SUMMARY} is missing. {_HOW_TO_RESTORE}")
    return run


def _hint_for_unknown_run(name: str, output_dir: Path) -> str:
    """Returns advice for a name that is no run. If it is a recipe's name, its runs are listed."""
    runs = [run for run in list_runs(output_dir) if run.path.parent.name == slug(name)]
    finished = [run.id for run in runs if run.summary.status == "finished"]
    if not finished:
        return "`python -m runner runs` lists them."
    more = ", ..." if len(finished) > 5 else ""
    return f"Finished runs of that recipe: {', '.join(finished[:5])}{more}."


def tracker_folder(output_dir: Path) -> Path:
    """Returns the folder of trackio's database: `TRACKIO_DIR`, or else one in `output_dir`."""
    return Path(os.environ.get("TRACKIO_DIR") or storage.inside(output_dir, ".trackio"))


def mlflow_database(output_dir: Path) -> str:
    """Returns the URI of the MLflow database in `output_dir`."""
    path = str(storage.inside(output_dir, "mlflow.db"))
    return "sqlite:///" + path.replace("%", "%25").replace("?", "%3F")
