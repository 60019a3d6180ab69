"""Turns a recipe's validation errors into messages that name a key, a cause and a likely fix."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from runner.config.groups import KINDS
from runner.config.keys import flatten, keys_of_other_kinds, known_fields
from runner.config.other_trainers import advice
from runner.errors import did_you_mean, first_line, with_full_stop


def _is_typo_of(name: str, known_name: str) -> bool:
    """Returns whether one slip of the finger, or two in a long name, turns one into the other."""
    from rapidfuzz.distance import DamerauLevenshtein

    slips = DamerauLevenshtein.distance(name.lower(), known_name)
    return slips <= (2 if len(name) > 8 else 1)


def _likely_key(key: str, known: list[str]) -> str | None:
    """Returns the known key that an unknown one was very likely meant to be, or None."""
    section, _, name = key.rpartition(".")
    names = {known_key: known_key.rpartition(".")[2] for known_key in known}
    misspelt = [known_key for known_key in known if _is_typo_of(name, names[known_key])]
    for known_key in misspelt:
        if _is_typo_of(section, known_key.rpartition(".")[0]):
            return known_key
    # A word may be missing, as in `train.rate`, or one too many, as in `train.total_epochs`.
    words = set(name.split("_"))
    reworded = []
    for known_key in known:
        known_words = set(names[known_key].split("_"))
        if known_key.rpartition(".")[0] == section and (words < known_words or words > known_words):
            reworded.append(known_key)
    # The key may also stand in the wrong section. Among several guesses, none is likely.
    namesakes = [known_key for known_key in misspelt if names[known_key] == name]
    for guesses in (namesakes, reworded, misspelt):
        if len(guesses) == 1:
            return guesses[0]
    return None


def _suggestion(key: str, groups: Sequence[str]) -> str:
    """Returns a sentence on what to write instead of an unknown key, or an empty string."""
    known = list(dict(known_fields()))
    key = re.sub(r"\.\d+", "", key)
    parent, _, name = key.rpartition(".")
    if key in known and parent:
        return f" In a file, write {name} indented under {parent}:"
    outer, _, inner = key.partition(".")
    if outer in groups and "." in inner and inner in known:
        return f" An option that sets {inner} by its full name starts with `# @package _global_`."
    if key in groups:
        return f" To choose an option, write `- /{key}: OPTION` under `defaults`."
    if hint := advice(key):
        return f" {hint}"
    if likely := _likely_key(key, list(dict.fromkeys([*known, *groups, "defaults"]))):
        return f" Did you mean {likely}?"
    if outer not in known:
        return f" A helper value goes under `vars`, as vars.{key}."
    return " `python -m runner recipes --keys` lists the keys."


def _wrong_value_message(error: ErrorDetails) -> str:
    given = error["input"]
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if error["type"] == "model_type":
        message = "should be a section of keys"
    if error["type"] == "union_tag_not_found":
        return "has no `kind`, which each option of this config group sets."
    if error["type"] == "missing":
        return "must be set."
    if error["type"] != "value_error":
        message += f", not {given!r:.60}"
    choices = re.findall(r"'([^']*)'", str(error.get("ctx", {}).get("expected", "")))
    return with_full_stop(message) + did_you_mean(str(given), choices)


def _describe(error: ErrorDetails, groups: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields a dotted key and a message for each key that one pydantic error concerns."""
    path: list[Any] = list(error["loc"])
    # Pydantic puts the member of a union into the path, but it is no part of the user's key.
    kind = path.pop(1) if len(path) > 1 and path[0] in KINDS else None
    key = ".".join(str(part) for part in path if part != "str" and "[" not in str(part))
    if error["type"] != "extra_forbidden":
        to_clear = f" To clear it, type ~{key}." if error["input"] is None else ""
        yield key, _wrong_value_message(error) + to_clear
    elif kind and path[-1] in keys_of_other_kinds(path[0], kind):
        yield key, f"does not apply to {path[0]}={kind}."
    else:
        for leaf in flatten({key: error["input"]}):
            yield leaf, f"unknown key.{_suggestion(leaf, groups)}"


def describe(error: ValidationError, groups: Sequence[str]) -> list[tuple[str, str]]:
    """Returns each dotted key that failed validation, with one message for the user.

    `groups` are the names of the config groups that have options.
    """
    problems: dict[str, str] = {}
    for detail in error.errors():
        for key, message in _describe(detail, groups):
            problems.setdefault(key, message)
    return list(problems.items())


def describe_interpolation(error: OmegaConfBaseException) -> tuple[str, str]:
    """Returns the dotted key whose interpolation failed, with a message for the user."""
    key = str(error.full_key)
    missing = re.search(r"Missing mandatory value: (\S+)", str(error))
    if not (isinstance(error, InterpolationToMissingValueError) and missing):
        return key, f"{first_line(error)}. Write a literal ${{ as \\${{."
    if missing[1].startswith("hydra."):
        return key, (
            f"reads {missing[1]}, which Hydra sets only once a job has started, and a run's id "
            "must be known before that. Interpolate a key of the recipe, such as ${seed}."
        )
    return key, f"reads {missing[1]}, which is marked ???, so type {missing[1]}=VALUE."
