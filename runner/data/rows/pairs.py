"""Reads preference pairs, whose two sides are the chosen and the rejected conversation.

A side may be a text or a list of turns. The prompt may have its own field or be inside both sides.
"""

import os
import re
from dataclasses import replace
from typing import Any

from runner.data.files.records import RowError
from runner.data.rows.conversations import as_turns, read_turns, require_answer
from runner.data.rows.row import Message, Row
from runner.data.rows.values import answer_text

Field = tuple[Any, str]
"""A field's value, and the field's name for use in error messages."""
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
"""Matches the start of a turn in the transcripts of Anthropic's HH-RLHF and similar data sets."""
_UP_TO_LAST_SENTENCE_END = re.compile(r"(?s).*(\n|[.?!:]\s|[。？！])")
_UP_TO_LAST_SPACE = re.compile(r"(?s).*\s")


def read_pair(
    prompt_row: Row, prompt_name: str, chosen: Field, rejected: Field, from_arrow: bool
) -> Row:
    """Returns a preference pair as a `Row` of the chosen conversation, with `rejected` set.

    `prompt_row` holds the messages of the field `prompt_name`. If they end with an answer and there
    is no `chosen` value, that answer is the chosen one.
    """
    prompt = prompt_row.messages or []
    final_answer = None
    if prompt and prompt[-1]["role"] == "assistant":
        final_answer = prompt.pop()
        if chosen[0] is None:
            chosen = ([final_answer], prompt_name)
    chosen_row, rejected_row = _read_sides(prompt_row, prompt_name, chosen, rejected, from_arrow)
    chosen_messages = chosen_row.messages or []
    rejected_messages = rejected_row.messages or []
    answers = (chosen_messages[-1]["content"], rejected_messages[-1]["content"])
    if final_answer and final_answer["content"] not in answers:
        raise RowError(f"{prompt_name} ends with an answer that is neither side of the pair")
    chosen_row.prompt_turns = rejected_row.prompt_turns = _prompt_length(chosen_row, rejected_row)
    if not all(_occurs_in(message, chosen_messages) for message in prompt):
        chosen_row.unused_fields += (prompt_name.strip("`"),)
    chosen_row.rejected = rejected_row
    return chosen_row


def _read_sides(
    prompt_row: Row, prompt_name: str, chosen: Field, rejected: Field, from_arrow: bool
) -> list[Row]:
    """Returns a preference pair's chosen and rejected conversations as rows, prompt included."""
    fields = [chosen, rejected]
    turns_by_side = [as_turns(value, what) for value, what in fields]
    if turns_by_side == [None, None]:
        texts = [answer_text(value, what, from_arrow) for value, what in fields]
        turns_by_side = list(_turns_from_texts(prompt_row, prompt_name, texts))
    sides = []
    for turns, (value, what) in zip(turns_by_side, fields, strict=True):
        if not turns:
            turns = [{"role": "assistant", "content": answer_text(value, what, from_arrow)}]
        sides.append(_read_side(prompt_row, turns, what, from_arrow and type(value) is not str))
    return sides


def _read_side(prompt_row: Row, turns: list[Any], what: str, from_arrow: bool) -> Row:
    """Returns a preference pair's chosen or rejected `turns` as a row with a whole conversation.

    Whatever part of the prompt the turns do not repeat is put before them.
    """
    prompt = prompt_row.messages or []
    side = replace(prompt_row, messages=[], masked_turns=(), prompt_turns=0)
    try:
        first = next(iter(read_turns(Row("", ""), turns[:1], what, from_arrow)), None)
        first_role = first["role"] if first else None
        if prompt and first == prompt[-1] and first not in prompt[:-1]:
            # The side starts by repeating the prompt's last question.
            side.messages = prompt[:-1]
        elif first_role == "assistant":
            # The side holds only the answer.
            side.messages = list(prompt)
            side.prompt_turns = len(prompt)
        elif first_role != "system" and prompt and prompt[0]["role"] == "system":
            # The side holds its own prompt, but lacks the system message.
            side.messages = [prompt[0]]
        messages = read_turns(side, turns, what, from_arrow)
    except RowError as error:
        raise RowError(f"{what}, {error}") from None
    require_answer(messages, what)
    return side


