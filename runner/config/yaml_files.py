"""Reads and writes recipes as YAML 1.2, in which `3e-4` is a number and `no` is a string.

A number with a leading zero, such as `007`, is read as a string too.
"""

import copy
import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import yaml

from runner.config.schema import Recipe
from runner.config.sources import Source
from runner.config.text import read_text
from runner.errors import UserError
from runner.system.console import warn_once

SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
MAX_VALUES = 200_000
MAX_DEPTH = 40
TOO_DEEP = f"nests lists and mappings more than {MAX_DEPTH} deep"
_QUOTE_IT = "Check the indentation, and put a text that has `: ` or starts with { in single quotes."
# For a phrase in one of PyYAML's errors, the advice that is added to the message.
_REMEDIES = {
    "'\\t'": "Indent with spaces, not tabs.",
    "'`'": "Remove the ``` lines of a Markdown code fence.",
    "escape": "Put a path with backslashes in single quotes.",
    "mapping values": _QUOTE_IT,
    "<block end>": _QUOTE_IT,
}
# Matches a space from outside ASCII in an indent, after a key or a dash, or at the end of a line.
_UNICODE_SPACE = re.compile(r"(?m)^ *(?:-|[\w.]+:)? *[\xa0\u2000-\u200b\u202f\u3000]|\xa0$")


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that types scalars as YAML 1.2 does and refuses a key set twice."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_document(self, node: yaml.Node) -> Any:
        _keep_choices_as_written(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _keep_choices_as_written(root: yaml.Node) -> None:
    """Marks the items of `data.choices` as text, so that a label such as 1.10 is not respelt.

    In a file of the config group `data`, the key stands at the top level.
    """

    def child(node: yaml.Node | None, name: str) -> yaml.Node | None:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        return next((value for key, value in pairs if key.value == name), None)

    for choices in (child(root, "choices"), child(child(root, "data"), "choices")):
        for item in choices.value if isinstance(choices, yaml.SequenceNode) else []:
            if isinstance(item, yaml.ScalarNode):
                item.tag = "tag:yaml.org,2002:str"


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes a repeated value in full instead of as an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Writes a line break as `\\n`, because in single quotes it would look like two."""
        return super().represent_scalar(tag, value, '"' if "\n" in value else style)


for _tag, _pattern in SCALARS.items():
    _rule = (f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)
    _Loader.add_implicit_resolver(*_rule)
    _Dumper.add_implicit_resolver(*_rule)


def parse_yaml(text: str, path: Path, may_be_list: bool = False) -> Any:
    """Returns the mapping that the YAML text holds. `path` names the file in error messages."""
    content = _parsed(text, path)
    if not (isinstance(content, dict) or (may_be_list and isinstance(content, list))):
        raise UserError(f"{path}: expected lines of `key: value`, with a space after the colon.")
    return copy.deepcopy(content)


@lru_cache(maxsize=256)  # One command asks for a run's recipe dozens of times.
def _parsed(text: str, path: Path) -> Any:
    try:
        content = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "".join(f" {text}" for mark, text in _REMEDIES.items() if mark in str(error.problem))
        raise UserError(f"{path}:{line}: {error.problem}.{hint}") from None
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    require_within_limits(content, str(path))
    return {} if content is None else content


def require_within_limits(content: Any, place: str) -> None:
    """Raises an error if parsed settings hold too many values or are nested too deeply.

    YAML aliases can repeat a value without end, so this must run before anything copies them.
    """
    values: list[tuple[Any, int]] = [(content, 0)]
    for value, depth in values:
        if len(values) > MAX_VALUES:
            raise UserError(f"{place}: holds more than {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise UserError(f"{place}: {TOO_DEEP}.")
        if isinstance(value, dict | list):
            items = value.values() if isinstance(value, dict) else value
            values.extend((item, depth + 1) for item in items)


def warn_of_unicode_spaces(text: str, path: Path) -> None:
    """Warns of a no-break space or a similar character where YAML needs a plain space.

    Such characters come with a recipe copied from a web page, and YAML's errors do not name them.
    """
    if match := _UNICODE_SPACE.search(text):
        line = text.count("\n", 0, match.end()) + 1
        space = unicodedata.name(match[0][-1]).lower()
        warn_once(f"{path}:{line}: YAML reads the {space} here as a letter. Type a plain space.")


def read_yaml(path: Path) -> dict[str, Any]:
    return parse_yaml(read_text(path), path)


def _unwrap_single(items: list[Any]) -> Any:
    return items if len(items) > 1 else items[0]


def _short_form(sources: list[Source]) -> Any:
    """Returns data sources as a user would write them, with a bare path where that is enough."""
    dumps = [source.model_dump(exclude_defaults=True) for source in sources]
    return _unwrap_single([dump if len(dump) > 1 else dump["path"] for dump in dumps])


def recipe_settings(recipe: Recipe) -> dict[str, Any]:
    """Returns all of the recipe's keys except `sweep` as nested dicts, as a user would write them.

    A single source is not put in a list, and a source that has only a path is written as that path.
    """
    settings = recipe.model_dump(exclude={"sweep"})
    data = recipe.data
    source = recipe.model.source
    settings["model"]["source"] = source and _unwrap_single(source)
    settings["data"] |= {
        "train": _short_form(data.train),
        "eval": data.eval and _short_form(data.eval),
        "also_eval": {name: _short_form(sources) for name, sources in data.also_eval.items()},
    }
    return settings


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """Returns a copy of nested dicts and lists with `change` applied to every string value."""
    if isinstance(value, dict):
        return {key: map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def texts_in(value: Any) -> list[str]:
    """Returns every string value in nested dicts and lists."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in texts_in(item)]
    return [value] if isinstance(value, str) else []


def escape(value: Any) -> Any:
    """Escapes each `${` in the value's strings, so that it is not read as an interpolation."""
    return map_texts(partial(re.sub, r"(\\*)\$\{", r"\1\1\\${"), value)


def unescape(value: Any) -> Any:
    """Turns each escaped `${` in the value's strings back into a plain `${`, undoing `escape`."""
    return map_texts(partial(re.sub, r"(\\*)\1\\\$\{", r"\1${"), value)


def to_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def recipe_to_yaml(recipe: Recipe) -> str:
    return to_yaml(escape(recipe_settings(recipe)))
