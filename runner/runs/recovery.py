"""Writes a finished run's damaged small files again, from its recipe and its last checkpoint."""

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


def _needs_recipe(run: Run) -> bool:
    try:
        return has_lost_inputs(run)
    except UserError:
        return True


def _lost(resolved: ResolvedRecipe) -> Iterator[tuple[str, str]]:
    """Each such file's name, and what it should hold."""
    run, summary = resolved.run, resolved.run.summary
    if read_json(run.path / IDENTITY) not in (resolved.public_settings, resolved.settings):
        yield IDENTITY, json.dumps(resolved.public_settings, indent=2)
    if _needs_recipe(run):  # This recipe has the same id, so it names the same bytes.
        yield RECIPE, recipe_to_yaml(resolved.recipe)
    rows, _ = read_metrics(run.path / METRICS)
    last = checkpoints.last_folder(run)
    lacks_rows = len(rows) < len(read_metrics(last / METRICS)[0])
    lacks_scores = summary.intervals and not read_json(run.path / ROW_SCORES)
    if (lacks_rows or lacks_scores) and not checkpoints.fault_in(last):
        if lacks_rows:
            yield METRICS, (last / METRICS).read_text(encoding="utf-8")
        if lacks_scores and (scores := read_json(last / checkpoints.STATE).get("row_scores")):
            yield ROW_SCORES, json.dumps(scores)


def are_whole(resolved: ResolvedRecipe) -> bool:
    return not (resolved.run.is_finished and any(_lost(resolved)))


def restore(resolved: ResolvedRecipe) -> None:
    if are_whole(resolved):
        return
    with (run := resolved.run).writing():
        for name, text in list(_lost(resolved)):
            log.warning(f"{Path(run.path, name)} was damaged or out of date, and is written again.")
            storage.write_text(run.path / name, text)
