"""All that a training run writes and shows: its folder, summary, metrics, alerts and progress.

Only rank 0 has a recorder.
"""

import json
import logging
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from transformers import TrainingArguments

from runner.config.private import hide, public_name
from runner.config.saved import RECIPE
from runner.config.schema import Recipe
from runner.config.scores import name_of
from runner.config.yaml_files import recipe_to_yaml
from runner.errors import Diverged, RunFailed, RunnerError, first_line
from runner.model import runtime
from runner.model.plan import RunPlan
from runner.model.traits import CausalLM
from runner.runs import storage
from runner.runs.cache import digest_value
from runner.runs.checkpoints import Checkpoints, read_state
from runner.runs.folder import IDENTITY, METRICS, ROW_SCORES, Run, RunLog
from runner.runs.identity import why_new
from runner.runs.lineage import lineage_of
from runner.runs.request import Request
from runner.runs.summary import Alert, Counters, Summary, Usage, Verification
from runner.scoring.intervals import intervals_of
from runner.scoring.metrics import metric_named
from runner.system.console import count, log, screen
from runner.training.trackers import Tracker, open_tracker


class Display:
    def __init__(self, run: Run, recipe: Recipe, steps: int) -> None:
        self._scores = [*recipe.objective.scores, recipe.best_by, recipe.sweep.metric]
        rewards = (f"train_{name_of(each)}" for each in recipe.rewards)
        self._figures = {
            "train_reward",
            *rewards,
            "answer_tokens",
            "equal_groups",
            "train_accuracy",
        }
        self._run, self._steps, self._status, self._next_showing = run, steps, "", 0.0
        self._live = sys.stderr.isatty() and screen.level <= logging.INFO
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            transient=True,
            disable=not self._live,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(recipe.name, total=steps, status="")

    def start(self) -> None:
        self._bar.start()

    def advance(self, counters: Counters, loss: float) -> None:
        step = counters.steps
        left = timedelta(seconds=round((self._steps - step) * counters.training_seconds / step))
        self._status = f"{counters.tokens_per_second:,.0f} tokens/s  {left} left"
        self._bar.update(self._task, completed=step, status=f"loss {loss:.4f}  {self._status}")
        if (now := time.monotonic()) >= self._next_showing:
            self._run.show_step(step)
            self._next_showing = now + 1

    def show(self, row: dict[str, Any]) -> None:
        parts = [f"step {row['step']}/{self._steps}"]
        if "loss" in row:
            parts += [f"loss {row['loss']:.4f}", self._status]
        parts += [f"{name} {x:.3g}" for name, x in row.items() if name in self._figures]
        parts += [f"{metric_named(n).title} {x:.4f}" for n, x in row.items() if n in self._scores]
        log.log(logging.DEBUG if self._live else logging.INFO, "  ".join(parts))

    def close(self) -> None:
        self._run.show_step(None)
        self._bar.stop()


_LOSS_TOO_HIGH, _NO_SIGNAL = "Loss too high", "No learning signal"
_STEPS_WITHOUT_SIGNAL = 10


def _first_summary(plan: RunPlan, stored: dict[str, Any]) -> Summary:
    recipe, data, held_out_hash = plan.recipe, plan.data, plan.scan.held_out_hash
    if held_out_hash and data.counts.template:
        held_out_hash = digest_value([held_out_hash, recipe.data.loss_on])
    return Summary(
        **stored,
        id=plan.resolved.id,
        name=public_name(recipe),
        path=str(plan.resolved.run.path),
        status="running",
        planned_steps=plan.batches.steps,
        resumed_from=stored.get("steps"),
        train_examples=len(data.train),
        eval_examples=len(data.eval),
        base_parameters=plan.base_parameters,
        trainable_parameters=plan.trainable_parameters,
        trainable_percent=100 * plan.trainable_parameters / plan.base_parameters,
        padded_because=plan.padded_because,
        data=data.counts,
        lineage=lineage_of(
            plan.resolved,
            held_out_hash=held_out_hash,
            tokenizer_hash=data.tokenizer_hash,
            device=runtime.device_name(recipe.hardware),
        ),
    )


