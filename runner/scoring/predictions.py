"""Generates a model's greedy answers to a held-out set, and applies metrics to them."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import TypeVar

from runner.config.scores import REWARD, ScoreName
from runner.data.renderer import Unrenderable
from runner.data.rows.row import NO_ANSWER
from runner.errors import UserError
from runner.generation.answer_cache import AnswerCache, Generated
from runner.generation.generator import Generator
from runner.generation.replies import Reply
from runner.generation.sampling import Sampling
from runner.runs.summary import Rows
from runner.scoring.held_out_set import HeldOutSet, Question, twins_of_whole_numbers
from runner.scoring.metrics import Metric, RowScore
from runner.scoring.scored_answer import Prediction
from runner.scoring.user_functions import AFTER_TRAINING, TrainingProgress
from runner.system.console import count, log, warn_once

_SLACK_TOKENS = 16
RowValues = dict[str, list[float | None]]
"""Maps a score's name to each answer's own score, in the order of the data's files."""
T = TypeVar("T")


def prediction_of(
    generator: Generator, question: Question, prompt: list[int], generated: Generated | None
) -> Prediction:
    """Pairs the generated tokens with the question's reference answer, both as plain text."""
    assert generator.format
    expected = question.answer
    content = generator.format.split_reasoning(expected)[1]
    reference = Reply("", content, tool_calls=expected.get("tool_calls", [])).prediction
    reply = Reply("", "")
    answer = ""
    if generated is not None:
        reply = generator.reply(question.prompt, prompt, generated.tokens)
        answer = reply.prediction
        # Some templates' tool calls cannot be parsed, but a reply can still match to the letter.
        if expected != NO_ANSWER:
            with suppress(UserError, Unrenderable):
                expected_text, _ = generator.render_answer(question.prompt, expected)
                if reply.text.strip() == expected_text.strip():
                    answer = reference
    return Prediction(
        question.prompt.source,
        question.fields,
        question.prompt.text,
        reference,
        answer,
        reasoning=reply.reasoning or "",
        text=reply.text,
        token_ids=generated.tokens if generated else (),
        confidence=generated.confidence if generated else None,
        messages=question.prompt.messages if question.is_given_as_turns else (),
    )


def predict(
    generator: Generator,
    held_out: HeldOutSet,
    max_new_tokens: int | None,
    answer_cache: AnswerCache,
) -> list[Prediction]:
    """Generates the model's greedy answer to each question of a held-out set.

    A prompt that is too long, or that the chat template refuses, gets an empty answer. Without
    `max_new_tokens`, an answer may be half as long again as the longest reference answer.
    """
    prompts = {}
    longest = 0
    for index, question in enumerate(held_out.questions):
        with suppress(UserError, Unrenderable):
            length = 0
            if not max_new_tokens:
                _, length = generator.render_answer(question.prompt, question.answer)
            prompts[index] = generator.encode(question.prompt)
            longest = max(longest, length)
    limit = max_new_tokens or longest + max(longest // 2, _SLACK_TOKENS)
    greedy = Sampling(limit, temperature=0)
    answers = generator.generate(list(prompts.values()), greedy, answer_cache)
    generated = dict(zip(prompts, answers, strict=True))
    if answer_cache.title:
        cut_off = sum(not generator.ended(answer.tokens) for answer in generated.values())
        _report_incomplete(
            answer_cache.title, cut_off, limit, len(held_out.questions) - len(generated)
        )
    predictions = [
        prediction_of(generator, question, prompts.get(index, []), generated.get(index))
        for index, question in enumerate(held_out.questions)
    ]
    return predictions if held_out.choices else with_labels_spelt_alike(predictions)


def with_labels_spelt_alike(predictions: list[Prediction]) -> list[Prediction]:
    """Spells references that are all whole numbers as the model does, with or without `.0`."""
    references = {prediction.reference for prediction in predictions}
    if len(twins_of_whole_numbers(references)) < len(references):
        return predictions
    twins = twins_of_whole_numbers({prediction.answer for prediction in predictions})
    return [
        replace(each, reference=twins.get(each.reference, each.reference)) for each in predictions
    ]


def _report_incomplete(title: str, cut_off: int, limit: int, refused: int) -> None:
    if cut_off:
        log.info(f"{title}: {count(cut_off, 'answer')} cut off at data.max_new_tokens={limit}.")
    if refused:
        log.warning(
            f"{title}: {count(refused, 'row')} too long for the model, or refused by its "
            "template. Their answers count as empty."
        )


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
) -> dict[str, list[RowScore]]:
    """Returns each answer's score in each metric, after its total reward if some are rewards."""
    with redirect_stdout(sys.stderr):  # A user's function may print, and stdout is for results.
        scores = {metric: metric.score_rows(predictions, progress) for metric in metrics}
    by_name = {metric.name: row_scores for metric, row_scores in scores.items()}
    rewards = {metric: scores[metric] for metric in metrics if metric.weight is not None}
    if not rewards:
        return by_name
    return {str(ScoreName(metrics[0].held_out_set, REWARD)): total_rewards(rewards)} | by_name


def score_predictions(
    held_out: HeldOutSet, predictions: list[Prediction], metrics: Sequence[Metric]
) -> tuple[Rows, RowValues]:
    """Returns the sums of each row in the order of its digest, and its own scores in file order."""
    # They are scored in the file's order, so that an error names the first row that has it.
    scores = score_answers(predictions, metrics)
    rows = {
        name: [score.sums for score in in_digest_order(held_out, row_scores).values()]
        for name, row_scores in scores.items()
    }
    values = {name: [score.value for score in row_scores] for name, row_scores in scores.items()}
    for name, row_values in values.items():
        if all(value is None for value in row_values):
            warn_once(f"{name} is None for every held-out answer, so it has no score.")
    return rows, values
