"""Reads and writes nested settings by dotted keys, and lists the dotted keys of the schema."""

import re
from collections.abc import Iterator
from functools import cache, reduce
from itertools import pairwise
from typing import Any, get_args

from runner.config.answer_schema import SCHEMA_KEY
from runner.config.groups import KINDS
from runner.config.schema import Recipe
from runner.config.section import Section

Settings = dict[str, Any]


def flatten(settings: Settings, prefix: str = "") -> Settings:
    """Returns nested settings as one flat dict with dotted keys.

    Lists are not flattened, nor is a JSON Schema, whose names are no keys of a recipe.
    """
    flat: Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value and f"{prefix}{name}" != SCHEMA_KEY:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def overlap(key: str, other: str) -> bool:
    """Returns whether two dotted keys are the same, or one lies inside the other."""
    return f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")


def _child(node: Any, name: str) -> Any:
    if isinstance(node, list) and name.isdigit() and int(name) < len(node):
        return node[int(name)]
    return node.get(name) if isinstance(node, dict) else None


def get(settings: Settings, key: str) -> Any:
    """Returns the value at a dotted key, or None if there is none. A number picks a list's item."""
    return reduce(_child, key.split("."), settings)


def put(settings: Settings, key: str, value: Any) -> None:
    """Sets a dotted key, in which a number picks a list's item. Two dicts are merged."""
    node: Any = settings
    names = key.split(".")
    for name, following in pairwise(names):
        child = _child(node, name)
        if not isinstance(child, dict) and _child(child, following) is None:
            node[int(name) if isinstance(node, list) else name] = {}
        node = _child(node, name)
    last = names[-1]
    present = _child(node, last)
    if isinstance(value, dict) and isinstance(present, dict):
        value = present | value
    node[int(last) if isinstance(node, list) else last] = value


def remove(settings: Settings, key: str) -> Any:
    """Removes a dotted key from the settings and returns its value, or None if it was not set."""
    parent, _, last = key.rpartition(".")
    node = get(settings, parent) if parent else settings
    return node.pop(last, None) if isinstance(node, dict) else None


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    """Yields every section class that occurs in a type annotation."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def known_fields(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields every dotted key of the schema, at any depth, with its pydantic field."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in sections_in(field.annotation):
            yield from known_fields(inner, f"{prefix}{name}.")


def keys_of_other_kinds(group: str, kind: Any) -> set[str]:
    """Returns the keys that a section accepts with another `kind`, but not with this one.

    For example, `rank` belongs to the `adapter` of kind `lora`, and not to `lokr`.
    """
    sections = KINDS[group]
    for section in sections:
        if kind in get_args(section.model_fields["kind"].annotation):
            all_keys = {name for other in sections for name in other.model_fields}
            return all_keys - section.model_fields.keys()
    return set()


@cache
def annotation_of(key: str) -> str:
    """Returns the key's type in the schema as text, which is empty for a key that it lacks."""
    return {name: str(field.annotation) for name, field in known_fields()}.get(key, "")


def takes_no_strings(key: str) -> bool:
    """Returns whether the schema is known to refuse any string for this key."""
    annotation = annotation_of(key)
    return bool(annotation) and not re.search(r"str|Literal|Source|list\[", annotation)
