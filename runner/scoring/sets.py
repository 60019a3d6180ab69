"""Builds and checks the held-out sets that a recipe is scored on, without importing torch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from runner.config.judge_entries import is_judge
from runner.config.objective_settings import Grpo, Sft
from runner.config.schema import Recipe
from runner.config.scores import (
    FORECAST_COMPANIONS,
    FORECAST_ERROR,
    JSON_F1,
    LOG_PROB_METRICS,
    PREFERENCE_ACCURACY,
    REWARD,
    ScoreName,
)
from runner.config.sources import Source
from runner.data.rows.formats import WrongRowKind
from runner.data.scan import Scan, scan_data, trained_by
from runner.data.schemas.json_schema import AnswerSchema
from runner.data.survey import HasBadRows
from runner.errors import UserError
from runner.runs.cache import digest_value
from runner.runs.folder import Run
from runner.runs.summary import Summary
from runner.scoring.held_out_set import HeldOutSet, label_of
from runner.scoring.metric_checks import (
    import_metrics,
    require_json_references,
    require_reward_columns,
    training_questions,
    why_not_json,
)
from runner.scoring.metrics import Metric, metrics_of
from runner.scoring.restrictions import choices_of, schema_of
from runner.system.console import warn_once

# A user's metric may not take one of these names, because scores are stored next to them in
# `summary.json`, in `metrics.jsonl` and in the output of `eval --json`.
_RESERVED_NAMES = {
    *Summary.model_fields, "auto", "kind", "examples", "perplexity", "p_values", "step", "loss",
    "samples", "learning_rate", "grad_norm", "tied_with_winner", *FORECAST_COMPANIONS,
    PREFERENCE_ACCURACY,
}  # fmt: skip
# Objectives other than SFT log figures under these names, so they are reserved there too.
_OBJECTIVE_FIGURES = {
    "train_accuracy", "margin", "kl", "answer_tokens", "answers_cut", "equal_groups",
}  # fmt: skip


def _with_schema(held_out: HeldOutSet, schema: AnswerSchema | None) -> HeldOutSet:
    """Returns the set with its references spelt by the schema, and its answers restricted to it."""
    return replace(held_out, scan=replace(held_out.scan, schema=schema))


def _follows_schema(held_out: HeldOutSet, schema: AnswerSchema) -> bool:
    """Returns whether any reference answer of the set follows the schema, or it has none."""
    answers = [question.answer["content"] for question in held_out.questions]
    return not any(answers) or any(map(schema.allows, answers))


def _as_sft(recipe: Recipe) -> Recipe:
    """Returns the recipe with the SFT objective, so that its rows are read as ordinary examples."""
    return recipe.replace(objective=Sft())


def _scan_sources(recipe: Recipe, sources: list[Source], key: str, **changes: Any) -> Scan:
    """Reads and checks `sources` alone, with the recipe's `data` settings and `changes` to them.

    No rows are held out of them. Errors name the recipe key `key`, where the sources are listed.
    """
    settings = {"eval": None, "holdout": 0.0, "max_rows": None, "also_eval": {}, **changes}
    sources = list(map(recipe.data.with_training_names, sources))
    as_training_data = recipe.replace("data", train=sources, schema=None, **settings)
    as_training_data = as_training_data.replace("vocab", tokens=None)
    try:
        return scan_data(as_training_data, is_scored_set=True)
    except UserError as error:
        if isinstance(error, WrongRowKind) and recipe.objective.kind != "sft":
            with suppress(UserError):  # SFT rows still have a loss, and answers to score.
                return scan_data(_as_sft(as_training_data), is_scored_set=True)
        if recipe.judges and (scan := _scan_of_bare_prompts(as_training_data)):
            return scan
        raise type(error)(str(error).replace("data.train", key)) from None


def linked_images_of_set(recipe: Recipe, name: str) -> str | None:
    """Returns a digest that covers the images of a set in `data.also_eval`, if it has any."""
    with suppress(UserError):  # A faulty set is reported when it is needed.
        scan = _scan_sources(recipe, recipe.data.also_eval[name], f"data.also_eval.{name}")
        return digest_value(scan.digests(held_out=False).tolist()) if scan.images else None
    return None


def _scan_of_bare_prompts(recipe: Recipe) -> Scan | None:
    """Reads rows that lack answers as GRPO would, for a judge. Returns None for any other data."""
    with suppress(UserError):
        scan = scan_data(recipe.replace(objective=Grpo(kind="grpo")), is_scored_set=True)
        if scan.first_unanswered:
            warn_once(f"{scan.first_unanswered} has no answer, so its set is scored by no loss.")
            return scan
    return None


def _loss_only_set(recipe: Recipe, name: str, **changes: Any) -> HeldOutSet:
    """Builds the set `name` of `data.also_eval` without metrics, so it is scored by loss alone."""
    if recipe.rewards:  # GRPO would read the rows as prompts, which have no loss.
        recipe = _as_sft(recipe)
    key = f"data.also_eval.{name}"
    return HeldOutSet(name, _scan_sources(recipe, recipe.data.also_eval[name], key, **changes))


def _is_same_task(further: HeldOutSet, main: HeldOutSet | None) -> bool:
    """Returns whether a `data.also_eval` set poses the same task as the main held-out set.

    Only then do the recipe's metrics apply to it. It must have answers and the main set's row
    formats and fields. If `data.choices` is set, at least one of its answers must be among them,
    and for `json_f1` at least one must be JSON.
    """
    if not further.has_answers:
        return False
    if main:
        has_same_formats = further.scan.formats.keys() <= main.scan.formats.keys()
        if not has_same_formats and main.scan.kind != "pairs":
            return False
        if not set(main.scan.unused_fields) <= set(further.scan.unused_fields):
            return False
    needs_json = any(metric.kind == JSON_F1 for metric in further.metrics)
    if needs_json and all(why_not_json(question.answer) for question in further.questions):
        return False
    if further.choices:
        return any(label_of(question.answer) in further.choices for question in further.questions)
    return True


def _further_set(
    recipe: Recipe,
    name: str,
    main: HeldOutSet | None,
    choices: list[str],
    schema: AnswerSchema | None,
) -> HeldOutSet:
    """Builds the set `name` of `data.also_eval`.

    The set gets the recipe's metrics only if it poses the same task as `main`, the held-out set
    from `data.eval` or `data.holdout`. Any other set is scored by its losses alone. That includes a
    set of which no answer follows the `schema`.
    """
    key = f"data.also_eval.{name}"
    try:
        scan = _scan_sources(recipe, recipe.data.also_eval[name], key)
    except HasBadRows:
        raise
    except UserError as error:
        with suppress(UserError):  # The recipe's format and columns may not fit this set.
            return _loss_only_set(recipe, name, format="auto", columns={})
        if isinstance(error, WrongRowKind):  # That error's advice is about training data.
            raise UserError(
                f"{key}: objective={recipe.objective.kind} cannot score these rows. Name their "
                "answers, as in {path: FILE, columns: {completion: chosen}}."
            ) from None
        raise
    further = HeldOutSet(name, scan, choices=choices)
    if scan.kind == "prompts" and not recipe.rewards:  # Only a judge can score such rows.
        judges = metrics_of(recipe.judges, further.prefix)
        return replace(_with_schema(further, schema), metrics=judges)
    if schema and not (further.has_answers and _follows_schema(further, schema)):
        return _loss_only_set(recipe, name) if scan.kind == "prompts" else further
    further = _with_schema(further, schema)
    with_metrics = replace(further, metrics=metrics_of(recipe.scorers, further.prefix))
    if with_metrics.metrics and _is_same_task(with_metrics, main):
        return with_metrics
    if scan.kind == "prompts":
        return _loss_only_set(recipe, name)
    return further


def _require_answers(metrics: Sequence[Metric], scan: Scan) -> None:
    """Refuses a row without a reference answer if a built-in metric needs one to compare with."""
    if not scan.first_unanswered:
        return
    for metric in metrics:
        if metric.needs_reference:
            raise UserError(
                f"{scan.first_unanswered}: {metric.name} compares with the row's answer, and none "
                "was found. Name its field with data.columns.completion."
            )


def _with_forecasts(recipe: Recipe, sets: list[HeldOutSet]) -> list[HeldOutSet]:
    """Marks the sets with numeric series for forecasting, if `metrics` has `forecast_error`."""
    if FORECAST_ERROR not in recipe.metrics:
        return sets
    if not recipe.adds_series_tokens:
        raise UserError(f"metrics: {FORECAST_ERROR} is for numeric series; see data.format=series.")
    return [
        replace(held_out, forecasts="series" in held_out.scan.formats and bool(held_out.windows))
        for held_out in sets
    ]


def main_scan(recipe: Recipe) -> Scan | None:
    """Reads and checks the data with the run's main held-out rows. Returns None if it has none.

    With `data.eval`, only those files are read, so the training files need not exist. The answers
    are as they were read, whatever `data.schema` is.
    """
    if recipe.data.eval:
        return _scan_sources(recipe, recipe.data.eval, "data.eval")
    scan = scan_data(recipe.replace("data", schema=None))
    return scan if scan.held_out_hash else None


def _main_set(recipe: Recipe, scan: Scan, choices: list[str]) -> HeldOutSet:
    """Builds the held-out set from `data.eval` or `data.holdout`.

    Refuses `metrics` or `data.choices` if its rows are plain text, which has no answers.
    """
    main = HeldOutSet("", scan, metrics_of(recipe.scorers), choices)
    if (main.metrics or choices) and not main.has_answers:
        key = "metrics" if main.metrics else "data.choices"
        raise UserError(
            f"{key}: the held-out rows are plain text, with no answers. Name their fields with "
            "data.columns.prompt=NAME data.columns.completion=NAME."
        )
    return main


def _refuse_reserved_names(recipe: Recipe) -> None:
    """Refuses a user's metric or reward function whose name a run uses for something else."""
    reserved = _RESERVED_NAMES
    if recipe.objective.kind != "sft":
        reserved = reserved | _OBJECTIVE_FIGURES
    for metric in metrics_of(recipe.scorers):
        hides_total_reward = metric.name == REWARD and metric.weight is None and recipe.rewards
        is_named_by_user = metric.target or metric.is_judge
        if is_named_by_user and (metric.name in reserved or hides_total_reward):
            raise UserError(
                f"{metric.recipe_key}: a run already has a `{metric.name}`; give it another `name`."
            )


