"""A sweep from its arguments to its winner and its folder."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException

from runner.config.compose import hydra_line, start_hydra, uses_launcher
from runner.config.groups import Auto, Halving, Tpe
from runner.config.library import PRIMARY, Library
from runner.config.overrides import parse_overrides
from runner.config.portable import portable_settings
from runner.config.saved import BEST
from runner.config.scores import LOSSES
from runner.config.yaml_files import to_yaml
from runner.data.scan import scan_data
from runner.errors import UserError, first_line
from runner.runs import exports, locks, storage, trust
from runner.runs.folder import Run
from runner.sweeps import auto, strategies
from runner.sweeps.launchers import HydraLauncher, Job, Task
from runner.sweeps.live import live_table
from runner.sweeps.ranking import Ranking, rank
from runner.sweeps.scheduling import advice_on_threads
from runner.sweeps.space import read_space
from runner.sweeps.trials import Entry, Trials
from runner.sweeps.workers import Workers
from runner.system.console import count, log

_TPE_JOBS_ON_A_CLUSTER = 4


@dataclass(frozen=True)
class Result:
    ranking: Ranking
    folder: Path
    has_failures: bool


def multirun(arguments: Sequence[str], task: Task) -> Any:
    """Hands the command to Hydra, which calls the configured sweeper: `drive`, by default."""
    library = Library(task.request.config_dir)
    lines = [hydra_line(override, library) for override in parse_overrides(arguments)]
    # Launchers log to stdout, which is for results.
    with start_hydra(library), redirect_stdout(sys.stderr):
        hydra: Any = GlobalHydra.instance().hydra
        try:
            return hydra.multirun(PRIMARY, task, lines, with_log_configuration=False)
        except HydraException as error:
            raise UserError(f"Hydra: {first_line(error)}") from None


def _require_one_held_out_set(entries: list[Entry], kind: str) -> None:
    scans = (scan_data(entry.recipe) for entry in entries)
    by_loss = entries[0].recipe.sweep.metric.rpartition("/")[2] in ("auto", *LOSSES)
    found = {(s.held_out_hash, by_loss and s.has_conversations and s.data.loss_on) for s in scans}
    if len(found) > 1 or not all(held_out for held_out, _ in found):
        raise UserError(
            f"sweep={kind} compares trials, so they need the same held-out data. Set data.eval."
        )


def _write_report(ranking: Ranking, folder: Path, title: str) -> None:
    from runner.report.page import report_page
    from runner.report.tables import leaderboard_csv

    storage.write_text(folder / "leaderboard.csv", leaderboard_csv(ranking))
    storage.write_text(folder / "report.html", report_page(ranking, title))


def _conclude(trials: Trials, folder: Path, notes: list[str]) -> Result:
    recipe, swept = trials.space.first.recipe, trials.space.keys
    ranking = rank([entry.as_trial() for entry in trials.distinct], recipe.sweep.metric, swept)
    ranking.notes[:0] = notes
    title = f"{recipe.name}: {recipe.sweep.kind} sweep"
    with ThreadPoolExecutor() as beside_the_merge:
        report = beside_the_merge.submit(_write_report, ranking, folder, title)
        if winner := ranking.winner:
            run = Run(Path(str(winner.summary.path)))
            # Under a launcher, only the run knows the hardware that it got.
            entry = next(each for each in trials.distinct if each.run == run)
            best = entry.recipe.replace(merge=recipe.merge, hardware=run.recipe.hardware)
            composed = trials.space.compose([*trials.space.fixed, *entry.point])
            storage.write_text(folder / BEST, to_yaml(portable_settings(best, composed)))
            trust.remember_best_recipe(folder / BEST, composed)
            if exports.damaged(run) or (best.merge and not run.model_dir.is_dir()):
                request = replace(trials.request, fresh=False, wait=True)
                winner.summary = trials.run_one(Job(best, request, quiet=True)).summary
        report.result()
    # An automatic sweep looks for the rate that is too high, so finding it is no failure.
    expects_divergence = bool(winner) and recipe.sweep.kind == "auto"
    failed = (e.error and not (e.diverged and expects_divergence) for e in trials.distinct)
    return Result(ranking, folder, any(failed))


@locks.claiming()
def drive(arguments: list[str], task: Task, context: Any, config: Any) -> Result | Run:
    space = read_space(arguments, task.request.config_dir)
    if uses_launcher(config.hydra):
        return _sweep(Trials(space, task.request, HydraLauncher(task, context, config)), task)
    with closing(Workers()) as workers:
        return _sweep(Trials(space, task.request, workers), task)


def _sweep(trials: Trials, task: Task) -> Result | Run:
    space, launcher, settings = trials.space, trials.launcher, trials.space.first.recipe.sweep
    entries = trials.prepare(space.corners() if isinstance(settings, Tpe) else space.grid())
    if task.is_single_run:
        return trials.run_one(Job(entries[0].recipe, task.request))
    if settings.kind != "grid":
        _require_one_held_out_set(entries, settings.kind)
    larger = auto.at_highest_rank(trials, settings, entries) if isinstance(settings, Auto) else []
    trials.check_models([*entries, *larger])
    folder = trials.folder
    trials.request = replace(task.request, group=folder.name, score=settings.metric)
    at_a_time = launcher.limit if isinstance(launcher, Workers) else settings.workers
    if isinstance(settings, Auto):
        size = f"up to {settings.budget:g} runs' steps"
    elif isinstance(settings, Tpe):
        size = count(settings.trials, "trial")
    else:
        size = count(len(set(trials.enter(entries))), "trial")
    advice = ""
    if isinstance(launcher, Workers):
        size += f", {at_a_time} at a time"
        advice = advice_on_threads(entries[0].recipe.hardware, launcher.limit)
    log.info(f"Sweep {folder.name}: {size}.{advice}")
    notes = []
    with live_table(trials):
        if isinstance(settings, Auto):
            notes = auto.search(trials, settings, entries)
        elif isinstance(settings, Tpe):
            strategies.tpe(trials, settings, at_a_time or _TPE_JOBS_ON_A_CLUSTER)
        elif isinstance(settings, Halving):
            strategies.halving(trials, settings)
        else:
            trials.advance(trials.distinct, None)
    return _conclude(trials, folder, notes)
