"""Generates a model's greedy answers to a held-out set, and applies metrics to them."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

import numpy as np

from runner.config.scores import REWARD
from runner.data.renderer import Unrenderable
from runner.data.rows.row import NO_ANSWER
from runner.errors import UserError
from runner.generation.answer_cache import AnswerCache
from runner.generation.generator import Generator
from runner.generation.replies import Reply
from runner.generation.sampling import Sampling
from runner.runs.summary import Rows
from runner.scoring.held_out_set import HeldOutSet, Question
from runner.scoring.metrics import Metric, Prediction
from runner.system.console import count, log

_SLACK_TOKENS = 16


def prediction_of(
    generator: Generator, question: Question, prompt: list[int], generated: list[int] | None
) -> Prediction:
    """Pairs the generated tokens with the question's reference answer, both as plain text."""
    assert generator.format
    expected = question.answer
    content = generator.format.split_reasoning(expected)[1]
    reference = Reply("", content, tool_calls=expected.get("tool_calls", [])).prediction
    answer = ""
    if generated is not None:
        reply = generator.reply(question.prompt, prompt, generated)
        answer = reply.prediction
        # Some templates' tool calls cannot be parsed, but a reply can still match to the letter.
        if expected != NO_ANSWER:
            with suppress(UserError, Unrenderable):
                expected_text, _ = generator.render_answer(question.prompt, expected)
                if reply.text.strip() == expected_text.strip():
                    answer = reference
    source = question.prompt.source
    return Prediction(source, question.fields, question.prompt.text, reference, answer)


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
    answers = generator.tokens(list(prompts.values()), Sampling(limit, temperature=0), answer_cache)
    generated = dict(zip(prompts, answers, strict=True))
    if answer_cache.title:
        cut_off = sum(not generator.ended(answer) for answer in generated.values())
        _report_incomplete(
            answer_cache.title, cut_off, limit, len(held_out.questions) - len(generated)
        )
    return [
        prediction_of(generator, question, prompts.get(index, []), generated.get(index))
        for index, question in enumerate(held_out.questions)
    ]


def _report_incomplete(title: str, cut_off: int, limit: int, refused: int) -> None:
    if cut_off:
        log.info(f"{title}: {count(cut_off, 'answer')} cut off at data.max_new_tokens={limit}.")
    if refused:
        log.warning(
            f"{title}: {count(refused, 'row')} too long for the model, or refused by its "
            "template. Their answers count as empty."
        )


def in_digest_order(held_out: HeldOutSet, predictions: list[Prediction]) -> dict[int, Prediction]:
    """Returns the predictions sorted by a hash of each row's content, as per-row scores are.

    Each is keyed by its row's index in that order.
    """
    numbers = [question.number for question in held_out.questions]
    by_number = dict(zip(numbers, predictions, strict=True))
    positions = enumerate(held_out.order.tolist())
    return {position: by_number[number] for position, number in positions if number in by_number}


def reward_of(scores: dict[Metric, np.ndarray]) -> np.ndarray:
    """Returns the weighted sum of the rewards. A reward that is better when lower is subtracted."""
    terms = [-reward.cost(reward.weight or 0) * values for reward, values in scores.items()]
    return np.sum(terms, 0)


def score_predictions(
    held_out: HeldOutSet, predictions: list[Prediction], metrics: Sequence[Metric]
) -> Rows:
    """Returns each metric's row scores, and their weighted sum if some metrics are rewards."""
    ordered = in_digest_order(held_out, predictions).values()
    rows = {}
    with redirect_stdout(sys.stderr):  # A user's function may print, and stdout is for results.
        for metric in metrics:
            # They are scored in the file's order, so that an error names the first row that has it.
            scores = {id(prediction): metric.score_row(prediction) for prediction in predictions}
            rows[metric.name] = [scores[id(prediction)] for prediction in ordered]
    rewards = {
        metric: np.array(rows[metric.name])[:, 0] for metric in metrics if metric.weight is not None
    }
    if not rewards:
        return rows
    totals = [[total, 1] for total in reward_of(rewards).tolist()]
    return {held_out.prefix + REWARD: totals} | rows
