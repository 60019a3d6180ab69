"""Applies metrics and rewards to a model's answers, wherever those were generated."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from runner.config.schema import Recipe
from runner.config.scores import REWARD, ScoreName
from runner.data.rows.row import without_images
from runner.generation.replies import Reply
from runner.runs.summary import Rows
from runner.scoring.held_out_set import HeldOutSet, Question, twins_of_whole_numbers
from runner.scoring.metrics import Metric, RowScore
from runner.scoring.scored_answer import Prediction
from runner.scoring.user_functions import AFTER_TRAINING, TrainingProgress
from runner.system.console import warn_once

RowValues = dict[str, list[float | None]]
"""Maps a score's name to each answer's own score, in the order of the data's files."""
T = TypeVar("T")


@dataclass
class SetScores:
    """What a model scored on one held-out set."""

    rows: Rows = field(default_factory=dict)
    predictions: list[Prediction] = field(default_factory=list)
    """The generated answers in the order of the set's files, if any were needed."""
    values: RowValues = field(default_factory=dict)
    """The own score of each of `predictions`, by the score's name."""
    forecasts: np.ndarray | None = None
    """The quantiles forecast for the set's windows, before the band is calibrated."""


def prediction_for(question: Question, reference: str, reply: Reply) -> Prediction:
    """Pairs a reply with its question. `reference` is the row's answer without its reasoning."""
    calls = question.answer.get("tool_calls", [])
    conversation = list(map(without_images, question.prompt.messages))
    return Prediction(
        question.prompt.source,
        question.fields,
        question.prompt.text,
        Reply("", reference, tool_calls=calls).prediction,
        reply.prediction,
        reasoning=reply.reasoning or "",
        text=reply.text,
        confidence=reply.confidence,
        messages=conversation if question.is_given_as_turns else (),
        conversation=conversation,
    )


def with_labels_spelt_alike(predictions: list[Prediction]) -> list[Prediction]:
    """Spells references that are all whole numbers as the model does, with or without `.0`."""
    references = {prediction.reference for prediction in predictions}
    if len(twins_of_whole_numbers(references)) < len(references):
        return predictions
    twins = twins_of_whole_numbers({prediction.answer for prediction in predictions})
    return [
        replace(each, reference=twins.get(each.reference, each.reference)) for each in predictions
    ]


def in_digest_order(held_out: HeldOutSet, predictions: list[T]) -> dict[int, T]:
    """Returns the answers or their scores sorted as stored scores are, by a hash of each row.

    Each is keyed by its row's index in that order.
    """
    numbers = [question.number for question in held_out.questions]
    by_number = dict(zip(numbers, predictions, strict=True))
    positions = enumerate(held_out.order.tolist())
    return {position: by_number[number] for position, number in positions if number in by_number}


def total_rewards(scores: dict[Metric, list[RowScore]]) -> list[RowScore]:
    """Returns each answer's weighted sum of rewards. One that is better when lower is subtracted.

    As in TRL, a reward that does not apply adds nothing, and if none applies there is no sum.
    """
    weights = [-reward.cost(reward.weight or 0) for reward in scores]
    totals = []
    for row in zip(*scores.values(), strict=True):
        pairs = zip(weights, row, strict=True)
        terms = [weight * score.value for weight, score in pairs if score.value is not None]
        totals.append(RowScore.of(sum(terms) if terms else None))
    return totals


def score_answers(
    predictions: list[Prediction],
    metrics: Sequence[Metric],
    progress: TrainingProgress = AFTER_TRAINING,
    recipe: Recipe | None = None,
) -> dict[str, list[RowScore]]:
    """Returns each answer's score in each metric, after its total reward if some are rewards."""
    with redirect_stdout(sys.stderr):  # A user's function may print, and stdout is for results.
        scores = {metric: metric.score_rows(predictions, progress, recipe) for metric in metrics}
    by_name = {metric.name: row_scores for metric, row_scores in scores.items()}
    rewards = {metric: scores[metric] for metric in metrics if metric.weight is not None}
    if not rewards:
        return by_name
    return {str(ScoreName(metrics[0].held_out_set, REWARD)): total_rewards(rewards)} | by_name


def score_predictions(
    recipe: Recipe, held_out: HeldOutSet, predictions: list[Prediction], metrics: Sequence[Metric]
) -> SetScores:
    """Applies the metrics to a set's answers, and gives each answer the reasons of any judges."""
    # They are scored in the file's order, so that an error names the first row that has it.
    scores = score_answers(predictions, metrics, recipe=recipe)
    for name, row_scores in scores.items():
        for prediction, score in zip(predictions, row_scores, strict=True):
            if score.reason is not None:
                prediction.reasons[name] = score.reason
    rows = {
        name: [score.sums for score in in_digest_order(held_out, row_scores).values()]
        for name, row_scores in scores.items()
    }
    values = {name: [score.value for score in row_scores] for name, row_scores in scores.items()}
    for name, row_values in values.items():
        if all(value is None for value in row_values):
            warn_once(f"{name} is None for every held-out answer, so it has no score.")
    return SetScores(rows, predictions, values)
