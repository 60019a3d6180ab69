"""`runs`: the runs in an output folder, and the disk space that they take."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.api.calls import api_function
from runner.api.option_limits import UsageError
from runner.config.private import hide
from runner.errors import UserError
from runner.runs.cleanup import disk_bytes
from runner.runs.folder import Run, open_run, run_folders
from runner.runs.summary import Summary
from runner.scoring.metrics import LOSS, LOSS_METRICS, metric_named
from runner.sweeps.listed_settings import differing_settings
from runner.system.console import log

SORT_FIELDS = (
    "id",
    "name",
    "status",
    "steps",
    *LOSS_METRICS,
    "elapsed_seconds",
    "train_loss",
    "trainable_parameters",
    "tokens_per_second",
    "peak_memory_mb",
    "disk_bytes",
)
"""The fields by which runs can be sorted, lowest first, in addition to their scores."""


@dataclass(frozen=True, repr=False)
class ListedRun:
    """One entry of the list that `runs` returns."""

    run: Run
    summary: Summary
    """The run's summary at the time of listing."""
    disk_bytes: int
    """The size of the run's folder."""
    settings: dict[str, Any]
    """The run's values of the settings in which the listed runs differ, by dotted key."""

    def as_json(self) -> dict[str, Any]:
        return self.summary.as_json() | {"disk_bytes": self.disk_bytes, "settings": self.settings}

    def __repr__(self) -> str:
        return f"ListedRun({self.summary.id}, {self.summary.name!r}, {self.summary.status})"


def _readable_summaries(output_dir: Path) -> list[Summary]:
    """Returns the runs' summaries, oldest folder first, and warns of any that cannot be read."""
    summaries = []
    for run in sorted(run_folders(output_dir), key=lambda run: run.path.stat().st_mtime):
        try:
            if not run.exists:
                open_run(run.path)  # This raises the error that explains the missing summary.
            summaries.append(run.summary)
        except UserError as error:
            log.warning(str(error))
    return summaries


def _sorted_by(field: str, entries: list[ListedRun]) -> list[ListedRun]:
    """Sorts by a score, best first, or by another field, lowest first. Runs without it go last."""
    run_with_score = {name: entry.run for entry in entries for name in entry.summary.scores}
    known = dict.fromkeys([*SORT_FIELDS, *run_with_score])
    if field not in known:
        raise UsageError(f"--sort takes one of {', '.join(known)}.")
    metric = LOSS  # Like a loss, a field that is not a score is sorted lowest first.
    if field in run_with_score:
        metric = metric_named(field, run_with_score[field].recipe.scorers)

    def sort_key(entry: ListedRun) -> tuple[bool, Any]:
        value = entry.as_json().get(field)
        return (True, 0) if value is None else (False, metric.cost(value))

    return sorted(entries, key=sort_key)


def _is_named(summary: Summary, name: str) -> bool:
    """Returns whether a run has this name, of which its summary hides any private values."""
    if summary.name == name:
        return True
    # Few names hold a tag such as `[private 1a2]`, and only those are worth reading the recipe for.
    return "[" in summary.name and summary.name == hide(Run(Path(str(summary.path))).private, name)


@api_function
def runs(
    name: str | None = None, *, sort: str | None = None, output_dir: str | Path = "outputs"
) -> list[ListedRun]:
    """Lists the runs in `output_dir`, or only those whose recipe is called `name`.

    They are ordered by their last change, oldest first. `sort` names a score to put the best run
    first, or a field such as `steps` to put the lowest first.
    """
    summaries = _readable_summaries(Path(output_dir).expanduser())
    summaries = [summary for summary in summaries if name is None or _is_named(summary, name)]
    listed = [Run(Path(str(summary.path))) for summary in summaries]
    entries = [
        ListedRun(run, summary, disk_bytes(run.path), settings)
        for run, summary, settings in zip(
            listed, summaries, differing_settings(listed), strict=True
        )
    ]
    return _sorted_by(sort, entries) if sort else entries


@api_function
def disk_usage(output_dir: str | Path = "outputs") -> int:
    """Returns the size in bytes of everything in an output folder, including its cache."""
    return disk_bytes(Path(output_dir).expanduser().resolve())
