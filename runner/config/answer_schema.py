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


def _with_repaired_patterns(value: Any, name: str = "") -> Any:
    if isinstance(value, dict):
        return {key: _with_repaired_patterns(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_repaired_patterns(item) for item in value]
    is_pattern = name == "pattern" and isinstance(value, str)
    return _REPEATED_DOLLAR.sub(r"\\", value) if is_pattern else value


def schema_text(schema: dict[str, Any]) -> str:
    """Returns a schema as JSON on one line, with its keys in their order."""
    return json.dumps(schema, ensure_ascii=False, allow_nan=False)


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
        return schema_text(_with_repaired_patterns(value))
    if not isinstance(value, str | None):
        raise ValueError("should be a JSON Schema, the path of a file with one, or auto")
    return value


SchemaSetting = Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_as_text)]
