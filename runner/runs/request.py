"""The options of one command for a run, which belong neither to the recipe nor to the run's id."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.runs.folder import Run


@dataclass(frozen=True)
class Request:
    """How a command wants a recipe to be run, such as anew from step 0, or only up to a pause."""

    fresh: bool = False
    """Whether to rename a stored run's folder and train again from step 0, as `--fresh` asks."""
    config_dir: Path | None = None
    """A further folder in which to look for recipes and config groups."""
    pause_at: float | None = None
    """The share of the training steps after which a sweep wants the run to pause."""
    score: str = "auto"
    """The name of the metric by which a sweep compares its paused trials."""
    group: str | None = None
    """The name of the sweep that the run belongs to, under which trackers list it."""
    wait: bool = False
    """Whether to wait for another process that holds the run's lock, instead of refusing."""
    trust_code: bool = False
    """Whether the user has allowed the code that the recipe names, with `--trust-code`."""
    arguments: Sequence[str] = ()
    """The command-line arguments, from which a message can build a command to suggest."""
    for_fresh_run: bool = False
    """Whether this run trains the base model for another run that was started with `--fresh`."""
    git_commit: str | None = None
    """The commit of the recipe's repository when the command was given, if there is one."""
    git_dirty: bool | None = None
    """Whether that repository had uncommitted changes then."""

    @property
    def starts_anew(self) -> bool:
        """Whether the user has chosen not to continue what an older runner left unfinished."""
        return self.fresh or self.for_fresh_run

    def for_stage(self) -> "Request":
        """Returns the request for a recipe that is trained first, as this run's base model."""
        return Request(
            config_dir=self.config_dir,
            wait=True,
            arguments=self.arguments,
            for_fresh_run=self.starts_anew,
            git_commit=self.git_commit,
            git_dirty=self.git_dirty,
        )

    def is_met_by(self, run: Run) -> bool:
        """Returns whether the run is finished, or has reached the pause that a sweep wants."""
        if self.fresh or not run.exists:
            return False
        summary = run.summary
        if summary.status == "finished":
            return run.adapter_dir.is_dir() or run.model_dir.is_dir()
        planned = summary.planned_steps or 0
        pause = pause_step(planned, self.pause_at)
        if pause is None or summary.steps >= planned:
            return False
        if summary.steps == pause:
            # A run that was stopped at this step has yet to pause, and may not be scored there.
            return summary.status == "paused" and self.score in ("auto", *summary.scores)
        return summary.steps > pause and summary.status != "failed"

    def steps_left_in(self, run: Run | None) -> range | None:
        """Returns the steps that the run still has to train for this request.

        They are not known, and None is returned, if the run has not started or is to start again.
        """
        if self.fresh or not (run and run.exists):
            return None
        summary = run.summary
        planned = summary.planned_steps
        if not planned:
            return None
        return range(summary.steps, pause_step(planned, self.pause_at) or planned)


def pause_step(planned_steps: int, share: float | None) -> int | None:
    """Returns the step, at least 1, at the fraction `share` of all steps, or None without one."""
    return None if share is None else max(1, round(planned_steps * share))
