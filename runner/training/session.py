"""One stretch of training: from the start or a checkpoint, to the end, a pause or a signal."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from runner import signals
from runner.errors import Interrupted, RunFailed
from runner.evaluation.generation import Generator, Sampling
from runner.evaluation.metrics import Scorer, Scores
from runner.model import runtime, unsloth_backend
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan
from runner.runs.folder import Run
from runner.runs.summary import Alert, Progress
from runner.training import checkpoints as snapshots
from runner.training.baseline import Remember, afresh
from runner.training.optimizers import catch_up, current_rates
from runner.training.passes import passes_over, side_by_side
from runner.training.process_group import ProcessGroup
from runner.training.recorder import Recorder
from runner.training.step import Step, StepResult
from runner.training.trainers import build_trainer

_LOSS_TOO_HIGH = "Loss too high"


@dataclass(eq=False)
class Session(TrainerCallback):
    plan: RunPlan
    model: Any
    padded: bool
    run: Run
    team: ProcessGroup
    recorder: Recorder | None
    progress: Progress
    started: float
    """When this process began work on the run, by the monotonic clock."""

    def train(self, checkpoint: Path | None, pause_at: int | None, baseline: Remember) -> None:
        """Leaves the run's final weights in the model, if the run is done."""
        plan, progress, recipe = self.plan, self.progress, self.plan.recipe
        self._earlier_seconds = progress.elapsed_seconds
        self._checkpoint, self._pause_at = checkpoint, pause_at
        self._best = snapshots.load_weights(checkpoint, self.model) if checkpoint else None
        if not progress.done:
            limit = MemoryEstimate(
                replace(plan, padded_because="padded" * self.padded)
            ).tokens_per_pass()
            if progress.tokens_per_pass and not recipe.hardware.tokens_per_pass:
                limit = min(limit, progress.tokens_per_pass)  # It may have been halved.
            self._scorer = Scorer(plan.data.eval, plan.vocabulary.tokenizer)
            noise = recipe.train.neftune_alpha
            with passes_over(self.model, recipe.hardware, self.padded, noise) as passes:
                self._stepper = Step(passes, self.team, recipe.seed, limit)
                if not progress.steps:
                    self._evaluate_start(baseline)
                self._run_trainer()
        if self._best and progress.done:
            snapshots.set_weights(self.model, self._best)

    def _run_trainer(self) -> None:
        self._trainer = trainer = build_trainer(self.plan, self.model, str(self.run.path), self)
        trainer.steps_left = range(self.progress.steps, self.plan.batches.steps)
        trainer.run_step = self._run_step
        self._stopped_by = 0
        runtime.reuse_freed_memory()
        with signals.deferring() as self._stop_request:
            trainer.train()
        trainer.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        del self._trainer, trainer.optimizer, trainer.lr_scheduler
        if self._stopped_by:
            message = f"Stopped after step {self.progress.steps}, and saved."
            raise Interrupted(f"{message} {signals.HOW_TO_CONTINUE}", self._stopped_by)

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        state.global_step = self.progress.steps
        if self._checkpoint:
            snapshots.load_optimizer(self._checkpoint, self._trainer)
        # The scaler starts with its first loss, and a rank may have no rows in its first step.
        if scaler := self._trainer.accelerator.scaler:
            scaler.scale(torch.zeros((), device=args.device))

    def _run_step(self, step: int, accelerator: Any) -> float:
        self._step_began = time.monotonic()
        catch_up(self._trainer.lr_scheduler, step)
        rows = [self.plan.data.train[index] for index in self.plan.batches.rows(step)]
        self._result = result = self._stepper.gradients(rows, step, accelerator.backward)
        scaler = accelerator.scaler
        self._gradient_norm = result.gradient_norm / (scaler.get_scale() if scaler else 1)
        if not math.isfinite(result.loss_sum):
            self._fail(step + 1, "Non-finite loss", result.loss_sum)
        # In fp16 the scaler skips such a step and lowers its scale, until there is none left.
        if not math.isfinite(result.gradient_norm) and not (scaler and scaler.get_scale() > 1):
            self._fail(step + 1, "Non-finite gradient", result.gradient_norm)
        return result.loss_sum / result.trained_tokens

    def _fail(self, step: int, title: str, value: float) -> None:
        advice = ["a lower train.learning_rate"] if self.progress.steps else []
        if self.plan.recipe.hardware.precision == "fp16":
            advice.insert(0, "hardware.precision=bf16 or fp32, as some models overflow in fp16")
        hint = f"Try {', or '.join(advice)}" if advice else "The base model gives that untrained"
        text = f"it is {value}. {hint}."
        if self.recorder:
            self.recorder.alert(Alert(step=step, level="error", title=title, text=text))
        raise RunFailed(f"{title} at step {step}; the last good checkpoint is kept.")

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self._rates = current_rates(self._trainer.optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        progress, train = self.progress, self.plan.recipe.train
        self._count(self._result)
        step, row = progress.steps, {}
        progress.done = step == self.plan.batches.steps
        scheduled = progress.done or step % train.eval_every == 0
        if scheduled or step == self._pause_at:
            row = self._evaluate(afresh)
            if scheduled and "eval_loss" in row:
                self._track_best(row)
        if progress.done or step % train.log_every == 0:
            row = self._close_interval() | row
        if row and self.recorder:
            self.recorder.record({"step": step, **row})
        # Ranks get a signal at different moments, and must stop at the same step.
        own = self._stop_request.number
        numbers, signalled = self.team.add_up(own, bool(own))
        self._stopped_by = round(numbers / signalled) if signalled else 0
        stop = progress.done or step == self._pause_at or bool(self._stopped_by)
        if stop or step % train.save_every == 0:
            self._save()
        control.should_training_stop = stop

    def _count(self, result: StepResult) -> None:
        progress = self.progress
        progress.steps += 1
        progress.tokens_seen += result.tokens
        progress.trained_tokens += result.trained_tokens
        progress.interval_loss_sum += result.loss_sum
        progress.interval_tokens += result.trained_tokens
        progress.training_seconds += time.monotonic() - self._step_began
        progress.tokens_per_second = progress.tokens_seen / progress.training_seconds
        if self.recorder:
            self.recorder.advance(result.loss_sum / result.trained_tokens)

    def _close_interval(self) -> dict[str, Any]:
        progress, alerts = self.progress, self.plan.recipe.alerts
        progress.train_loss = loss = progress.interval_loss_sum / progress.interval_tokens
        progress.interval_loss_sum, progress.interval_tokens = 0.0, 0
        watched = alerts.loss_above is not None and progress.steps >= alerts.after_step
        raised = any(alert.title == _LOSS_TOO_HIGH for alert in progress.alerts)
        if watched and loss > (alerts.loss_above or 0) and not raised and self.recorder:
            text = f"{loss:.4f} is above {alerts.loss_above:g}."
            self.recorder.alert(
                Alert(step=progress.steps, level="warn", title=_LOSS_TOO_HIGH, text=text)
            )
        norm = {"grad_norm": self._gradient_norm} if math.isfinite(self._gradient_norm) else {}
        return {"loss": loss, **self._rates, **norm}

    def _held_out_scores(self) -> Scores:
        loss_sum = self._stepper.loss_sum(self.plan.data.eval)
        if not math.isfinite(loss_sum):
            self._fail(self.progress.steps, "Non-finite held-out loss", loss_sum)
        return self._scorer.scores(loss_sum)

    def _evaluate(self, remember: Remember) -> dict[str, Any]:
        recipe = self.plan.recipe
        row = remember("scores", self._held_out_scores) if len(self.plan.data.eval) else {}
        self.progress.eval_loss = row.get("eval_loss")
        self.progress.eval_bits_per_byte = row.get("eval_bits_per_byte")
        if recipe.samples.prompts and self.recorder:
            row["samples"] = remember([recipe.samples.model_dump(), recipe.seed], self._samples)
        return row

    def _evaluate_start(self, remember: Remember) -> None:
        row = self._evaluate(remember)
        self.progress.initial_eval_loss = row.get("eval_loss")
        self.progress.initial_eval_bits_per_byte = row.get("eval_bits_per_byte")
        if row and self.recorder:
            self.recorder.record({"step": 0, **row})

    def _samples(self) -> list[dict[str, str]]:
        recipe, vocabulary = self.plan.recipe, self.plan.vocabulary
        generator = Generator(
            self.model.eval(), vocabulary.tokenizer, chat=bool(vocabulary.template)
        )
        sampling = Sampling(recipe.samples.max_new_tokens, seed=recipe.seed)
        with side_by_side(self.model, False), runtime.autocast(recipe.hardware):
            samples = [
                {
                    "prompt": prompt,
                    "text": generator.answer([{"role": "user", "content": prompt}], sampling),
                }
                for prompt in recipe.samples.prompts
            ]
        if recipe.hardware.backend == "unsloth":
            unsloth_backend.after_generating(self.model, recipe)
        return samples

    def _track_best(self, row: dict[str, Any]) -> None:
        progress, train = self.progress, self.plan.recipe.train
        progress.evaluations_since_best += 1
        if row["eval_loss"] < progress.best_scores.get("eval_loss", math.inf):
            progress.best_scores = {name: row[name] for name in ("eval_loss", "eval_bits_per_byte")}
            progress.best_step, progress.evaluations_since_best = progress.steps, 0
            if train.keep_best:
                self._best = snapshots.copy_weights(self.model)
        if (
            train.patience
            and progress.evaluations_since_best >= train.patience
            and not progress.done
        ):
            progress.done = progress.stopped_early = True
        if progress.done and train.keep_best:
            for name, score in progress.best_scores.items():
                setattr(progress, name, score)

    def _save(self) -> None:
        progress = self.progress
        if not snapshots.all_finite(self.model):
            self._fail(progress.steps, "Non-finite weight", math.nan)
        peak, progress.peak_memory_percent = runtime.peak_memory(self.plan.recipe.hardware)
        progress.peak_memory_mb = round(max(peak, progress.peak_memory_mb or 0), 1)
        progress.elapsed_seconds = self._earlier_seconds + time.monotonic() - self.started
        progress.tokens_per_pass = self._stepper.tokens_per_pass

        def write() -> None:
            assert self.recorder
            self.recorder.checkpoint(
                lambda folder: snapshots.save(folder, self._trainer, progress, self._best, self.run)
            )

        self.team.lead(write)
