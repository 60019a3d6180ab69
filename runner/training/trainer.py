"""A subclass of transformers' Trainer that gets each step's gradients from `Engine`.

One item of its data loader is one optimizer step. Trainer runs the loop, the clipping, the
optimizer, the schedule and the loss scaler. This subclass supplies each step's gradients, and logs,
evaluates and saves when `TrainerControl` asks for it.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainerControl

from runner.config.scores import name_of
from runner.distributed.tensors import Tensors, own_part, run_with_whole_tensors
from runner.engine.engine import Engine, StepResult
from runner.errors import Diverged, Interrupted
from runner.model.plan import RunPlan
from runner.model.weights import save_weights
from runner.scoring.user_functions import MetricFailed
from runner.system import signals
from runner.training.callbacks import UserCallbacks, hooks
from runner.training.checkpoint_tensors import CheckpointTensors, load_tensors
from runner.training.evaluator import Evaluator
from runner.training.feeds import Batch, feed_for
from runner.training.optimizers import build_optimizer, build_schedule, current_rates
from runner.training.recorder import Recorder
from runner.training.trainer_state import Progress, ResumePoint


class _LeaveLoop(Exception):
    """Raised to leave Trainer's loop without firing the events that mark the end of training."""


def logs_trl_figures(plan: RunPlan) -> bool:
    """Returns whether the run logs TRL's `mean_token_accuracy`, `entropy` and `num_tokens`."""
    return plan.recipe.trainer.kind == "sft" and plan.recipe.objective.kind == "sft"


