"""Works out which rows and metrics `eval` scores a run on, before any model library is imported."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.config.answer_schema import AUTO
from runner.config.chosen_hardware import chosen_hardware, is_hardware_override
from runner.config.column_formats import parse_format
from runner.config.compose import with_overrides
from runner.config.objective_settings import Sft
from runner.config.schema import Recipe
from runner.config.scores import FORECAST_ERROR, name_of
from runner.config.sources import Column, Source
from runner.data.rows.derived_columns import fields_read
from runner.data.scan import Scan, trained_by
from runner.data.schemas.json_schema import AnswerSchema
from runner.data.schemas.training_answers import given_schema, needed_keywords
from runner.errors import UserError
from runner.runs import trust
from runner.runs.cache import digest_value
from runner.runs.folder import Run
from runner.runs.lineage import base_run, changed_files
from runner.runs.pinning import pin_judges
from runner.runs.summary import Lineage
from runner.scoring import sets
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.metric_checks import import_metrics
from runner.scoring.restrictions import schema_of, stored_choices, stored_schema
from runner.scoring.set_warnings import warn_about_sets
from runner.system.console import count, log, warn_once


@dataclass(frozen=True)
class EvalRequest:
    """One run to evaluate, with the checked rows, metrics and hardware to evaluate it with."""

    run: Run
    recipe: Recipe
    """The run's recipe with the command-line overrides for data and metrics applied."""
    sets: list[HeldOutSet]
    """The held-out sets to score the run on. The main set, if there is one, comes first."""
    hardware: dict[str, Any]
    """The values that the command-line overrides give to keys under `hardware`."""


def training_columns(run: Run) -> dict[Column, str]:
    """Returns the `data.columns` with which the run read its first training source."""
    data = run.recipe.data
    return data.complete(data.train[0]).columns or {}


def _any_starts_with(keys: list[str], *prefixes: str) -> bool:
    return any(key.startswith(prefixes) for key in keys)


def _require_held_out_rows(
    run: Run, recipe: Recipe, held_out: HeldOutSet, overridden: list[str]
) -> None:
    """Refuses to score a run on other rows than it held out, unless overrides explain that.

    A new split of an edited data file would hold out rows that the run was trained on. If the
    recipe keys in `overridden`, which the command line set, explain the difference, there is only a
    warning.
    """
    row_digests = np.sort(held_out.scan.digests(held_out.is_split_off)[:, 0])
    digest = hashlib.sha256(row_digests.data).hexdigest()
    stored = (run.summary.lineage or Lineage()).held_out_hash
    if stored in (digest, digest_value([digest, run.recipe.data.loss_on])):
        return
    if not _any_starts_with(overridden, "data.train"):
        changed = changed_files(run, recipe.data.eval or recipe.data.train)
        if changed:
            raise UserError(
                f"{changed[0]} has changed since run {run.id} was trained, so the rows that it "
                "held out are not known. Put it back, or type data.eval=FILE. "
                "summary.json has the scores."
            )
    if not (recipe.data.eval or _any_starts_with(overridden, "data.")):
        cause = f"This release reads the data of run {run.id} otherwise"
        if held_out.scan.images:
            cause = f"The images of run {run.id} have changed"
        raise UserError(
            f"{cause}, so the rows that it held out are not known. Type data.eval=FILE. "
            "summary.json has the scores."
        )
    doubt = "" if recipe.data.eval else ", and it may have been trained on some"
    log.warning(f"These are not the very rows that run {run.id} held out{doubt}.")


def _available_further_sets(recipe: Recipe) -> dict[str, list[Source]]:
    """Returns the sets of `data.also_eval` whose files exist, and warns of the others.

    A run's folder may have been copied to another machine without those files.
    """
    available = {}
    for name, sources in recipe.data.also_eval.items():
        try:
            for source in sources:
                if not source.on_hub:
                    source.files()  # Raises if the files are missing.
        except UserError as error:
            log.warning(f"data.also_eval.{name} is left out. {error}")
        else:
            available[name] = sources
    return available


def _fits_its_columns(recipe: Recipe) -> bool:
    """Returns whether the eval data can be read with the recipe's `data.columns`.

    Plain text with unused fields does not count, as it is likely a table with other columns.
    """
    try:
        scan = sets.main_scan(recipe)
    except UserError:
        return False
    return bool(scan and (scan.has_conversations or not scan.unused_fields))


def _fills_a_format(standard: Recipe, recipe: Recipe) -> bool:
    """Returns whether the data that `standard` can read has a field of a format in `recipe`.

    Such a field is only a part of the prompt that the run knows, and must not stand for all of it.
    """
    scan = sets.main_scan(standard)
    assert scan
    keys = tuple(next(HeldOutSet("", scan).rows()).fields or ())
    formats = filter(parse_format, recipe.data.columns.values())
    return any(fields_read(setting, keys) for setting in formats)


def _with_fitting_columns(recipe: Recipe) -> Recipe:
    """Returns the recipe with other `data.columns`, if only those fit the eval data.

    A run is often scored on the data file of the run that is its base, or on a file with standard
    fields such as `prompt` and `completion`.
    """
    base = base_run(recipe)
    has_base_columns = base and training_columns(base)
    if not (has_base_columns or recipe.data.columns) or _fits_its_columns(recipe):
        return recipe
    if base and has_base_columns:
        as_base = recipe.replace("data", columns=training_columns(base), format="auto")
        as_base = as_base.replace("sweep", metric="auto")
        if not recipe.rewards:
            as_base = as_base.replace(objective=Sft())
        if _fits_its_columns(as_base):
            log.info(f"The rows are read with the data.columns of the base, run {base.id}.")
            return as_base
    standard = recipe.replace("data", columns={}, format="auto")
    if (
        recipe.data.columns
        and _fits_its_columns(standard)
        and not _fills_a_format(standard, recipe)
    ):
        log.info("The rows have standard fields, so the run's data.columns are not applied.")
        return standard
    return recipe


def _warn_of_trained_rows(run: Run, held_out: HeldOutSet) -> None:
    """Warns of evaluation rows whose prompt the run or an earlier stage was trained on."""
    if rows := sets.trained_rows_in(held_out, trained_by(run)):
        log.warning(f"data.eval: {count(rows, 'row')} with a prompt that {run.id} was trained on.")


def _overridden_keys(overrides: list[str]) -> list[str]:
    """Returns the key of each override, and refuses any but `metrics` and those under `data`."""
    keys = [override.lstrip("+~").partition("=")[0] for override in overrides]
    for key in keys:
        if key == "data.shots":
            raise UserError("data.shots is for a model that is no run, and none is named.")
        if not key.startswith("data.") and key != "metrics":
            raise UserError(
                f"{key}: eval takes only metrics and keys under data and hardware, "
                "as data.eval=FILE."
            )
    return keys


def _recipe_for_rows(
    run: Run, overrides: list[str], overridden: list[str], needs_answers: bool
) -> Recipe:
    """Returns the run's recipe with the overrides applied, set up to read the rows to score."""
    # These keys steer training by a score, which the overrides may take away.
    recipe = run.recipe.replace("train", best_by="eval_loss", keep_best=False, patience=None)
    recipe = with_overrides(recipe, overrides)
    stored = [each for each in recipe.data.transforms if each in run.recipe.data.transforms]
    trust.require_for_transforms(run, stored, "; to leave it out, data.transform=null")
    if not _any_starts_with(overridden, "data.also_eval"):
        recipe = recipe.replace("data", also_eval=_available_further_sets(recipe))
    has_main_set = recipe.data.eval or run.summary.eval_examples
    if not has_main_set and (needs_answers or not recipe.data.also_eval):
        raise UserError(f"{run.path} held nothing out; type data.eval=FILE.")
    has_layout = _any_starts_with(overridden, "data.columns", "data.format")
    if _any_starts_with(overridden, "data.eval") and not has_layout:
        return _with_fitting_columns(recipe)
    return recipe


def _for_plain_text(recipe: Recipe, scan: Scan, keeps_metrics: bool) -> Recipe:
    """Returns the recipe without the rewards, `metrics` and restrictions that need answers.

    Plain text has no questions and answers to apply them to. With `keeps_metrics`, the user has
    named the metrics on the command line, so only the rewards are dropped.
    """
    if recipe.rewards:
        recipe = recipe.replace(objective=Sft()).replace("sweep", metric="auto")
    if keeps_metrics:
        return recipe
    forecasts = FORECAST_ERROR in recipe.metrics and "series" in scan.formats
    if recipe.metrics and not forecasts:
        log.info("This data has no answers, so only its losses are scored.")
    recipe = recipe.replace(metrics=[FORECAST_ERROR] if forecasts else [])
    return recipe.replace("data", choices=None, schema=None)


def _schema_for(
    run: Run, recipe: Recipe, scan: Scan | None, overridden: list[str]
) -> AnswerSchema | None:
    """Returns the schema to score a run with: its stored one, unless an override gives another."""
    data = recipe.data
    if not data.schema:
        return None
    if "data.schema" not in overridden or data.schema == run.recipe.data.schema == AUTO:
        return stored_schema(run)
    return _schema_of_overrides(recipe, scan)


def _schema_of_overrides(recipe: Recipe, scan: Scan | None) -> AnswerSchema:
    """Returns a schema that no run was trained with, so training answers need not follow it.

    It lets the model reason or call tools if the reference answers do.
    """
    data = recipe.data
    schema = given_schema(data) or schema_of(recipe.replace("data", bad_rows="drop"))
    assert schema
    rows = HeldOutSet("", scan).rows() if scan else []
    return schema.allowing(sorted({word for row in rows for word in needed_keywords(row, data)}))


def _with_fitting_scores(
    recipe: Recipe, scan: Scan | None, overridden: list[str], exact_match: bool, wants_answers: bool
) -> Recipe:
    """Returns the recipe with the metrics that the data allows, and `exact_match` if asked for."""
    if scan and not HeldOutSet("", scan).has_answers:
        if exact_match or wants_answers:
            flag = "--exact-match" if exact_match else "--out"
            raise UserError(
                f"{flag} needs questions and answers; this data is plain text. Name its fields "
                "with data.columns.prompt=NAME data.columns.completion=NAME."
            )
        recipe = _for_plain_text(recipe, scan, keeps_metrics="metrics" in overridden)
    if exact_match and "exact_match" not in map(name_of, recipe.metrics):
        recipe = recipe.replace(metrics=[*recipe.metrics, "exact_match"])
    return recipe


def _checked_sets(
    recipe: Recipe, scan: Scan | None, schema: AnswerSchema | None
) -> list[HeldOutSet]:
    held_out_sets = sets.held_out_sets(recipe, schema)
    warn_about_sets(recipe, held_out_sets)
    for note in scan.notes if scan else ():
        warn_once(note)
    return held_out_sets


def split_off_hardware(overrides: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns `eval`'s other overrides, and the values that it gives to keys under `hardware`."""
    hardware = chosen_hardware(list(filter(is_hardware_override, overrides)), "eval")
    return [line for line in overrides if not is_hardware_override(line)], hardware


def eval_request_for(
    run: Run, overrides: list[str], exact_match: bool, wants_answers: bool
) -> EvalRequest:
    """Checks and returns what to score a run on: `data.eval`, or else the rows that it held out.

    If `exact_match` is true, the metric of that name is added. `wants_answers` says that the caller
    needs generated answers, so data without questions is refused.
    """
    overrides, hardware = split_off_hardware(overrides)
    # Hydra would merge an empty dict into the run's columns, and so change nothing.
    overrides = [
        re.sub(r"^data\.columns=(\{\}|null)$", "~data.columns", line) for line in overrides
    ]
    overridden = _overridden_keys(overrides)
    is_new_file = _any_starts_with(overridden, "data.eval")

    recipe = _recipe_for_rows(run, overrides, overridden, exact_match or wants_answers)
    scan = sets.main_scan(recipe)
    is_plain_text = scan and not HeldOutSet("", scan).has_answers
    if scan and is_plain_text and is_new_file and scan.unused_fields and run.is_chat:
        warn_once(scan.unused_notice)
    recipe = _with_fitting_scores(recipe, scan, overridden, exact_match, wants_answers)
    if recipe.data.choices == run.recipe.data.choices == "auto":
        recipe = recipe.replace("data", choices=stored_choices(run))
    if schema := _schema_for(run, recipe, scan, overridden):
        recipe = recipe.replace("data", schema=schema.text)

    # Metrics that the user names in this very command need no further permission.
    stored_metrics = [] if "metrics" in overridden else recipe.metrics
    trust.require_for_scoring(run, recipe.rewards, stored_metrics)
    recipe = pin_judges(recipe)
    held_out_sets = _checked_sets(recipe, scan, schema)
    if scan and is_new_file:
        _warn_of_trained_rows(run, held_out_sets[0])
        if run.summary.has_images and not held_out_sets[0].scan.images:
            log.warning(f"{run.id} was trained on images, and no row of data.eval has one.")
    elif scan:
        _require_held_out_rows(run, recipe, held_out_sets[0], overridden)
    trust.require_base(run)
    import_metrics(recipe, held_out_sets)
    return EvalRequest(run, recipe, held_out_sets, hardware)


def sets_without_run(
    recipe: Recipe, overridden: list[str], exact_match: bool, wants_answers: bool
) -> tuple[Recipe, list[HeldOutSet]]:
    """Returns the recipe and the sets to score models on, if no run is scored beside them."""
    scan = sets.main_scan(recipe)
    if not scan and (wants_answers or not recipe.data.also_eval):
        raise UserError("No row is held out; type data.eval=FILE.")
    if scan and scan.unused_fields and not scan.has_conversations:
        warn_once(scan.unused_notice)
    recipe = pin_judges(_with_fitting_scores(recipe, scan, overridden, exact_match, wants_answers))
    schema = _schema_of_overrides(recipe, scan) if recipe.data.schema else None
    held_out_sets = _checked_sets(recipe, scan, schema)
    import_metrics(recipe, held_out_sets)
    return recipe, held_out_sets
