"""Validates the value of `data.schema`, and reads the JSON Schema that a file holds."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

SCHEMA_KEY = "data.schema"
AUTO = "auto"
# Hydra takes the backslash of `\${2}` for its own escape. Without it, the pattern means nothing.
_REPEATED_DOLLAR = re.compile(r"(?<![\\\[])(?=\$\{\d+(,\d*)?\})")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum", "default", "examples")


def is_inline(setting: str) -> bool:
    """Returns whether a value of `data.schema` is the schema's own text."""
    return setting.lstrip().startswith("{") and setting.rstrip().endswith("}")


def schema_file(setting: str | None) -> Path | None:
    """Returns the file that a value of `data.schema` names, if it names one."""
    return (
        Path(setting).expanduser()
        if setting and setting != AUTO and not is_inline(setting)
        else None
    )


def _as_meant(schema: Any) -> Any:
    """Returns a schema without the two slips that YAML and Hydra invite.

    YAML reads the type in `[string, null]` as no value, and Hydra unescapes `\\${` in a pattern.
    """
    if isinstance(schema, list):
        return list(map(_as_meant, schema))
    if not isinstance(schema, dict):
        return schema
    meant = dict(schema)
    for keyword, content in schema.items():
        if keyword == "type" and isinstance(content, list):
            meant[keyword] = [name if name is not None else "null" for name in content]
        elif keyword == "type" and content is None:
            meant[keyword] = "null"
        elif keyword == "pattern" and isinstance(content, str):
            meant[keyword] = _REPEATED_DOLLAR.sub(r"\\", content)
        elif keyword in _SCHEMAS_BY_NAME and isinstance(content, dict):
            meant[keyword] = {name: _as_meant(each) for name, each in content.items()}
        elif keyword not in _VALUES:
            meant[keyword] = _as_meant(content)
    return meant


def schema_text(schema: dict[str, Any]) -> str:
    """Returns a schema as JSON on one line, with its keys in their order."""
    return json.dumps(_as_meant(schema), ensure_ascii=False, allow_nan=False)


def _as_text(value: Any) -> Any:
    """Turns a schema that is written in the recipe into JSON text.

    As text, it keeps the order of its properties in every hash and comparison of recipes, and its
    property names are never taken for dotted keys.
    """
    if isinstance(value, str) and is_inline(value):
        try:
            return schema_text(json.loads(value))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"is not valid JSON: {error}") from None
    if isinstance(value, dict):
        try:
            return schema_text(value)
        except (TypeError, ValueError):
            raise ValueError("holds a value that JSON lacks, such as NaN") from None
    if not isinstance(value, str | None):
        raise ValueError("should be a JSON Schema, the path of a file with one, or auto")
    return value


SchemaSetting = Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_as_text)]
