"""The trainer's counters and running sums, and the point from which a process continues them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from runner.engine.engine import StepResult
from runner.runs.summary import Counters
from runner.training.feeds import Batch


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that training continues from, and the step at which a sweep pauses it."""

    checkpoint: Path | None
    """The checkpoint to continue from, or None for a new run."""
    stored: dict[str, Any]
    """The contents of that checkpoint's `state.json`."""
    pause_at: int | None
    """The step after which a sweep wants the run to pause, or None to train to the end."""
    is_trial: bool = False
    """Whether the run is a trial of a sweep, so that others train on the same rows."""


def _add(totals: dict[str, float], more: dict[str, float]) -> None:
    for name, value in more.items():
        totals[name] = totals.get(name, 0) + value


def _means(totals: dict[str, float], divisor: float) -> dict[str, float]:
    return {name: total / divisor for name, total in totals.items()}


class Progress(Counters):
    """The trainer's counters and running sums, as a checkpoint stores them.

    The next batch of training data follows from the counts of steps taken and skipped.
    """

    done: bool = False
    skipped_steps: int = 0
    """The steps whose rows were skipped because a callback ended an epoch early."""
    save_due: bool = False
    """Whether a checkpoint was requested for which the callbacks' `on_save` has not fired yet."""
    unscored_row: dict[str, Any] | None = None
    """The last step's logged values if a signal stopped its evaluation, which is then still due."""
    evaluation_seconds: float | None = None
    """The time that the latest evaluation after a step took."""
    interval_sums: dict[str, float] = Field(default_factory=dict)
    """The sums of the loss and of the objective's other logged values since the last log."""
    interval_tokens: float = 0
    """The divisor of `interval_sums`. Under cross-entropy, it is the number of trained tokens."""
    interval_figures: dict[str, float] = Field(default_factory=dict)
    """The sums of GRPO's logged values, such as rewards and answer lengths, since the last log."""
    interval_groups: int = 0
    """The divisor of `interval_figures`: the number of prompts since the last log."""
    interval_unscored: dict[str, float] = Field(default_factory=dict)
    """What each of `interval_figures` takes off that divisor, for rewards that were None."""
    interval_token_figures: dict[str, float] = Field(default_factory=dict)
    """The sums of each step's `mean_token_accuracy` and `entropy` since the last log."""
    interval_steps: int = 0
    """The divisor of `interval_token_figures`, because TRL gives every step the same weight."""
    steps_without_signal: int = 0
    """The number of consecutive steps in which each prompt's samples all had the same reward."""

    def add_step(self, batch: Batch, result: StepResult, seconds: float) -> None:
        self.steps += 1
        self.tokens_seen += sum(map(len, batch.groups))
        self.trained_tokens += sum(group.trained_tokens for group in batch.groups)
        self.training_seconds += seconds
        self.tokens_per_second = self.tokens_seen / self.training_seconds
        _add(self.interval_sums, result.sums)
        self.interval_tokens += result.weight
        _add(self.interval_figures, batch.figures)
        _add(self.interval_unscored, batch.unscored)
        self.interval_groups += len(batch.groups)
        _add(self.interval_token_figures, result.token_figures)
        self.interval_steps += 1
        if batch.figures.get("equal_groups") == len(batch.groups):
            self.steps_without_signal += 1
        else:
            self.steps_without_signal = 0

    def end_interval(self) -> dict[str, float]:
        """Returns the means of the loss and the other logged values since the last log.

        The sums start again from zero.
        """
        logs = _means(self.interval_sums, self.interval_tokens)
        for name, total in self.interval_figures.items():
            if prompts := self.interval_groups - self.interval_unscored.get(name, 0):
                logs[name] = total / prompts
        logs |= _means(self.interval_token_figures, self.interval_steps)
        self.train_loss = logs["loss"]
        self.interval_sums = {}
        self.interval_figures = {}
        self.interval_unscored = {}
        self.interval_token_figures = {}
        self.interval_tokens = self.interval_groups = self.interval_steps = 0
        return logs
