"""A sweep's trials: checked before any starts, then advanced together."""

import logging
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from runner import experiment, inspection, processes
from runner.config.compose import compose
from runner.config.inputs import with_absolute_paths
from runner.config.machine import resolve_hardware
from runner.config.schema import Recipe
from runner.console import log
from runner.errors import RunnerError, UserError, first_line
from runner.experiment import Request
from runner.runs import locks
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe, identify, superseded
from runner.runs.precision import settle_precision
from runner.runs.summary import Summary
from runner.sweeps.comparison import Trial, settings_of, trial_of
from runner.sweeps.jobs import Job
from runner.sweeps.launching import HydraLauncher, Workers, default_workers
from runner.sweeps.space import Point, Space

_SHAPES_THE_MODEL = (
    "model",
    "data",
    "vocab",
    "adapter.kind",
    "adapter.targets",
    "train.args",
    "trainer",
)


@dataclass(eq=False)
class Entry:
    point: Point
    recipe: Recipe
    identity: ResolvedRecipe | None = None
    run: Run | None = None
    """Known early on this machine. Elsewhere the id depends on the hardware that the job gets."""
    error: str | None = None
    launched: bool = False

    @property
    def label(self) -> str:
        return " ".join(self.point) or self.recipe.name

    def as_trial(self) -> Trial:
        if self.run and self.run.exists:
            trial = trial_of(self.run)
        else:
            trial = Trial(
                Summary(name=self.recipe.name, status="failed"), settings_of(self.recipe), []
            )
        if self.error:
            trial.summary.status, trial.summary.error = "failed", self.error
        return trial


@dataclass
class Trials:
    space: Space
    request: Request
    launcher: Workers | HydraLauncher
    entries: dict[Point, Entry] = field(default_factory=dict)
    _stages: dict[tuple[str, str], Run] = field(default_factory=dict)

    @property
    def _is_local(self) -> bool:
        return isinstance(self.launcher, Workers)

    def _compose(self, point: Point) -> Entry:
        composed = compose([*self.space.fixed, *point], self.request.config_dir)
        recipe = with_absolute_paths(composed.recipe)
        recipe = resolve_hardware(recipe) if self._is_local else recipe
        experiment.scan(recipe)
        return Entry(point, recipe)

    def _stage(self, child: Recipe, name: str) -> Run:
        """Trained once, before any trial, with the whole machine to itself."""
        key = name, child.hardware.device
        if key not in self._stages:
            recipe = with_absolute_paths(experiment.stage_recipe(name, child, self.request))
            self._stages[key] = self.run_one(Job(recipe, self.request.for_stage(name)))
        return self._stages[key]

    def run_one(self, job: Job) -> Run:
        outcomes: list[Run | RunnerError] = []
        if self._is_local:
            job = replace(job, recipe=resolve_hardware(job.recipe))
        self.launcher.launch([job], lambda _, outcome: outcomes.append(outcome))
        if isinstance(outcomes[0], RunnerError):
            raise outcomes[0]
        return outcomes[0]

    def prepare(self, points: list[Point]) -> list[Entry]:
        entries: list[Entry] = []
        problems: dict[str, str] = {}
        for point in points:
            try:
                entries.append(self.entries.get(point) or self._compose(point))
            except UserError as error:
                problems.setdefault(str(error), " ".join(point))
        if problems:
            raise UserError("\n".join(f"{where}: {problem}" for problem, where in problems.items()))
        for entry in entries:
            if not entry.identity:
                entry.recipe = experiment.pin(entry.recipe, partial(self._stage, entry.recipe))
                entry.recipe = settle_precision(entry.recipe) if self._is_local else entry.recipe
                entry.identity = identify(entry.recipe)
                entry.run = entry.identity.run if self._is_local else None
                if not entry.identity.run.exists and (why := superseded(entry.identity)):
                    log.info(f"{entry.label}: {why}")
        return entries

    def check_models(self, entries: list[Entry]) -> None:
        """Targets, templates and lengths, in a child; it also fills the token cache for all."""
        distinct = {
            str(entry.identity.only(*_SHAPES_THE_MODEL)): entry.recipe
            for entry in entries
            if entry.identity
            and not (entry.run and experiment.is_far_enough(entry.run, self.request))
        }
        largest = 0
        if distinct:
            job = partial(inspection.check_trials, list(distinct.values()), self._is_local)
            largest = processes.Child(job, entries[0].recipe.hardware.device == "cpu").result()
        if isinstance(self.launcher, Workers):
            recipe = entries[0].recipe
            recipes = [entry.recipe for entry in entries]
            self.launcher.limit = recipe.sweep.workers or default_workers(recipes, largest)

    def add(self, points: list[Point]) -> list[Entry]:
        return self.enter(self.prepare(points))

    def enter(self, entries: list[Entry]) -> list[Entry]:
        """Points that come to the same run are one trial."""
        by_id = {entry.identity.id: entry for entry in self.entries.values() if entry.identity}
        for entry in entries:
            assert entry.identity
            self.entries[entry.point] = by_id.setdefault(entry.identity.id, entry)
        return [self.entries[entry.point] for entry in entries]

    @property
    def distinct(self) -> list[Entry]:
        return list(dict.fromkeys(self.entries.values()))

    def advance(self, entries: list[Entry], pause_at: float | None) -> None:
        """To a share of each trial's own schedule, or to its end."""
        jobs: dict[Entry, Job] = {}
        for entry in dict.fromkeys(entries):
            fresh = self.request.fresh and not entry.launched
            request = replace(self.request, fresh=fresh, pause_at=pause_at, wait=True)
            entry.launched = True
            if not entry.error and not (entry.run and experiment.is_far_enough(entry.run, request)):
                jobs[entry] = Job(entry.recipe.replace(merge=False), request, quiet=True)
        order = list(jobs)
        if jobs:
            self.launcher.launch(list(jobs.values()), lambda n, outcome: _settle(order[n], outcome))


def _settle(entry: Entry, outcome: Run | RunnerError) -> None:
    if isinstance(outcome, Run):
        entry.run, summary = outcome, outcome.summary
        score = "" if summary.eval_loss is None else f", held-out loss {summary.eval_loss:.4f}"
        level = logging.DEBUG if sys.stderr.isatty() else logging.INFO  # A terminal has the table.
        log.log(level, f"{entry.label}: {summary.status} at step {summary.steps}{score}")
        return
    entry.error = first_line(outcome)
    log.warning(f"{entry.label} failed: {entry.error}")
    # A killed process could not say so in its own summary.
    if entry.run and entry.run.exists and entry.run.summary.status == "interrupted":
        with (
            suppress(RunnerError),
            locks.hold(Path(entry.recipe.output_dir), entry.run.id, "", False),
        ):
            entry.run.save_summary(entry.as_trial().summary)
