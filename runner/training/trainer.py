"""Transformers' Trainer, taking the runner's step. One item of its loader is one optimizer step.

Trainer runs the loop, the clipping, the optimizer, the schedule and the loss scaler. This class
gives it each step's gradients, and logs, evaluates and saves when `TrainerControl` says so.
"""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import Field
from transformers import PrinterCallback, Trainer, TrainerControl

from runner.engine import weights
from runner.engine.core import Step, StepResult
from runner.errors import Diverged, Interrupted
from runner.model.plan import RunPlan, trainable
from runner.runs.summary import Counters
from runner.scoring.metrics import MetricFailed
from runner.system import signals
from runner.training.callbacks import UserCallbacks, hooks
from runner.training.evaluator import Evaluator
from runner.training.feeds import Batch, feed_for
from runner.training.optimizers import build_optimizer, build_schedule, current_rates
from runner.training.recorder import Recorder


@dataclass(frozen=True)
class ResumePoint:
    """The part of a run that one process trains."""

    checkpoint: Path | None
    stored: dict[str, Any]
    """That checkpoint's `state.json`."""
    pause_at: int | None


class Progress(Counters):
    """The trainer's part of a checkpoint. No rows are stored, as they follow from `steps`."""

    done: bool = False
    skipped_steps: int = 0
    """Their rows were passed over, as a callback ended an epoch early."""
    save_due: bool = False
    """A save was asked for, and `on_save` has not fired yet."""
    interval_sums: dict[str, float] = Field(default_factory=dict)
    """The loss and the objective's figures since the last log."""
    interval_tokens: float = 0
    """Their weight, which under cross-entropy is the number of trained tokens."""
    interval_figures: dict[str, float] = Field(default_factory=dict)
    """Those of the samples, summed over `interval_groups`."""
    interval_groups: int = 0
    steps_without_signal: int = 0
    """In a row, in which each prompt's samples all had the same reward."""


def _add(totals: dict[str, float], more: dict[str, float]) -> None:
    totals |= {name: totals.get(name, 0) + value for name, value in more.items()}


class _Leave(Exception):
    """Leaves Trainer's loop without the events that mark the end of training."""


