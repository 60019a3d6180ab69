"""What a command does when an earlier training revision has a run of its recipe.

A finished run is named, and the recipe gets a new one. An unfinished run or sweep stops the
command, since only the user knows whether to continue it or to start anew.
"""

import csv
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from runner.config import migrations
from runner.config.inputs import absolute
from runner.config.schema import TRAINING_REVISION, Recipe
from runner.config.yaml_files import recipe_settings
from runner.console import log
from runner.errors import UserError
from runner.resolve import Apart, PendingStage, resolve
from runner.runs.folder import Run
from runner.runs.identity import runs_of_revision
from runner.runs.lineage import cannot_resume
from runner.runs.request import Request

_MOST_NAMED = 5


def _earlier_run(
    recipe: Recipe, request: Request, on_this_machine: bool = True, apart: Apart | None = None
) -> Run | None:
    if recipe.training_revision != TRAINING_REVISION:  # The user has chosen a revision.
        return None
    for revision in migrations.EARLIER_REVISIONS:
        if any(runs_of_revision(Path(absolute(recipe.output_dir)), revision)):
            earlier = migrations.with_earlier_defaults(recipe.replace(training_revision=revision))
            resolved = resolve(earlier, request.config_dir, on_this_machine, apart)
            if not isinstance(resolved, PendingStage) and resolved.is_of_earlier_revision:
                return resolved.run
    return None


def _run_with_other_inputs(recipe: Recipe) -> Run | None:
    """The run that saved this very recipe, though the recipe no longer gives that run's id."""
    if recipe.training_revision == TRAINING_REVISION:
        return None
    for run, _ in runs_of_revision(Path(absolute(recipe.output_dir)), recipe.training_revision):
        with suppress(UserError):
            if recipe_settings(run.stored_recipe) == recipe_settings(recipe):
                return run
    return None


def _ask_to_choose(subject: str, run: Run, request: Request) -> UserError:
    command = shlex.join(["python", "-m", "runner", *request.arguments])
    return UserError(
        f"{subject}, and this release has other defaults. To continue it:\n"
        f"  {command} {migrations.REVISION}={run.stored_recipe.training_revision}\n"
        f"To start anew, and leave it as it is:\n  {command} --fresh"
    )


def check_earlier_run(recipe: Recipe, request: Request) -> None:
    """For a recipe that has no run of today's revision yet."""
    if run := _run_with_other_inputs(recipe):
        if not (run.is_finished or request.starts_anew):
            raise cannot_resume(run, "its data or its base is no longer read as it was.")
        log.info(f"This is a new run: the data or the base of {run.path} is no longer the same.")
    if not (run := _earlier_run(recipe, request)):
        return
    if not (run.is_finished or request.starts_anew):
        raise _ask_to_choose(f"An earlier release left {run.path} unfinished", run, request)
    log.info(f"This is a new run: an earlier release trained {run.path}, which stays as it is.")


def _ranked_ids(output_dir: Path) -> set[str]:
    """The trials of all sweeps that came to their end, paused and failed ones included."""
    ids = set()
    for file in output_dir.glob("sweeps/*/leaderboard.csv"):
        with file.open(encoding="utf-8", errors="replace", newline="") as stream:
            ids |= {row.get("id", "") for row in csv.DictReader(stream)}
    return ids


def check_earlier_sweep(
    trials: Iterable[Recipe], request: Request, on_this_machine: bool, apart: Apart
) -> None:
    """For trials of a sweep that has not begun under today's revision."""
    found = {
        run: recipe
        for recipe in trials
        if (run := _earlier_run(recipe, request, on_this_machine, apart))
    }
    if not found:
        return
    ranked = _ranked_ids(next(iter(found)).output_dir)
    for run, recipe in found.items():
        # A sweep merges none of its trials until the end, which tells them from single runs.
        was_trial = recipe.merge and not run.stored_recipe.merge
        if run.id not in ranked and (was_trial or not run.is_finished) and not request.starts_anew:
            subject = f"An earlier release left this sweep unfinished, with the trial {run.path}"
            raise _ask_to_choose(subject, run, request)
    ids = [run.id for run in found]
    named = ", ".join(ids if len(ids) <= _MOST_NAMED else [*ids[:_MOST_NAMED], "..."])
    log.info(f"These are new trials: those of an earlier release stay as they are ({named}).")
