"""Everything that a training run writes. Only the leader of a team has a recorder."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runner.config.schema import Recipe
from runner.console import log
from runner.model import runtime
from runner.model.plan import RunPlan
from runner.runs import checkpoints, storage
from runner.runs.backups import Backups
from runner.runs.cache import digest_value
from runner.runs.folder import Run
from runner.runs.identity import lineage_of
from runner.runs.summary import Alert, Progress, Summary
from runner.training.display import Display
from runner.training.trackers import open_tracker


class Recorder:
    def __init__(
        self, run: Run, recipe: Recipe, summary: Summary, progress: Progress, group: str | None
    ) -> None:
        self._run, self._recipe, self._summary, self._progress = run, recipe, summary, progress
        self._backups = Backups(recipe.backup, str(summary.id))
        self._tracker = open_tracker(recipe, run, group)
        for row in run.metrics:
            self._tracker.log(row)
        for alert in progress.alerts:
            self._tracker.alert(alert)
        self._display = Display(recipe.name, summary.planned_steps or 0)
        self._next_showing = 0.0

    def advance(self, loss: float) -> None:
        progress = self._progress
        pace = progress.training_seconds / progress.steps
        self._display.advance(progress.steps, loss, progress.tokens_per_second or 0, pace)
        if (now := time.monotonic()) >= self._next_showing:
            self._run.show_step(progress.steps)
            self._next_showing = now + 1

    def record(self, row: dict[str, Any]) -> None:
        file = self._run.path / checkpoints.METRICS
        with storage.explaining(file), file.open("a", encoding="utf-8") as metrics:
            metrics.write(json.dumps(row) + "\n")
        self._tracker.log(row)
        self._display.show(row)

    def alert(self, alert: Alert) -> None:
        self._progress.alerts.append(alert)
        self._tracker.alert(alert)
        log.warning(f"{alert.title} at step {alert.step}: {alert.text}")

    def _report_backups(self, wait: bool) -> None:
        for failure in self._backups.failures(wait):
            step = self._progress.steps
            self.alert(Alert(step=step, level="warn", title="Backup failed", text=failure))

    def checkpoint(self, fill: Callable[[Path], None]) -> None:
        self._report_backups(wait=False)
        step, keep = self._progress.steps, self._recipe.train.keep_checkpoints
        self._backups.start(checkpoints.write_checkpoint(self._run, step, keep, fill))
        self._summary.take(self._progress)
        self._run.save_summary(self._summary)

    def close(self) -> None:
        self._display.close()
        self._run.show_step(None)
        self._report_backups(wait=True)
        self._summary.take(self._progress)
        self._tracker.close()


def first_summary(plan: RunPlan) -> Summary:
    recipe, data, held_out_hash = plan.recipe, plan.data, plan.scan.held_out_hash
    if held_out_hash and data.counts.template:
        held_out_hash = digest_value([held_out_hash, recipe.data.loss_on])
    return Summary(
        id=plan.resolved.id,
        name=recipe.name,
        status="running",
        planned_steps=plan.batches.steps,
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
