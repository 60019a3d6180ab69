"""A pair's two sides, as texts or chats, with their prompt apart or inside both."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

from runner.data.files.records import RowError
from runner.data.rows.conversations import read_turns, require_answer
from runner.data.rows.row import Message, Row
from runner.data.rows.values import required_text, unpacked

Field = tuple[Any, str]
"""A value, and how a message spells its field."""
# The transcripts of Anthropic's HH-RLHF, and of the many sets that follow it.
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
# Where a prompt may end in the text that two sides share: with a line or sentence, else a word.
_PROMPT_ENDS = (re.compile(r"(?s).*(\n|[.?!:]\s|[。？！])"), re.compile(r"(?s).*\s"))


def _is_turn(value: Any) -> bool:
    return type(value) is dict and any(
        {*keys} <= value.keys() for keys in (("role", "content"), ("from", "value"))
    )


def _as_turns(value: Any) -> list[Any] | None:
    """None for a text. In a table's cell, turns are JSON; so may an answer be, which stays text."""
    if type(value) is str and value.startswith(("[", "{")):
        with suppress(RowError):
            turns = _as_turns(unpacked(value, ""))
            return turns if turns and _is_turn(turns[0]) else None
    return value if type(value) is list else [value] if type(value) is dict else None


def _from_transcripts(texts: list[str]) -> list[list[Message]]:
    parts = (_SPEAKER.split(text)[1:] for text in texts)
    spoken = (zip(each[::2], each[1::2], strict=True) for each in parts)
    return [[{"role": who, "content": said} for who, said in each] for each in spoken]


def _from_whole_texts(row: Row, texts: list[str]) -> list[list[Message]]:
    """Each holds the prompt and an answer. But answers to another field may start alike too."""
    others = {name: (row.fields or {})[name] for name in row.unused_fields}
    if name := next((name for name, x in others.items() if type(x) is str and " " in x), None):
        raise RowError(
            f"is `{name}` its prompt? Type data.columns.prompt={name}, or if each side holds the "
            f"prompt, data.ignore={name}"
        )
    shared = os.path.commonprefix([text.rstrip()[:-1] for text in texts])
    prompt = next((found[0] for end in _PROMPT_ENDS if (found := end.match(shared))), "")
    if not prompt.strip():
        raise RowError("its sides start with no common prompt; name one with data.columns.prompt")
    row.notes += ("Pairs have no field for their prompt, so it is what both sides start with.",)
    asked = {"role": "user", "content": prompt.strip()}
    return [[asked, {"role": "assistant", "content": text[len(prompt) :]}] for text in texts]


def _from_texts(row: Row, prompt: str, texts: list[str]) -> list[list[Message]]:
    """The turns of both sides. `row` loses its question if that is the start of a transcript."""
    before = row.messages or []
    question = before[-1]["content"] if before and before[-1]["role"] == "user" else ""
    if _SPEAKER.match(question) and question.rstrip().endswith("Assistant:"):
        texts, question = [before[-1]["content"] + text for text in texts], ""
        before.pop()
    if not any(turn["role"] == "user" for turn in before):
        is_transcript = all(map(_SPEAKER.match, texts))
        return _from_transcripts(texts) if is_transcript else _from_whole_texts(row, texts)
    if " " in question and all(text.startswith(question) for text in texts):
        name = prompt.strip("`")
        row.notes += (f"Some answers repeat their prompt. If all do, type data.ignore={name}.",)
    return [[{"role": "assistant", "content": text}] for text in texts]


def _side(asked: Row, turns: list[Any], what: str, from_arrow: bool) -> Row:
    before = asked.messages or []
    side = replace(asked, messages=[], masked_turns=(), prompt_turns=0)
    try:
        first = read_turns(Row("", ""), turns[:1], what, from_arrow)
        if (
            first and first == before[-1:] and first[0] not in before[:-1]
        ):  # It repeats the last question.
            side.messages = before[:-1]
        elif not first or first[0]["role"] != "assistant":  # It holds its prompt itself.
            has_system = first and first[0]["role"] == "system"
            side.messages = [turn for turn in before[:1] if turn["role"] == "system"]
            side.messages *= not has_system
        else:
            side.messages, side.prompt_turns = [*before], len(before)
        messages = read_turns(side, turns, what, from_arrow)
    except RowError as error:
        raise RowError(f"{what}, {error}") from None
    require_answer(messages, what)
    return side


def read_pair(asked: Row, prompt: str, chosen: Field, rejected: Field, from_arrow: bool) -> Row:
    """`asked` holds what the field named `prompt` does, which may end with the chosen answer."""
    before = asked.messages or []
    own = [before.pop()] if before and before[-1]["role"] == "assistant" else []
    fields = [(own, prompt) if own and chosen[0] is None else chosen, rejected]
    turns = [_as_turns(value) for value, _ in fields]
    if turns == [None, None]:
        turns = [*_from_texts(asked, prompt, [required_text(*field) for field in fields])]
    better, worse = (
        _side(
            asked,
            each or [{"role": "assistant", "content": required_text(value, what)}],
            what,
            from_arrow and type(value) is not str,
        )
        for each, (value, what) in zip(turns, fields, strict=True)
    )
    ours, theirs = better.messages or [], worse.messages or []
    if own and own[0]["content"] not in (ours[-1]["content"], theirs[-1]["content"]):
        raise RowError(f"{prompt} ends with an answer that is neither side of the pair")
    alike = takewhile(lambda both: both[0] == both[1], zip(ours[:-1], theirs[:-1], strict=False))
    shared = better.prompt_turns or worse.prompt_turns or len(list(alike))
    if ours[:shared] != theirs[:shared] or any(
        each[shared]["role"] != "assistant" for each in (ours, theirs)
    ):
        raise RowError("its two sides answer different prompts")
    better.prompt_turns = worse.prompt_turns = shared
    if not all(any(x["content"].strip() in turn["content"] for turn in ours) for x in before):
        better.unused_fields += (prompt.strip("`"),)
    better.rejected = worse
    return better