def _prompt_length(chosen: Row, rejected: Row) -> int:
    """Returns how many leading messages of a preference pair's conversations are their prompt.

    Raises `RowError` if the chosen and the rejected conversation have different prompts.
    """
    chosen_messages = chosen.messages or []
    rejected_messages = rejected.messages or []
    length = chosen.prompt_turns or rejected.prompt_turns
    if not length:
        longest = min(len(chosen_messages), len(rejected_messages)) - 1
        while length < longest and chosen_messages[length] == rejected_messages[length]:
            length += 1
    if (
        chosen_messages[:length] != rejected_messages[:length]
        or chosen_messages[length]["role"] != "assistant"
        or rejected_messages[length]["role"] != "assistant"
    ):
        raise RowError("its two sides answer different prompts")
    return length


def _occurs_in(message: Message, conversation: list[Message]) -> bool:
    text = message["content"].strip()
    return any(text in turn["content"] for turn in conversation)


def _turns_from_texts(row: Row, prompt_name: str, texts: list[str]) -> list[list[Message]]:
    """Returns the turns of a preference pair whose `chosen` and `rejected` values are strings.

    If the last question in `row` is the start of a "Human: ... Assistant:" transcript, it is
    removed from `row` and put in front of both texts.
    """
    prompt = row.messages or []
    question = prompt[-1]["content"] if prompt and prompt[-1]["role"] == "user" else ""
    if _SPEAKER.match(question) and question.rstrip().endswith("Assistant:"):
        texts = [question + text for text in texts]
        question = ""
        prompt.pop()
    if not any(turn["role"] == "user" for turn in prompt):
        if all(map(_SPEAKER.match, texts)):
            return [_transcript_turns(text) for text in texts]
        return _split_at_shared_prefix(row, texts)
    if " " in question and all(text.startswith(question) for text in texts):
        name = prompt_name.strip("`")
        row.notes += (f"Some answers repeat their prompt. If all do, type data.ignore={name}.",)
    return [[{"role": "assistant", "content": text}] for text in texts]


def _transcript_turns(transcript: str) -> list[Message]:
    """Splits a "Human: ... Assistant: ..." transcript into turns."""
    pieces = _SPEAKER.split(transcript)[1:]
    return [
        {"role": speaker, "content": content}
        for speaker, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]


def _split_at_shared_prefix(row: Row, texts: list[str]) -> list[list[Message]]:
    """Splits a preference pair's two texts into a question, which is their prefix, and two answers.

    The shared prefix is shortened to end with a line or a sentence, or else with a word. A row is
    refused if an unused field could be the real prompt, because two bare answers may also start
    alike.
    """
    for name in row.unused_fields:
        value = (row.fields or {}).get(name)
        if name and type(value) is str and " " in value:
            raise RowError(
                f"is `{name}` its prompt? Type data.columns.prompt={name}, or if each side holds "
                f"the prompt, data.ignore={name}"
            )
    # Leaving out each text's last character ensures that no answer is empty.
    prefix = os.path.commonprefix([text.rstrip()[:-1] for text in texts])
    match = _UP_TO_LAST_SENTENCE_END.match(prefix) or _UP_TO_LAST_SPACE.match(prefix)
    prompt = match[0] if match else ""
    if not prompt.strip():
        raise RowError("its sides start with no common prompt; name one with data.columns.prompt")
    row.notes += ("Pairs have no field for their prompt, so it is what both sides start with.",)
    question = {"role": "user", "content": prompt.strip()}
    return [[question, {"role": "assistant", "content": text[len(prompt) :]}] for text in texts]
