"""Converts OpenAI and ShareGPT conversations into chat messages whose content is a string.

Every message gets one of four roles: system, user, assistant or tool. A user's image parts are kept
beside the content as they are, until `row_images.with_images` finds their images.
"""

import json
import re
from typing import Any

from runner.data.files.cells import is_null
from runner.data.files.records import RowError, normalize_name
from runner.data.rows import row_flags
from runner.data.rows.row import IMAGES, REASONING, Message, Row, Tools
from runner.data.rows.row_images import is_image_part
from runner.data.rows.tools import read_calls
from runner.data.rows.values import (
    check_structure,
    describe_type,
    json_text,
    optional_text,
    parse_if_string,
    required_text,
)
from runner.errors import did_you_mean

_FUNCTION_CALL = "function_call"
"""ShareGPT's role for a turn that is a tool call, and also OpenAI's older key for such a call."""
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    _FUNCTION_CALL: "assistant",
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
"""The standard role for each role name that data sets use."""
_COPIED_KEYS = ("name", "tool_call_id")
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_KNOWN_KEYS = {"role", "from", "content", "value", "tool_calls", _FUNCTION_CALL}
_KNOWN_KEYS |= {*_COPIED_KEYS, *_REASONING_KEYS, *row_flags.TURN_FLAGS}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
ONLY_TEXT_AND_IMAGES = "only text is trained, and images in a user's content or in the row's field"
_MAX_UNUSED_FIELDS = 99
_CONTENT_KEYS = {"content", "value", "text", "parts", "tool_calls", _FUNCTION_CALL}
_MAY_BE_TURNS = re.compile(r"""(?is)\s*(\[\s*)?\{.*?["'](role|from)["']""")
_PRINTED_TURNS = re.compile(r"\s*\[\{'(role|from|content|value)': ")


def as_turns(value: Any, what: str) -> list[Any] | None:
    """Returns the turns that a prompt or an answer consists of, or None if it is other data.

    A table's cell holds turns as a string. Objects count as turns only if they have a speaker and
    content, so that an answer such as `[{"name": "Ada", "role": "author"}]` stays data.
    """
    if type(value) is str:
        if not _MAY_BE_TURNS.match(value):
            return None
        try:
            value = parse_if_string(value, what)
        except RowError:
            if _PRINTED_TURNS.match(value):
                raise
            return None
    if type(value) is dict:
        return [value] if _is_turn(value) else None
    if type(value) is not list:
        return None
    objects = [item for item in value if type(item) is dict]
    # A turn whose role is misspelt must be reported, and not be trained as data.
    are_turns = any(_is_turn(item) or item.keys() == {"role", "content"} for item in objects)
    return value if are_turns else None


def _is_turn(value: dict[str, Any]) -> bool:
    turn = {normalize_name(str(key)): item for key, item in value.items()}
    speaker = turn.get("role") or turn.get("from")
    is_known = isinstance(speaker, str) and normalize_name(speaker) in ROLES
    return is_known and not turn.keys().isdisjoint(_CONTENT_KEYS)


def read_turns(row: Row, turns: Any, what: str, from_arrow: bool = False) -> list[Message]:
    """Appends a conversation, given as a list or as JSON text, to `row.messages` and returns those.

    Also records in `row` the turns that are flagged as not to be trained, and any unknown keys.
    Raises `RowError` if a turn is invalid or the roles come in an impossible order.
    """
    from_arrow = from_arrow and not isinstance(turns, str)
    turns = parse_if_string(turns, what)
    if not isinstance(turns, list):
        raise RowError(f"{what} is {describe_type(turns)}, not a list of turns")
    row.messages = messages = row.messages or []
    previous_role = _last_speaker(messages)
    masked = list(row.masked_turns)
    for number, turn in enumerate(turns, 1):
        try:
            message, is_masked = _read_turn(row, turn, from_arrow)
        except RowError as error:
            raise RowError(f"turn {number}: {error}") from None
        role = message["role"]
        if role == "system":
            if message["content"].strip():
                messages.append(message)
            continue
        # ShareGPT writes an answer and the tool calls that go with it as separate turns.
        if role == previous_role == "assistant" and not message["content"]:
            previous_is_masked = bool(masked) and masked[-1] == len(messages) - 1
            if is_masked != previous_is_masked:
                raise RowError(f"turn {number} and the one before must be trained alike")
            _merge_calls(messages[-1], message)
            continue
        if role == previous_role and role != "tool":
            raise RowError(f"turn {number} makes two {role} turns in a row")
        if role == "tool" and previous_role not in ("assistant", "tool"):
            raise RowError(f"turn {number} is a tool's result that follows no assistant turn")
        if is_masked:
            masked.append(len(messages))
        messages.append(message)
        previous_role = role
    row.masked_turns = tuple(masked)
    return messages


