"""Writes a JSON value in the one spelling that generation under its schema can produce.

The rules for the order of keys and for numbers are those of llguidance, which restricts generation.
"""

import json
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

import regex

ITEM_SEPARATOR, KEY_SEPARATOR = ", ", ": "
Pointer = str
"""The place of a subschema within the whole schema, such as `#/properties/name`."""
Rule = tuple[str, Any, Pointer]
"""A keyword that applies to a value, the keyword's content, and the place of its subschema."""
_NUMBER_KEYWORDS = {"enum", "const", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
                    "multipleOf"}  # fmt: skip
_LARGEST_PLAIN_EXPONENT = 400
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def _below(pointer: Pointer, *names: str) -> Pointer:
    return "/".join([pointer, *(name.replace("~", "~0").replace("/", "~1") for name in names)])


def _subschemas(node: Any, pointer: Pointer) -> Iterator[tuple[Pointer, Any]]:
    """Yields every object and list inside a schema, with its place."""
    yield pointer, node
    for name, child in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(child, dict | list):
            yield from _subschemas(child, _below(pointer, str(name)))


def _number(value: float | Decimal, rules: list[Rule]) -> str:
    """Spells a number. One that the schema bounds can have no exponent and no trailing zeros."""
    is_restricted = any(
        keyword in _NUMBER_KEYWORDS or (keyword == "type" and "number" not in content)
        for keyword, content, _ in rules
    )
    exact = Decimal(str(value))
    if not is_restricted or abs(exact.adjusted()) > _LARGEST_PLAIN_EXPONENT:
        return str(value)
    plain = f"{exact:f}" if exact else "0"
    return plain.rstrip("0").removesuffix(".") if "." in plain else plain


class Speller:
    """Spells values for one schema. `is_valid` checks a value against the subschema at a place."""

    def __init__(self, schema: dict[str, Any], is_valid: Callable[[Pointer, Any], bool]) -> None:
        self._is_valid = is_valid
        places = _subschemas(schema, "#")
        self._schemas = {pointer: node for pointer, node in places if isinstance(node, dict)}
        self._by_name: dict[str, Pointer] = {}
        for pointer, node in self._schemas.items():
            for keyword, prefix in (("$anchor", "#"), ("$id", "")):
                if isinstance(node.get(keyword), str):
                    self._by_name[prefix + node[keyword]] = pointer

    def spell(self, value: Any) -> str:
        # The grammar takes DEL for a control character, which must be escaped.
        return self._spell(value, ["#"]).replace("\x7f", "\\u007f")

    def _target(self, reference: str) -> Pointer:
        document, _, fragment = unquote(reference).partition("#")
        if fragment and not fragment.startswith("/"):
            return self._by_name.get(f"#{fragment}", "")
        return self._by_name.get(document, "#") + fragment

    def _rules(self, value: Any, pointers: list[Pointer], seen: set[Pointer]) -> Iterator[Rule]:
        """Yields the keywords that apply to a value in their order, following references."""
        for pointer in pointers:
            if pointer in seen:
                continue
            seen.add(pointer)
            for keyword, content in self._schemas.get(pointer, {}).items():
                if keyword == "$ref":
                    yield from self._rules(value, [self._target(content)], seen)
                elif keyword in ("allOf", "anyOf", "oneOf"):
                    branches = [f"{pointer}/{keyword}/{index}" for index in range(len(content))]
                    if keyword != "allOf":
                        branches = [each for each in branches if self._is_valid(each, value)][:1]
                    yield from self._rules(value, branches, seen)
                else:
                    yield keyword, content, pointer

    def _spell(self, value: Any, pointers: list[Pointer]) -> str:
        if not isinstance(value, dict | list | float | Decimal):
            return _to_json(value)
        rules = list(self._rules(value, pointers, set()))
        if isinstance(value, float | Decimal):
            return _number(value, rules)
        for keyword, content, _ in rules:
            if keyword in ("const", "enum"):
                constants = [content] if keyword == "const" else content
                if value in constants:
                    return _constant(constants[constants.index(value)])
        if isinstance(value, list):
            items = (
                self._spell(item, self._of_item(index, rules)) for index, item in enumerate(value)
            )
            return f"[{ITEM_SEPARATOR.join(items)}]"
        fields = (
            _to_json(name) + KEY_SEPARATOR + self._spell_field(name, value[name], rules)
            for name in _in_order(value, rules)
        )
        return f"{{{ITEM_SEPARATOR.join(fields)}}}"

    def _of_item(self, index: int, rules: list[Rule]) -> list[Pointer]:
        """Returns the places of the subschemas that apply to a list's item."""
        pointers = []
        for keyword, content, pointer in rules:
            if keyword in ("prefixItems", "items") and isinstance(content, list):
                if index < len(content):
                    pointers.append(f"{pointer}/{keyword}/{index}")
            elif keyword in ("items", "additionalItems"):
                others = "prefixItems" if keyword == "items" else "items"
                if index >= len(self._schemas[pointer].get(others, ())):
                    pointers.append(f"{pointer}/{keyword}")
        return pointers

    def _spell_field(self, name: str, value: Any, rules: list[Rule]) -> str:
        if isinstance(value, str):  # Most fields are strings, which need no subschema.
            return _to_json(value)
        pointers = []
        for keyword, content, pointer in rules:
            if keyword == "properties" and name in content:
                pointers.append(_below(pointer, keyword, name))
            elif keyword == "patternProperties":
                pointers += [_below(pointer, keyword, each) for each in _matching(content, name)]
            elif keyword == "additionalProperties":
                schema = self._schemas[pointer]
                is_listed = name in schema.get("properties", ())
                if not (is_listed or _matching(schema.get("patternProperties", {}), name)):
                    pointers.append(f"{pointer}/{keyword}")
        return self._spell(value, pointers)


def _matching(patterns: dict[str, Any], name: str) -> list[str]:
    return [pattern for pattern in patterns if regex.search(pattern, name)]


def _in_order(fields: dict[str, Any], rules: list[Rule]) -> dict[str, None]:
    """Returns an object's keys: those in `properties`, those in `required`, and then the others."""
    listed = (
        name
        for wanted in ("properties", "required")
        for keyword, content, _ in rules
        if keyword == wanted
        for name in content
        if name in fields
    )
    return dict.fromkeys([*listed, *fields])


def _constant(value: Any) -> str:
    """Spells a value that `const` or `enum` gives, whose keys keep the order they have there."""
    if isinstance(value, list):
        return f"[{ITEM_SEPARATOR.join(map(_constant, value))}]"
    if isinstance(value, dict):
        fields = (_to_json(name) + KEY_SEPARATOR + _constant(item) for name, item in value.items())
        return f"{{{ITEM_SEPARATOR.join(fields)}}}"
    return _number(value, [("const", value, "")]) if isinstance(value, float) else _to_json(value)
