"""Converts tool definitions and tool calls from their common forms to that of chat templates.

Arrow gives every object in a column the keys of all the others, with null values. Where
`from_arrow` is set, those nulls are dropped.
"""

from typing import Any

from runner.data.files.cells import without_nulls
from runner.data.files.records import RowError
from runner.data.rows.row import Row, Tools
from runner.data.rows.values import (
    check_structure,
    describe_type,
    optional_text,
    parse_if_string,
    required_text,
)

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
"""The keys under which OpenAI, Llama, LangChain and Anthropic put a tool call's arguments."""


def read_tools(value: Any, what: str, from_arrow: bool) -> Tools:
    """Returns tool definitions, given as a list or as JSON text, in OpenAI's form. None if empty.

    With `from_arrow`, the null keys that Arrow adds to objects are dropped. `what` names the value
    in error messages.
    """
    tools = parse_if_string(value, what)
    if tools is None:
        return None
    if isinstance(tools, list):
        tools = [parse_if_string(tool, what) for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError(f"{what} is not a list of objects")
    check_structure(tools, what)
    # Arrow adds no nulls to tools that are stored as JSON strings.
    if from_arrow and isinstance(value, list) and not any(type(tool) is str for tool in value):
        tools = without_nulls(tools)
    return [_normalize_tool(tool) for tool in tools] or None


def read_calls(row: Row, value: Any, from_arrow: bool) -> list[dict[str, Any]]:
    """Returns a turn's tool calls in OpenAI's form, but with arguments as a dict, not as JSON text.

    `row.tools` must be set already, because the tools' schemas tell a real null argument from one
    that Arrow added.
    """
    from_arrow = from_arrow and not isinstance(value, str)
    calls = parse_if_string(value, "the tool call")
    if calls is None:
        return []
    if not isinstance(calls, list):
        calls = [calls]
    return [_normalize_call(row, call, from_arrow) for call in calls]


def _normalize_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wraps a bare or Anthropic-style definition as `{"type": "function", "function": ...}`."""
    if "function" not in tool and "name" in tool:
        function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool}
        function.pop("type", None)
        tool = {"type": "function", "function": function}
    # A parameter whose schema is null has no meaning. It shows that the rows were exported from an
    # Arrow table, which added the nulls.
    if None in (_declared_parameters(tool) or {}).values():
        return without_nulls(tool)
    return tool


def _normalize_call(row: Row, call: Any, from_arrow: bool) -> dict[str, Any]:
    function = call
    if isinstance(call, dict) and call.get("function"):
        function = call["function"]
    if not isinstance(function, dict):
        raise RowError(f"the tool call is {describe_type(function)}, not an object")
    name = required_text(function.get("name"), "the tool call's name")
    call_id = optional_text(call.get("id"), "the tool call's id")
    value = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    arguments = _read_arguments(row, name, value, from_arrow)
    normalized = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id, **normalized} if call_id else normalized


def _read_arguments(row: Row, name: str, value: Any, from_arrow: bool) -> dict[str, Any]:
    """Returns a tool call's arguments as a dict, without the nulls that an Arrow table added.

    Arguments that were given as JSON text keep all their nulls.
    """
    what = f"`arguments` of {name[:40]}"
    parsed = parse_if_string(value, what)
    if not isinstance(parsed, dict | None):
        raise RowError(f"{what} is {describe_type(parsed)}, not an object")
    check_structure(parsed, what)
    if not isinstance(value, dict):
        return parsed or {}
    if from_arrow:
        return without_nulls(value)
    if None not in value.values():
        return value
    # A null argument that the tool does not declare was added by a table that the rows came from.
    for tool in row.tools or []:
        declared = _declared_parameters(tool)
        if declared is not None and tool["function"].get("name") == name:
            value = {
                key: item for key, item in value.items() if item is not None or key in declared
            }
    return value


def _declared_parameters(tool: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the schema of each of a tool's parameters by name, or None if it declares none."""
    node: Any = tool
    for key in ("function", "parameters", "properties"):
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else None