def read_message(turn: Any, tools: Tools) -> Message:
    """Returns one raw turn as a chat message, whatever turns come before and after it."""
    return _read_turn(Row("", "messages", tools=tools), turn, from_arrow=False)[0]


def require_question(messages: list[Message], what: str) -> None:
    """Raises `RowError` unless the conversation has a user turn."""
    if not any(message["role"] == "user" for message in messages):
        raise RowError(f"{what} has no user turn")


def require_answer(messages: list[Message], what: str) -> None:
    """Raises `RowError` unless the conversation has a user turn and ends with an assistant turn."""
    require_question(messages, what)
    last_role = messages[-1]["role"]
    if last_role != "assistant":
        raise RowError(f"{what} ends with a {last_role} turn, not with an assistant's answer")


def history_turns(value: Any) -> list[Any] | None:
    """Returns the turns in a `history` field, which is a list of turns or of [question, answer].

    Returns None if the field holds something else, such as a patient's medical history.
    """
    try:
        history = parse_if_string(value, "the history") or []
    except RowError:
        return None
    if not isinstance(history, list):
        return None
    if all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in history):
        return history
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return None
    turns = []
    for question, answer in history:
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": answer})
    return turns


def _last_speaker(messages: list[Message]) -> str | None:
    """Returns the role of the last message that is not a system message, if there is one."""
    for message in reversed(messages):
        if message["role"] != "system":
            return message["role"]
    return None


def _merge_calls(answer: Message, calls: Message) -> None:
    """Adds the tool calls and the reasoning of the message `calls` to the message `answer`."""
    answer.setdefault("tool_calls", []).extend(calls["tool_calls"])
    reasoning = [message[REASONING] for message in (answer, calls) if REASONING in message]
    if reasoning:
        answer[REASONING] = "\n\n".join(reasoning)


def _read_turn(row: Row, turn: Any, from_arrow: bool) -> tuple[Message, bool]:
    """Returns a raw turn as a chat message, and whether the data excludes it from the loss."""
    if not isinstance(turn, dict):
        raise RowError(f"it is {describe_type(turn)}, not an object with a role and content")
    if not turn.keys() <= _KNOWN_KEYS:
        turn = {normalize_name(key): value for key, value in turn.items()}
        _note_unknown_keys(row, turn)
    speaker = _speaker(turn)
    role = ROLES[speaker]
    content = turn.get("content")
    if content is None:
        content = turn.get("value")
    # Most turns have only a standard role and a string, and need none of the checks below.
    if len(turn) == 2 and type(content) is str and speaker in ("user", "assistant"):
        return {"role": role, "content": required_text(content, f"the {role}'s content")}, False
    calls = []
    if speaker == _FUNCTION_CALL:
        calls = read_calls(row, content, from_arrow)
        content = None
    elif role == "assistant":
        calls = read_calls(row, turn.get("tool_calls") or turn.get(_FUNCTION_CALL), from_arrow)
    reasoning, content = _split_reasoning(turn, role, content)
    image_parts, content = _split_images(content) if role == "user" else ([], content)
    message: Message = {
        "role": role,
        "content": _content_text(content, role, bool(calls or image_parts), from_arrow),
    }
    if image_parts:
        message[IMAGES] = image_parts
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message[REASONING] = reasoning
    for key in _COPIED_KEYS:
        if text := optional_text(turn.get(key), f"`{key}`"):
            message[key] = text
    return message, _is_masked(turn, content, message)


def _speaker(turn: dict[str, Any]) -> str:
    """Returns a turn's `role` or `from` as a key of `ROLES`, and refuses an unknown role."""
    spelling = turn.get("role") or turn.get("from")
    if not isinstance(spelling, str):
        raise RowError("it has no `role` or `from`")
    speaker = normalize_name(spelling)
    if speaker not in ROLES:
        reason = f"the role {spelling[:40]!r} is unknown"
        if hint := did_you_mean(speaker, ROLES):
            reason += f";{hint.lower()}"
        raise RowError(reason)
    return speaker


