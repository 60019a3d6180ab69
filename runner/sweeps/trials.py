"""Checks all trials of a sweep before any starts, then trains them to a share of their steps."""

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from runner import final_scores
from runner.config.compose import Composed
from runner.config.groups import Lora
from runner.config.overrides import parse_override
from runner.config.private import hide, public_name
from runner.config.saved import slug
from runner.config.schema import Recipe
from runner.config.yaml_files import unescape
from runner.data.scan import scan_data
from runner.errors import Diverged, RunnerError, UserError, first_line
from runner.resolve import PendingStage, RunInSubprocess, in_new_process, resolve
from runner.runs import locks, recovery, storage, trust
from runner.runs.cache import digest_value
from runner.runs.folder import Run
from runner.runs.identity import SCORING, ResolvedRecipe
from runner.runs.request import Request
from runner.runs.summary import Summary
from runner.scoring.metrics import metric_named
from runner.scoring.sets import check_sets
from runner.sweeps.data_caveats import trial_with_overlap
from runner.sweeps.launchers import HydraLauncher, Job
from runner.sweeps.space import Point, Space
from runner.sweeps.trial_results import Trial, is_number, settings_of
from runner.sweeps.workers import Workers, default_workers, needs_own_process
from runner.system.console import log
from runner.upgrade import check_earlier_sweep

# Trials that agree in these keys pass or fail the checks before training alike.
_CHECKED_KEYS = (
    "model",
    "data",
    "objective",
    "vocab",
    "adapter.kind",
    "adapter.targets",
    "adapter.experts",
    "adapter.modules_to_save",
    "adapter.dora",
    "adapter.factor",
    "optimizer.kind",
    "train.keep_best",
    "train.init_from",
    "train.args",
    "train.callbacks",
    "trainer",
)


def axis_name(override: str) -> str:
    """Returns the key or the config group that an override sets, without Hydra's `+` or `~`."""
    return override.partition("=")[0].lstrip("+~")


@cache
def _parsed_value(text: str) -> Any:
    return parse_override(f"key={text}").value()


def _axis_value(text: str, private: list[str]) -> Any:
    """Returns a swept value as a number if it is one, and else as its text without secrets."""
    value = _parsed_value(text)
    if is_number(value) and hide(private, text) == text:
        return value
    return hide(private, unescape(value) if isinstance(value, str) else text)


@dataclass(eq=False)
class Entry:
    """The sweep's record of one trial: its swept values, its recipe, and how it has fared."""

    point: Point
    resolved: ResolvedRecipe
    run: Run | None
    """The trial's run. Under a Hydra launcher it is None until the job has returned.

    That is because the run id depends on the hardware that the job gets.
    """
    error: str | None = None
    """The first line of the error that the trial failed with, if it did."""
    diverged: bool = False
    launched: bool = False
    """Whether this command has already asked for the trial to be trained."""
    confirms: bool = False
    """Whether the trial is one of the further seeds that `sweep.confirm` gave to a finalist."""

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    @property
    def label(self) -> str:
        return " ".join(self.point) or self.recipe.name

    @property
    def values(self) -> dict[str, str]:
        """Returns the trial's value of each swept key, as text."""
        parts = (override.partition("=") for override in self.point)
        return {axis_name(key): value for key, _, value in parts}

    def point_without(self, *keys: str) -> Point:
        """Returns the trial's `key=value` overrides, except for those of the given keys."""
        return tuple(override for override in self.point if axis_name(override) not in keys)

    def satisfies(self, request: Request) -> bool:
        """Returns whether the trial's saved run is intact, and as far along as `request` asks.

        It must be both trained and scored that far.
        """
        if not (
            self.run and request.is_met_by(self.run) and recovery.records_are_intact(self.resolved)
        ):
            return False
        return not final_scores.is_due(self.run, self.recipe)

    def as_trial(self) -> Trial:
        """Returns the trial's stored results. A trial that has no run yet counts as failed."""
        if self.run and self.run.exists:
            trial = trial_with_overlap(self.run)
        else:
            summary = Summary(name=public_name(self.recipe), status="failed")
            trial = Trial(summary, settings_of(self.recipe), [], self.recipe.private)
        if self.error:
            trial.summary.status = "failed"
            trial.summary.error = self.error
        private = self.recipe.private
        trial.point = {key: _axis_value(text, private) for key, text in self.values.items()}
        trial.confirms = self.confirms
        return trial


