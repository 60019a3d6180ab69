"""Mirrors a run's metrics and alerts to trackio, Weights & Biases, TensorBoard or MLflow.

TensorBoard and MLflow are written through transformers' callbacks. Trackio and W&B are written
directly: their callbacks rename every metric (`loss` becomes `train/loss`), number the rows by
counting calls instead of by the training step, and have no option to turn either off.
"""

import copy
import importlib
import io
import os
import shutil
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import TrainerControl, TrainerState, TrainingArguments

from runner.config.keys import flatten
from runner.config.private import hide, public_name
from runner.config.schema import Recipe
from runner.config.yaml_files import recipe_settings
from runner.errors import UserError, first_line
from runner.model.traits import CausalLM
from runner.runs import locks, storage
from runner.runs.folder import Run, mlflow_database, tracker_folder
from runner.runs.summary import Alert, Status
from runner.system.console import log
from runner.system.imports import environment_variable

MetricsRow = dict[str, Any]
_LONGEST_MLFLOW_PARAMETER = 500
_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "paused": "SCHEDULED"}
# W&B shows any exit code but 0 as a failure. 255 is the code that its client gives to Ctrl-C.
_WANDB_EXIT_CODES = {"failed": 1, "interrupted": 255}


class Tracker:
    """The interface of an experiment tracker. This base class does nothing, for `tracker=none`."""

    def log(self, row: MetricsRow) -> None:
        """Sends one row of `metrics.jsonl` to the tracker, at the step that the row names."""

    def alert(self, alert: Alert) -> None:
        """Sends an alert to the tracker, if the tracker supports alerts."""

    def close(self, status: Status) -> None:
        """Ends the run in the experiment tracker, with the status that the run ended in."""


def _public_settings(recipe: Recipe) -> dict[str, Any]:
    return hide(recipe.private, recipe_settings(recipe))


def _values_to_log(row: MetricsRow, table_class: Any) -> MetricsRow:
    """Returns one step's metrics without `step`, and any generated samples as a `table_class`."""
    values = {name: value for name, value in row.items() if name != "step"}
    if samples := values.get("samples"):
        data = [[sample["prompt"], sample["text"]] for sample in samples]
        values["samples"] = table_class(columns=["prompt", "text"], data=data)
    return values


def _import_trackio(folder: Path) -> Any:
    """Returns the trackio module, set up to write in `folder`.

    Trackio reads its folder from the environment only on import, so it is imported again if an
    earlier run in this process used another folder.
    """
    if getattr(sys.modules.get("trackio.utils"), "TRACKIO_DIR", folder) != folder:
        for name in [name for name in sys.modules if name.partition(".")[0] == "trackio"]:
            del sys.modules[name]
    # If the variable stayed set, the next run would mistake it for the user's choice.
    with environment_variable("TRACKIO_DIR", str(folder)):
        return importlib.import_module("trackio")


def _refuse_links_in(folder: Path) -> None:
    """Raises if trackio's folder holds a symbolic link, because trackio would write through it."""
    for path in folder.rglob("*"):
        storage.inside(path.parent, path.name)