class Recorder:
    """Opens the run's folder: new, or back at its last good checkpoint.

    However the `with` block ends, the summary says so. It is for the holder of the run's lock.
    """

    def __init__(self, plan: RunPlan, request: Request, run_log: RunLog) -> None:
        resolved, self._recipe, self._group = plan.resolved, plan.recipe, request.group
        if request.fresh:
            Checkpoints(resolved).set_aside()
        elif reason := why_new(resolved):
            log.info(reason)
        self.run, self._checkpoints = resolved.run, Checkpoints(resolved)
        self.resumed_from = self._checkpoints.rewind()
        self.stored = read_state(self.resumed_from) if self.resumed_from else {}
        """The state that the checkpoint holds. Each part takes its own keys from it."""
        is_extra = (
            self.stored.get("pausing") and self.stored["steps"] % plan.recipe.train.save_every
        )
        self._only_for_pause = self.resumed_from if is_extra else None
        storage.write_text(self.run.path / RECIPE, recipe_to_yaml(plan.recipe))
        storage.write_text(self.run.path / IDENTITY, json.dumps(resolved.public_settings, indent=2))
        run_log.write_to(self.run)
        self.summary = _first_summary(plan, self.stored)
        # When the run would have begun, had this process done all of it.
        self._began = run_log.opened - self.summary.elapsed_seconds
        self.display = Display(self.run, plan.recipe, plan.batches.steps)
        self._tracker = Tracker()

    def __enter__(self) -> Self:
        self.run.save_summary(self.summary)
        return self

    def start(self, args: TrainingArguments, model: CausalLM) -> None:
        """The tracker gets the run from its first step, so that each step shows there once."""
        self.display.start()
        self._tracker = open_tracker(self._recipe, self.run, self._group, args, model)
        for row in self.run.metrics:
            self._tracker.log(row)
        for alert in self.summary.alerts:
            self._tracker.alert(alert)

    def record(self, row: dict[str, Any]) -> None:
        file, alerts = self.run.path / METRICS, self._recipe.alerts
        with storage.explaining(file), file.open("a", encoding="utf-8") as metrics:
            metrics.write(json.dumps(row) + "\n")
        self._tracker.log(row)
        self.display.show(row)
        watched = alerts.loss_above is not None and row["step"] >= alerts.after_step
        if watched and "loss" in row and row["loss"] > alerts.loss_above:
            text = f"{row['loss']:.4f} is above {alerts.loss_above:g}."
            self._warn_once(row["step"], _LOSS_TOO_HIGH, text)

    def watch_signal(self, step: int, steps_without: int, done: bool) -> None:
        if steps_without >= _STEPS_WITHOUT_SIGNAL or (done and steps_without == step):
            text = (
                f"for {count(steps_without, 'step')}, each prompt's samples all had the same "
                "reward, which teaches nothing. Unless the task is solved, try a reward that gives "
                "part marks, supervised tuning first, or more objective.samples or "
                "objective.max_new_tokens."
            )
            self._warn_once(step, _NO_SIGNAL, text)

    def _warn_once(self, step: int, title: str, text: str) -> None:
        if all(alert.title != title for alert in self.summary.alerts):
            self._alert(Alert(step=step, level="warn", title=title, text=text))

    def save_checkpoint(self, state: dict[str, Any], save_tensors: Callable[[Path], None]) -> None:
        self.summary = summary = self.summary.updated(state)
        self._report_backups(wait=False)
        peak, summary.peak_memory_percent = runtime.peak_memory(self._recipe.hardware)
        summary.peak_memory_mb = round(max(peak, summary.peak_memory_mb or 0), 1)
        summary.elapsed_seconds = time.monotonic() - self._began
        usage, keep = summary.model_dump(include={*Usage.model_fields}), self._to_keep(state)
        self._checkpoints.write(state | usage, save_tensors, keep, self._only_for_pause)
        self._only_for_pause = None
        self.run.save_summary(summary)

    def _to_keep(self, state: dict[str, Any]) -> int:
        """At a pause, the checkpoints that later ones will push out go at once."""
        train, planned = self._recipe.train, self.summary.planned_steps or 0
        to_come = math.ceil(planned / train.save_every) - state["steps"] // train.save_every
        return max(1, train.keep_checkpoints - to_come * state["pausing"])

    def stop(self, state: dict[str, Any]) -> None:
        """Training has ended, for whatever reason, in this state."""
        self.summary = self.summary.updated(state | {"status": "paused"})
        self.display.close()
        self._report_backups(wait=True)
        if state["done"] and (rows := state["row_scores"])["rows"]:
            storage.write_text(self.run.path / ROW_SCORES, json.dumps(rows))
            self.summary.intervals = intervals_of(rows["rows"], self._recipe.scorers)
            self.summary.initial_intervals = intervals_of(
                rows["initial_rows"], self._recipe.scorers
            )

    def finish(self, exports: dict[str, Verification]) -> None:
        self.summary.exports, self.summary.status = exports, "finished"
        self.summary.elapsed_seconds = time.monotonic() - self._began

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        unexpected = isinstance(error, Exception) and not isinstance(error, RunnerError)
        if isinstance(error, Diverged):
            self._alert_on_divergence(error)
        if error:
            log.debug("The run stopped", exc_info=error)
            self.summary.status = "failed" if isinstance(error, Exception) else "interrupted"
        if isinstance(error, Exception):
            self.summary.error = f"{type(error).__name__}: " * unexpected + first_line(error)
        with suppress(*[RunFailed] * bool(error)):  # A full disk must not hide the first error.
            self.run.save_summary(self.summary)
        self._tracker.close(self.summary.status)
        if unexpected:
            raise RunFailed(
                f"{self.summary.error}\nDetails: {self.run.path / 'run.log'}"
            ) from error

    def _alert(self, alert: Alert) -> None:
        alert.text = hide(self._recipe.private, alert.text)
        self.summary.alerts.append(alert)
        self._tracker.alert(alert)
        log.warning(f"{alert.title} at step {alert.step}: {alert.text}")

    def _alert_on_divergence(self, error: Diverged) -> None:
        what, value, step = error.args
        advice = ["a lower train.learning_rate"] if self.summary.steps else []
        if self._recipe.hardware.precision == "fp16":
            advice.insert(0, "hardware.precision=bf16 or fp32, as some models overflow in fp16")
        hint = f"Try {', or '.join(advice)}" if advice else "The base model gives that untrained"
        title, text = f"Non-finite {what}", f"it is {value}. {hint}."
        self._alert(Alert(step=step, level="error", title=title, text=text))

    def _report_backups(self, wait: bool) -> None:
        for failure in self._checkpoints.backup_failures(wait):
            step = self.summary.steps
            self._alert(Alert(step=step, level="warn", title="Backup failed", text=failure))
