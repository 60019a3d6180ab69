"""Turns OpenAI and ShareGPT conversations into messages with four roles and string content."""

import json
from typing import Any

from runner.data.files.records import RowError, plain_name
from runner.data.rows import row_flags
from runner.data.rows.row import REASONING, Message, Row
from runner.data.rows.tools import read_calls
from runner.data.rows.values import (
    check_structure,
    is_null,
    kind_of,
    optional_text,
    required_text,
    unpacked,
)
from runner.errors import did_you_mean

_CALL = "function_call"  # ShareGPT's role for an assistant's turn whose value is a tool call
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", _CALL], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_KEPT_KEYS = ("name", "tool_call_id")
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_KNOWN_KEYS = {"role", "from", "content", "value", "tool_calls", _CALL}
_KNOWN_KEYS |= {*_KEPT_KEYS, *_REASONING_KEYS, *row_flags.TURN_FLAGS}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_turns(row: Row, turns: Any, what: str, from_arrow: bool = False) -> list[Message]:
    """Adds the turns to the row's messages, and notes in the row what else they say."""
    from_arrow = from_arrow and not isinstance(turns, str)
    turns = unpacked(turns, what)
    if not isinstance(turns, list):
        raise RowError(f"{what} is {kind_of(turns)}, not a list of turns")
    row.messages = messages = row.messages or []
    previous = next((m["role"] for m in reversed(messages) if m["role"] != "system"), None)
    masked = list(row.masked_turns)
    for number, turn in enumerate(turns, 1):
        try:
            message, trained = _message(row, turn, from_arrow)
        except RowError as error:
            raise RowError(f"turn {number}: {error}") from None
        role = message["role"]
        if role == "system":
            if message["content"].strip():
                messages.append(message)
            continue
        if role == previous == "assistant" and not message["content"]:
            # ShareGPT writes an answer and the calls that go with it as separate turns.
            if trained == (masked[-1:] == [len(messages) - 1]):
                raise RowError(f"turn {number} and the one before must be trained alike")
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            if thoughts := [
                each[REASONING] for each in (messages[-1], message) if REASONING in each
            ]:
                messages[-1][REASONING] = "\n\n".join(thoughts)
            continue
        if role == previous != "tool":
            raise RowError(f"turn {number} makes two {role} turns in a row")
        if role == "tool" and previous not in ("assistant", "tool"):
            raise RowError(f"turn {number} is a tool's result that follows no assistant turn")
        if not trained:
            masked.append(len(messages))
        messages.append(message)
        previous = role
    row.masked_turns = tuple(masked)
    return messages


def require_question(messages: list[Message], what: str) -> None:
    if not any(message["role"] == "user" for message in messages):
        raise RowError(f"{what} has no user turn")


def require_answer(messages: list[Message], what: str) -> None:
    require_question(messages, what)
    if (last := messages[-1]["role"]) != "assistant":
        raise RowError(f"{what} ends with a {last} turn, not with an assistant's answer")


def history_turns(value: Any) -> list[Any] | None:
    """Earlier turns, from pairs of a question and its answer. None if `value` is something else."""
    try:
        earlier = unpacked(value, "the history") or []
    except RowError:
        return None
    if not isinstance(earlier, list):
        return None
    if all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in earlier):
        return earlier
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        return None
    return [
        {"role": role, "content": content}
        for pair in earlier
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(row: Row, turn: Any, from_arrow: bool) -> tuple[Message, bool]:
    """The message, and False if it is an answer that is marked as not to be trained."""
    if not isinstance(turn, dict):
        raise RowError(f"it is {kind_of(turn)}, not an object with a role and content")
    if not turn.keys() <= _KNOWN_KEYS:
        turn = {plain_name(key): value for key, value in turn.items()}
        _note_unknown_keys(row, turn)
    speaker = turn.get("role") or turn.get("from")
    if not isinstance(speaker, str):
        raise RowError("it has no `role` or `from`")
    if not (role := ROLES.get(spelling := plain_name(speaker))):
        hint = did_you_mean(spelling, ROLES).removesuffix("?").lower()
        raise RowError(f"the role {speaker[:40]!r} is unknown{hint and f';{hint}?'}")
    content = turn.get("content")
    if content is None:
        content = turn.get("value")
    if len(turn) == 2 and type(content) is str and spelling in ("user", "assistant"):
        return {"role": role, "content": required_text(content, f"the {role}'s content")}, True
    calls = turn.get("tool_calls") or turn.get(_CALL)
    if spelling == _CALL:
        content, calls = None, content
    calls = read_calls(row, calls, from_arrow) if role == "assistant" else []
    thoughts = [optional_text(turn.get(key), f"`{key}`") for key in _REASONING_KEYS]
    if role == "assistant" and isinstance(content, list):
        thoughts.append("".join(_text_of(part) for part in content if _is_reasoning(part)))
        content = [part for part in content if not _is_reasoning(part)]
    message: Message = {"role": role, "content": _content(content, role, bool(calls))}
    if calls:
        message["tool_calls"] = calls
    if reasoning := next(filter(str.strip, thoughts), None):
        message[REASONING] = reasoning
    for key in _KEPT_KEYS:
        if text := optional_text(turn.get(key), f"`{key}`"):
            message[key] = text
    parts = content if isinstance(content, list) and _are_text_parts(content) else []
    trained = row_flags.is_trained(turn, parts, len(message["content"]))
    # A weight of 1 changes nothing, and some data sets have it on every turn.
    if trained and role != "assistant" and turn.get("weight") is None:
        raise RowError(f"a {role} turn cannot be marked to train, only an answer")
    return message, trained is not False or role != "assistant"


def _note_unknown_keys(row: Row, turn: dict[str, Any]) -> None:
    for key in turn:
        if key in row_flags.MEDIA and not row_flags.is_blank(turn[key]):
            raise RowError(f"it has `{key}`, and only text is trained")
        name = f"{key} (of a turn)"
        if key not in _KNOWN_KEYS and not is_null(turn[key]) and name not in row.unused_fields[:99]:
            row.unused_fields = (*row.unused_fields[:98], name)


def _content(content: Any, role: str, has_calls: bool) -> str:
    what = f"the {role}'s content"
    if role == "tool" and isinstance(content, dict | list) and not _are_text_parts(content):
        check_structure(content, what)
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        if not _are_text_parts(content) and content:
            raise RowError(f"{what} has a part that is not text, and only text is trained")
        content = "".join(map(_text_of, content))
    may_be_empty = has_calls or role == "system" or (role == "tool" and content is not None)
    return optional_text(content, what) if may_be_empty else required_text(content, what)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_KEYS


def _text_of(part: dict[str, Any]) -> str:
    values = (part.get(key) for key in ("text", "value", "content", part["type"]))
    return optional_text(next((each for each in values if each is not None), None), "a part")


def _are_text_parts(content: list[Any] | dict[str, Any]) -> bool:
    return bool(content) and all(
        isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content
    )
