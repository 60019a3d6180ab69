"""Scores a finished run and its base model on the recipe's `metrics` and `data.also_eval`.

The run is already marked as finished, so a metric that fails or changes costs no training.
"""

import json
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from runner.config.saved import RECIPE
from runner.config.schema import Recipe
from runner.config.scores import FORECAST_ERROR, LOG_PROB_METRICS, name_of
from runner.config.yaml_files import recipe_to_yaml
from runner.errors import RunFailed, UserError, described
from runner.export.card import updating_cards
from runner.runs import hub, storage
from runner.runs.cache import cache_of, digest_value
from runner.runs.folder import CHOICES, PREDICTIONS, ROW_SCORES, Run, read_json
from runner.runs.identity import SCORING, code_digests, describe_source
from runner.runs.summary import Rows
from runner.scoring.metrics import LOSS, definitions_of, metrics_of
from runner.system.console import log
from runner.system.imports import import_quietly
from runner.system.processes import without_unsloth


def _settings(recipe: Recipe) -> dict[str, Any]:
    return {key: attrgetter(key)(recipe) for key in SCORING}


def _digest(recipe: Recipe) -> str | None:
    """Returns a digest of the settings, data and code that a finished run is scored with.

    The result is None if the recipe asks for no scoring after training.
    """
    settings = _settings(recipe)
    if not any(settings.values()) and not recipe.rewards:
        return None
    cache = cache_of(recipe)
    settings["data.also_eval"] = {
        name: [describe_source(source, cache) for source in sources]
        for name, sources in recipe.data.also_eval.items()
    }
    if recipe.data.also_eval and hub.has_vision_tower(recipe.model):
        from runner.scoring.sets import linked_images_of_set

        images = [linked_images_of_set(recipe, name) for name in recipe.data.also_eval]
        if any(images):
            settings["images"] = images
    if definitions := definitions_of(metrics_of(recipe.scorers)):
        settings["definitions"] = definitions
    return digest_value(settings | code_digests("metrics", recipe.metrics, cache))


def _has_lost_files(run: Run, recipe: Recipe) -> bool:
    scores = run.summary.scores
    answered = {*map(name_of, recipe.scorers)} & (scores.keys() - {FORECAST_ERROR})
    wanted = {PREDICTIONS: answered, CHOICES: recipe.data.choices}
    if any(needed and not read_json(run.path / name) for name, needed in wanted.items()):
        return True
    further = scores.keys() - {*LOG_PROB_METRICS}
    return bool(further - (read_json(run.path / ROW_SCORES) or {}).get("rows", {}).keys())


def is_due(run: Run, recipe: Recipe) -> bool:
    """Returns whether a finished run must be scored on its `metrics` and `data.also_eval`.

    That is so if those scores are missing, damaged, or were computed with other settings.
    """
    if not run.is_finished:
        return False
    changed = _settings(run.recipe) != _settings(recipe)
    return changed or run.summary.scored_with != _digest(recipe) or _has_lost_files(run, recipe)


def _score(run: Run, recipe: Recipe) -> tuple[Rows, Rows, list[dict[str, Any]]]:
    """Returns the per-row scores and the generated answers of the trained and the base model."""
    if not (recipe.scorers or recipe.data.also_eval):
        return {}, {}, []
    import_quietly("runner.scoring.finished_runs")
    from runner.model.loaded_base import LoadedBase
    from runner.scoring.finished_runs import ScoringJob
    from runner.scoring.scored_model import Scored, answer_records
    from runner.scoring.sets import held_out_sets

    stored = run.row_scores
    hardware = recipe.replace("hardware", backend="transformers").hardware
    has_losses = LOSS.name in stored.rows and LOSS.name in stored.initial_rows
    job = ScoringJob(run, recipe, held_out_sets(recipe), hardware, has_losses)
    if not job.sets:
        return {}, {}, []
    result = job.score(of_base=False)
    if result.calibration:
        result.calibration.save(run)
    # A sweep's worker scores the base once for all trials that agree in these.
    inputs = [
        run.summary.lineage,
        recipe.model,
        recipe.data,
        hardware,
        has_losses,
        _digest(recipe),
        recipe.objective,
        code_digests("objective.rewards", recipe.rewards, cache_of(recipe)),
    ]
    base = LoadedBase.remembered(inputs, job.score, True) if recipe.model.source else Scored()
    return result.rows, base.rows, answer_records(result, base, recipe.private)


def _losses(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in scores.items() if name in LOG_PROB_METRICS}


def _write_or_remove(path: Path, value: Any) -> None:
    if value:
        storage.write_text(path, json.dumps(value))
    else:
        path.unlink(missing_ok=True)


def _store(run: Run, recipe: Recipe) -> None:
    from runner.scoring import sets
    from runner.scoring.intervals import scores_of, set_intervals
    from runner.scoring.restrictions import choices_of
    from runner.scoring.set_warnings import warn_about_sets

    held_out = sets.check_sets(recipe)
    settings = _settings(recipe)
    entries = recipe.scorers
    if _settings(run.recipe) != settings:  # Otherwise training has given the warnings.
        warn_about_sets(recipe, held_out)
    rows, initial, answers = without_unsloth(partial(_score, run, recipe))
    stored = run.row_scores
    summary = run.summary
    stored.rows = rows = _losses(stored.rows) | rows
    stored.initial_rows = initial = _losses(stored.initial_rows) | initial
    stored.groups_by_score = {}  # An additional set may have other rows than last time.
    stored.definitions = {}
    for each in held_out:
        each.describe_in(stored)
    # The losses that training measured are kept as they are.
    summary.scores = scores_of(rows, entries) | _losses(summary.scores)
    summary.initial_scores = scores_of(initial, entries) | _losses(summary.initial_scores)
    set_intervals(summary, stored, entries)
    summary.overlap = sets.overlap_by_set(run, held_out)
    summary.scored_with = _digest(recipe)
    _write_or_remove(run.path / ROW_SCORES, stored.model_dump())
    _write_or_remove(run.path / PREDICTIONS, answers)
    _write_or_remove(run.path / CHOICES, choices_of(recipe))
    of_data = {key.removeprefix("data."): settings[key] for key in settings if key != "metrics"}
    saved = run.stored_recipe.replace("data", **of_data).replace(metrics=recipe.metrics)
    with updating_cards(run):
        storage.write_text(run.path / RECIPE, recipe_to_yaml(saved))
        run.save_summary(summary)


def score(run: Run, recipe: Recipe) -> None:
    """Scores the finished run, and updates its summary, row scores, predictions and model cards."""
    with run.writing():
        if not is_due(run, recipe):  # The process that we waited for has done it.
            return
        try:
            _store(run, recipe)
        except Exception as error:
            log.debug("The scoring stopped", exc_info=True)
            raise (UserError if isinstance(error, UserError) else RunFailed)(
                f"{described(error)}\nThe run {run.id} is trained and kept, and the same command "
                f"scores it again. Details: {run.path / 'run.log'}"
            ) from error