def _require_ranking_scores(recipe: Recipe, sets: list[HeldOutSet]) -> None:
    """Refuses a `train.best_by` or `sweep.metric` that names a score which no held-out set has."""
    allowed = {"auto", *LOG_PROB_METRICS}
    for held_out in sets:
        allowed.update(held_out.loss_names, held_out.score_names)
    names = {"train.best_by": recipe.train.best_by, "sweep.metric": recipe.sweep.metric}
    for key, name in names.items():
        if name in allowed:
            continue
        if ScoreName.parse(name).held_out_set:
            raise UserError(f"{key}: {name} is not scored, as that set is not of the task's kind.")
        raise UserError(
            f"{key}: {name} is not scored, as no row for it is held out. Set data.eval."
        )


def held_out_sets(recipe: Recipe, schema: AnswerSchema | None = None) -> list[HeldOutSet]:
    """Returns the recipe's held-out sets: the main one, if any, then those of `data.also_eval`.

    Raises a UserError if a score that the recipe asks for cannot be computed on them. A given
    `schema` stands for `data.schema`, so that the training answers are not read for it.
    """
    _refuse_reserved_names(recipe)
    scan = main_scan(recipe)
    choices = choices_of(recipe)
    schema = schema or schema_of(recipe)
    main = _with_schema(_main_set(recipe, scan, choices), schema) if scan else None
    sets = [main] if main else []
    sets += [_further_set(recipe, name, main, choices, schema) for name in recipe.data.also_eval]
    sets = _with_forecasts(recipe, sets)
    for held_out in sets:
        if held_out.metrics:
            _require_answers(held_out.metrics, held_out.scan)
            require_json_references(held_out.metrics, held_out.questions)
    lacks_rows = metrics_of(recipe.metrics) and not any(held_out.metrics for held_out in sets)
    if lacks_rows and (scan or not scan_data(recipe).stages_trained_all):
        keys = "data.eval" if recipe.data.holdout else "data.eval or data.holdout"
        raise UserError(f"metrics: no row with an answer is held out. Set {keys}.")
    _require_ranking_scores(recipe, sets)
    if recipe.judges:
        _check_judged_images([each.scan for each in sets if each.metrics])
    return sets


