"""What one command asks of a run. None of it is part of the recipe, or of the id."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.runs.folder import Run


@dataclass(frozen=True)
class Request:
    fresh: bool = False
    config_dir: Path | None = None
    pause_at: float | None = None
    """A share of the schedule, at which a sweep wants the run to pause."""
    score: str = "auto"
    """What the sweep compares its paused trials by."""
    group: str | None = None
    """The sweep's name, under which trackers list the run."""
    wait: bool = False
    """Wait for another process that holds the run, instead of refusing."""
    trust_code: bool = False
    arguments: Sequence[str] = ()
    """The command line, for a message that offers variants of it."""
    for_fresh_run: bool = False
    """This is a stage of a run that `--fresh` was typed for."""

    @property
    def starts_anew(self) -> bool:
        """Whether the user has chosen not to continue what an earlier revision left unfinished."""
        return self.fresh or self.for_fresh_run

    def for_stage(self) -> "Request":
        return Request(
            config_dir=self.config_dir,
            wait=True,
            arguments=self.arguments,
            for_fresh_run=self.starts_anew,
        )

    def is_met_by(self, run: Run) -> bool:
        """Whether the run has already been trained as far as is asked."""
        if self.fresh or not run.exists:
            return False
        summary = run.summary
        if summary.status == "finished":
            return run.adapter_dir.is_dir() or run.model_dir.is_dir()
        planned = summary.planned_steps or 0
        pause = pause_step(planned, self.pause_at)
        if pause == summary.steps and self.score not in ("auto", *summary.scores):
            return False
        return pause is not None and pause <= summary.steps < planned and summary.status != "failed"

    def steps_left_in(self, run: Run | None) -> range | None:
        """Those that it asks for. They are not known before a run has started."""
        if self.fresh or not (run and run.exists and (summary := run.summary).planned_steps):
            return None
        planned = summary.planned_steps
        return range(summary.steps, pause_step(planned, self.pause_at) or planned)


def pause_step(planned_steps: int, share: float | None) -> int | None:
    return None if share is None else max(1, round(planned_steps * share))
