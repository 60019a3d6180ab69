"""Restores a finished run's damaged JSON and YAML files from its recipe and last checkpoint."""

import json
from collections.abc import Iterator
from pathlib import Path

from runner.config.saved import RECIPE
from runner.config.yaml_files import recipe_to_yaml
from runner.errors import UserError
from runner.runs import checkpoints, storage
from runner.runs.folder import IDENTITY, METRICS, ROW_SCORES, Run, read_json, read_metrics
from runner.runs.identity import ResolvedRecipe
from runner.runs.lineage import has_lost_inputs
from runner.system.console import log


def _is_recipe_stale(run: Run) -> bool:
    """Returns whether the run's `recipe.yaml` is damaged, or names inputs that moved or changed."""
    try:
        return has_lost_inputs(run)
    except UserError:
        return True


def _files_to_restore(resolved: ResolvedRecipe) -> Iterator[tuple[str, str]]:
    """Yields the name and correct text of each recoverable damaged JSON or YAML file of a run."""
    run = resolved.run
    summary = run.summary
    if read_json(run.path / IDENTITY) not in (resolved.public_settings, resolved.settings):
        yield IDENTITY, json.dumps(resolved.public_settings, indent=2)
    if _is_recipe_stale(run):  # The resolved recipe has the run's id, so its inputs are the same.
        yield RECIPE, recipe_to_yaml(resolved.recipe)
    checkpoint = checkpoints.last_checkpoint(run)
    rows, _ = read_metrics(run.path / METRICS)
    checkpoint_rows, _ = read_metrics(checkpoint / METRICS)
    lacks_rows = len(rows) < len(checkpoint_rows)
    lacks_scores = summary.has_row_scores and not read_json(run.path / ROW_SCORES)
    if not (lacks_rows or lacks_scores) or checkpoints.find_damage(checkpoint):
        return
    if lacks_rows:
        yield METRICS, (checkpoint / METRICS).read_text(encoding="utf-8")
    if lacks_scores:
        row_scores = read_json(checkpoint / checkpoints.STATE).get("row_scores")
        if row_scores:
            yield ROW_SCORES, json.dumps(row_scores)


def records_are_intact(resolved: ResolvedRecipe) -> bool:
    """Returns False if the run is finished and has JSON or YAML files that `restore` would fix."""
    return not (resolved.run.is_finished and any(_files_to_restore(resolved)))


def restore(resolved: ResolvedRecipe) -> None:
    """Rewrites a finished run's damaged JSON and YAML files.

    These are `identity.json`, `recipe.yaml`, `metrics.jsonl` and `row_scores.json`.
    """
    if records_are_intact(resolved):
        return
    run = resolved.run
    with run.writing():
        for name, text in list(_files_to_restore(resolved)):
            log.warning(f"{Path(run.path, name)} was damaged or out of date, and is written again.")
            storage.write_text(run.path / name, text)
