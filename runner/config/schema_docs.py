"""Generates a JSON Schema for editors and the reference docs/keys.md from the recipe schema."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from runner.config.keys import sections_in
from runner.config.library import VARS
from runner.config.schema import Recipe
from runner.config.section import Section

# The list fields of each section class that may also be given as a single value.
_ONE_OR_MORE = {"Data": ["train", "eval"], "Model": ["source"], "Lora": ["targets"],
                "Lokr": ["targets"], "Samples": ["prompts"], "Train": ["callbacks"],
                "Recipe": ["metrics"], "Grpo": ["rewards"]}  # fmt: skip
_ABOUT_VARS = (
    "Helper values under any names, for other keys to interpolate, as in `${vars.rate}`. A helper "
    "value counts in a run's id only through the keys that use it."
)


def _allow_single_value(field: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON Schema of a list field, changed to also accept one item or null."""
    item = field.get("anyOf", [field])[0]["items"]
    alternatives = [item, {"type": "array", "items": item}, {"type": "null"}]
    return {"description": field["description"], "anyOf": alternatives}


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema with which editors check and complete recipe files.

    It requires no key, and accepts the short forms, such as a bare path for a data source.
    """
    schema = Recipe.model_json_schema()
    definitions = schema["$defs"]
    for section in [schema, *definitions.values()]:
        section.pop("required", None)
        for field in section["properties"].values():
            field.pop("discriminator", None)
            if "oneOf" in field:
                field["anyOf"] = field.pop("oneOf")
    for section, names in _ONE_OR_MORE.items():
        properties = definitions.get(section, schema)["properties"]
        for name in names:
            properties[name] = _allow_single_value(properties[name])
    also_eval = definitions["Data"]["properties"]["also_eval"]
    also_eval.pop("patternProperties")
    also_eval["additionalProperties"] = definitions["Data"]["properties"]["eval"]
    definitions["Data"]["properties"]["schema"]["anyOf"].append({"type": "object"})
    for name in ("Source", "Tokenizer"):
        definitions[name] = {"anyOf": [{"type": "string"}, definitions[name]]}
    schema["properties"]["defaults"] = {
        "type": "array",
        "description": "The options that this recipe picks, and the recipes that it extends.",
    }
    schema["properties"][VARS] = {"type": "object", "description": _ABOUT_VARS}
    schema["properties"]["hydra"] = {"type": "object", "description": "Hydra's own settings."}
    return schema


def _choices(annotation: Any) -> list[str]:
    """Returns the allowed values of a `Literal` annotation, or an empty list for any other type."""
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def _rows(section: type[Section], prefix: str) -> Iterator[tuple[str, str, str]]:
    """Yields the dotted key, the default and the meaning of each documented field of a section."""
    for name, field in section.model_fields.items():
        key = prefix + name
        subsections = list(sections_in(field.annotation))
        if meaning := field.description:
            has_default = not field.is_required() and field.default is not None and not subsections
            default = f"`{json.dumps(field.default)}`" if has_default else ""
            choices = [f"`{choice}`" for choice in _choices(field.annotation)]
            if len(choices) > 1:
                meaning += f" The values are {', '.join(choices[:-1])} and {choices[-1]}."
            elif choices:
                meaning = f"{choices[0]}: {meaning}"
            yield key, default, meaning
        # Top-level sections get tables of their own, and a source's keys are listed only once.
        if prefix and key not in ("data.eval", "data.also_eval"):
            for subsection in subsections:
                yield from _rows(subsection, f"{key}.")


def _table(title: str, section: type[Section], prefix: str) -> str:
    rows = [
        f"| `{key}` | {default} | {meaning} |" for key, default, meaning in _rows(section, prefix)
    ]
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows])


def key_reference() -> str:
    """Returns the Markdown of docs/keys.md, which lists every key with its default and meaning."""
    parts = [
        "# Every key",
        "`make docs` generates this page from the recipe schema. The keys under `data.train` "
        "describe one data source, and the sources of `data.eval` and `data.also_eval` take the "
        "same keys.",
        _table("Top level", Recipe, ""),
    ]
    for name, field in Recipe.model_fields.items():
        sections = list(sections_in(field.annotation))
        for section in sections:
            title = name
            if len(sections) > 1:
                title += ": " + ", ".join(_choices(section.model_fields["kind"].annotation))
            parts.append(_table(title, section, f"{name}."))
    parts += [f"## {VARS}", _ABOUT_VARS]
    return "\n\n".join(parts) + "\n"