class _Trackio(Tracker):
    """Logs to trackio, after deleting whatever trackio already holds for the same run."""

    def __init__(self, recipe: Recipe, run: Run, group: str) -> None:
        # Trackio's default, SQLite's write-ahead log, is unsafe on a cluster's shared file system.
        os.environ.setdefault("TRACKIO_SQLITE_JOURNAL_MODE", "delete")
        # Trackio's provenance walks all imported modules, and the run records its own lineage.
        os.environ.setdefault("TRACKIO_RECORD_PROVENANCE", "0")
        folder = tracker_folder(run.output_dir)
        if "TRACKIO_DIR" not in os.environ:
            _refuse_links_in(folder)
        self._trackio = _import_trackio(folder)
        self._delete_records(recipe.tracker.project, run.id)
        with redirect_stdout(io.StringIO()):
            self._run = self._trackio.init(
                recipe.tracker.project,
                name=run.path.name,
                group=group,
                config=_public_settings(recipe),
                embed=False,
                auto_log_cpu=False,
                capture_console=False,
            )

    def _delete_records(self, project: str, run_id: str) -> None:
        """Deletes what trackio holds for a run, as it may include steps that a resume repeats."""
        try:
            records = list(self._trackio.Api().runs(project))
        except ValueError:  # The project does not exist yet.
            return
        for record in records:
            if record.name.endswith(run_id):
                record.delete()

    def log(self, row: MetricsRow) -> None:
        self._run.log(_values_to_log(row, self._trackio.Table), step=row["step"])

    def alert(self, alert: Alert) -> None:
        with redirect_stdout(io.StringIO()):
            self._run.alert(
                alert.title, alert.text, self._trackio.AlertLevel(alert.level), alert.step
            )

    def close(self, status: Status) -> None:
        with redirect_stdout(io.StringIO()):
            self._trackio.finish()


def _import_wandb() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    return wandb


def check_tracker(recipe: Recipe) -> None:
    """Makes sure that W&B has an API key if it needs one, before the model is loaded."""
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


def _new_wandb_id(run: Run) -> str:
    """Returns a W&B run id that was never used, because W&B refuses the id of a deleted run."""
    return f"{run.id}_{time.time_ns()}"


def _last_wandb_id(run: Run) -> str | None:
    """Returns the newest W&B id that this run's folder has logged to, or None."""
    folders = run.path.glob(f"wandb/*run-*-{run.id}*")
    ids = [folder.name.rpartition("-")[2] for folder in folders]
    # An id ends in the time when it was made. Ids of earlier releases are shorter.
    return max(ids, key=lambda wandb_id: (len(wandb_id), wandb_id), default=None)


class _Wandb(Tracker):
    """Logs to Weights & Biases. A resumed run continues its W&B run, if that still exists."""

    def __init__(self, recipe: Recipe, run: Run, group: str) -> None:
        wandb = _import_wandb()
        storage.inside(run.path, "wandb")
        self._table_class = wandb.Table
        start = partial(
            wandb.init,
            project=recipe.tracker.project,
            name=run.path.name,
            group=group,
            config=_public_settings(recipe),
            dir=run.path,
            settings=wandb.Settings(silent=True, console="off"),
        )
        if last_id := _last_wandb_id(run):
            try:
                # With "allow", the client would keep trying to create a deleted record again.
                self._run = start(id=last_id, resume="must")
                return
            except wandb.Error as error:
                log.info(f"W&B cannot continue its record {last_id}, so the run gets a new one.")
                log.debug(f"W&B's reason: {first_line(error)}")
        self._run = start(id=_new_wandb_id(run), resume="never")

    def log(self, row: MetricsRow) -> None:
        if row["step"] >= self._run.step:  # W&B keeps its steps, and refuses earlier ones.
            self._run.log(_values_to_log(row, self._table_class), step=row["step"], commit=True)

    def alert(self, alert: Alert) -> None:
        self._run.alert(alert.title, alert.text, level=alert.level.upper())

    def close(self, status: Status) -> None:
        self._run.finish(exit_code=_WANDB_EXIT_CODES.get(status, 0))


class _CallbackTracker(Tracker):
    """Logs through one of transformers' integration callbacks.

    The callback gets rows from this class and not from the trainer, so that a resumed run can
    replay its earlier rows.
    """

    def __init__(self, callback: Any, args: TrainingArguments, model: CausalLM) -> None:
        self._callback = callback
        self._args = args
        callback.on_train_begin(args, TrainerState(), TrainerControl(), model=model)

    def log(self, row: MetricsRow) -> None:
        logs = {name: value for name, value in row.items() if name not in ("step", "samples")}
        self._callback.on_log(self._args, TrainerState(global_step=row["step"]), None, logs=logs)

    def close(self, status: Status) -> None:
        self._callback.on_train_end(self._args, TrainerState(), TrainerControl())