class RecipeTrainer(Trainer):
    control: TrainerControl
    lr_scheduler: Any

    def __init__(
        self,
        plan: RunPlan,
        step: Step,
        stretch: ResumePoint,
        recorder: Recorder | None,
        **parts: Any,
    ) -> None:
        self._plan, self._step, self._stretch, self._recorder = plan, step, stretch, recorder
        self.progress = Progress.model_validate(stretch.stored)
        self.progress.save_due &= bool(plan.recipe.train.callbacks)
        self._feed = feed_for(plan, step)
        self._evaluator = Evaluator(plan, step, stretch.stored, self._feed.reference)
        self._weights = trainable(step.model)
        self._stop_request = signals.StopRequest()
        self._result, self._step_began = StepResult(), 0.0
        self._batch = Batch()
        self._rates: dict[str, float] = {}
        self._row: dict[str, Any] = {}
        """What this step adds to `metrics.jsonl`."""
        optimizer = build_optimizer(step.model, plan.recipe)
        self._callbacks = UserCallbacks(plan, step, self)
        before = hooks(
            self,
            on_train_begin=self._begin,
            on_optimizer_step=self._note_rates,
            on_step_end=self._count_step,
            on_train_end=self._take_best,
        )
        after = hooks(
            self,
            on_train_begin=self._leave_if_far_enough,
            on_epoch_begin=self._leave_if_far_enough,
            on_step_end=self._after_step,
            on_epoch_end=self._after_epoch,
        )
        super().__init__(
            model=step.model,
            optimizers=(
                optimizer,
                build_schedule(optimizer, plan.recipe.train, plan.batches.steps),
            ),
            callbacks=[before, *self._callbacks.in_order(), after],
            data_collator=list,
            **parts,
        )
        self.remove_callback(PrinterCallback)

    def run(self) -> bool:
        """True if the run is done, and the model has its final weights. False if it has paused."""
        try:
            with signals.deferring() as self._stop_request, suppress(_Leave):
                self.train()
        except MetricFailed as error:
            if not (self._recorder and self.progress.steps):
                raise
            # Fixing a function that steers the run changes the id, and then no checkpoint helps.
            file = self._recorder.run.path / "weights_at_failure.safetensors"
            weights.save_weights(self._weights, file)
            raise MetricFailed(
                f"{error} The same command resumes from the last checkpoint. Changed code starts a "
                f"new run; for that, the weights so far are kept: train.init_from={file}"
            ) from error
        finally:
            self._step.release()
            if self._recorder:
                self._recorder.stop(self._state_dict())
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.optimizer = self.lr_scheduler = self.callback_handler.optimizer = None
        return self.progress.done

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        # It only counts an epoch's steps. Every rank finds a step's rows itself.
        steps = range(self._plan.batches.steps_per_epoch)
        return torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=lambda _: {})

    def training_step(self, *unused: Any, **more: Any) -> torch.Tensor:
        self._step_began, number = time.monotonic(), self.progress.steps
        # Trainer holds the schedule back when fp16's scaler skips a step of some optimizers.
        while self.lr_scheduler.last_epoch < number:
            self.lr_scheduler.step()
        try:
            self._batch = self._feed.batch(self._plan.batches.rows(self._position), number)
        except MetricFailed:
            if number and not self._callbacks:  # They have already heard that this step begins.
                self._write_checkpoint()
            raise
        groups = self._batch.groups
        self._result = result = self._step.gradients(groups, number, self.accelerator.backward)
        scale = self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1
        result.gradient_norm /= scale
        if not math.isfinite(result.loss):
            raise Diverged("loss", result.loss, number + 1)
        # In fp16 the scaler skips such a step and lowers its scale, until there is none left.
        if not math.isfinite(result.gradient_norm) and scale <= 1:
            raise Diverged("gradient", result.gradient_norm, number + 1)
        return torch.tensor(result.loss, device=self.args.device)

    def evaluate(self, *unused: Any, **more: Any) -> dict[str, float]:
        number = self._evaluator.state.evaluated_step = self.progress.steps
        self._row |= self._evaluator.evaluate(number)
        if not number:
            self._record_row()
        if scores := dict(self._evaluator.state.scores):
            self.log(scores)
            if not (name := self._evaluator.best_by.name).startswith("eval_"):
                scores[f"eval_{name}"] = scores[name]  # Where `EarlyStoppingCallback` looks for it.
            self.control = self.callback_handler.on_evaluate(
                self.args, self.state, self.control, scores
            )
        return scores

    def _begin(self) -> None:
        if self._recorder:
            self._recorder.start(self.args, self.model)
        self.restore()
        # The scaler starts with its first loss, and a rank may have no rows in its first step.
        if scaler := self.accelerator.scaler:
            scaler.scale(torch.zeros((), device=self.args.device))

    def _leave_if_far_enough(self) -> None:
        if self.progress.done:  # Only the export was missing.
            self.callback_handler.on_train_end(self.args, self.state, self.control)
            raise _Leave
        # A kill may come between a pause's checkpoint and its summary.
        if self.progress.steps >= (self._stretch.pause_at or math.inf):
            self._score_for_sweep()  # The sweep that paused it may have gone by another score.
            if self._row:
                self._record_row()
                if not self._callbacks:  # Theirs is not the state of an unbroken run yet.
                    self._write_checkpoint()
            raise _Leave

    @property
    def _position(self) -> int:
        """Which step's rows come next."""
        return self.progress.steps + self.progress.skipped_steps

    @property
    def left_in_epoch(self) -> int:
        return -self._position % self._plan.batches.steps_per_epoch

    def _note_rates(self) -> None:
        self._rates = current_rates(self.optimizer)

    def _count_step(self) -> None:
        progress, result, groups = self.progress, self._result, self._batch.groups
        progress.steps += 1
        progress.tokens_seen += sum(map(len, groups))
        progress.trained_tokens += sum(each.trained_tokens for each in groups)
        progress.interval_tokens += result.weight
        progress.interval_groups += len(groups)
        _add(progress.interval_sums, result.sums)
        _add(progress.interval_figures, self._batch.figures)
        is_flat = self._batch.figures.get("equal_groups") == len(groups)
        progress.steps_without_signal = (progress.steps_without_signal + 1) * is_flat
        progress.training_seconds += time.monotonic() - self._step_began
        progress.tokens_per_second = progress.tokens_seen / progress.training_seconds
        progress.tokens_per_pass = self._step.tokens_per_pass
        progress.threads = torch.get_num_threads()
        self._update_state()
        # Samples are drawn even where there is nothing to score.
        self.control.should_evaluate |= progress.steps % self._plan.recipe.train.eval_every == 0
        if self._recorder:
            self._recorder.display.advance(progress, result.loss)

    def _update_state(self) -> None:
        """Makes `TrainerState` true for the whole run, and not only for this process's part."""
        state, progress, best = self.state, self.progress, self._evaluator.state
        state.global_step, state.num_input_tokens_seen = progress.steps, progress.tokens_seen
        state.epoch = self._position / self._plan.batches.steps_per_epoch
        state.total_flos = 6.0 * progress.tokens_seen * self._plan.base_parameters
        state.best_metric = best.best_scores.get(self._evaluator.best_by.name)
        state.best_global_step = best.best_step
        folder = Path(self.args.output_dir, f"checkpoint-{best.best_step}")
        state.best_model_checkpoint = str(folder) if folder.is_dir() else None

    def _after_step(self) -> None:
        self._log_and_evaluate()
        # A resumed run enters an epoch midway, so its loader would run on.
        self.control.should_epoch_stop |= not self.left_in_epoch
        # An epoch's last step is closed after `on_epoch_end`, so that its checkpoint has it all.
        if not (self.control.should_epoch_stop or self.control.should_training_stop):
            self._close_step()

    def _after_epoch(self) -> None:
        if self.progress.done:
            return
        self.progress.skipped_steps += self.left_in_epoch * (not self.control.should_training_stop)
        last = self.state.num_train_epochs * self._plan.batches.steps_per_epoch
        self.control.should_training_stop |= self._position >= last
        self._log_and_evaluate()
        self._close_step()

    def _log_and_evaluate(self) -> None:
        """As `TrainerControl` asks, and always before training stops."""
        control, number = self.control, self.progress.steps
        if (control.should_log or control.should_training_stop) and self.progress.interval_tokens:
            self._log_loss()
        due = self.control.should_evaluate or self.control.should_training_stop
        if due and self._evaluator.state.evaluated_step != number:
            self.evaluate()
            self.control.should_training_stop |= self._evaluator.track_best(number)
            self._update_state()
            self._log_and_evaluate()  # The scores may have stopped the run.
        # Any flag that is left set would make Trainer do the same in its own way.
        self.progress.save_due |= self.control.should_save
        self.control.should_log = self.control.should_evaluate = self.control.should_save = False

    def _log_loss(self) -> None:
        progress, norm = self.progress, self._result.gradient_norm
        logs = {name: x / progress.interval_tokens for name, x in progress.interval_sums.items()}
        progress.train_loss, progress.interval_sums, progress.interval_tokens = logs["loss"], {}, 0
        logs |= {n: x / progress.interval_groups for n, x in progress.interval_figures.items()}
        progress.interval_figures, progress.interval_groups = {}, 0
        logs |= self._rates
        logs |= {"grad_norm": norm} if math.isfinite(norm) else {}
        self._row = logs | self._row
        self.log(logs)

    def _record_row(self) -> None:
        if self._row and self._recorder:
            self._recorder.record({"step": self.progress.steps, **self._row})
        self._row = {}

    def _close_step(self) -> None:
        """Records and saves the step, and leaves the loop for a signal or a pause."""
        progress, evaluator, number = self.progress, self._evaluator, self.progress.steps
        progress.done = self.control.should_training_stop
        progress.stopped_early = progress.done and number < self._plan.batches.steps
        pausing = number == self._stretch.pause_at and not progress.done
        if pausing and evaluator.state.evaluated_step != number:
            self._row |= evaluator.evaluate(number)  # No event, as an unbroken run has none here.
        if pausing:
            self._score_for_sweep()
        if progress.done:
            evaluator.finish()
        self._record_row()
        if self._recorder:
            self._recorder.watch_signal(number, progress.steps_without_signal, progress.done)
        # Ranks get a signal at different moments, and must stop at the same step.
        own = self._stop_request.number
        numbers, signalled = self._step.group.add_up(own, bool(own))
        progress.save_due |= progress.done
        if progress.save_due or signalled or pausing:
            self._write_checkpoint()
        if signalled:
            message = f"Stopped after step {number}, and saved. {signals.HOW_TO_CONTINUE}"
            raise Interrupted(message, round(numbers / signalled))
        if pausing:
            raise _Leave
        self.announce_save()

    def _score_for_sweep(self) -> None:
        try:
            self._row |= self._evaluator.score_for_sweep(self.progress.steps)
        except MetricFailed:
            self._record_row()
            self._write_checkpoint()
            raise

    def announce_save(self) -> None:
        if self.progress.save_due:
            self.progress.save_due = False
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
            if self.control.should_training_stop:
                self._after_epoch()
            self.control.should_log = self.control.should_evaluate = self.control.should_save = (
                False
            )

    def _state_dict(self) -> dict[str, Any]:
        return self.progress.model_dump() | self._evaluator.state.model_dump()

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "schedule": self.lr_scheduler}
        parts |= {"scaler": self.accelerator.scaler, "callbacks": self._callbacks}
        return {name: part for name, part in parts.items() if part}

    def _write_checkpoint(self) -> None:
        if not all(weight.isfinite().all() for weight in self._weights.values()):
            raise Diverged("weight", math.nan, self.progress.steps)
        self._step.group.lead(self._write_on_rank_zero)
        self._update_state()

    def _write_on_rank_zero(self) -> None:
        assert self._recorder
        best, parts = self._evaluator.best_weights, self._stateful_parts()
        tensors = partial(weights.save_tensors, weights=self._weights, best=best, parts=parts)
        pausing = self.progress.steps == self._stretch.pause_at and not self.progress.done
        self._recorder.save_checkpoint(self._state_dict() | {"pausing": pausing}, tensors)

    def restore(self) -> None:
        if folder := self._stretch.checkpoint:
            best = weights.load_tensors(folder, self._weights, self._stateful_parts())
            self._evaluator.best_weights = best
        self._update_state()

    def _take_best(self) -> None:
        if best := self._evaluator.best_weights:
            weights.set_weights(self._weights, best)
