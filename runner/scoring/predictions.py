"""Generates a model's greedy answers to a held-out set."""

from contextlib import suppress
from dataclasses import replace

from runner.data.renderer import Unrenderable
from runner.data.rows.row import NO_ANSWER
from runner.errors import UserError
from runner.generation.answer_cache import AnswerCache, Generated
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator, PromptTooLong
from runner.generation.replies import Reply
from runner.scoring.answer_scores import prediction_for, with_labels_spelt_alike
from runner.scoring.held_out_set import HeldOutSet, Question
from runner.scoring.scored_answer import Prediction
from runner.system.console import count, log

_SLACK_TOKENS = 16


def prediction_of(
    generator: Generator, question: Question, prompt: list[int], generated: Generated | None
) -> Prediction:
    """Pairs the generated tokens with the question's reference answer, both as plain text."""
    assert generator.format
    expected = question.answer
    content = generator.format.split_reasoning(expected)[1]
    if generated is None:
        return prediction_for(question, content, Reply("", ""))
    reply = generator.reply(question.prompt, prompt, generated.tokens)
    prediction = prediction_for(question, content, reply)
    answer = prediction.answer
    # Some templates' tool calls cannot be parsed, but a reply can still match to the letter.
    if expected != NO_ANSWER:
        with suppress(UserError, Unrenderable):
            expected_text, _ = generator.render_answer(question.prompt, expected)
            if reply.text.strip() == expected_text.strip():
                answer = prediction.reference
    return replace(
        prediction, answer=answer, token_ids=generated.tokens, confidence=generated.confidence
    )


def predict(
    generator: Generator,
    held_out: HeldOutSet,
    max_new_tokens: int | None,
    answer_cache: AnswerCache,
) -> list[Prediction]:
    """Generates the model's greedy answer to each question of a held-out set.

    A prompt that is too long, or that the chat template refuses, gets an empty answer. Without
    `max_new_tokens`, an answer may be half as long again as the longest reference answer, and at
    least as long as in `generate` if a row has no reference.
    """
    prompts = {}
    longest = least = 0
    for index, question in enumerate(held_out.questions):
        try:
            length = 0
            if question.answer == NO_ANSWER:
                least = Sampling.max_new_tokens
            elif not max_new_tokens:
                _, length = generator.render_answer(question.prompt, question.answer)
            prompts[index] = generator.encode(question.prompt)
            longest = max(longest, length)
        except (UserError, Unrenderable) as error:
            if generator.shots and isinstance(error, PromptTooLong):
                raise UserError(f"{question.prompt.source}: {error}") from None
    limit = max_new_tokens or max(least, longest + max(longest // 2, _SLACK_TOKENS))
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


def _report_incomplete(title: str, cut_off: int, limit: int, refused: int) -> None:
    if cut_off:
        log.info(f"{title}: {count(cut_off, 'answer')} cut off at data.max_new_tokens={limit}.")
    if refused:
        log.warning(
            f"{title}: {count(refused, 'row')} too long for the model, or refused by its "
            "template. Their answers count as empty."
        )