def _split_reasoning(turn: dict[str, Any], role: str, content: Any) -> tuple[str, Any]:
    """Returns a turn's reasoning, or "" if it has none, and its content without reasoning parts."""
    candidates = [optional_text(turn.get(key), f"`{key}`") for key in _REASONING_KEYS]
    if role == "assistant" and isinstance(content, list):
        candidates.append("".join(_part_text(part) for part in content if _is_reasoning(part)))
        content = [part for part in content if not _is_reasoning(part)]
    return next(filter(str.strip, candidates), ""), content


def _split_images(content: Any) -> tuple[list[tuple[int, Any]], Any]:
    """Returns a turn's image parts, each with its place in the text, and the other content."""
    if not isinstance(content, list):
        return [], content
    images, others, length = [], [], 0
    for part in content:
        if is_image_part(part):
            images.append((length, part))
        else:
            others.append(part)
            length += len(_part_text(part)) if _are_text_parts([part]) else 0
    return images, others


def _is_masked(turn: dict[str, Any], content: Any, message: Message) -> bool:
    """Returns whether a turn is an answer that a flag such as `weight: 0` excludes from the loss.

    Raises `RowError` if a turn that is not the assistant's is flagged to be trained.
    """
    parts = content if isinstance(content, list) and _are_text_parts(content) else []
    is_trained = row_flags.is_trained(turn, parts, len(message["content"]))
    if message["role"] == "assistant":
        return is_trained is False
    # A weight of 1 changes nothing, and some data sets have it on every turn.
    if is_trained and turn.get("weight") is None:
        raise RowError(f"a {message['role']} turn cannot be marked to train, only an answer")
    return False


def _note_unknown_keys(row: Row, turn: dict[str, Any]) -> None:
    """Adds a turn's unknown keys to `row.unused_fields`, and refuses a turn that holds media."""
    for key, value in turn.items():
        if key in row_flags.MEDIA_FIELDS and not row_flags.is_blank(value):
            raise RowError(f"it has `{key}`, and {ONLY_TEXT_AND_IMAGES}")
        if key in _KNOWN_KEYS or is_null(value):
            continue
        name = f"{key} (of a turn)"
        if name not in row.unused_fields[:_MAX_UNUSED_FIELDS]:
            row.unused_fields = (*row.unused_fields[: _MAX_UNUSED_FIELDS - 1], name)


def _content_text(content: Any, role: str, has_more: bool, from_arrow: bool) -> str:
    """Returns a turn's content as one string. Text parts are joined, and other data is JSON.

    `has_more` says that the turn has tool calls or images, so that its text may be empty.
    """
    what = f"the {role}'s content"
    if role == "tool" and isinstance(content, dict | list) and not _are_text_parts(content):
        check_structure(content, what)
        return json.dumps(content, ensure_ascii=False)
    if role == "assistant" and _is_structured_answer(content):
        return json_text(content, what, from_arrow)
    if isinstance(content, list):
        if content and not _are_text_parts(content):
            raise RowError(f"{what} has a part that is not text, and {ONLY_TEXT_AND_IMAGES}")
        content = "".join(map(_part_text, content))
    may_be_empty = has_more or role == "system" or (role == "tool" and content is not None)
    return optional_text(content, what) if may_be_empty else required_text(content, what)


def _is_structured_answer(content: Any) -> bool:
    """Returns whether a turn's content is an object or a list of data, and not of content parts."""
    if isinstance(content, dict):
        return not _are_text_parts([content])
    if not isinstance(content, list) or not content:
        return False
    return not any(isinstance(part, dict) and "type" in part for part in content)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_KEYS


def _part_text(part: dict[str, Any]) -> str:
    """Returns the text of a content part, such as `{"type": "text", "text": "Hello"}`."""
    for key in ("text", "value", "content", part["type"]):
        if part.get(key) is not None:
            return optional_text(part[key], "a part")
    return ""


def _are_text_parts(content: list[Any] | dict[str, Any]) -> bool:
    return bool(content) and all(
        isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES for part in content
    )
