"""The stored results of runs as a ranking needs them, and the settings that tell runs apart."""

import json
import math
import statistics
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeGuard

from runner.config.keys import flatten
from runner.config.migrations import REVISION, revision_of
from runner.config.private import hide
from runner.config.schema import TRAINING_REVISION, Recipe
from runner.config.scores import PREFERENCE_ACCURACY, ScoreName
from runner.config.yaml_files import recipe_settings
from runner.runs import checkpoints
from runner.runs.folder import Run, read_json
from runner.runs.identity import BOOKKEEPING, steering_intervals
from runner.runs.summary import Lineage, RowScores, Status, Summary
from runner.scoring.comparison import Measurement, experiment_of
from runner.scoring.metrics import LOSS, Metric
from runner.scoring.scored_length import ScoredLength

MAX_ROWS = "data.max_rows"


def is_number(value: Any) -> TypeGuard[float]:
    """Returns whether the value is a finite int or float. A bool does not count."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def canonical(value: Any) -> str:
    """Returns a recipe value as JSON, so that lists and dicts can be compared and put in sets."""
    return json.dumps(float(value) if is_number(value) else value, sort_keys=True, default=str)


@dataclass
class Trial:
    """The results and settings of one run, or of a sweep's trial that failed before it began."""

    summary: Summary
    settings: dict[str, Any]
    """The recipe's settings, by dotted key such as `train.learning_rate`."""
    metrics: list[dict[str, Any]]
    """The rows of the run's `metrics.jsonl`."""
    private: Sequence[str] = ()
    """The recipe's secret strings, which no report may show.

    They are already masked in this trial's `settings`, `metrics` and `point`.
    """
    point: dict[str, Any] = field(default_factory=dict)
    """The trial's value on each axis of its sweep, such as `dora` for `adapter`."""
    confirms: bool = False
    """Whether the trial is one of the further seeds that `sweep.confirm` gave to a finalist."""
    is_overlap_known: bool = True
    """Whether `summary.overlap` has been counted, which an earlier release did not do."""

    def value(self, key: str) -> Any:
        """Returns the trial's value on an axis of its sweep, or else that of a recipe key."""
        return self.point[key] if key in self.point else self.settings.get(key)

    @property
    def train_rows(self) -> int | None:
        """Returns the number of training rows, which `data.max_rows` may be far above."""
        summary = self.summary
        return summary.train_rows or self.settings.get(MAX_ROWS) or summary.train_examples

    @property
    def has_idle_max_rows(self) -> bool:
        """Returns whether `data.max_rows` asks for more rows than the data has."""
        return (self.settings.get(MAX_ROWS) or 0) > (self.train_rows or 0)

    def score(self, metric: Metric) -> float | None:
        """Returns the score to rank this trial by, or None if it has no finite one.

        Only finished and paused trials have one, as any other's is from an arbitrary step.
        """
        value = self.summary.scores.get(metric.name)
        return value if self.summary.status in ("finished", "paused") and is_number(value) else None

    @cached_property
    def row_scores(self) -> RowScores:
        """Returns the stored scores of each held-out row. They are empty if none are stored."""
        if not self.summary.path:
            return RowScores()
        run = Run(Path(self.summary.path))
        if self.summary.status == "paused" and run.exists:
            return _row_scores_at_pause(run)
        return run.row_scores

    @cached_property
    def experiment(self) -> str:
        """Returns a text that is equal for runs that were trained alike, apart from their seed."""
        identity = Run(Path(self.summary.path)).identity if self.summary.path else None
        return experiment_of(identity) or apart_from_seed(self)

    @property
    def is_of_earlier_release(self) -> bool:
        identity = Run(Path(self.summary.path)).identity if self.summary.path else None
        return identity is not None and revision_of(identity) < TRAINING_REVISION

    @property
    def objective(self) -> dict[str, Any]:
        """Returns the settings under `objective`, without that prefix."""
        return {
            key.removeprefix("objective."): value
            for key, value in self.settings.items()
            if key.startswith("objective.")
        }

    @property
    def deciding_settings(self) -> dict[str, Any]:
        """Returns the settings without those that change no result, such as the tracker."""
        # Migrations spell out an earlier revision's defaults, so the other keys show what differs.
        inert = {*BOOKKEEPING, "hardware.threads", REVISION} - {*steering_intervals(self.settings)}
        prefixes = tuple(f"{key}." for key in inert)
        return {
            key: value
            for key, value in self.settings.items()
            if not f"{key}.".startswith(prefixes) and value != {}
        }

    def measurement(self, metric: Metric) -> Measurement:
        """Returns the trial's score in a metric, with the data, tokenizer and objective behind it.

        These facts decide whether the score can be compared with another run's.
        """
        summary = self.summary
        lineage = summary.lineage or Lineage()
        score = summary.scores.get(metric.name)
        rows = self.row_scores.rows.get(metric.name)
        definitions = self.row_scores.definitions
        set_name = metric.held_out_set
        # The summary describes only the run's own data, so a further set may have conversations.
        may_have_conversations = set_name or (summary.data and summary.data.template)
        has_pairs = str(ScoreName(set_name, PREFERENCE_ACCURACY)) in summary.scores
        length = ScoredLength.of(
            self.settings.get("data.max_length"),
            bool(self.settings.get("data.blocks")),
            summary.data,
            self.row_scores.rows.get(str(ScoreName(set_name, LOSS.name)), []),
            has_pairs,
            is_counted=not set_name,
        )
        return Measurement(
            scores=[] if score is None else [score],
            rows=[rows] if rows else [],
            groups=self.row_scores.groups_of(metric.name),
            set_digest=self.row_scores.sets.get(set_name),
            held_out_hash=None if set_name else lineage.held_out_hash,
            has_pairs=has_pairs,
            objective=self.objective,
            definition=definitions.get(metric.name, "") if self.row_scores.sets else None,
            tokenizer_hash=lineage.tokenizer_hash,
            loss_on=self.settings.get("data.loss_on") if may_have_conversations else None,
            length=length,
            experiment=self.experiment,
            seed=self.settings.get("seed"),
        )


