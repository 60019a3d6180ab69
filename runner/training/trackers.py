"""Mirrors a run's metrics and alerts to trackio or Weights & Biases."""

import io
import os
from contextlib import redirect_stdout
from typing import Any

from runner.config.schema import Recipe
from runner.config.yaml_files import recipe_settings
from runner.errors import UserError, first_line
from runner.runs.folder import Run, tracker_folder
from runner.runs.summary import Alert

Metrics = dict[str, Any]


class Tracker:
    """The base class tracks nothing."""

    def log(self, row: Metrics) -> None:
        pass

    def alert(self, alert: Alert) -> None:
        pass

    def close(self) -> None:
        pass


def _with_table(row: Metrics, table: Any) -> Metrics:
    values = {name: value for name, value in row.items() if name != "step"}
    if samples := values.get("samples"):
        data = [[sample["prompt"], sample["text"]] for sample in samples]
        values["samples"] = table(columns=["prompt", "text"], data=data)
    return values


class _Trackio(Tracker):
    def __init__(self, recipe: Recipe, run: Run, group: str) -> None:
        # It reads this on import only.
        os.environ["TRACKIO_DIR"] = str(tracker_folder(run.output_dir))
        # Its default, SQLite's write-ahead log, is unsafe on a cluster's shared file system.
        os.environ.setdefault("TRACKIO_SQLITE_JOURNAL_MODE", "delete")
        # Its record of the code walks all imported modules; the run has its own lineage.
        os.environ.setdefault("TRACKIO_RECORD_PROVENANCE", "0")
        import trackio

        self._trackio, project, run_id = trackio, recipe.tracker.project, run.id
        # A killed run has logged steps that it will take again, so its record is written anew.
        try:
            earlier = [each for each in trackio.Api().runs(project) if each.name.endswith(run_id)]
        except ValueError:
            earlier = []
        for each in earlier:
            each.delete()
        with redirect_stdout(io.StringIO()):
            self._run = trackio.init(
                project,
                name=run.path.name,
                group=group,
                config=recipe_settings(recipe),
                embed=False,
                auto_log_cpu=False,
                capture_console=False,
            )

    def log(self, row: Metrics) -> None:
        self._run.log(_with_table(row, self._trackio.Table), step=row["step"])

    def alert(self, alert: Alert) -> None:
        with redirect_stdout(io.StringIO()):
            self._run.alert(
                alert.title, alert.text, self._trackio.AlertLevel(alert.level), alert.step
            )

    def close(self) -> None:
        with redirect_stdout(io.StringIO()):
            self._trackio.finish()


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def check_tracker(recipe: Recipe) -> None:
    """wandb would ask for its key only once the model is loaded."""
    if recipe.tracker.kind != "wandb":
        return
    wandb = _import_wandb()
    if wandb.setup().settings.mode in ("online", "shared"):
        try:
            wandb.login(verify=False)
        except wandb.Error as error:
            raise UserError(
                f"tracker=wandb: {first_line(error).rstrip('.')}. Run `wandb login`, or set "
                "WANDB_API_KEY or WANDB_MODE=offline, or type tracker=trackio."
            ) from None


class _Wandb(Tracker):
    def __init__(self, recipe: Recipe, run: Run, group: str) -> None:
        wandb = _import_wandb()
        self._table = wandb.Table
        self._run = wandb.init(
            project=recipe.tracker.project,
            id=run.id,
            name=run.path.name,
            group=group,
            config=recipe_settings(recipe),
            dir=run.path,
            resume="allow",
            settings=wandb.Settings(silent=True, console="off"),
        )

    def log(self, row: Metrics) -> None:
        if row["step"] >= self._run.step:  # It keeps what it has, and takes no earlier step.
            self._run.log(_with_table(row, self._table), step=row["step"], commit=True)

    def alert(self, alert: Alert) -> None:
        self._run.alert(alert.title, alert.text, level=alert.level.upper())

    def close(self) -> None:
        self._run.finish()


def open_tracker(recipe: Recipe, run: Run, group: str | None, args: Any, model: Any) -> Tracker:
    kind = {"trackio": _Trackio, "wandb": _Wandb}.get(recipe.tracker.kind)
    return kind(recipe, run, group or recipe.name) if kind else Tracker()