class RecipeTrainer(Trainer):
    """Trains one run on one rank. Only rank 0 has a `recorder`, and so only rank 0 writes files."""

    control: TrainerControl
    lr_scheduler: Any

    def __init__(
        self,
        plan: RunPlan,
        engine: Engine,
        resume: ResumePoint,
        recorder: Recorder | None,
        **trainer_arguments: Any,
    ) -> None:
        self._plan = plan
        self._engine = engine
        self._resume = resume
        self._recorder = recorder
        self.progress = Progress.model_validate(resume.stored)
        if not plan.recipe.train.callbacks:
            self.progress.save_due = False
        self._feed = feed_for(plan, engine)
        self._evaluator = Evaluator(plan, engine, resume.stored, self._feed.reference)
        self._stop_request = signals.StopRequest()
        self._batch = Batch()
        self._result = StepResult()
        self._step_began = 0.0
        self._rates: dict[str, float] = {}
        self._row: dict[str, Any] = {}
        """The values that the current step adds to `metrics.jsonl`."""
        optimizer = build_optimizer(engine.model, plan.recipe)
        self._callbacks = UserCallbacks(plan, engine, self)
        before_users = hooks(
            self,
            on_train_begin=self._begin,
            on_optimizer_step=self._note_rates,
            on_step_end=self._count_step,
            on_train_end=self._load_best_weights,
        )
        after_users = hooks(
            self,
            on_train_begin=self._leave_if_nothing_to_train,
            on_epoch_begin=self._leave_if_nothing_to_train,
            on_step_end=self._after_step,
            on_epoch_end=self._after_epoch,
        )
        schedule = build_schedule(optimizer, plan.recipe.train, plan.batches.steps)
        super().__init__(
            model=engine.model,
            optimizers=(optimizer, schedule),
            callbacks=[before_users, *self._callbacks.in_order(), after_users],
            data_collator=list,
            **trainer_arguments,
        )
        self.remove_callback(PrinterCallback)
        # The engine sums the gradients, so DDP's buckets would be an unused copy of them. This mode
        # leaves DDP out, and Trainer does not prepare a model a second time.
        self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def run(self) -> bool:
        """Trains, and returns True if training is complete, or False if a sweep paused the run."""
        try:
            with signals.deferring() as self._stop_request, suppress(_LeaveLoop):
                self.train()
        except MetricFailed as error:
            if not self.progress.steps:
                raise
            # Fixing a function that steers the run changes the id, and then no checkpoint helps.
            file = self._plan.resolved.run.path / "weights_at_failure.safetensors"
            save_weights(self._engine.weights(), file)
            raise MetricFailed(
                f"{error} The same command resumes from the last checkpoint. Changed code starts a "
                f"new run; for that, the weights so far are kept: train.init_from={file}"
            ) from error
        finally:
            self._engine.release()
            if self._recorder:
                self._recorder.stop(self._state_dict())
        self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.optimizer = self.lr_scheduler = self.callback_handler.optimizer = None
        return self.progress.done

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        """Returns a loader of empty items, one for each optimizer step of an epoch.

        Each rank looks up a step's training rows itself.
        """
        steps = range(self._plan.batches.steps_per_epoch)
        return torch.utils.data.DataLoader(steps, batch_size=None, collate_fn=lambda _: {})

    def training_step(self, *unused: Any, **more: Any) -> torch.Tensor:
        self._step_began = time.monotonic()
        step = self.progress.steps
        # Trainer holds the schedule back when fp16's scaler skips a step of some optimizers.
        while self.lr_scheduler.last_epoch < step:
            self.lr_scheduler.step()
        try:
            self._batch = self._feed.batch(self._plan.batches.rows(self._data_position), step)
        except MetricFailed:
            # A callback has already seen this step begin, so its state could not be resumed.
            if step and not self._callbacks:
                self._write_checkpoint()
            raise
        result = self._engine.gradients(self._batch.groups, step, self.accelerator.backward)
        self._result = result
        scale = self.accelerator.scaler.get_scale() if self.accelerator.scaler else 1
        result.gradient_norm /= scale
        if not math.isfinite(result.loss):
            raise Diverged("loss", result.loss, step + 1)
        # In fp16 the scaler skips such a step and lowers its scale, until the scale reaches 1.
        if not math.isfinite(result.gradient_norm) and scale <= 1:
            raise Diverged("gradient", result.gradient_norm, step + 1)
        return torch.full((), result.loss, device=self.args.device)

    def evaluate(self, *unused: Any, **more: Any) -> dict[str, float]:
        step = self.progress.steps
        began = time.monotonic()
        with self._stopping_on_signal():
            self._row |= self._evaluator.evaluate(step)
        self._evaluator.state.evaluated_step = step
        if step:  # The scores before the first step may have come from the cache.
            self.progress.evaluation_seconds = time.monotonic() - began
        if step == 0:
            self._record_row()
        scores = dict(self._evaluator.state.scores)
        if scores:
            self.log(scores)
            name = self._evaluator.best_by.name
            if not name.startswith("eval_"):
                scores[f"eval_{name}"] = scores[
                    name
                ]  # `EarlyStoppingCallback` looks for this name.
            self.control = self.callback_handler.on_evaluate(
                self.args, self.state, self.control, scores
            )
        return scores

    @contextmanager
    def _stopping_on_signal(self) -> Iterator[None]:
        """Lets a stop signal end the scoring in the block, which a resumed run then does again.

        Callbacks have by now seen some of the step's events, so with them the scoring is finished.
        """

        def stop_if_signalled() -> None:
            if stop_signal := self._stop_signal_of_any_rank():
                raise self._interruption(stop_signal)

        if self._callbacks and self.progress.steps:
            yield
            return
        try:
            with self._engine.between_batches(stop_if_signalled):
                yield
        except Interrupted:
            if self.progress.steps:
                self.progress.unscored_row = self._row
                self._write_checkpoint()
            raise

    def _interruption(self, stop_signal: int) -> Interrupted:
        step = self.progress.steps
        when = f"after step {step}, and saved" if step else "before the first step"
        return Interrupted(f"Stopped {when}. {signals.HOW_TO_CONTINUE}", stop_signal)

    def _finish_unscored_step(self) -> None:
        """Evaluates and closes the checkpoint's step, if a signal stopped the run while scoring."""
        progress = self.progress
        if progress.unscored_row is None:
            return
        self._row, progress.unscored_row = progress.unscored_row, None
        self.control.should_evaluate = progress.steps % self.args.eval_steps == 0
        self.control.should_training_stop = progress.steps >= self._plan.batches.steps
        self._log_and_evaluate()
        progress.save_due = True
        self._close_step()

    @property
    def _data_position(self) -> int:
        """The index of the next batch of training data, counted from the start of the run.

        It exceeds the number of steps taken if a callback has ended an epoch early.
        """
        return self.progress.steps + self.progress.skipped_steps

    @property
    def steps_left_in_epoch(self) -> int:
        return -self._data_position % self._plan.batches.steps_per_epoch

    def _begin(self) -> None:
        if self._recorder:
            self._recorder.start(self.args, self.model)
        self.restore()
        # The scaler is set up by its first loss, and a rank may have no rows in its first step.
        if scaler := self.accelerator.scaler:
            scaler.scale(torch.zeros((), device=self.args.device))

    def _leave_if_nothing_to_train(self) -> None:
        self._finish_unscored_step()
        if self.progress.done:  # Only the export was missing.
            self.callback_handler.on_train_end(self.args, self.state, self.control)
            raise _LeaveLoop
        # The process may have been killed between a pause's checkpoint and its summary.
        if self.progress.steps >= (self._resume.pause_at or math.inf):
            self._score_for_sweep()  # The sweep that paused the run may have used another metric.
            if self._row:
                self._record_row()
                # The callbacks' saved state has not been restored yet, and must not be overwritten.
                if not self._callbacks:
                    self._write_checkpoint()
            raise _LeaveLoop

    def _note_rates(self) -> None:
        self._rates = current_rates(self.optimizer)

    def _count_step(self) -> None:
        progress = self.progress
        progress.add_step(self._batch, self._result, time.monotonic() - self._step_began)
        progress.tokens_per_pass = self._engine.tokens_per_pass
        progress.not_compiled_because = self._engine.compiler.off_because
        progress.torch_compiled = not progress.not_compiled_because
        progress.threads = torch.get_num_threads()
        self._update_state()
        # Trainer would not evaluate without held-out rows, but there may be samples to generate.
        if progress.steps % self.args.eval_steps == 0:
            self.control.should_evaluate = True
        if self._recorder:
            self._recorder.display.advance(progress, self._result.loss)

    def _update_state(self) -> None:
        """Makes `TrainerState` describe the whole run, including the steps before a resume."""
        state = self.state
        best = self._evaluator.state
        state.global_step = self.progress.steps
        state.num_input_tokens_seen = self.progress.tokens_seen
        state.epoch = self._data_position / self._plan.batches.steps_per_epoch
        state.total_flos = 6.0 * self.progress.tokens_seen * self._plan.base_parameters
        state.best_metric = best.best_scores.get(self._evaluator.best_by.name)
        state.best_global_step = best.best_step
        folder = Path(self.args.output_dir, f"checkpoint-{best.best_step}")
        state.best_model_checkpoint = str(folder) if folder.is_dir() else None

    def _after_step(self) -> None:
        self._log_and_evaluate()
        # A resumed run enters an epoch midway, so its loader would run past the epoch's end.
        if not self.steps_left_in_epoch:
            self.control.should_epoch_stop = True
        # An epoch's last step is closed after `on_epoch_end`, so that its checkpoint includes that.
        if not (self.control.should_epoch_stop or self.control.should_training_stop):
            self._close_step()

    def _after_epoch(self) -> None:
        if self.progress.done:
            return
        if not self.control.should_training_stop:
            self.progress.skipped_steps += self.steps_left_in_epoch
        if self._data_position >= self.state.num_train_epochs * self._plan.batches.steps_per_epoch:
            self.control.should_training_stop = True
        self._log_and_evaluate()
        self._close_step()

    def _log_and_evaluate(self) -> None:
        """Logs and evaluates if `TrainerControl` asks for it, and always before training stops."""
        step = self.progress.steps
        should_log = self.control.should_log or self.control.should_training_stop
        if should_log and self.progress.interval_tokens:
            self._log_loss()
        should_evaluate = self.control.should_evaluate or self.control.should_training_stop
        if should_evaluate and self._evaluator.state.evaluated_step != step:
            self.evaluate()
            if self._evaluator.track_best(step):
                self.control.should_training_stop = True
            self._update_state()
            self._log_and_evaluate()  # The scores may have stopped the run.
        if self.control.should_save:
            self.progress.save_due = True
        self._clear_requests()

    def _clear_requests(self) -> None:
        """Clears the flags that would make Trainer log, evaluate or save again in its own way."""
        self.control.should_log = self.control.should_evaluate = self.control.should_save = False

    def _log_loss(self) -> None:
        logs = self.progress.end_interval() | self._rates
        if math.isfinite(self._result.gradient_norm):
            logs["grad_norm"] = self._result.gradient_norm
        if logs_trl_figures(self._plan):
            logs["num_tokens"] = self.progress.tokens_seen
            for metric in self._plan.recipe.metrics:  # The user's own `entropy` keeps its name.
                logs.pop(name_of(metric), None)
        self._row = logs | self._row
        self.log(logs)

    def _record_row(self) -> None:
        if self._row and self._recorder:
            self._recorder.record({"step": self.progress.steps, **self._row})
        self._row = {}

    @property
    def _is_pausing(self) -> bool:
        return self.progress.steps == self._resume.pause_at and not self.progress.done

    def _close_step(self) -> None:
        """Writes the step's metrics, and saves a checkpoint if one is due.

        Training then stops if a stop signal has arrived, or if a sweep pauses the run at this step.
        """
        progress = self.progress
        step = progress.steps
        progress.done = self.control.should_training_stop
        progress.stopped_early = progress.done and step < self._plan.batches.steps
        if self._is_pausing:
            # No callback event fires for this evaluation, as an unbroken run would have none here.
            if self._evaluator.state.evaluated_step != step:
                with self._stopping_on_signal():
                    self._row |= self._evaluator.evaluate(step)
            self._score_for_sweep()
        if progress.done:
            self._evaluator.finish()
            progress.save_due = True
        self._record_row()
        if self._recorder:
            self._recorder.check_reward_signal(step, progress.steps_without_signal, progress.done)
        stop_signal = self._stop_signal_of_any_rank()
        if progress.save_due or stop_signal or self._is_pausing:
            self._write_checkpoint()
        if stop_signal:
            raise self._interruption(stop_signal)
        if self._is_pausing:
            raise _LeaveLoop
        self.announce_save()

    def _stop_signal_of_any_rank(self) -> int:
        """Returns the number of a signal that any rank received, or 0, on every rank."""
        received = self._stop_request.number
        total, ranks = self._engine.group.sum(received, bool(received))
        return round(total / ranks) if ranks else 0

    def _score_for_sweep(self) -> None:
        try:
            with self._stopping_on_signal():
                self._row |= self._evaluator.score_for_sweep(self.progress.steps)
        except MetricFailed:
            self._record_row()
            self._write_checkpoint()
            raise

    def announce_save(self) -> None:
        """Fires the callbacks' `on_save` event if it is due, and acts on what they ask for."""
        if not self.progress.save_due:
            return
        self.progress.save_due = False
        self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        if self.control.should_training_stop:
            self._after_epoch()
        self._clear_requests()

    def _state_dict(self) -> dict[str, Any]:
        return self.progress.model_dump() | self._evaluator.state.model_dump()

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {
            "optimizer": self.optimizer,
            "schedule": self.lr_scheduler,
            "scaler": self.accelerator.scaler,
            "callbacks": self._callbacks,
        }
        return {name: part for name, part in parts.items() if part}

    def _write_checkpoint(self) -> None:
        """Collects the run's state on every rank, and has rank 0 write it."""
        weights = self._engine.weights()
        are_finite = torch.stack([own_part(weight).isfinite().all() for weight in weights.values()])
        if self._engine.group.maximum(not are_finite.all()):
            raise Diverged("weight", math.nan, self.progress.steps)
        states = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        tensors = CheckpointTensors(weights, self._evaluator.best_weights, states)

        def write(whole: Tensors) -> None:
            assert self._recorder
            state = self._state_dict() | {"pausing": self._is_pausing}
            self._recorder.save_checkpoint(state, partial(tensors.write, whole))

        run_with_whole_tensors(tensors.by_path, write)
        self._update_state()

    def restore(self) -> None:
        """Loads the checkpoint that the run resumes from, if there is one."""
        if folder := self._resume.checkpoint:
            self._evaluator.best_weights = load_tensors(
                folder, self._engine, self._stateful_parts()
            )
        self._update_state()

    def _load_best_weights(self) -> None:
        if self._evaluator.best_weights:
            self._engine.load_weights(self._evaluator.best_weights)
