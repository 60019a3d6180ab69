"""Checks before a model loads that the metrics and rewards can score the data's rows."""

from collections.abc import Iterable, Iterator, Sequence

from runner.config.schema import Recipe
from runner.config.scores import JSON_F1
from runner.data.rows.row import Message
from runner.data.scan import scan_data
from runner.endpoints.connection import require_client
from runner.errors import UserError
from runner.scoring.held_out_set import HeldOutSet, Question, label_of
from runner.scoring.json_fields import read_fields
from runner.scoring.metrics import Metric, metrics_of


def why_not_json(answer: Message) -> str | None:
    """Returns why `json_f1` cannot read a reference answer. A lone tool call is read as JSON."""
    text = label_of(answer)
    if calls := answer.get("tool_calls"):
        return "it is more than one tool call" if text or len(calls) > 1 else None
    try:
        read_fields(text)
    except ValueError as error:
        return f"{error}, in {text!r:.60}"
    return None


def require_json_references(metrics: Sequence[Metric], questions: Iterable[Question]) -> None:
    """Refuses a reference answer that is not JSON, if `json_f1` is among the metrics."""
    if not any(metric.kind == JSON_F1 for metric in metrics):
        return
    for question in questions:
        if reason := why_not_json(question.answer):
            raise UserError(
                f"{question.prompt.source}: {JSON_F1} compares with the row's answer, which is not "
                f"JSON: {reason}."
            )


def training_questions(recipe: Recipe) -> Iterator[Question]:
    """Yields GRPO's training rows, which are read only as far as they are needed."""
    for number, (_, row, held_out) in enumerate(scan_data(recipe).rows(every_field=True)):
        if not held_out:
            yield Question.of(number, row)


def import_metrics(recipe: Recipe, sets: list[HeldOutSet]) -> None:
    """Imports the user's functions, so that one that cannot be called is reported early."""
    if any("endpoint" in judge for judge in recipe.judges):
        require_client()
    for metric in metrics_of(recipe.scorers):
        if not metric.target:
            continue
        function = metric.function
        for held_out in sets:
            if held_out.metrics:
                whose = f"data.also_eval.{held_out.name}" if held_out.name else "the held-out rows"
                function.require_columns((row.fields or {} for row in held_out.rows()), whose)


def require_reward_columns(recipe: Recipe) -> None:
    """Refuses a reward with TRL's signature that needs a column which no training row has."""
    for reward in metrics_of(recipe.rewards):
        if reward.target:
            rows = (question.fields for question in training_questions(recipe))
            reward.function.require_columns(rows, "the training rows")
