"""Mirrors a run's metrics and alerts to trackio, Weights & Biases, TensorBoard or MLflow."""

import copy
import importlib
import io
import os
import re
import shutil
import sys
import uuid
from collections.abc import Callable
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
from runner.system.imports import environment_variable

Metrics = dict[str, Any]
_LONGEST_PARAMETER = 500
_MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "paused": "SCHEDULED"}


class Tracker:
    """The base class tracks nothing."""

    def log(self, row: Metrics) -> None:
        pass

    def alert(self, alert: Alert) -> None:
        pass

    def close(self, status: Status) -> None:
        pass


def _shown(recipe: Recipe) -> dict[str, Any]:
    return hide(recipe.private, recipe_settings(recipe))


def _with_table(row: Metrics, table: Any) -> Metrics:
    values = {name: value for name, value in row.items() if name != "step"}
    if samples := values.get("samples"):
        data = [[sample["prompt"], sample["text"]] for sample in samples]
        values["samples"] = table(columns=["prompt", "text"], data=data)
    return values


def _import_trackio(folder: Path) -> Any:
    """It takes its folder from the environment, and only as it is imported."""
    if getattr(sys.modules.get("trackio.utils"), "TRACKIO_DIR", folder) != folder:
        for name in [name for name in sys.modules if name.partition(".")[0] == "trackio"]:
            del sys.modules[name]
    # Left set, the next run would take it for the user's.
    with environment_variable("TRACKIO_DIR", str(folder)):
        return importlib.import_module("trackio")


def _refuse_links_in(folder: Path) -> None:
    """Trackio would write through any of them."""
    for path in folder.rglob("*"):
        storage.inside(path.parent, path.name)


class _Trackio(Tracker):
    def __init__(self, recipe: Recipe, run: Run, group: str) -> None:
        # Its default, SQLite's write-ahead log, is unsafe on a cluster's shared file system.
        os.environ.setdefault("TRACKIO_SQLITE_JOURNAL_MODE", "delete")
        # Its record of the code walks all imported modules; the run has its own lineage.
        os.environ.setdefault("TRACKIO_RECORD_PROVENANCE", "0")
        folder = tracker_folder(run.output_dir)
        if "TRACKIO_DIR" not in os.environ:
            _refuse_links_in(folder)
        trackio = _import_trackio(folder)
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
                config=_shown(recipe),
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

    def close(self, status: Status) -> None:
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
        storage.inside(run.path, "wandb")
        self._table = wandb.Table
        start = partial(
            wandb.init,
            project=recipe.tracker.project,
            name=run.path.name,
            group=group,
            config=_shown(recipe),
            dir=run.path,
            resume="allow",
            settings=wandb.Settings(silent=True, console="off"),
        )
        records = " ".join(sorted(each.name for each in run.path.glob("wandb/*run-*")))
        own, new = re.findall(rf"{run.id}\w*", records), f"{run.id}_{uuid.uuid4().hex[:6]}"
        # A record that another folder of this run began would take none of the steps that it has.
        is_repeated = any(run.path.parent.glob(f"*-{run.id}.old_*"))
        self._run = start(id=own[-1] if own else new if is_repeated else run.id)
        if self._run.resumed and not own:
            self._run.finish()
            self._run = start(id=new)

    def log(self, row: Metrics) -> None:
        if row["step"] >= self._run.step:  # It keeps what it has, and takes no earlier step.
            self._run.log(_with_table(row, self._table), step=row["step"], commit=True)

    def alert(self, alert: Alert) -> None:
        self._run.alert(alert.title, alert.text, level=alert.level.upper())

    def close(self, status: Status) -> None:
        self._run.finish()


class _Integration(Tracker):
    """One of transformers' own callbacks. It is fed rows, so that a resume can replay them."""

    def __init__(self, callback: Any, args: TrainingArguments, model: CausalLM) -> None:
        self._callback, self._args = callback, args
        callback.on_train_begin(args, TrainerState(), TrainerControl(), model=model)

    def log(self, row: Metrics) -> None:
        logs = {name: value for name, value in row.items() if name not in ("step", "samples")}
        self._callback.on_log(self._args, TrainerState(global_step=row["step"]), None, logs=logs)

    def close(self, status: Status) -> None:
        self._callback.on_train_end(self._args, TrainerState(), TrainerControl())


def _tensorboard(run: Run, args: TrainingArguments, model: CausalLM) -> Tracker:
    from transformers.integrations import TensorBoardCallback

    callback = TensorBoardCallback()
    callback.logging_dir = str(storage.inside(run.path, "tensorboard"))
    shutil.rmtree(callback.logging_dir, ignore_errors=True)
    return _Integration(callback, args, model)


class _Mlflow(_Integration):
    def __init__(
        self, recipe: Recipe, run: Run, group: str, args: TrainingArguments, model: CausalLM
    ) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        import mlflow
        from transformers.integrations import MLflowCallback

        self._mlflow, self._server = mlflow, os.environ.get("MLFLOW_TRACKING_URI")
        # A sweep's trials would race to make the database and the experiment.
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
        # The arguments do not tell of the adapter or the data.
        settings = flatten(_shown(recipe), "recipe.")
        mlflow.log_params({key: str(value)[:_LONGEST_PARAMETER] for key, value in settings.items()})

    def close(self, status: Status) -> None:
        self._mlflow.end_run(_MLFLOW_STATUS.get(status, "KILLED"))
        super().close(status)
        # The address is kept in the environment, where the next run would take it for the user's.
        self._mlflow.set_tracking_uri(self._server)


def _without_private_paths(
    recipe: Recipe, args: TrainingArguments, model: CausalLM
) -> tuple[TrainingArguments, Any]:
    """Transformers' callbacks log the arguments and the model's config, which name two folders."""
    if not recipe.private:
        return args, model
    args, config = copy.copy(args), copy.deepcopy(model.config)
    args.output_dir = hide(recipe.private, args.output_dir)
    config.name_or_path = hide(recipe.private, config.name_or_path)
    return args, SimpleNamespace(config=config)


def open_tracker(
    recipe: Recipe, run: Run, group: str | None, args: TrainingArguments, model: CausalLM
) -> Tracker:
    group = group or public_name(recipe)
    args, model = _without_private_paths(recipe, args, model)
    openers: dict[str, Callable[[], Tracker]] = {
        "trackio": lambda: _Trackio(recipe, run, group),
        "wandb": lambda: _Wandb(recipe, run, group),
        "tensorboard": lambda: _tensorboard(run, args, model),
        "mlflow": lambda: _Mlflow(recipe, run, group, args, model),
        "none": Tracker,
    }
    return openers[recipe.tracker.kind]()
