"""Tools and their calls, from any usual spelling to the one that chat templates take."""

from typing import Any

from runner.data.files.records import RowError
from runner.data.rows.row import Row, Tools
from runner.data.rows.values import (
    check_structure,
    kind_of,
    optional_text,
    required_text,
    unpacked,
)

# As OpenAI, Llama, LangChain and Anthropic spell them.
_ARGUMENTS = ("arguments", "parameters", "args", "input")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" not in tool and "name" in tool:
        renamed = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
        renamed.pop("type", None)
        tool = {"type": "function", "function": renamed}
    # A null parameter means nothing, so it is the trace of a table that the rows once were.
    if None in (_parameters(tool) or {}).values():
        return _without_nulls(tool)
    return tool


def _parameters(tool: dict[str, Any]) -> dict[str, Any] | None:
    found: Any = tool
    for key in ("function", "parameters", "properties"):
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def read_tools(value: Any, what: str, from_arrow: bool) -> Tools:
    """Arrow gives each object the keys of all others in its column, as nulls. Those are dropped."""
    if (given := unpacked(value, what)) is None:
        return None
    if isinstance(given, list):
        given = [unpacked(tool, what) for tool in given]
    if not isinstance(given, list) or not all(isinstance(tool, dict) for tool in given):
        raise RowError(f"{what} is not a list of objects")
    check_structure(given, what)
    filled = from_arrow and isinstance(value, list) and not any(type(each) is str for each in value)
    tools = [_tool(tool) for tool in (_without_nulls(given) if filled else given)]
    return tools or None


def read_calls(row: Row, value: Any, from_arrow: bool) -> list[dict[str, Any]]:
    """Arguments become an object, not a string. `row` already has its tools."""
    from_arrow = from_arrow and not isinstance(value, str)
    if (value := unpacked(value, "the tool call")) is None:
        return []
    calls = []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, dict) else call
        if not isinstance(function, dict):
            raise RowError(f"the tool call is {kind_of(function)}, not an object")
        name = required_text(function.get("name"), "the tool call's name")
        call_id = optional_text(call.get("id"), "the tool call's id")
        key = next((key for key in _ARGUMENTS if function.get(key) is not None), "arguments")
        arguments = _arguments(row, name, function.get(key), from_arrow)
        calls.append(
            ({"id": call_id} if call_id else {})
            | {"type": "function", "function": {"name": name, "arguments": arguments}}
        )
    return calls


def _arguments(row: Row, name: str, value: Any, from_arrow: bool) -> dict[str, Any]:
    what = f"`arguments` of {name[:40]}"
    given = unpacked(value, what)
    if not isinstance(given, dict | None):
        raise RowError(f"{what} is {kind_of(given)}, not an object")
    check_structure(given, what)
    if not isinstance(value, dict):
        return given or {}
    own = _without_nulls(value) if from_arrow else value
    for tool in row.tools or [] if None in own.values() else []:
        if (known := _parameters(tool)) is not None and tool["function"].get("name") == name:
            own = {key: item for key, item in own.items() if item is not None or key in known}
    return own