def _row_scores_at_pause(run: Run) -> RowScores:
    """Reads a paused run's per-row scores from its checkpoint, as `row_scores.json` comes later."""
    state = read_json(checkpoints.last_checkpoint(run) / checkpoints.STATE) or {}
    with suppress(ValueError):
        return RowScores.model_validate(state.get("row_scores"))
    return RowScores()


@dataclass
class Group:
    """Trials that differ only in their seed and were trained equally far, best first."""

    trials: list[Trial]
    scores: list[float]
    """Each seed's score in the metric that trials are ranked by. It is empty if they have none."""
    place: int | None = None
    """These trials' place in the ranking, from 1, or None if they have no comparable score."""

    @property
    def best(self) -> Trial:
        return self.trials[0]

    @property
    def status(self) -> Status:
        return self.best.summary.status

    @property
    def is_finalist(self) -> bool:
        """Returns whether `sweep.confirm` has trained these settings with further seeds."""
        return any(trial.confirms for trial in self.trials)

    @property
    def mean(self) -> float:
        """Returns the mean score over the seeds, or infinity if there is no score."""
        return statistics.fmean(self.scores) if self.scores else math.inf

    @property
    def spread(self) -> float | None:
        """Returns the standard deviation of the score over the seeds, or None for one seed."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def measurement(self, metric: Metric) -> Measurement:
        """Returns all seeds' scores in the metric, as one side of a significance test."""
        rows = [trial.row_scores.rows.get(metric.name, []) for trial in self.trials]
        best = self.best.measurement(metric)
        return replace(best, scores=self.scores, rows=rows if all(rows) else [])


def settings_of(recipe: Recipe) -> dict[str, Any]:
    """Returns the recipe's settings by dotted key, with the secrets under `private` masked."""
    return hide(recipe.private, flatten(recipe_settings(recipe.replace(private=[]))))


def trial_of(run: Run) -> Trial:
    recipe = run.stored_recipe
    return Trial(
        run.summary, settings_of(recipe), hide(recipe.private, run.metrics), recipe.private
    )


def apart_from_seed(trial: Trial) -> str:
    """Returns a text that is equal for trials with the same settings and inputs but any seed.

    The inputs count by their hashes too, because one path may have held other bytes for each run.
    """
    lineage = trial.summary.lineage
    inputs = lineage and [sorted(lineage.data_hashes.values()), lineage.base_revision]
    scored_on = lineage and [lineage.held_out_hash, lineage.tokenizer_hash]
    return canonical([trial.deciding_settings | {"seed": None}, inputs, scored_on])


def differing_keys(trials: Sequence[Trial]) -> list[str]:
    """Returns the recipe keys that affect results and do not have the same value in all trials."""
    # A trial that failed before it had a folder may know only some of its settings.
    known = [(trial.deciding_settings, trial.summary.id is not None) for trial in trials]

    def values_of(key: str) -> set[str]:
        return {
            canonical(settings.get(key))
            for settings, is_complete in known
            if is_complete or key in settings
        }

    keys = dict.fromkeys(key for settings, _ in known for key in settings)
    return [key for key in keys if len(values_of(key)) > 1]


def kinds_first(keys: Iterable[str]) -> list[str]:
    """Moves keys such as `adapter.kind` to the front, as they explain many other differences."""
    return sorted(keys, key=lambda key: not key.endswith(".kind"))


def distinguishing_keys(trials: Sequence[Trial], candidates: Iterable[str]) -> list[str]:
    """Returns each candidate key that tells more trials apart than the keys before it do."""

    def distinct_trials(keys: list[str]) -> int:
        return len({canonical([trial.value(key) for key in keys]) for trial in trials})

    chosen: list[str] = []
    for key in candidates:
        if distinct_trials([*chosen, key]) > distinct_trials(chosen):
            chosen.append(key)
    return chosen