def _check_judged_images(scans: list[Scan]) -> None:
    """Refuses a judge for rows that it could grade only by their images, which it does not see."""
    for scan in scans:
        if scan.images and scan.first_unanswered:
            raise UserError(
                f"{scan.first_unanswered}: a judge does not see images, so it needs a reference "
                "answer to compare with."
            )
        if scan.images:
            warn_once("A judge does not see images. It compares answers with their references.")


def check_sets(recipe: Recipe, import_functions: bool = True) -> list[HeldOutSet]:
    """Checks a recipe's `metrics`, rewards, `data.choices`, `data.schema` and `data.also_eval`.

    Returns its held-out sets. For a recipe with none of these keys, it reads no data and returns an
    empty list. `import_functions` also imports the user's metric and reward functions.
    """
    if recipe.rewards:
        _require_answers(metrics_of(recipe.scorers), scan_data(recipe))
        if any(map(is_judge, recipe.rewards)):
            _check_judged_images([scan_data(recipe)])
        require_json_references(metrics_of(recipe.rewards), training_questions(recipe))
    data = recipe.data
    asks_for_more_than_loss = recipe.scorers or data.also_eval or data.choices or data.schema
    sets = held_out_sets(recipe) if asks_for_more_than_loss else []
    if import_functions:
        require_reward_columns(recipe)
        import_metrics(recipe, sets)
    return sets


def trained_rows_in(held_out: HeldOutSet, trained: np.ndarray) -> int:
    """Counts the set's rows whose prompt, or whole plain text, is among the `trained` hashes."""
    return held_out.scan.count_among(trained, held_out.is_split_off)


def overlap_by_set(run: Run, sets: list[HeldOutSet]) -> dict[str, int]:
    """Returns a finished run's `Summary.overlap`, with new counts for `data.also_eval`'s sets."""
    overlap = {"": run.summary.overlap.get("", 0)}
    if further := [held_out for held_out in sets if not held_out.is_main]:
        trained = trained_by(run)
        overlap |= {held_out.name: trained_rows_in(held_out, trained) for held_out in further}
    return {name: rows for name, rows in overlap.items() if rows}
