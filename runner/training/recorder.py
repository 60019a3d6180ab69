"""Writes a training run's folder: its summary, metrics, checkpoints and alerts.

Only rank 0 has a recorder.
"""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from transformers import TrainingArguments

from runner.config.private import hide, public_name
from runner.config.saved import RECIPE
from runner.config.yaml_files import recipe_to_yaml
from runner.data import stages
from runner.errors import Diverged, RunFailed, RunnerError, UserError, first_line
from runner.model import runtime
from runner.model.plan import RunPlan
from runner.model.traits import CausalLM
from runner.runs import storage
from runner.runs.cache import digest_value
from runner.runs.checkpoints import Checkpoints, read_state
from runner.runs.folder import IDENTITY, LOG, METRICS, ROW_SCORES, RunLog
from runner.runs.identity import explain_new_run
from runner.runs.lineage import lineage_of
from runner.runs.request import Request
from runner.runs.summary import Alert, Lineage, RowScores, Summary, Usage, Verification
from runner.scoring.intervals import set_intervals
from runner.system.console import count, log
from runner.training.progress_display import ProgressDisplay
from runner.training.trackers import Tracker, open_tracker

_LOSS_TOO_HIGH = "Loss too high"
_NO_SIGNAL = "No learning signal"
_STEPS_WITHOUT_SIGNAL = 10


def _initial_summary(plan: RunPlan, request: Request, stored: dict[str, Any]) -> Summary:
    """Returns the summary that a run starts with. `stored` is a checkpoint's state, or empty."""
    recipe = plan.recipe
    data = plan.data
    overlap = plan.scan.prompt_overlap
    held_out_hash = plan.scan.held_out_hash
    if held_out_hash and data.counts.template:
        held_out_hash = digest_value([held_out_hash, recipe.data.loss_on])
    commit, is_dirty = request.git_commit, request.git_dirty
    if stored:  # A resumed run keeps the commit that it began at, unless its summary is lost.
        with suppress(UserError):
            began = plan.resolved.run.summary.lineage or Lineage()
            commit, is_dirty = began.git_commit, began.git_dirty
    return Summary(
        **stored,
        id=plan.resolved.id,
        name=public_name(recipe),
        path=str(plan.resolved.run.path),
        status="running",
        planned_steps=plan.batches.steps,
        resumed_from=stored.get("steps"),
        train_rows=plan.scan.training_rows,
        train_examples=len(data.train),
        eval_examples=len(data.eval),
        base_parameters=plan.base_parameters,
        trainable_parameters=plan.trainable_parameters,
        trainable_percent=100 * plan.trainable_parameters / plan.base_parameters,
        padded_because=plan.padded_because,
        data=data.counts,
        overlap={"": overlap} if overlap else {},
        lineage=lineage_of(
            plan.resolved,
            held_out_hash=held_out_hash,
            tokenizer_hash=data.tokenizer_hash,
            device=runtime.device_name(recipe.hardware),
            git_commit=commit,
            git_dirty=is_dirty,
        ),
    )


