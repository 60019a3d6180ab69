"""A sweep's trials: checked before any starts, then advanced together."""

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path

from runner import final_scores
from runner.config.groups import Lora
from runner.config.private import public_name
from runner.config.saved import slug
from runner.config.schema import Recipe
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
from runner.sweeps.launchers import HydraLauncher, Job
from runner.sweeps.space import Point, Space
from runner.sweeps.trial_results import Trial, settings_of, trial_of
from runner.sweeps.workers import Workers, default_workers, needs_own_process
from runner.system.console import log
from runner.upgrade import check_earlier_sweep

_SHAPES_THE_MODEL = (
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


@dataclass(eq=False)
class Entry:
    point: Point
    resolved: ResolvedRecipe
    run: Run | None
    """Known early on this machine. Elsewhere the id depends on the hardware that the job gets."""
    error: str | None = None
    diverged: bool = False
    launched: bool = False

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    @property
    def label(self) -> str:
        return " ".join(self.point) or self.recipe.name

    @property
    def values(self) -> dict[str, str]:
        return {key: value for key, _, value in (line.partition("=") for line in self.point)}

    def setting(self, *apart_from: str) -> Point:
        return tuple(line for line in self.point if line.partition("=")[0] not in apart_from)

    def has_met(self, request: Request) -> bool:
        run = self.run
        met = run and request.is_met_by(run) and recovery.are_whole(self.resolved)
        return bool(run and met and not final_scores.is_due(run, self.recipe))

    def as_trial(self) -> Trial:
        if self.run and self.run.exists:
            trial = trial_of(self.run)
        else:
            summary = Summary(name=public_name(self.recipe), status="failed")
            trial = Trial(summary, settings_of(self.recipe), [], self.recipe.private)
        if self.error:
            trial.summary.status, trial.summary.error = "failed", self.error
        return trial


@dataclass
class Trials:
    space: Space
    request: Request
    launcher: Workers | HydraLauncher
    entries: dict[Point, Entry] = field(default_factory=dict)
    _stages: dict[str, Run] = field(default_factory=dict)
    _first_trials: list[ResolvedRecipe] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        """It is named for the trials that were prepared first, and exists once any has started."""
        return _folder_for(self._first_trials)

    @property
    def _is_local(self) -> bool:
        return isinstance(self.launcher, Workers)

    @property
    def _apart(self) -> RunInSubprocess:
        return self.launcher.ask if isinstance(self.launcher, Workers) else in_new_process

    def _resolve(self, recipe: Recipe) -> ResolvedRecipe | PendingStage:
        resolved = resolve(recipe, self.request.config_dir, self._is_local, self._apart)
        scan_data(resolved.recipe)
        check_sets(resolved.recipe, import_functions=False)
        return resolved

    def _entry(self, point: Point, resolved: ResolvedRecipe | PendingStage) -> Entry:
        """A stage is trained once, before any trial, with the whole machine to itself."""
        while isinstance(resolved, PendingStage):
            if (key := resolved.stage.model_dump_json()) not in self._stages:
                self._stages[key] = self.run_one(Job(resolved.stage, self.request.for_stage()))
            resolved = self._resolve(resolved.based_on(self._stages[key].path))
        if self.request.fresh:
            resolved = resolved.under_todays_revision()
        return Entry(point, resolved, resolved.run if self._is_local else None)

    def run_one(self, job: Job) -> Run:
        outcomes: list[Run | RunnerError] = []
        self.launcher.launch([job], lambda _, outcome: outcomes.append(outcome))
        if isinstance(outcomes[0], RunnerError):
            raise outcomes[0]
        return outcomes[0]

    def prepare(self, points: list[Point]) -> list[Entry]:
        """Reports the mistakes of all points together, before any stage is trained."""
        recipes, found, problems = [], {}, dict[str, str]()
        for point in (point for point in points if point not in self.entries):
            try:
                composed = self.space.compose([*self.space.fixed, *point])
                trust.require_for_recipe(composed, self.request.trust_code)
                found[point] = self._resolve(composed.recipe)
                recipes.append(composed.recipe)
            except UserError as error:
                problems.setdefault(str(error), " ".join(point))
        if problems:
            raise UserError("\n".join(f"{where}: {problem}" for problem, where in problems.items()))
        if not self._has_begun(list(found.values())):
            check_earlier_sweep(recipes, self.request, self._is_local, self._apart)
        entries = [self.entries.get(point) or self._entry(point, found[point]) for point in points]
        self._first_trials = self._first_trials or [entry.resolved for entry in entries]
        return entries

    def _has_begun(self, trials: list[ResolvedRecipe | PendingStage]) -> bool:
        if self._first_trials:
            return self.folder.is_dir()
        resolved = [each for each in trials if isinstance(each, ResolvedRecipe)]
        return len(resolved) == len(trials) and _folder_for(resolved).is_dir()

    def check_models(self, entries: list[Entry]) -> None:
        """Checks targets, templates and lengths in a child, which also fills the token cache."""
        distinct = {  # Of each shape, the largest stays.
            _shape_of(entry.resolved): entry.resolved
            for entry in sorted(entries, key=lambda each: _size_of(each.recipe))
            if entry.recipe.sweep.kind == "auto" or not entry.has_met(self.request)
        }
        largest, recipes = 0, [entry.recipe for entry in entries]
        if distinct:
            job = partial(_check_trials, list(distinct.values()), self._is_local)
            largest = self._apart(job, max(recipes, key=needs_own_process))
        if isinstance(self.launcher, Workers):
            self.launcher.limit = recipes[0].sweep.workers or default_workers(recipes, largest)

    def enter(self, entries: list[Entry]) -> list[Entry]:
        """Points that come to the same run are one trial."""
        by_id = {entry.resolved.id: entry for entry in self.entries.values()}
        for entry in entries:
            self.entries[entry.point] = same = by_id.setdefault(entry.resolved.id, entry)
            for key in SCORING:
                if attrgetter(key)(same.recipe) != attrgetter(key)(entry.recipe):
                    raise UserError(
                        f"{key} changes no weights, so it cannot be swept. `eval` takes it."
                    )
        return [self.entries[entry.point] for entry in entries]

    @property
    def distinct(self) -> list[Entry]:
        return list(dict.fromkeys(self.entries.values()))

    def advance(self, entries: list[Entry], pause_at: float | None) -> None:
        """Trains each trial to a share of its own steps, or to its end if `pause_at` is None."""
        with storage.explaining(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
        jobs: dict[Entry, Job] = {}
        for entry in dict.fromkeys(entries):
            fresh = self.request.fresh and not entry.launched
            request = replace(self.request, fresh=fresh, pause_at=pause_at, wait=True)
            entry.launched = True
            if not entry.error and not entry.has_met(request):
                recipe, steps = entry.recipe.replace(merge=False), request.steps_left_in(entry.run)
                jobs[entry] = Job(recipe, request, quiet=True, steps=steps)
        if order := list(jobs):
            self.launcher.launch(list(jobs.values()), lambda n, outcome: _settle(order[n], outcome))


def _folder_for(trials: list[ResolvedRecipe]) -> Path:
    recipe, ids = trials[0].recipe, sorted(trial.id for trial in trials)
    digest = digest_value([ids, recipe.sweep.model_dump(exclude={"workers", "over"})])
    name = f"{slug(public_name(recipe))}-{recipe.sweep.kind}-s{digest[:12]}"
    return storage.inside(Path(recipe.output_dir), "sweeps", name)


def _shape_of(trial: ResolvedRecipe) -> str:
    return str([trial.only(*_SHAPES_THE_MODEL), trial.recipe.metrics, trial.recipe.hardware])


def _size_of(recipe: Recipe) -> tuple[float, ...]:
    """Memory grows with each of these."""
    adapter = recipe.adapter
    of_lora = (adapter.rank, adapter.dropout) if isinstance(adapter, Lora) else ()
    return recipe.train.batch_size, *of_lora


def _check_trials(trials: list[ResolvedRecipe], on_this_machine: bool) -> int:
    from runner.inspection import check_trials  # Only the child process imports torch.

    return check_trials(trials, on_this_machine)


def _settle(entry: Entry, outcome: Run | RunnerError) -> None:
    if isinstance(outcome, Run):
        entry.run, summary = outcome, outcome.summary
        outcome.claim()
        shown = [
            n
            for n in summary.scores
            if n in (entry.recipe.objective.scores[0], entry.recipe.sweep.metric)
        ]
        score = "".join(f", {metric_named(n).title} {summary.scores[n]:.4f}" for n in shown)
        level = logging.DEBUG if sys.stderr.isatty() else logging.INFO  # A terminal has the table.
        log.log(level, f"{entry.label}: {summary.status} at step {summary.steps}{score}")
        return
    entry.error, entry.diverged = first_line(outcome), isinstance(outcome, Diverged)
    log.warning(f"{entry.label} failed: {entry.error}")
    # A killed process could not say so in its own summary.
    if entry.run and entry.run.exists and entry.run.summary.status == "interrupted":
        with (
            suppress(RunnerError),
            locks.hold(Path(entry.recipe.output_dir), entry.run.id, "", False),
        ):
            entry.run.save_summary(entry.as_trial().summary)
