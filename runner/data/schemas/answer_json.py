"""Finds the answers of a row that `data.schema` applies to, and parses their JSON."""

import json
import re
from decimal import Decimal
from typing import Any

from runner.data.rows.row import NO_ANSWER, Row

MAX_DEPTH = 40
_END_OF_REASONING = re.compile(r"</think>\s*")
_CODE_FENCE = re.compile(r"```(?:json)?[ \t]*\n(.*)```", re.DOTALL | re.IGNORECASE)


class BadAnswer(ValueError):
    """Raised for an answer that breaks the schema. The message completes "the answer ..."."""


def trained_turns(row: Row, loss_on: str) -> list[int]:
    """Returns the indices of a row's trained answers, apart from tool calls."""
    messages = row.messages or []
    turns = row.answers[-1:] if loss_on == "last" else row.answers
    return [
        turn
        for turn in turns
        if messages[turn] != NO_ANSWER and not messages[turn].get("tool_calls")
    ]


def split_off_reasoning(content: str) -> tuple[str, str]:
    """Splits an answer's text after the reasoning with which it starts, if it has any."""
    end = _END_OF_REASONING.search(content)
    if not end:
        return "", content
    if not content.lstrip().startswith("<think>"):  # Some prompts hold the opening tag.
        try:
            parse_answer(content)
        except BadAnswer:
            pass
        else:  # The tag stands inside one of the answer's strings.
            return "", content
    return content[: end.end()], content[end.end() :]


def _exact_number(text: str) -> float | Decimal:
    """Returns a number as a float, or as a Decimal if a float would be written as another value."""
    number = float(text)
    if repr(number) == text or Decimal(repr(number)) == Decimal(text):
        return number
    return Decimal(text)


def _refuse_constant(name: str) -> None:
    raise BadAnswer(f"holds {name}, which JSON lacks")


def _object_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        places = {name: place for place, (name, _) in enumerate(pairs)}
        repeated = next(name for place, (name, _) in enumerate(pairs) if places[name] != place)
        raise BadAnswer(f"has the key {repeated!r:.40} twice in one object")
    return fields


_DECODER = json.JSONDecoder(
    parse_float=_exact_number, parse_constant=_refuse_constant, object_pairs_hook=_object_of
)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        lists = [item for item in level if isinstance(item, list)]
        objects = [item.values() for item in level if isinstance(item, dict)]
        if not (lists or objects):
            return False
        level = [item for items in (*lists, *objects) for item in items]
    return True


def parse_answer(text: str) -> Any:
    """Returns the value of an answer that is JSON, either bare or as one Markdown code block."""
    text = text.strip()
    if fenced := _CODE_FENCE.fullmatch(text):
        text = fenced[1]
    too_deep = f"nests objects and lists more than {MAX_DEPTH} deep"
    try:
        value = _DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False, default=str).encode()
    except BadAnswer:
        raise
    except UnicodeError:
        raise BadAnswer("holds half of a surrogate pair, which is no character") from None
    except RecursionError:
        raise BadAnswer(too_deep) from None
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise BadAnswer(f"is not JSON, near {near!r}") from None
    except (ValueError, ArithmeticError):
        raise BadAnswer("holds a number that is too large to read") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise BadAnswer(too_deep)
    return value