def _open_tensorboard(run: Run, args: TrainingArguments, model: CausalLM) -> Tracker:
    """Returns a tracker that writes to the run's `tensorboard/` folder, which is emptied first."""
    from transformers.integrations import TensorBoardCallback

    callback = TensorBoardCallback()
    callback.logging_dir = str(storage.inside(run.path, "tensorboard"))
    shutil.rmtree(callback.logging_dir, ignore_errors=True)
    return _CallbackTracker(callback, args, model)


class _Mlflow(_CallbackTracker):
    """Logs to MLflow, after deleting whatever MLflow already holds for the same run."""

    def __init__(
        self, recipe: Recipe, run: Run, group: str, args: TrainingArguments, model: CausalLM
    ) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        import mlflow
        from transformers.integrations import MLflowCallback

        self._mlflow = mlflow
        self._server = os.environ.get("MLFLOW_TRACKING_URI")
        # Without the lock, a sweep's trials would race to create the database and the experiment.
        with locks.hold(run.output_dir, "mlflow", "MLflow's database", wait=True):
            mlflow.set_tracking_uri(self._server or mlflow_database(run.output_dir))
            if not self._server and not mlflow.get_experiment_by_name(recipe.tracker.project):
                artifacts = (run.output_dir / "mlflow-artifacts").as_uri()
                mlflow.create_experiment(recipe.tracker.project, artifacts)
            mlflow.set_experiment(recipe.tracker.project)
        for old in mlflow.search_runs(filter_string=f"tags.id = '{run.id}'", output_format="list"):
            mlflow.delete_run(old.info.run_id)
        super().__init__(MLflowCallback(), args, model)
        mlflow.set_tags({"id": run.id, "group": group})
        # The callback logs the TrainingArguments, which describe neither the adapter nor the data.
        settings = flatten(_public_settings(recipe), "recipe.")
        mlflow.log_params(
            {key: str(value)[:_LONGEST_MLFLOW_PARAMETER] for key, value in settings.items()}
        )

    def close(self, status: Status) -> None:
        self._mlflow.end_run(_MLFLOW_STATUS.get(status, "KILLED"))
        super().close(status)
        # MLflow keeps its address in the environment, where the next run would mistake it for
        # the user's choice.
        self._mlflow.set_tracking_uri(self._server)


def _without_private_paths(
    recipe: Recipe, args: TrainingArguments, model: CausalLM
) -> tuple[TrainingArguments, Any]:
    """Returns the `TrainingArguments` and the model to show a tracker, with secrets masked.

    The secrets are the strings in the recipe's `private` list, such as values read from environment
    variables. Transformers' callbacks log the output folder and the base model's path, and either
    may contain one. The originals are not changed.
    """
    if not recipe.private:
        return args, model
    args = copy.copy(args)
    args.output_dir = hide(recipe.private, args.output_dir)
    config = copy.deepcopy(model.config)
    config.name_or_path = hide(recipe.private, config.name_or_path)
    return args, SimpleNamespace(config=config)


def open_tracker(
    recipe: Recipe, run: Run, group: str | None, args: TrainingArguments, model: CausalLM
) -> Tracker:
    """Starts the experiment tracker that the recipe names.

    `group` is the name under which the tracker groups related runs, by default the recipe's name.
    """
    group = group or public_name(recipe)
    args, model = _without_private_paths(recipe, args, model)
    match recipe.tracker.kind:
        case "trackio":
            return _Trackio(recipe, run, group)
        case "wandb":
            return _Wandb(recipe, run, group)
        case "tensorboard":
            return _open_tensorboard(run, args, model)
        case "mlflow":
            return _Mlflow(recipe, run, group, args, model)
        case "none":
            return Tracker()
