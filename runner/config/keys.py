"""Dotted keys: in nested settings, and in the schema."""

from collections.abc import Iterator
from functools import reduce
from typing import Any, get_args

from runner.config.groups import KINDS
from runner.config.schema import Recipe
from runner.config.section import Section

Settings = dict[str, Any]


def flatten(settings: Settings, prefix: str = "") -> Settings:
    flat: Settings = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _child(node: Any, name: str) -> Any:
    if isinstance(node, list) and name.isdigit() and int(name) < len(node):
        return node[int(name)]
    return node.get(name) if isinstance(node, dict) else None


def get(settings: Settings, key: str) -> Any:
    return reduce(_child, key.split("."), settings)


def put(settings: Settings, key: str, value: Any) -> None:
    """Set a key as Hydra would: mappings merge, a number picks a list's item."""
    node: Any = settings
    *parents, last = key.split(".")
    for name, following in zip(parents, [*parents, last][1:], strict=True):
        child = _child(node, name)
        if not isinstance(child, dict) and _child(child, following) is None:
            node[int(name) if isinstance(node, list) else name] = {}
        node = _child(node, name)
    if isinstance(value, dict) and isinstance(present := _child(node, last), dict):
        value = present | value
    node[int(last) if isinstance(node, list) else last] = value


def remove(settings: Settings, key: str) -> Any:
    parent, _, last = key.rpartition(".")
    node = get(settings, parent) if parent else settings
    return node.pop(last, None) if isinstance(node, dict) else None


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def known_fields(section: type[Section] = Recipe, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for inner in sections_in(field.annotation):
            yield from known_fields(inner, f"{prefix}{name}.")


def keys_of_other_kinds(group: str, kind: Any) -> set[str]:
    """The names in a group that some option takes, but not this one."""
    sections = KINDS[group]
    own = [each for each in sections if kind in get_args(each.model_fields["kind"].annotation)]
    return {
        name
        for each in sections
        for name in each.model_fields
        if own and name not in own[0].model_fields
    }