class Recorder:
    """A context manager that writes everything that a run records while it trains.

    Creating a recorder makes the run's folder, or rewinds the folder to its last good checkpoint.
    Leaving the `with` block saves how the run ended. The caller must hold the run's lock.
    """

    def __init__(self, plan: RunPlan, request: Request, run_log: RunLog) -> None:
        resolved = plan.resolved
        self._recipe = plan.recipe
        self._tracker_group = request.group
        if request.fresh:
            Checkpoints(resolved).set_aside()
        elif reason := explain_new_run(resolved):
            log.info(reason)
        self.run = resolved.run
        self._checkpoints = Checkpoints(resolved)
        self.resumed_from = self._checkpoints.rewind()
        """The folder of the checkpoint that training resumes from, or None at step 0."""
        self.stored = read_state(self.resumed_from) if self.resumed_from else {}
        """The state saved in the checkpoint that training resumes from. It is empty at step 0."""
        # A checkpoint that was saved only because a sweep paused the run is replaced by the next.
        self._pause_checkpoint = None
        if self.stored.get("pausing") and self.stored["steps"] % plan.recipe.train.save_every:
            self._pause_checkpoint = self.resumed_from
        storage.write_text(self.run.path / RECIPE, recipe_to_yaml(plan.recipe))
        storage.write_text(self.run.path / IDENTITY, json.dumps(resolved.public_settings, indent=2))
        stages.remember(self.run, plan.scan.trained_hashes, plan.scan.hashes_by_stage)
        run_log.write_to(self.run)
        self.summary = _initial_summary(plan, request, self.stored)
        # The start is moved back by the time that the run took before this process resumed it.
        self._start_time = run_log.opened - self.summary.elapsed_seconds
        self.display = ProgressDisplay(self.run, plan)
        self._tracker = Tracker()

    def __enter__(self) -> Self:
        self._save_summary()
        return self

    def start(self, args: TrainingArguments, model: CausalLM) -> None:
        """Starts the progress display and the experiment tracker.

        A resumed run replays its earlier metrics and alerts, so that the tracker has every step.
        """
        self.display.start()
        self._tracker = open_tracker(self._recipe, self.run, self._tracker_group, args, model)
        for row in self.run.metrics:
            self._tracker.log(row)
        for alert in self.summary.alerts:
            self._tracker.alert(alert)

    def record(self, row: dict[str, Any]) -> None:
        """Sends one step's metrics to `metrics.jsonl`, the tracker and the progress display.

        It also raises an alert, once in a run, if the loss exceeds `alerts.loss_above`.
        """
        file = self.run.path / METRICS
        with storage.explaining(file), file.open("a", encoding="utf-8") as metrics:
            metrics.write(json.dumps(row) + "\n")
        self._tracker.log(row)
        self.display.show(row)
        alerts = self._recipe.alerts
        is_watched = alerts.loss_above is not None and row["step"] >= alerts.after_step
        if is_watched and "loss" in row and row["loss"] > alerts.loss_above:
            text = f"{row['loss']:.4f} is above {alerts.loss_above:g}."
            self._warn_once(row["step"], _LOSS_TOO_HIGH, text)

    def check_reward_signal(self, step: int, steps_without: int, done: bool) -> None:
        """Warns once if GRPO has had no learning signal for many steps, or for the whole run.

        `steps_without` counts the latest steps in which each prompt's samples had equal rewards.
        """
        if steps_without >= _STEPS_WITHOUT_SIGNAL or (done and steps_without == step):
            text = (
                f"for {count(steps_without, 'step')}, each prompt's samples all had the same "
                "reward, which teaches nothing. Unless the task is solved, try a reward that gives "
                "part marks, supervised tuning first, or more objective.samples or "
                "objective.max_new_tokens."
            )
            self._warn_once(step, _NO_SIGNAL, text)

    def save_checkpoint(self, state: dict[str, Any], save_tensors: Callable[[Path], None]) -> None:
        """Writes a checkpoint of the trainer's `state`, and saves the updated summary.

        `save_tensors` writes the weights and the optimizer into the folder that it is given.
        """
        self.summary = self.summary.updated(state)
        self._report_backup_failures(wait=False)
        self._update_usage()
        usage = self.summary.model_dump(include=set(Usage.model_fields))
        keep = self._checkpoints_to_keep(state)
        self._checkpoints.write(state | usage, save_tensors, keep, self._pause_checkpoint)
        self._pause_checkpoint = None
        self._save_summary()

    def stop(self, state: dict[str, Any]) -> None:
        """Copies the trainer's last `state` into the run's summary when the training loop ends.

        If training is complete, this also writes the per-row scores and computes their 95%
        intervals. However the loop ended, the status is "paused" until `finish` or an error changes
        it.
        """
        self.summary = self.summary.updated(state | {"status": "paused"})
        self.display.close()
        self._report_backup_failures(wait=True)
        if state["done"] and state["row_scores"]["rows"]:
            row_scores = state["row_scores"]
            storage.write_text(self.run.path / ROW_SCORES, json.dumps(row_scores))
            set_intervals(self.summary, RowScores(**row_scores), self._recipe.scorers)

    def finish(self, exports: dict[str, Verification]) -> None:
        """Marks the run as finished, and records how each of its exports was verified."""
        self.summary.exports = exports
        self.summary.status = "finished"
        self.summary.elapsed_seconds = time.monotonic() - self._start_time

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Saves the summary and closes the tracker. An unexpected error becomes `RunFailed`."""
        if error:
            self._record_error(error)
        try:
            self._save_summary()
        except RunFailed:
            if not error:  # A full disk must not hide the error that stopped the run.
                raise
        self._tracker.close(self.summary.status)
        if isinstance(error, Exception) and not isinstance(error, RunnerError):
            raise RunFailed(f"{self.summary.error}\nDetails: {self.run.path / LOG}") from error

    def _save_summary(self) -> None:
        self.run.save_summary(self.summary, self._recipe.private)

    def _update_usage(self) -> None:
        """Brings the summary's peak memory and elapsed time up to date."""
        summary = self.summary
        peak_mb, summary.peak_memory_percent = runtime.peak_memory(self._recipe.hardware)
        summary.peak_memory_mb = round(max(peak_mb, summary.peak_memory_mb or 0), 1)
        summary.elapsed_seconds = time.monotonic() - self._start_time

    def _checkpoints_to_keep(self, state: dict[str, Any]) -> int:
        """Returns how many of the newest checkpoints to keep after this save.

        A run that a sweep pauses frees disk early: it drops the checkpoints that its remaining
        saves would push out anyway.
        """
        train = self._recipe.train
        keep = train.keep_checkpoints
        if state["pausing"]:
            planned_saves = math.ceil((self.summary.planned_steps or 0) / train.save_every)
            remaining_saves = planned_saves - state["steps"] // train.save_every
            keep -= remaining_saves
        return max(1, keep)

    def _record_error(self, error: BaseException) -> None:
        """Sets the summary's status and message from the error or signal that stopped the run."""
        if isinstance(error, Diverged):
            self._alert_on_divergence(error)
        log.debug("The run stopped", exc_info=error)
        if not isinstance(error, Exception):
            self.summary.status = "interrupted"
            return
        self.summary.status = "failed"
        self.summary.error = first_line(error)
        if not isinstance(error, RunnerError):
            self.summary.error = f"{type(error).__name__}: {self.summary.error}"

    def _alert(self, alert: Alert) -> None:
        alert.text = hide(self._recipe.private, alert.text)
        self.summary.alerts.append(alert)
        self._tracker.alert(alert)
        log.warning(f"{alert.title} at step {alert.step}: {alert.text}")

    def _warn_once(self, step: int, title: str, text: str) -> None:
        if all(alert.title != title for alert in self.summary.alerts):
            self._alert(Alert(step=step, level="warn", title=title, text=text))

    def _alert_on_divergence(self, error: Diverged) -> None:
        quantity, value, step = error.args
        advice = []
        if self._recipe.hardware.precision == "fp16":
            advice.append("hardware.precision=bf16 or fp32, as some models overflow in fp16")
        if self.summary.steps:
            advice.append("a lower train.learning_rate")
        hint = f"Try {', or '.join(advice)}" if advice else "The base model gives that untrained"
        text = f"it is {value}. {hint}."
        self._alert(Alert(step=step, level="error", title=f"Non-finite {quantity}", text=text))

    def _report_backup_failures(self, wait: bool) -> None:
        for failure in self._checkpoints.backup_failures(wait):
            step = self.summary.steps
            self._alert(Alert(step=step, level="warn", title="Backup failed", text=failure))
