"""Runs a whole sweep, from its command-line arguments to its winner and its report."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.config.groups import Auto, Halving, Tpe
from runner.config.hydra_settings import uses_launcher
from runner.config.portable import portable_settings
from runner.config.private import hide
from runner.config.saved import BEST
from runner.config.yaml_files import to_yaml
from runner.runs import exports, locks, storage, trust
from runner.runs.folder import Run
from runner.sweeps import auto, strategies
from runner.sweeps.confirm import confirm
from runner.sweeps.launchers import HydraLauncher, Job, Task
from runner.sweeps.live import live_table
from runner.sweeps.ranking import Ranking, rank
from runner.sweeps.record import LEADERBOARD, save_sweep
from runner.sweeps.space import read_space
from runner.sweeps.trial_results import Trial
from runner.sweeps.trials import Trials
from runner.sweeps.workers import Workers
from runner.system.console import count, log

_TPE_JOBS_ON_A_CLUSTER = 4


@dataclass(frozen=True)
class Result:
    """The outcome of a sweep."""

    ranking: Ranking
    folder: Path
    """The sweep's folder, which holds the report, the leaderboard and `best.yaml`."""
    has_failures: bool


@locks.claiming()
def drive(arguments: list[str], task: Task, context: Any, config: Any) -> Result | Run:
    """Runs a sweep in local workers or through the configured Hydra launcher.

    If `task` only sends one run to a launcher, that run is returned in place of a sweep's result.
    """
    space = read_space(arguments, task.request.config_dir)
    if uses_launcher(config.hydra):
        return _sweep(Trials(space, task.request, HydraLauncher(task, context, config)), task)
    with closing(Workers()) as workers:
        return _sweep(Trials(space, task.request, workers), task)


def _sweep(trials: Trials, task: Task) -> Result | Run:
    """Checks all trials, trains them by the sweep's strategy, and writes the sweep's results."""
    space = trials.space
    settings = space.first.recipe.sweep
    entries = trials.prepare(space.known_points())
    if task.is_single_run:
        return trials.run_one(Job(entries[0].recipe, task.request))
    if settings.kind != "grid":
        strategies.require_comparable_recipes(entries)
    larger = auto.at_highest_rank(trials, settings, entries) if isinstance(settings, Auto) else []
    trials.check_models([*entries, *larger])
    folder = trials.folder
    trials.request = replace(task.request, group=folder.name, score=settings.metric)

    if isinstance(settings, Auto):
        size = f"up to {settings.budget:g} runs' steps"
    elif isinstance(settings, Tpe):
        size = count(settings.trials, "trial")
    else:
        size = count(len(set(trials.register(entries))), "trial")
    if isinstance(trials.launcher, Workers):
        at_a_time = trials.launcher.limit
        size += f", {at_a_time} at a time"
    else:
        at_a_time = settings.workers or _TPE_JOBS_ON_A_CLUSTER
    log.info(f"Sweep {folder.name}: {size}.")

    notes = _merged_trial_notes(trials)
    with live_table(trials):
        if isinstance(settings, Auto):
            notes += auto.search(trials, settings, entries)
        elif isinstance(settings, Tpe):
            strategies.tpe(trials, settings, at_a_time)
        elif isinstance(settings, Halving):
            strategies.halving(trials, settings)
        else:
            trials.advance(trials.distinct, None)
        if settings.confirm:
            notes += confirm(trials, settings)
    return _conclude(trials, folder, notes)


def _merged_trial_notes(trials: Trials) -> list[str]:
    """Returns a note if some swept values give the same run as others, and so have no own trial."""
    merged = [(point, entry) for point, entry in trials.entries.items() if point != entry.point]
    if not merged:
        return []
    point, entry = merged[0]
    note = f"{' '.join(point)} is the same run as {entry.label}, and is listed under that name."
    if len(merged) > 1:
        note += f" In all, {len(merged)} combinations of values repeat another one."
    return [hide(entry.recipe.private, note)]


def _conclude(trials: Trials, folder: Path, notes: list[str]) -> Result:
    """Ranks the trials, and writes the report while the winner's adapter is being merged."""
    recipe = trials.space.first.recipe
    results = [entry.as_trial() for entry in trials.distinct]
    ranking = rank(results, recipe.sweep.metric, trials.axes)
    ranking.notes = [*notes, *ranking.notes]
    title = f"{recipe.name}: {recipe.sweep.kind} sweep"
    save_sweep(folder, title, ranking, notes)
    with ThreadPoolExecutor() as background:
        report = background.submit(_write_report, ranking, folder, title)
        if ranking.winner:
            _export_winner(trials, ranking.winner, folder)
        report.result()
    failed = [entry for entry in trials.distinct if entry.error]
    if ranking.winner and recipe.sweep.kind == "auto":
        # This search looks for the learning rate that is too high, so finding it is no failure.
        failed = [entry for entry in failed if not entry.diverged]
    return Result(ranking, folder, bool(failed))


def _export_winner(trials: Trials, winner: Trial, folder: Path) -> None:
    """Writes the winning trial's recipe as `best.yaml`, and merges its adapter if `merge` is set.

    The winner's saved adapter or model is also rebuilt if it is damaged.
    """
    space = trials.space
    run = Run(Path(str(winner.summary.path)))
    entry = next(entry for entry in trials.distinct if entry.run == run)
    # Under a launcher, only the run knows the hardware that it got.
    best = entry.recipe.replace(merge=space.first.recipe.merge, hardware=run.recipe.hardware)
    composed = space.compose([*space.fixed, *entry.point])
    storage.write_text(folder / BEST, to_yaml(portable_settings(best, composed)))
    trust.remember_best_recipe(folder / BEST, composed)
    if exports.damaged(run) or (best.merge and not run.model_dir.is_dir()):
        request = replace(trials.request, fresh=False, wait=True)
        winner.summary = trials.run_one(Job(best, request, quiet=True)).summary


def _write_report(ranking: Ranking, folder: Path, title: str) -> None:
    from runner.report.page import report_page
    from runner.report.tables import leaderboard_csv

    storage.write_text(folder / LEADERBOARD, leaderboard_csv(ranking))
    storage.write_text(folder / "report.html", report_page(ranking, title))
