"""A model's greedy answers to a held-out set, beside the references, and their scores."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress

import numpy as np

from runner.config.scores import REWARD
from runner.data.renderer import Unrenderable
from runner.data.rows.row import NO_ANSWER
from runner.errors import UserError
from runner.generation.answer_cache import Journal
from runner.generation.generator import Generator
from runner.generation.replies import Reply
from runner.generation.sampling import Sampling
from runner.runs.summary import Rows
from runner.scoring.metrics import Metric, Prediction
from runner.scoring.sets import HeldOutSet, Question
from runner.system.console import count, log

_SLACK_TOKENS = 16


def prediction_of(
    generator: Generator, question: Question, prompt: list[int], written: list[int] | None
) -> Prediction:
    assert generator.format
    asked, wanted, answer = question.prompt, question.answer, ""
    content = generator.format.split_reasoning(wanted)[1]
    reference = Reply("", content, tool_calls=wanted.get("tool_calls", [])).prediction
    if written is not None:
        reply = generator.reply(asked, prompt, written)
        answer = reply.prediction
        # The calls of some templates are not parsed, but can still be written to the letter.
        with suppress(UserError, Unrenderable):
            if (
                wanted != NO_ANSWER
                and reply.text.strip() == generator.ideal(asked, wanted)[0].strip()
            ):
                answer = reference
    return Prediction(asked.source, question.fields, asked.text, reference, answer)


def predict(
    generator: Generator, held_out: HeldOutSet, max_new_tokens: int | None, journal: Journal
) -> list[Prediction]:
    """One for each of the set's questions. A prompt that the model cannot take gets no answer."""
    questions, prompts, longest = held_out.questions, {}, 0
    for index, question in enumerate(questions):
        with suppress(UserError, Unrenderable):
            length = 0 if max_new_tokens else generator.ideal(question.prompt, question.answer)[1]
            prompts[index], longest = generator.encode(question.prompt), max(longest, length)
    limit = max_new_tokens or longest + max(longest // 2, _SLACK_TOKENS)
    answered = generator.tokens(list(prompts.values()), Sampling(limit, temperature=0), journal)
    written = dict(zip(prompts, answered, strict=True))
    predictions = [
        prediction_of(generator, question, prompts.get(index, []), written.get(index))
        for index, question in enumerate(questions)
    ]
    if journal.title and (cut := sum(not generator.ended(each) for each in written.values())):
        log.info(f"{journal.title}: {count(cut, 'answer')} cut off at data.max_new_tokens={limit}.")
    if journal.title and (refused := len(questions) - len(written)):
        log.warning(
            f"{journal.title}: {count(refused, 'row')} too long for the model, or refused by its "
            "template. Their answers count as empty."
        )
    return predictions


def in_digest_order(held_out: HeldOutSet, predictions: list[Prediction]) -> dict[int, Prediction]:
    """By the row's place among the set's losses."""
    by_number = {q.number: each for q, each in zip(held_out.questions, predictions, strict=True)}
    return {at: by_number[n] for at, n in enumerate(held_out.order.tolist()) if n in by_number}


def reward_of(scores: dict[Metric, np.ndarray]) -> np.ndarray:
    """The rewards' weighted sum. One that is better when lower counts against it."""
    return np.sum([-each.cost(each.weight or 0) * x for each, x in scores.items()], 0)


def score_predictions(
    held_out: HeldOutSet, predictions: list[Prediction], metrics: Sequence[Metric]
) -> Rows:
    place = {id(each): n for n, each in enumerate(in_digest_order(held_out, predictions).values())}
    rows = {}
    with redirect_stdout(sys.stderr):  # A user's function may print.
        for metric in metrics:
            # In the file's order, so that an error names the first row that has it.
            scored = sorted((place[id(each)], metric.of_row(each)) for each in predictions)
            rows[metric.name] = [numbers for _, numbers in scored]
    if rewards := {m: np.array(rows[m.name])[:, 0] for m in metrics if m.weight is not None}:
        return {held_out.prefix + REWARD: [[x, 1] for x in reward_of(rewards).tolist()]} | rows
    return rows
