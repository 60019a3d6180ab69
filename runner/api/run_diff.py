"""`diff`: how two runs differ in their settings, their data and their scores."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runner.api.calls import RunReference, api_function, folder_or_id
from runner.runs.folder import open_run
from runner.sweeps.difference import difference


@dataclass(frozen=True)
class ScoreDiff:
    """One score of two runs, and whether the gap between them is more than chance."""

    values: list[float | None]
    """The score of each of the two runs, or None for a run that lacks it."""
    intervals: list[tuple[float, float] | None]
    """The 95% interval of each run's score, or None where there is none."""
    p_value: float | None
    """The p-value of a paired test on the held-out rows, or None if the runs cannot be compared."""
    verdict: str
    """The text that says which model is better on these rows, or why neither can be called so."""


@dataclass(frozen=True)
class Diff:
    """The differences between two runs. Each dict maps a name to the two runs' values."""

    runs: list[str]
    """The ids of the two runs, in the order in which every pair of values lists them."""
    settings: dict[str, list[Any]]
    """The recipe keys whose values differ."""
    data: dict[str, list[Any]]
    """The data files, row counts and content hashes that differ between the two runs."""
    other: dict[str, list[Any]]
    """The differences in status, number of steps, git commit and library versions."""
    scores: dict[str, ScoreDiff]
    """Every score that either run has, whether or not it differs."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


@api_function
def diff(run: RunReference, other: RunReference, *, output_dir: str | Path = "outputs") -> Diff:
    """Compares the saved settings, data hashes and scores of two runs. No model is loaded."""
    first = open_run(folder_or_id(run), output_dir)
    second = open_run(folder_or_id(other), output_dir)
    fields = difference(first, second)
    scores = {name: ScoreDiff(**score) for name, score in fields["scores"].items()}
    return Diff(fields["runs"], fields["settings"], fields["data"], fields["other"], scores)
