"""Turns pydantic's validation errors into messages that name a key, a cause and a likely fix."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from runner.config.groups import KINDS
from runner.config.keys import flatten, keys_of_other_kinds, known_fields
from runner.config.other_trainers import advice
from runner.errors import did_you_mean, with_full_stop


def _suggestion(key: str) -> str:
    """Returns a sentence on what to write instead of an unknown key, or an empty string."""
    known = list(dict(known_fields()))
    key = re.sub(r"\.\d+", "", key)
    parent, _, name = key.rpartition(".")
    if key in known:
        return f" In a file, write {name} indented under {parent}:"
    if hint := advice(key):
        return f" {hint}"
    siblings, namesakes = {}, []
    for known_key in known:
        known_parent, _, known_name = known_key.rpartition(".")
        if known_parent == parent:
            siblings[known_name] = known_key
        if known_name == name:
            namesakes.append(known_key)
    candidates = [
        *(siblings[close] for close in difflib.get_close_matches(name, siblings, cutoff=0.7)),
        *difflib.get_close_matches(key, known, cutoff=0.85),
        *namesakes,
        *difflib.get_close_matches(key, known),
    ]
    return f" Did you mean {candidates[0]}?" if candidates else ""


def _wrong_value_message(error: ErrorDetails) -> str:
    given = error["input"]
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "model_type":
        message = "should be a section of keys"
    if error["type"] not in ("value_error", "missing"):
        message += f", not {given!r:.60}"
    choices = re.findall(r"'([^']*)'", str(error.get("ctx", {}).get("expected", "")))
    return with_full_stop(message) + did_you_mean(str(given), choices)


def _describe(error: ErrorDetails) -> Iterator[tuple[str, str]]:
    """Yields a dotted key and a message for each key that one pydantic error concerns."""
    path: list[Any] = list(error["loc"])
    # Pydantic puts the member of a union into the path, but it is no part of the user's key.
    kind = path.pop(1) if len(path) > 1 and path[0] in KINDS else None
    key = ".".join(str(part) for part in path if part != "str" and "[" not in str(part))
    if error["type"] != "extra_forbidden":
        yield key, _wrong_value_message(error)
    elif kind and path[-1] in keys_of_other_kinds(path[0], kind):
        yield key, f"does not apply to {path[0]}={kind}."
    else:
        for leaf in flatten({key: error["input"]}):
            yield leaf, f"unknown key.{_suggestion(leaf)}"


def describe(error: ValidationError) -> list[tuple[str, str]]:
    """Returns each dotted key that failed validation, with one message for the user."""
    problems: dict[str, str] = {}
    for detail in error.errors():
        for key, message in _describe(detail):
            problems.setdefault(key, message)
    return list(problems.items())
