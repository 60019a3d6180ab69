"""Warns of held-out sets whose scores would be missing or misleading."""

from runner.config.schema import Recipe
from runner.config.scores import FORECAST_ERROR
from runner.data.scan import Scan
from runner.data.schemas.training_answers import fault_of
from runner.scoring.held_out_set import HeldOutSet, Question, label_of
from runner.scoring.sets import trained_rows_in
from runner.system.console import count, log


def warn_about_sets(recipe: Recipe, sets: list[HeldOutSet], training: Scan | None = None) -> None:
    """Logs warnings about held-out sets whose scores would be missing or misleading.

    If the `training` data is given, the sets of `data.also_eval` are also checked for prompts that
    occur in it.
    """
    # This is not an error, because the last run before a real forecast holds nothing out.
    if FORECAST_ERROR in recipe.metrics and not any(held_out.forecasts for held_out in sets):
        needed = recipe.data.series.history + 2 * recipe.data.series.horizon
        log.warning(
            f"{FORECAST_ERROR} is not scored, as no window is held out. That takes data.holdout "
            f"and a series of {needed:,} values."
        )
    if recipe.rewards and (recipe.data.choices or recipe.data.schema):
        key = "data.choices" if recipe.data.choices else "data.schema"
        log.warning(f"{key} restricts only the held-out answers, and not GRPO's samples.")
    any_set_has_metrics = any(held_out.metrics for held_out in sets)
    for held_out in sets:
        where = "" if held_out.is_main else f"data.also_eval.{held_out.name}: "
        overlap = 0
        if training and not held_out.is_main:
            overlap = trained_rows_in(held_out, training.trained_hashes)
        if overlap:
            log.warning(f"{where}{count(overlap, 'row')} with a prompt that is trained on too.")
        if any_set_has_metrics and not held_out.metrics:
            kind = " and ".join(held_out.scan.formats)
            log.info(f"{where}its {kind} rows are not of the task's kind, so they get no metrics.")
        if outside := _outside_choices(held_out):
            first = outside[0]
            log.warning(
                f"{where}{count(len(outside), 'held-out answer')} not among data.choices, and so "
                f"never given, as {label_of(first.answer)!r:.60} at {first.prompt.source}."
            )
        if faults := _outside_schema(held_out):
            log.warning(
                f"{where}{count(len(faults), 'held-out answer')} outside data.schema, and so never "
                f"given, as at {faults[0]}."
            )


def _outside_schema(held_out: HeldOutSet) -> list[str]:
    """Returns the place and the fault of each reference answer that breaks `data.schema`."""
    schema = held_out.scan.schema
    if not schema:
        return []
    faults = ((row.source, fault_of(row, schema, "last")) for row in held_out.rows())
    return [f"{source}: {fault}" for source, fault in faults if fault]


def _outside_choices(held_out: HeldOutSet) -> list[Question]:
    """Returns the scored questions whose reference answer `data.choices` does not allow."""
    if not (held_out.metrics and held_out.choices):
        return []
    allowed = {*held_out.choices, ""}
    return [question for question in held_out.questions if label_of(question.answer) not in allowed]
