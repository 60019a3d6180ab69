"""Shows training progress: a bar on a terminal, and otherwise a line for each logged step."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from runner.config.scores import name_of
from runner.model.plan import RunPlan
from runner.runs.folder import Run
from runner.scoring.metrics import metric_named
from runner.system.console import log, screen
from runner.training.evaluation_schedule import evaluation_schedule
from runner.training.trainer_state import Progress as TrainingProgress

_SHOWN_TRAINING_METRICS = ("train_reward", "answer_tokens", "equal_groups", "train_accuracy")


class ProgressDisplay:
    """Shows a run's step, loss, speed and scores on stderr while it trains."""

    def __init__(self, run: Run, plan: RunPlan) -> None:
        recipe = plan.recipe
        self._run = run
        self._planned_steps = plan.batches.steps
        self._schedule = evaluation_schedule(plan)
        self._score_names = [*recipe.objective.scores, recipe.best_by, recipe.sweep.metric]
        reward_names = [f"train_{name_of(reward)}" for reward in recipe.rewards]
        self._training_metric_names = {*_SHOWN_TRAINING_METRICS, *reward_names}
        self._speed_text = ""
        self._time_left_text = ""
        self._next_step_write = 0.0
        self._has_bar = sys.stderr.isatty() and screen.level <= logging.INFO
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
            console=Console(stderr=True),
            transient=True,
            disable=not self._has_bar,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(recipe.name, total=self._planned_steps, status="")

    def start(self) -> None:
        self._bar.start()

    def advance(self, counters: TrainingProgress, loss: float) -> None:
        """Moves the bar after an optimizer step.

        At most once a second, this also writes the step number for a sweep's live table to read.
        """
        step = counters.steps
        seconds_left = self._schedule.seconds_left(counters)
        time_left = timedelta(seconds=round(seconds_left))
        self._speed_text = f"{counters.tokens_per_second:,.0f} tokens/s"
        self._time_left_text = f"{time_left} left"
        status = f"loss {loss:.4f}  {self._speed_text}  {self._time_left_text}"
        self._bar.update(self._task, completed=step, status=status)
        now = time.monotonic()
        if now >= self._next_step_write:
            self._run.write_live_step(step)
            self._next_step_write = now + 1

    def show(self, row: dict[str, Any]) -> None:
        """Logs the main values of a metrics row as one line, at debug level if a bar is shown."""
        parts = [f"step {row['step']}/{self._planned_steps}"]
        if "loss" in row:
            parts += [f"loss {row['loss']:.4f}", self._speed_text]
            if row["step"] < self._planned_steps:
                parts.append(self._time_left_text)
        for name, value in row.items():
            if name in self._training_metric_names:
                parts.append(f"{name} {value:.3g}")
        for name, value in row.items():
            if name in self._score_names:
                parts.append(f"{metric_named(name).title} {value:.4f}")
        log.log(logging.DEBUG if self._has_bar else logging.INFO, "  ".join(parts))

    def close(self) -> None:
        self._run.write_live_step(None)
        self._bar.stop()
