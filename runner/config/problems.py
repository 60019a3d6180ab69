"""Turns the schema's complaints into lines that name a key, a cause and a likely fix."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from runner.config.groups import KINDS
from runner.config.keys import flatten, keys_of_other_kinds, known_fields
from runner.config.other_trainers import advice
from runner.errors import did_you_mean


def _suggestion(key: str) -> str:
    known = list(dict(known_fields()))
    key = re.sub(r"\.\d+", "", key)
    parent, _, name = key.rpartition(".")
    if key in known:
        return f" In a file, write {name} indented under {parent}:"
    if theirs := advice(key):
        return f" {theirs}"
    beside = {each.rpartition(".")[2]: each for each in known if each.rpartition(".")[0] == parent}
    candidates = [
        *(beside[close] for close in difflib.get_close_matches(name, beside, cutoff=0.7)),
        *difflib.get_close_matches(key, known, cutoff=0.85),
        *(each for each in known if each.rpartition(".")[2] == name),
        *difflib.get_close_matches(key, known),
    ]
    return f" Did you mean {candidates[0]}?" if candidates else ""


def _describe(error: ErrorDetails) -> Iterator[tuple[str, str]]:
    path: list[Any] = list(error["loc"])
    kind = path.pop(1) if len(path) > 1 and path[0] in KINDS else None
    # Pydantic adds the member of a union to the path; users never typed that.
    key = ".".join(str(part) for part in path if part != "str" and "[" not in str(part))
    given = error["input"]
    if error["type"] != "extra_forbidden":
        message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if error["type"] == "model_type":
            message = "should be a section of keys"
        if error["type"] not in ("value_error", "missing"):
            message += f", not {given!r:.60}"
        choices = re.findall(r"'([^']*)'", str(error.get("ctx", {}).get("expected", "")))
        yield key, f"{message}{'.' * (message[-1] not in '.?')}{did_you_mean(str(given), choices)}"
    elif kind and path[-1] in keys_of_other_kinds(path[0], kind):
        yield key, f"does not apply to {path[0]}={kind}."
    else:
        yield from ((leaf, f"unknown key.{_suggestion(leaf)}") for leaf in flatten({key: given}))


def describe(error: ValidationError) -> list[tuple[str, str]]:
    problems: dict[str, str] = {}
    for detail in error.errors():
        for key, message in _describe(detail):
            problems.setdefault(key, message)
    return list(problems.items())
