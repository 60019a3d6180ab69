"""Decides what a command does when an older version of the runner has a run of its recipe.

Versions are told apart by `training_revision`, the runner's version number of how it trains. If the
older run is finished, a message names it, and the recipe gets a new run. An unfinished run or sweep
stops the command, because only the user knows whether to continue it or to start anew.
"""

import csv
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runner.config import migrations
from runner.config.input_files import absolute
from runner.config.schema import TRAINING_REVISION, Recipe
from runner.config.yaml_files import recipe_settings
from runner.errors import UserError
from runner.resolve import PendingStage, RunInSubprocess, resolve
from runner.runs.folder import Run
from runner.runs.identity import ResolvedRecipe, ids_only_in_backups, runs_of_revision
from runner.runs.lineage import cannot_resume
from runner.runs.request import Request
from runner.system.console import log

_MOST_IDS_SHOWN = 5


def _earlier_run(
    recipe: Recipe,
    request: Request,
    on_this_machine: bool = True,
    in_subprocess: RunInSubprocess | None = None,
) -> ResolvedRecipe | None:
    """Returns the recipe as an older version of the runner resolved it, if it had a run then.

    A run of which only backups are left counts too.
    """
    if recipe.training_revision != TRAINING_REVISION:  # The user has chosen a revision.
        return None
    output_dir = Path(absolute(recipe.output_dir))
    for revision in migrations.EARLIER_REVISIONS:
        if any(runs_of_revision(output_dir, revision)) or ids_only_in_backups(recipe):
            earlier = migrations.with_earlier_defaults(recipe.replace(training_revision=revision))
            resolved = resolve(earlier, request.config_dir, on_this_machine, in_subprocess)
            if not isinstance(resolved, PendingStage) and resolved.is_of_earlier_revision:
                return resolved
    return None


def _run_with_other_inputs(recipe: Recipe) -> Run | None:
    """Returns the run that an older version of the runner stored for exactly this recipe, or None.

    The recipe no longer gives that run's id, so its data or its base model must be read
    differently.
    """
    if recipe.training_revision == TRAINING_REVISION:
        return None
    for run, _ in runs_of_revision(Path(absolute(recipe.output_dir)), recipe.training_revision):
        with suppress(UserError):
            if recipe_settings(run.stored_recipe) == recipe_settings(recipe):
                return run
    return None


def _location(earlier: ResolvedRecipe) -> Path:
    """Returns the run's folder or, if the run is gone, the folder of its backups."""
    backups = Path(earlier.recipe.backup.dir or "", earlier.id)
    return earlier.run.path if earlier.run.exists else backups


def _ask_to_choose(subject: str, earlier: ResolvedRecipe, request: Request) -> UserError:
    """Returns the error for a run or sweep that an older version of the runner left unfinished.

    The message offers one command to continue it and one to start anew.
    """
    command = shlex.join(["python", "-m", "runner", *request.arguments])
    return UserError(
        f"{subject}, and this release has other defaults. To continue it:\n"
        f"  {command} {migrations.REVISION}={earlier.recipe.training_revision}\n"
        f"To start anew, and leave it as it is:\n  {command} --fresh"
    )


def check_earlier_run(recipe: Recipe, request: Request) -> None:
    """Stops the command if an older version of the runner left this recipe's run unfinished.

    If that run is finished, or `--fresh` was given, a message only names it. Call this for a recipe
    that the current version has no run of yet.
    """
    if run := _run_with_other_inputs(recipe):
        if not (run.is_finished or request.starts_anew):
            raise cannot_resume(run, "its data or its base is no longer read as it was.")
        log.info(f"This is a new run: the data or the base of {run.path} is no longer the same.")
    earlier = _earlier_run(recipe, request)
    if not earlier:
        return
    location = _location(earlier)
    if not (earlier.run.is_finished or request.starts_anew):
        raise _ask_to_choose(f"An earlier release left {location} unfinished", earlier, request)
    log.info(f"This is a new run: an earlier release trained {location}, which stays as it is.")


def _ranked_ids(output_dir: Path) -> set[str]:
    """Returns the ids of all trials, even paused or failed ones, of the sweeps that have ended."""
    ids = set()
    for file in output_dir.glob("sweeps/*/leaderboard.csv"):
        with file.open(encoding="utf-8", errors="replace", newline="") as stream:
            ids |= {row.get("id", "") for row in csv.DictReader(stream)}
    return ids


def check_earlier_sweep(
    trials: Iterable[Recipe],
    request: Request,
    on_this_machine: bool,
    in_subprocess: RunInSubprocess,
) -> None:
    """Stops the command if an older version of the runner left a sweep of these trials unfinished.

    If that sweep has ended, or `--fresh` was given, a message only names its trials. Call this for
    a sweep that the current version has not begun.
    """
    earlier_trials = {}
    for recipe in trials:
        if earlier := _earlier_run(recipe, request, on_this_machine, in_subprocess):
            earlier_trials[earlier.id] = earlier
    if not earlier_trials:
        return
    first_trial = next(iter(earlier_trials.values()))
    ranked = _ranked_ids(Path(first_trial.recipe.output_dir))
    for earlier in earlier_trials.values():
        # A sweep trains its trials with merge=false, so a run with merge=true was no trial.
        was_single_run = earlier.run.is_finished and earlier.run.stored_recipe.merge
        if not (earlier.id in ranked or was_single_run or request.starts_anew):
            subject = f"An earlier release left this sweep unfinished, with {_location(earlier)}"
            raise _ask_to_choose(subject, earlier, request)
    ids = list(earlier_trials)
    named = ", ".join(ids[:_MOST_IDS_SHOWN])
    if len(ids) > _MOST_IDS_SHOWN:
        named += ", ..."
    log.info(f"These are new trials: those of an earlier release stay as they are ({named}).")
