"""A run's folder: finding it and reading it."""

import json
import logging
import logging.handlers
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.config.schema import Recipe
from runner.config.yaml_files import read_saved_recipe
from runner.console import log
from runner.errors import UserError
from runner.runs import locks, storage
from runner.runs.summary import FORMAT_VERSION, RowScores, Summary

ID_LENGTH = 13
ROW_SCORES, PREDICTIONS, CHOICES = "row_scores.json", "predictions.json", "choices.json"
TRAINED_WINDOWS = "trained_windows.json"
_STEP, _FOLDERS = ".step", "*/*-r" + "[0-9a-f]" * (ID_LENGTH - 1)


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def id(self) -> str:
        return str(self.summary.id)

    @property
    def output_dir(self) -> Path:
        return self.path.parent.parent

    @property
    def adapter_dir(self) -> Path:
        return self.path / "adapter"

    @property
    def model_dir(self) -> Path:
        return self.path / "model"

    @property
    def recipe(self) -> Recipe:
        return read_saved_recipe(self.path / "recipe.yaml")

    @property
    def identity(self) -> dict[str, Any] | None:
        """What its id is the hash of, if that can be read."""
        return self.read("identity.json")

    @property
    def row_scores(self) -> RowScores:
        """Empty for a run of the first release."""
        return RowScores.model_validate(self.read(ROW_SCORES) or {})

    def read(self, name: str) -> Any:
        """What one of its JSON files holds, or None if that cannot be read."""
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError):
            return None

    @property
    def corrections(self) -> list[str]:
        """Those that were in force when it was trained."""
        return (self.identity or {}).get("corrections", [])

    @property
    def exists(self) -> bool:
        return (self.path / "summary.json").exists()

    @property
    def is_finished(self) -> bool:
        return self.exists and self.summary.status == "finished"

    @property
    def is_chat(self) -> bool:
        data = self.summary.data
        return bool(data and data.template)

    @property
    def summary(self) -> Summary:
        file = self.path / "summary.json"
        try:
            stored = json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{self.path} was written by a newer release; upgrade to open it.")
            summary = Summary.model_validate(stored)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file} is damaged. Delete it and run the recipe again.") from None
        summary.path = str(self.path)
        if summary.status == "running" and not locks.is_held(self.output_dir, str(summary.id)):
            summary.status = "interrupted"
        return summary

    @property
    def metrics(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        # What follows the last line break was cut off by a kill.
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    @property
    def live_step(self) -> int:
        """How far a running run is, between its logged steps; else 0."""
        return self.read(_STEP) or 0

    def show_step(self, step: int | None) -> None:
        """Only a sweep's live table reads it, so a failed write is ignored. None clears it."""
        with suppress(OSError):
            (self.path / _STEP).write_text(str(step)) if step else (self.path / _STEP).unlink()

    def save_summary(self, summary: Summary) -> None:
        text = json.dumps(summary.as_json(), indent=2)
        storage.write_text(self.path / "summary.json", text + "\n")


class RunLog(logging.handlers.MemoryHandler):
    """Keeps messages until the run has a folder to write them to."""

    def __init__(self) -> None:
        super().__init__(capacity=1)
        self.opened = time.monotonic()

    def __enter__(self) -> "RunLog":
        log.addHandler(self)
        return self

    def write_to(self, run: Run) -> None:
        file = logging.FileHandler(run.path / "run.log", encoding="utf-8", errors="replace")
        file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.setTarget(file)
        self.flush()

    def __exit__(self, *error: object) -> None:
        log.removeHandler(self)
        with suppress(OSError):
            if self.target:
                self.target.close()
            self.close()


def slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._-")[:60] or "run"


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
    return Run(found[0] if found else output_dir / slug(recipe.name) / f"{_label(recipe)}-{run_id}")


def list_runs(output_dir: Path) -> list[Run]:
    return [run for run in map(Run, sorted(output_dir.absolute().glob(_FOLDERS))) if run.exists]


def open_run(reference: str | Path, output_dir: str | Path = "outputs") -> Run:
    """A run by its folder, or by a unique prefix of its id."""
    if (run := Run(Path(reference).expanduser().resolve())).exists:
        return run
    matches = [
        run
        for run in list_runs(Path(output_dir))
        if reference and run.path.name[-ID_LENGTH:].startswith(str(reference))
    ]
    if len(matches) > 1:
        ids = ", ".join(run.id for run in matches[:5])
        raise UserError(f"{reference} matches {len(matches)} runs ({ids}); type more of the id.")
    if not matches:
        hint = _runs_named(str(reference), Path(output_dir))
        raise UserError(f"{reference} is no run folder, and no run id in {output_dir}. {hint}")
    return matches[0]


def _runs_named(name: str, output_dir: Path) -> str:
    named = [run for run in list_runs(output_dir) if run.path.parent.name == slug(name)]
    if finished := [run.id for run in named if run.summary.status == "finished"]:
        more = ", ..." * (len(finished) > 5)
        return f"Finished runs of that recipe: {', '.join(finished[:5])}{more}."
    return "`python -m runner runs` lists them."


def tracker_folder(output_dir: Path) -> Path:
    return Path(os.environ.get("TRACKIO_DIR") or output_dir / ".trackio")


def mlflow_database(output_dir: Path) -> str:
    return "sqlite:///" + str(output_dir / "mlflow.db").replace("%", "%25").replace("?", "%3F")