@dataclass
class Trials:
    """All trials of one sweep, and the launcher that trains them."""

    space: Space
    request: Request
    launcher: Workers | HydraLauncher
    entries: dict[Point, Entry] = field(default_factory=dict)
    """The sweep's trials by their swept values. Values that give the same run id share a trial."""
    _stages: dict[str, Run] = field(default_factory=dict)
    """The runs that this command trained as the trials' base models, by their recipe as JSON."""
    _first_trials: list[ResolvedRecipe] = field(default_factory=list)
    """The trials of the first call of `prepare`, whose ids name the sweep's folder."""

    @property
    def folder(self) -> Path:
        """Returns the sweep's folder, which exists once any trial has started."""
        return _folder_for(self._first_trials)

    @property
    def distinct(self) -> list[Entry]:
        """Returns each trial once, even if several combinations of swept values give its run id."""
        return list(dict.fromkeys(self.entries.values()))

    @property
    def axes(self) -> list[str]:
        """Returns the names of the keys and config groups that vary between the trials."""
        seeds = ["seed"] if self.space.first.recipe.sweep.confirm else []
        return list(dict.fromkeys([*map(axis_name, self.space.keys), *seeds]))

    @property
    def _is_local(self) -> bool:
        return isinstance(self.launcher, Workers)

    @property
    def _in_subprocess(self) -> RunInSubprocess:
        return self.launcher.ask if isinstance(self.launcher, Workers) else in_new_process

    def _resolve(self, recipe: Recipe) -> ResolvedRecipe | PendingStage:
        """Resolves a recipe, and checks its data as far as that needs no model."""
        resolved = resolve(recipe, self.request.config_dir, self._is_local, self._in_subprocess)
        scan_data(resolved.recipe)
        check_sets(resolved.recipe, import_functions=False)
        return resolved

    def _new_entry(self, point: Point, resolved: ResolvedRecipe | PendingStage) -> Entry:
        """Returns the trial for these swept values, after training its base model if need be.

        The base model needs training if it is the output of another recipe. Each such recipe is
        trained once, with the whole machine to itself.
        """
        while isinstance(resolved, PendingStage):
            key = resolved.stage.model_dump_json()
            if key not in self._stages:
                self._stages[key] = self.run_one(Job(resolved.stage, self.request.for_stage()))
            resolved = self._resolve(resolved.based_on(self._stages[key].path))
        if self.request.fresh:
            resolved = resolved.under_current_revision()
        return Entry(point, resolved, resolved.run if self._is_local else None)

    def run_one(self, job: Job) -> Run:
        """Runs a single job through the launcher, and returns its run or raises its error."""
        outcomes: list[Run | RunnerError] = []
        self.launcher.launch([job], lambda _, outcome: outcomes.append(outcome))
        if isinstance(outcomes[0], RunnerError):
            raise outcomes[0]
        return outcomes[0]

    def prepare(self, points: list[Point]) -> list[Entry]:
        """Composes and checks one trial for each combination of swept values, and returns them.

        The mistakes of all trials are reported together, before any recipe that produces a trial's
        base model is trained.
        """
        recipes: list[Recipe] = []

        def resolve_trial(composed: Composed) -> ResolvedRecipe | PendingStage:
            trust.require_for_recipe(composed, self.request.trust_code)
            recipes.append(composed.recipe)
            return self._resolve(composed.recipe)

        new_points = [point for point in points if point not in self.entries]
        resolved = self.space.for_each_trial(new_points, resolve_trial)
        if not self._has_begun(list(resolved.values())):
            check_earlier_sweep(recipes, self.request, self._is_local, self._in_subprocess)
        entries = [
            self.entries.get(point) or self._new_entry(point, resolved[point]) for point in points
        ]
        if not self._first_trials:
            self._first_trials = [entry.resolved for entry in entries]
        return entries

    def _has_begun(self, trials: list[ResolvedRecipe | PendingStage]) -> bool:
        """Returns whether this or an earlier command has already created the sweep's folder."""
        if self._first_trials:
            return self.folder.is_dir()
        resolved = [trial for trial in trials if isinstance(trial, ResolvedRecipe)]
        return len(resolved) == len(trials) and _folder_for(resolved).is_dir()

    def check_models(self, entries: list[Entry]) -> None:
        """Checks the trials' adapter targets, templates and lengths, and sets the worker count.

        The checks run in a child process, which also fills the token cache. Of trials that would
        be checked alike, only the one that needs the most memory is checked.
        """
        largest: dict[str, ResolvedRecipe] = {}
        for entry in sorted(entries, key=lambda entry: _memory_factors(entry.recipe)):
            if entry.recipe.sweep.kind == "auto" or not entry.satisfies(self.request):
                largest[_check_key(entry.resolved)] = entry.resolved
        recipes = [entry.recipe for entry in entries]
        peak_bytes = 0
        if largest:
            job = partial(_check_trials, list(largest.values()), self._is_local)
            peak_bytes = self._in_subprocess(job, max(recipes, key=needs_own_process))
        if isinstance(self.launcher, Workers):
            self.launcher.limit = recipes[0].sweep.workers or default_workers(recipes, peak_bytes)

    def register(self, entries: list[Entry]) -> list[Entry]:
        """Adds the trials to the sweep and returns them. Trials with the same run id become one."""
        by_id = {entry.resolved.id: entry for entry in self.entries.values()}
        for entry in entries:
            registered = by_id.setdefault(entry.resolved.id, entry)
            self.entries[entry.point] = registered
            for key in SCORING:
                if attrgetter(key)(registered.recipe) != attrgetter(key)(entry.recipe):
                    raise UserError(
                        f"{key} changes no weights, so it cannot be swept. `eval` takes it."
                    )
        return [self.entries[entry.point] for entry in entries]

    def advance(self, entries: list[Entry], pause_at: float | None) -> None:
        """Trains each trial to a share of its own steps, or to its end if `pause_at` is None."""
        with storage.explaining(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        due: list[Entry] = []
        jobs: list[Job] = []
        for entry in dict.fromkeys(entries):
            fresh = self.request.fresh and not entry.launched
            request = replace(self.request, fresh=fresh, pause_at=pause_at, wait=True)
            entry.launched = True
            if not entry.error and not entry.satisfies(request):
                steps = request.steps_left_in(entry.run)
                due.append(entry)
                jobs.append(
                    Job(entry.recipe.replace(merge=False), request, quiet=True, steps=steps)
                )
        if jobs:
            self.launcher.launch(jobs, lambda number, outcome: _record(due[number], outcome))


def _folder_for(trials: list[ResolvedRecipe]) -> Path:
    """Returns the folder of a sweep, named by a digest of these trials' ids and its settings."""
    recipe = trials[0].recipe
    ids = sorted(trial.id for trial in trials)
    digest = digest_value([ids, recipe.sweep.model_dump(exclude={"workers", "over", "confirm"})])
    name = f"{slug(public_name(recipe))}-{recipe.sweep.kind}-s{digest[:12]}"
    return storage.inside(Path(recipe.output_dir), "sweeps", name)


def _check_key(trial: ResolvedRecipe) -> str:
    """Returns a text that is equal for trials in which `check_models` finds the same faults."""
    return str([trial.only(*_CHECKED_KEYS), trial.recipe.metrics, trial.recipe.hardware])


def _memory_factors(recipe: Recipe) -> tuple[float, ...]:
    """Returns the settings that a trial's memory grows with, as a sort key."""
    if isinstance(recipe.adapter, Lora):
        return recipe.train.batch_size, recipe.adapter.rank, recipe.adapter.dropout
    return (recipe.train.batch_size,)


def _check_trials(trials: list[ResolvedRecipe], on_this_machine: bool) -> int:
    from runner.inspection import check_trials  # Only the child process imports torch.

    return check_trials(trials, on_this_machine)


def _record(entry: Entry, outcome: Run | RunnerError) -> None:
    """Stores the run or the error that a training job ended with in its trial, and logs it."""
    if isinstance(outcome, Run):
        _record_run(entry, outcome)
    else:
        _record_failure(entry, outcome)


def _record_run(entry: Entry, run: Run) -> None:
    entry.run = run
    summary = run.summary
    run.claim()
    message = f"{entry.label}: {summary.status} at step {summary.steps}"
    for name, score in summary.scores.items():
        if name in (entry.recipe.objective.scores[0], entry.recipe.sweep.metric):
            message += f", {metric_named(name).title} {score:.4f}"
    # On a terminal, the live table already shows this.
    log.log(logging.DEBUG if sys.stderr.isatty() else logging.INFO, message)


def _record_failure(entry: Entry, error: RunnerError) -> None:
    entry.error = first_line(error)
    entry.diverged = isinstance(error, Diverged)
    log.warning(f"{entry.label} failed: {entry.error}")
    # A process that was killed could not write its failure to its own summary.
    if entry.run and entry.run.exists and entry.run.summary.status == "interrupted":
        with (
            suppress(RunnerError),
            locks.hold(Path(entry.recipe.output_dir), entry.run.id, "", False),
        ):
            entry.run.save_summary(entry.as_trial().summary)
