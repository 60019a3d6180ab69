"""Picks the training rows that `data.shots` puts before each prompt."""

from collections import Counter
from collections.abc import Sequence

from runner.config.schema import Recipe
from runner.data.rows.row import NO_ANSWER, Message, content_with_digests, without_images
from runner.data.scan import scan_data
from runner.errors import UserError
from runner.runs.cache import digest_value
from runner.scoring.held_out_set import HeldOutSet, Question, label_of
from runner.system.console import count

# The shots are picked from a sample, so that a large file need not fit in memory.
_SAMPLED_ROWS = 20_000


def _questions_in(messages: list[Message]) -> str:
    """Returns the user's words in a conversation, whatever their case and spacing."""
    text = " ".join(content_with_digests(turn) for turn in messages if turn["role"] == "user")
    return " ".join(text.casefold().split())


def _comparable(turns: list[Message]) -> list[Message]:
    return [without_images(turn) | {"content": content_with_digests(turn)} for turn in turns]


def _candidates(recipe: Recipe, scored: Sequence[HeldOutSet]) -> list[list[Message]]:
    """Returns the turns of each training row that has an answer, and whose prompt is not scored."""
    rows = min(recipe.data.max_rows or _SAMPLED_ROWS, _SAMPLED_ROWS)
    seen = {_questions_in(each.prompt.messages) for one in scored for each in one.questions}
    candidates = []
    for number, row, held_out in scan_data(recipe.replace("data", max_rows=rows)).rows():
        if held_out or not row.messages:
            continue
        question = Question.of(number, row)
        words = _questions_in(question.prompt.messages)
        if question.answer != NO_ANSWER and words not in seen:
            seen.add(words)
            turns = [turn for turn in question.prompt.messages if turn["role"] != "system"]
            candidates.append([*turns, question.answer])
    return candidates


def shots_for(recipe: Recipe, scored: Sequence[HeldOutSet] = ()) -> list[Message]:
    """Returns the turns of `data.shots` training rows, none of which has a prompt in `scored`.

    The rows are sampled by `data.split_seed`, whatever their order in the file. Every label gets
    a shot before any gets a second one.
    """
    data = recipe.data
    if not data.shots:
        return []
    candidates = _candidates(recipe, scored)
    if len(candidates) < data.shots:
        raise UserError(
            f"data.shots={data.shots}: data.train has only {count(len(candidates), 'row')} with "
            "an answer and with a prompt of its own that is not held out."
        )
    candidates.sort(key=lambda turns: digest_value([data.split_seed, _comparable(turns)]))
    labels = Counter[str]()
    ranks = []
    for turns in candidates:
        ranks.append(labels[label_of(turns[-1])])
        labels[label_of(turns[-1])] += 1
    picked = sorted(range(len(candidates)), key=ranks.__getitem__)[: data.shots]
    return [turn for index in picked for turn in candidates[index]]
