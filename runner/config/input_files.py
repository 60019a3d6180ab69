"""Locates and reads the files that a recipe names: data, a template, a schema and tokens."""

import json
import os
import re
from pathlib import Path
from typing import Any

from runner.config.answer_schema import AUTO, schema_file, schema_text
from runner.config.schema import TRAINING_REVISION, Data, Recipe
from runner.config.sources import SAMPLE_PREFIX, Source
from runner.config.text import read_text, split_accents_note
from runner.config.yaml_files import TOO_DEEP, parse_yaml, require_within_limits
from runner.errors import UserError, did_you_mean, prefix_errors
from runner.system.console import warn_once

TEMPLATE_NAMES = ("auto", "model", "alpaca", "chatml", "plain")
_USE_COLUMNS = (
    "Build a prompt or a system prompt from a row's fields with data.columns, as in "
    '"data.columns.prompt={schema} Q: {question}".'
)


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _is_template_file(data: Data) -> bool:
    return data.template not in TEMPLATE_NAMES and "{" not in data.template


def _token_file(recipe: Recipe) -> str | None:
    """Returns the path in `vocab.tokens`, or None if that key does not name a file."""
    tokens = recipe.vocab.tokens
    return tokens if isinstance(tokens, str) and tokens != "series" else None


def _located(sources: list[Source], key: str) -> list[Source]:
    """Returns the sources with absolute paths, and raises if a local source matches no file."""
    located = []
    for source in sources:
        if not source.on_hub:
            if not source.path.startswith(SAMPLE_PREFIX):
                source = source.model_copy(update={"path": absolute(source.path)})
            with prefix_errors(key):
                source.files()
        located.append(source)
    return located


def is_jinja(template: str) -> bool:
    """Returns whether the text of a template is Jinja, and not a text with two placeholders."""
    return bool(re.search(r"\{[{%].*messages", template, re.DOTALL))


def _refuse_fields_in_template(template: str) -> None:
    """Refuses a placeholder other than the prompt and the answer, as it would be trained as is."""
    # The braces of a LaTeX command, as in \boxed{answer}, are text.
    rest = re.sub(r"(?s)\{prompt\}(.*?)\{(response|completion)\}", r"\1", template, count=1)
    field = re.search(r"\{ *[^\W\d][\w .\[\]-]*\}", re.sub(r"\\[A-Za-z]{2,}\{", "", rest))
    if field and not is_jinja(template):
        raise UserError(
            f"data.template: {field[0]} would be trained as it stands, because a template fills in "
            f"only one {{prompt}} and one {{response}}. {_USE_COLUMNS} To train such braces as "
            "text, write the template in Jinja."
        )


def refuse_unfilled_fields(recipe: Recipe, unused_fields: list[str]) -> None:
    """Refuses a system prompt or a Jinja template that names a field, which it is never given."""
    if recipe.training_revision < TRAINING_REVISION:
        return
    data = recipe.data
    template = template_setting(data)
    for field in unused_fields:
        name = re.escape(field)
        is_variable = field in data.template_args or re.search(
            rf"\b(set|for)\b[^%]*\b{name}\b", template
        )
        if f"{{{field}}}" in (data.system or ""):
            key = "data.system"
        elif re.search(rf"\{{\{{-? *{name} *-?\}}\}}", template) and not is_variable:
            key = "data.template"
        else:
            continue
        raise UserError(
            f"{key} cannot read the rows' field `{field}`. {_USE_COLUMNS} "
            f"To keep the text as it is, type data.ignore={field}."
        )


def with_absolute_paths(recipe: Recipe) -> Recipe:
    """Returns the recipe with absolute paths, and raises if an input file does not exist."""
    data = recipe.data
    recipe = recipe.replace(output_dir=absolute(recipe.output_dir)).replace(
        "data",
        train=_located(data.train, "data.train"),
        eval=data.eval and _located(data.eval, "data.eval"),
        also_eval={
            name: _located(sources, f"data.also_eval.{name}")
            for name, sources in data.also_eval.items()
        },
    )
    if _is_template_file(data):
        if not os.path.isfile(absolute(data.template)):
            hint = did_you_mean(data.template.lower(), TEMPLATE_NAMES)
            raise UserError(f"data.template: {data.template} is no template name or file.{hint}")
        recipe = recipe.replace("data", template=absolute(data.template))
    if recipe.training_revision == TRAINING_REVISION:  # Earlier runs were trained on such text.
        _refuse_fields_in_template(template_setting(recipe.data))
    if data.schema and schema_file(data.schema):
        if not os.path.isfile(absolute(data.schema)):
            hint = did_you_mean(data.schema.lower(), [AUTO])
            raise UserError(f"data.schema: no file {data.schema}.{hint}")
        recipe = recipe.replace("data", schema=absolute(data.schema))
    if file := _token_file(recipe):
        if not os.path.isfile(absolute(file)):
            raise UserError(f"vocab.tokens: no file {file}. For one token, write [{file}].")
        recipe = recipe.replace("vocab", tokens=absolute(file))
    if recipe.backup.dir:
        recipe = recipe.replace("backup", dir=absolute(recipe.backup.dir))
    return recipe


def template_setting(data: Data) -> str:
    """Returns the value of `data.template`, or the file's text if that value is a path."""
    return read_text(Path(data.template)) if _is_template_file(data) else data.template


def _parse_schema(text: str, file: Path) -> Any:
    """Parses a schema's file as JSON, or as YAML if it is no JSON and not named as such."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if ".json" in (suffix.lower() for suffix in file.suffixes) and text.strip():
            raise UserError(f"{file}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise UserError(f"{file}: {TOO_DEEP}.") from None
    return parse_yaml(text, file)


def schema_setting(data: Data) -> str | None:
    """Returns the value of `data.schema`, or the file's schema as JSON if that value is a path."""
    file = schema_file(data.schema)
    if not file:
        return data.schema
    with prefix_errors("data.schema"):
        schema = _parse_schema(read_text(file), file)
        if not schema or not isinstance(schema, dict):
            raise UserError(f'{file} holds no JSON Schema, such as {{"type": "object"}}.')
        require_within_limits(schema, str(file))
        try:
            return schema_text(schema)
        except (TypeError, ValueError):
            raise UserError(f"{file} holds a value that JSON lacks, such as NaN.") from None


def listed_tokens(recipe: Recipe) -> list[str]:
    """Returns the tokens that `vocab.tokens` gives in a list or a file, without duplicates."""
    if file := _token_file(recipe):
        lines = [line.strip() for line in read_text(Path(file)).split("\n")]
        return list(dict.fromkeys(filter(None, lines)))
    tokens = recipe.vocab.tokens
    return list(dict.fromkeys(tokens)) if isinstance(tokens, list) else []


def warn_of_split_accents(recipe: Recipe) -> None:
    """Warns if a text in the recipe stores accents apart from their letters (Unicode NFD)."""
    texts = {
        "data.system": [recipe.data.system or ""],
        "data.template": [template_setting(recipe.data)],
        "data.choices": recipe.data.choices or [],
        "vocab.tokens": listed_tokens(recipe),
        "samples.prompts": recipe.samples.prompts,
    }
    for key, parts in texts.items():
        if note := split_accents_note(key, " ".join(parts)):
            warn_once(note)


def series_tokens(recipe: Recipe) -> list[str]:
    """Returns the tokens that the recipe adds for a numeric series, one per bin of values."""
    return recipe.data.series.tokens() if recipe.adds_series_tokens else []
