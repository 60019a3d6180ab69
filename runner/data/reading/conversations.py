"""Turns OpenAI and ShareGPT conversations into messages with four roles and string content."""

import json
from typing import Any

from runner.data.reading.records import RowError, plain_name
from runner.data.reading.values import (
    check_structure,
    kind_of,
    optional_text,
    required_text,
    unpacked,
)
from runner.data.rows import Message
from runner.errors import did_you_mean

_CALL = "function_call"  # ShareGPT's role for an assistant's turn whose value is a tool call
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai", _CALL], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "function_response", "ipython"], "tool"),
}
_KEPT_KEYS = ("name", "tool_call_id", "reasoning_content")
_KNOWN_KEYS = {"role", "from", "content", "value", "tool_calls", _CALL, "weight", *_KEPT_KEYS}
_TEXT_PARTS = ("text", "input_text", "output_text")


def read_conversation(turns: Any, what: str) -> list[Message]:
    turns = unpacked(turns, what)
    if not isinstance(turns, list):
        raise RowError(f"{what} is {kind_of(turns)}, not a list of turns")
    messages: list[Message] = []
    previous, asked = None, False
    for number, turn in enumerate(turns, 1):
        try:
            message = _message(turn)
        except RowError as error:
            raise RowError(f"turn {number}: {error}") from None
        role = message["role"]
        if role == "system":
            if message["content"].strip():
                messages.append(message)
            continue
        if role == previous == "assistant" and not message["content"]:
            # ShareGPT writes an answer and the calls that go with it as separate turns.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            continue
        if role == previous != "tool":
            raise RowError(f"turn {number} makes two {role} turns in a row")
        if role == "tool" and previous not in ("assistant", "tool"):
            raise RowError(f"turn {number} is a tool's result that follows no assistant turn")
        messages.append(message)
        previous, asked = role, asked or role == "user"
    if not asked:
        raise RowError(f"{what} has no user turn")
    if (last := messages[-1]["role"]) != "assistant":
        raise RowError(f"{what} ends with a {last} turn, not with an assistant's answer")
    return messages


def read_tools(value: Any, what: str) -> list[dict[str, Any]] | None:
    if (tools := unpacked(value, what)) is None:
        return None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError(f"{what} is not a list of objects")
    check_structure(tools, what)
    return tools or None


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise RowError(f"it is {kind_of(turn)}, not an object with a role and content")
    if not turn.keys() <= _KNOWN_KEYS:
        turn = {plain_name(key): value for key, value in turn.items()}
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
        return {"role": role, "content": required_text(content, f"the {role}'s content")}
    if role == "assistant" and turn.get("weight") == 0:
        raise RowError("`weight` 0 is not supported, as every assistant turn is trained")
    calls = turn.get("tool_calls") or turn.get(_CALL)
    if spelling == _CALL:
        content, calls = None, content
    calls = _tool_calls(calls) if role == "assistant" else []
    message: Message = {"role": role, "content": _content(content, role, bool(calls))}
    if calls:
        message["tool_calls"] = calls
    for key in _KEPT_KEYS:
        if text := optional_text(turn.get(key), f"`{key}`"):
            message[key] = text
    return message


def _content(content: Any, role: str, has_calls: bool) -> str:
    what = f"the {role}'s content"
    if role == "tool" and isinstance(content, dict | list) and not _are_text_parts(content):
        check_structure(content, what)
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        if not _are_text_parts(content) and content:
            raise RowError(f"{what} has a part that is not text")
        content = "".join(optional_text(part.get("text"), what) for part in content)
    may_be_empty = has_calls or role == "system" or (role == "tool" and content is not None)
    return optional_text(content, what) if may_be_empty else required_text(content, what)


def _are_text_parts(content: list[Any] | dict[str, Any]) -> bool:
    return bool(content) and all(
        isinstance(part, dict) and part.get("type") in _TEXT_PARTS for part in content
    )


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    """Calls in the shape that chat templates take: arguments are an object, not a string."""
    if (value := unpacked(value, "the tool call")) is None:
        return []
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else call
        if not isinstance(function, dict):
            raise RowError(f"the tool call is {kind_of(function)}, not an object")
        name = required_text(function.get("name"), "the tool call's name")
        what = f"`arguments` of {name[:40]}"
        arguments = unpacked(function.get("arguments"), what)
        if not isinstance(arguments, dict | None):
            raise RowError(f"{what} is {kind_of(arguments)}, not an object")
        check_structure(arguments, what)
        call_id = optional_text(call.get("id"), "the tool call's id")
        calls.append(
            ({"id": call_id} if call_id else {})
            | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}
        )
    return calls
