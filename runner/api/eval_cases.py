"""Works out the rows and metrics that `eval` scores each named run and model on."""

from pathlib import Path

from runner.api.named_models import (
    ModelName,
    is_only_for_models,
    key_of,
    prompted_model,
    recipe_for_models,
    refuse_local_settings,
)
from runner.config.schema import Recipe
from runner.errors import UserError
from runner.evaluation import Case
from runner.runs.folder import Run
from runner.scoring.eval_request import (
    EvalRequest,
    eval_request_for,
    sets_without_run,
    split_off_hardware,
)
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.prompted_scores import PromptedRequest
from runner.system.console import log


def _cases(
    models: list[Run | ModelName],
    overrides: list[str],
    exact_match: bool,
    wants_answers: bool,
    output_dir: str | Path,
    trust_code: bool,
) -> list[Case]:
    runs = [model for model in models if isinstance(model, Run)]
    if len(runs) == len(models):
        return [eval_request_for(run, overrides, exact_match, wants_answers) for run in runs]
    of_runs = [line for line in overrides if not is_only_for_models(line)]
    requests = {run: eval_request_for(run, of_runs, exact_match, wants_answers) for run in runs}
    if all(isinstance(model, ModelName) and model.endpoint for model in models):
        refuse_local_settings(overrides)
    lines, hardware = split_off_hardware(overrides)
    recipe: Recipe
    sets: list[HeldOutSet]
    if runs:
        recipe, sets = requests[runs[0]].recipe, requests[runs[0]].sets
    else:
        first = next(model.name for model in models if isinstance(model, ModelName))
        recipe = recipe_for_models(first, lines, output_dir, trust_code, is_eval=True)
        recipe, sets = sets_without_run(recipe, [*map(key_of, lines)], exact_match, wants_answers)
    return [
        requests[model]
        if isinstance(model, Run)
        else PromptedRequest(prompted_model(model, recipe, lines, trust_code, sets), sets, hardware)
        for model in models
    ]


def _has_no_score(case: Case) -> bool:
    """Returns whether a model would get no score, as it has neither a loss nor a metric."""
    if isinstance(case, EvalRequest) or not (case.model.endpoint or case.model.shots):
        return False
    return not any(held_out.metrics for held_out in case.sets)


def cases_for(
    models: list[Run | ModelName],
    overrides: list[str],
    exact_match: bool,
    wants_answers: bool,
    output_dir: str | Path,
    trust_code: bool,
) -> list[Case]:
    """Returns what to score each run and each model on, all checked before any model loads.

    The models get the rows and the metrics of the first run, so that they can be compared with it.
    If one of them would have no score, `exact_match` is added for all.
    """
    cases = _cases(models, overrides, exact_match, wants_answers, output_dir, trust_code)
    if not (unscored := list(filter(_has_no_score, cases))):
        return cases
    if exact_match or not unscored[0].sets[0].has_answers:
        raise UserError(
            "A model with shots or behind an endpoint is scored by its answers, and this data is "
            "plain text. Name its fields with data.columns.prompt=NAME "
            "data.columns.completion=NAME."
        )
    log.info("A model with shots or behind an endpoint has no loss, so exact_match is scored.")
    return _cases(models, overrides, True, wants_answers, output_dir, trust_code)
