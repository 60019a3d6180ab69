"""The schema in two other forms: JSON Schema for editors, and the reference in docs/keys.md."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from runner.config.keys import sections_in
from runner.config.schema import Recipe
from runner.config.section import Section

_ONE_OR_MORE = {"Data": ["train", "eval"], "Model": ["source"], "Lora": ["targets"],
                "Lokr": ["targets"], "Samples": ["prompts"], "Train": ["callbacks"],
                "Recipe": ["metrics"], "Grpo": ["rewards"]}  # fmt: skip


def json_schema() -> dict[str, Any]:
    """For recipe files, which are partial and may use the short spellings."""
    schema = Recipe.model_json_schema()
    definitions = schema["$defs"]
    for section in [schema, *definitions.values()]:
        section.pop("required", None)
        for field in section["properties"].values():
            field.pop("discriminator", None)
            if "oneOf" in field:
                field["anyOf"] = field.pop("oneOf")
    for section, names in _ONE_OR_MORE.items():
        for name in names:
            properties = definitions.get(section, schema)["properties"]
            field = properties[name]
            many = field.get("anyOf", [field])[0]
            either = [many["items"], {"type": "array", "items": many["items"]}, {"type": "null"}]
            properties[name] = {"description": field["description"], "anyOf": either}
    further = definitions["Data"]["properties"]["also_eval"]
    further.pop("patternProperties")
    further["additionalProperties"] = definitions["Data"]["properties"]["eval"]
    for name in ("Source", "Tokenizer"):
        definitions[name] = {"anyOf": [{"type": "string"}, definitions[name]]}
    schema["properties"]["defaults"] = {
        "type": "array",
        "description": "Options to pick, and recipes to extend.",
    }
    schema["properties"]["hydra"] = {"type": "object", "description": "Hydra's own settings."}
    return schema


def _choices(annotation: Any) -> list[str]:
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def _rows(section: type[Section], prefix: str) -> Iterator[tuple[str, str, str]]:
    for name, field in section.model_fields.items():
        inner = list(sections_in(field.annotation))
        if field.description:
            shown = not field.is_required() and field.default is not None and not inner
            default = f"`{json.dumps(field.default)}`" if shown else ""
            choices = ", ".join(f"`{each}`" for each in _choices(field.annotation))
            yield (
                prefix + name,
                default,
                f"{choices}: {field.description}" if choices else field.description,
            )
        if prefix and prefix + name not in ("data.eval", "data.also_eval"):
            for each in inner:
                yield from _rows(each, f"{prefix}{name}.")


def _table(title: str, section: type[Section], prefix: str) -> str:
    rows = [
        f"| `{key}` | {default} | {meaning} |" for key, default, meaning in _rows(section, prefix)
    ]
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows])


def key_reference() -> str:
    parts = [
        "# Every key",
        "Generated from the schema by `make docs`. Keys under `data.train` describe one source "
        "in a list, and apply to `data.eval` and `data.also_eval` too.",
        _table("Top level", Recipe, ""),
    ]
    for name, field in Recipe.model_fields.items():
        sections = list(sections_in(field.annotation))
        for section in sections:
            kinds = _choices(section.model_fields["kind"].annotation) if len(sections) > 1 else []
            parts.append(
                _table(f"{name}: {', '.join(kinds)}" if kinds else name, section, f"{name}.")
            )
    return "\n\n".join(parts) + "\n"
