"""Runs as a comparison sees them, and the settings that tell them apart."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from runner.config.keys import flatten
from runner.config.migrations import REVISION
from runner.config.private import hide
from runner.config.schema import Recipe
from runner.config.yaml_files import recipe_settings
from runner.runs.folder import Run
from runner.runs.identity import BOOKKEEPING, steering_intervals
from runner.runs.summary import RowScores, Status, Summary
from runner.scoring.metrics import Metric


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def canonical(value: Any) -> str:
    """A setting as text, so that lists and mappings can be compared and put in sets."""
    return json.dumps(float(value) if is_number(value) else value, sort_keys=True, default=str)


@dataclass
class Trial:
    summary: Summary
    settings: dict[str, Any]
    """By dotted key."""
    metrics: list[dict[str, Any]]
    private: Sequence[str] = ()
    """Texts that no report may show. They are already hidden in the settings and metrics."""

    def score(self, metric: Metric) -> float | None:
        """None for a failed or interrupted trial, whose last score is from an arbitrary step."""
        value = self.summary.scores.get(metric.name)
        return value if self.summary.status in ("finished", "paused") and is_number(value) else None

    @cached_property
    def row_scores(self) -> RowScores:
        return Run(Path(self.summary.path)).row_scores if self.summary.path else RowScores()

    @property
    def deciding_settings(self) -> dict[str, Any]:
        """The settings, without those that change no result."""
        # Migrations spell out an earlier revision's defaults, so the other keys show what differs.
        inert = {*BOOKKEEPING, "hardware.threads", REVISION} - {*steering_intervals(self.settings)}
        prefixes = tuple(f"{key}." for key in inert)
        return {
            key: value
            for key, value in self.settings.items()
            if not f"{key}.".startswith(prefixes) and value != {}
        }


@dataclass
class Group:
    """Trials that differ only in their seed and got equally far, best first."""

    trials: list[Trial]
    scores: list[float]
    place: int | None = None
    """None when the group has no score, or none that can be compared."""

    @property
    def best(self) -> Trial:
        return self.trials[0]

    @property
    def status(self) -> Status:
        return self.best.summary.status

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores) if self.scores else math.inf

    @property
    def spread(self) -> float | None:
        """The standard deviation over seeds."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None


def settings_of(recipe: Recipe) -> dict[str, Any]:
    return hide(recipe.private, flatten(recipe_settings(recipe.replace(private=[]))))


def trial_of(run: Run) -> Trial:
    recipe = run.stored_recipe
    return Trial(
        run.summary, settings_of(recipe), hide(recipe.private, run.metrics), recipe.private
    )


def apart_from_seed(trial: Trial) -> str:
    """Equal for repeats of one experiment. A path may have held other bytes for each run."""
    lineage = trial.summary.lineage
    inputs = lineage and [sorted(lineage.data_hashes.values()), lineage.base_revision]
    scored_on = lineage and [lineage.held_out_hash, lineage.tokenizer_hash]
    return canonical([trial.deciding_settings | {"seed": None}, inputs, scored_on])


def differing_keys(trials: Sequence[Trial]) -> list[str]:
    # A trial that failed before it had a folder may know only some of its settings.
    known = [(trial.deciding_settings, trial.summary.id is not None) for trial in trials]
    return [
        key
        for key in dict.fromkeys(key for settings, _ in known for key in settings)
        if len({canonical(each.get(key)) for each, whole in known if whole or key in each}) > 1
    ]


def telling_keys(trials: Sequence[Trial], candidates: Iterable[str]) -> list[str]:
    """The candidates that tell more trials apart than those before them do."""

    def kinds(keys: list[str]) -> int:
        return len({canonical([trial.settings.get(key) for key in keys]) for trial in trials})

    chosen: list[str] = []
    for key in candidates:
        if kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen
