"""The data for `eval`, `generate` and `forecast`, read before any model library is imported."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runner.config.compose import compose, with_overrides
from runner.config.objective_settings import Sft
from runner.config.schema import Data, Recipe
from runner.config.scores import FORECAST_ERROR, name_of
from runner.config.sources import Column, Source
from runner.data.rows.prompts import PromptRow, read_prompt_rows
from runner.data.rows.row import BadRow
from runner.data.scan import Scan, first_notes, scan_data
from runner.errors import UserError
from runner.runs import trust
from runner.runs.cache import digest_value
from runner.runs.folder import Run
from runner.runs.lineage import base_run, changed_files
from runner.runs.summary import Lineage
from runner.scoring import sets
from runner.series.reader import read_series
from runner.series.timeline import NumberSeries
from runner.system.console import count, log, warn_once

_HARDWARE_KEYS = ("device", "precision", "quantization", "matmul_precision", "threads",
                  "tokens_per_pass", "padded")  # fmt: skip


@dataclass(frozen=True)
class EvalRequest:
    run: Run
    recipe: Recipe
    """The run's, with what was typed."""
    sets: list[sets.HeldOutSet]
    hardware: dict[str, Any]
    """The keys under `hardware` that were typed."""


def _require_held_out_rows(
    run: Run, recipe: Recipe, found: sets.HeldOutSet, typed: list[str]
) -> None:
    """Split anew, an edited file would give rows that the run was trained on."""
    rows = hashlib.sha256(np.sort(found.scan.digests(found.is_split_off)[:, 0]).data).hexdigest()
    stored = (run.summary.lineage or Lineage()).held_out_hash
    if stored in (rows, digest_value([rows, run.recipe.data.loss_on])):
        return
    moved = any(key.startswith("data.train") for key in typed)
    has_data_keys = any(key.startswith("data.") for key in typed)
    if not moved and (changed := changed_files(run, recipe.data.eval or recipe.data.train)):
        raise UserError(
            f"{changed[0]} has changed since run {run.id} was trained, so the rows that it held "
            "out are not known. Put it back, or type data.eval=FILE. summary.json has the scores."
        )
    if not (recipe.data.eval or has_data_keys):
        raise UserError(
            f"This release reads the data of run {run.id} otherwise, so the rows that it held out "
            "are not known. Type data.eval=FILE. summary.json has the scores."
        )
    doubt = "" if recipe.data.eval else ", and it may have been trained on some"
    log.warning(f"These are not the very rows that run {run.id} held out{doubt}.")


def _sets_at_hand(recipe: Recipe) -> Iterator[tuple[str, list[Source]]]:
    """A run may have been handed on without the files of its further sets."""
    for name, sources in recipe.data.also_eval.items():
        try:
            _ = [source.files() for source in sources if not source.on_hub]
            yield name, sources
        except UserError as error:
            log.warning(f"data.also_eval.{name} is left out. {error}")


def _columns_of(run: Run) -> dict[Column, str]:
    data = run.recipe.data
    return data.complete(data.train[0]).columns or {}


def _scan_if_readable(recipe: Recipe) -> Scan | None:
    try:
        return sets.main_scan(recipe)
    except UserError:
        return None


def _read_as_its_base_did(recipe: Recipe) -> Recipe:
    """A stage is often scored on the file of the run that it refines, which has other columns."""
    parent = base_run(recipe)
    if not (parent and (columns := _columns_of(parent))):
        return recipe
    own = _scan_if_readable(recipe)
    if own and (own.has_conversations or not own.unused_fields):
        return recipe
    as_base = recipe.replace("data", columns=columns, format="auto").replace("sweep", metric="auto")
    as_base = as_base if recipe.rewards else as_base.replace(objective=Sft())
    if not _scan_if_readable(as_base):
        return recipe
    log.info(f"The rows are read with the data.columns of the base, run {parent.id}.")
    return as_base


def _warn_of_trained_rows(run: Run, found: sets.HeldOutSet) -> None:
    """As far as the training files are still here and the same."""
    data = run.recipe.data
    with suppress(UserError):
        if any(each.on_hub for each in data.train + (data.eval or [])):
            return
        if not changed_files(run, data.train) and (rows := found.overlap(scan_data(run.recipe))):
            log.warning(
                f"data.eval: {count(rows, 'row')} with a prompt that {run.id} was trained on."
            )


def _chosen_hardware(overrides: list[str]) -> dict[str, Any]:
    """What a profile such as `hardware=cpu` and keys under `hardware` set."""
    if not overrides:
        return {}
    composed = compose(overrides)
    chosen = {key.removeprefix("hardware.") for key in composed.typed}
    if "hardware" in chosen:
        chosen |= composed.written["hardware"].keys() & _HARDWARE_KEYS
    if others := sorted(chosen - {"hardware", *_HARDWARE_KEYS}):
        raise UserError(
            f"hardware.{others[0]} applies only to training. "
            f"eval takes {', '.join(_HARDWARE_KEYS)}."
        )
    return composed.recipe.hardware.model_dump(include=chosen)


def eval_request_for(
    run: Run, overrides: list[str], exact_match: bool, wants_answers: bool
) -> EvalRequest:
    """The rows to score a run on: `data.eval`, or else those that it held out."""
    of_hardware = [each for each in overrides if re.match(r"\+*hardware[.=]", each)]
    overrides = [each for each in overrides if each not in of_hardware]
    hardware = _chosen_hardware(of_hardware)
    typed = [each.lstrip("+~").partition("=")[0] for each in overrides]
    if others := [key for key in typed if not key.startswith("data.") and key != "metrics"]:
        raise UserError(
            f"{others[0]}: eval takes only metrics and keys under data and hardware, "
            "as data.eval=FILE."
        )
    unsteered = {"best_by": "eval_loss", "keep_best": False, "patience": None}
    recipe = with_overrides(run.recipe.replace("train", **unsteered), overrides)
    if not any(key.startswith("data.also_eval") for key in typed):
        recipe = recipe.replace("data", also_eval=dict(_sets_at_hand(recipe)))
    answered = exact_match or wants_answers
    if not (
        recipe.data.eval or run.summary.eval_examples or (recipe.data.also_eval and not answered)
    ):
        raise UserError(f"{run.path} held nothing out; type data.eval=FILE.")
    is_new_file = any(key.startswith("data.eval") for key in typed)
    if is_new_file and not any(key.startswith(("data.columns", "data.format")) for key in typed):
        recipe = _read_as_its_base_did(recipe)
    scan = sets.main_scan(recipe)
    is_text = scan and not sets.HeldOutSet("", scan).has_answers
    if scan and is_text and is_new_file and scan.unused_fields and run.is_chat:
        warn_once(scan.unused_notice)
    if is_text and answered:
        flag = "--exact-match" if exact_match else "--out"
        raise UserError(f"{flag} needs questions and answers; this data is plain text.")
    if is_text and recipe.rewards:  # There is no prompt to earn a reward on.
        recipe = recipe.replace(objective=Sft()).replace("sweep", metric="auto")
    if scan and is_text and "metrics" not in typed:
        kept = [
            each for each in recipe.metrics if each == FORECAST_ERROR and "series" in scan.formats
        ]
        if recipe.metrics and not kept:
            log.info("This data has no answers, so only its losses are scored.")
        recipe = recipe.replace(metrics=kept).replace("data", choices=None)
    if exact_match and "exact_match" not in map(name_of, recipe.metrics):
        recipe = recipe.replace(metrics=[*recipe.metrics, "exact_match"])
    if recipe.data.choices == run.recipe.data.choices == "auto":
        recipe = recipe.replace("data", choices=sets.stored_choices(run))
    trust.require_for_scoring(run, recipe.rewards, [] if "metrics" in typed else recipe.metrics)
    sets.warn_about_sets(recipe, found := sets.held_out_sets(recipe))
    for note in scan.notes if scan else []:
        warn_once(note)
    if scan and is_new_file:
        _warn_of_trained_rows(run, found[0])
    elif scan:
        _require_held_out_rows(run, recipe, found[0], typed)
    trust.require_base(run)
    sets.import_metrics(recipe)
    return EvalRequest(run, recipe, found, hardware)


def prompts_for(run: Run, file: Path, column: str | None) -> list[PromptRow]:
    """A file's rows, read with the run's own columns unless `column` names the prompt."""
    own = {str(field): name for field, name in _columns_of(run).items()}
    columns = {"prompt": column} if column else own
    return read_prompt_rows(file, columns, run.recipe.data.ignore, bool(column))


def read_all_series(
    file: str, column: str | None, names: str | None, trained_on: Data
) -> list[NumberSeries]:
    """Columns that are not named are those that the run was trained on, if the file has them."""
    typed: dict[Column, str | None] = {"values": column, "series": names}
    source = Source(path=file, columns={field: name for field, name in typed.items() if name})
    trained = (
        each for each in map(trained_on.complete, trained_on.train) if each.format == "series"
    )
    found = []
    for each in read_series(source, trained_on.ignore, next(trained).columns):
        if isinstance(each, BadRow):
            raise UserError(f"{each.source}: {each.reason}")
        found.append(each)
    for note in first_notes([note for each in found for note in each.notes]):
        log.warning(note)
    return found
