"""Parses and writes command-line overrides in Hydra's grammar."""

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    Glob,
    Override,
    Quote,
    QuotedString,
    RangeSweep,
    Transformer,
)
from hydra.errors import HydraException

from runner.config import keys
from runner.config.answer_schema import SCHEMA_KEY
from runner.config.groups import MOST_TRIALS
from runner.config.yaml_files import MAX_DEPTH, TOO_DEEP, escape, require_within_limits
from runner.errors import UserError

_KEYS_WITH_FORMATS = re.compile(r"\+*data\.(template|(.+\.)?columns\.\w+)")
_ITEM_OF_A_LIST = re.compile(
    r"""'(\\.|[^'])*'|"(\\.|[^"])*"|(?<=[\[,]) *(?P<value>[\w.+-]+) *(?=[\],])"""
)


def quote(text: str) -> str:
    """Returns the text in single quotes, escaped so that Hydra reads it as one string."""
    return QuotedString(text, Quote.single).with_quotes()


def spell(value: Any) -> str:
    """Returns a Python value written as the value of a command-line override."""
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(item)}" for key, item in value.items()) + "}"
    return quote(value) if isinstance(value, str) else json.dumps(value)


def spell_for(key: str, value: Any) -> str:
    """Returns one of the values that a sweep gives to a key, written for the command line.

    A word such as `dora` needs no quotes, and `1e-4` is a number for a key that takes no strings.
    """
    is_word = isinstance(value, str) and re.fullmatch(r"[\w./+-]+", value)
    if is_word and (keys.takes_no_strings(key) or parse_override(f"key={value}").value() == value):
        return value
    return spell(value)


def quoting_hint(key: str, value: str) -> str:
    """Returns a sentence that shows how to quote the value for both the shell and Hydra."""
    return f'If it is one value, quote it twice: "{key}={quote(value)}"'


def _example_for(argument: str) -> str:
    """Returns the `key=value` override that the user probably meant by a malformed argument."""
    if os.path.isfile(argument) and not argument.endswith((".yaml", ".yml")):
        return f"data.train={argument}"
    if re.fullmatch(r"\w[\w/-]*(\.ya?ml)?", argument):
        return f"recipe={argument}"
    return "recipe=snip_lora"


def _is_format(key: str, value: str) -> bool:
    """Returns whether a value is a text with placeholders in braces, which Hydra cannot parse."""
    has_placeholder = re.search(r"(?<!\$)\{", value) and not re.match(r"""['"]|choice\(""", value)
    return bool(has_placeholder and _KEYS_WITH_FORMATS.fullmatch(key))


def _as_written(item: re.Match[str]) -> str:
    """Quotes an item of a list that Hydra would read as a number or a boolean, and so respell."""
    return item[0] if item["value"] is None else quote(item["value"])


def parse_override(argument: str) -> Override:
    """Parses one `key=value` argument by Hydra's grammar, but lets paths go without quotes."""
    key, equals, value = argument.partition("=")
    if not re.fullmatch(r"(\+{0,2}|~)[\w./@-]+", key) or not (equals or key.startswith("~")):
        raise UserError(f"{argument}: expected key=value, as in {_example_for(argument)}.")
    if key.count(".") > MAX_DEPTH:
        raise UserError(f"{key[:40]}...: the key {TOO_DEEP}.")
    parser = OverridesParser.create()
    try:
        parser.parse_overrides([f"{key}=0"])
    except HydraException:
        raise UserError(f"{argument}: {key} is no key, such as train.epochs.") from None
    if key.lstrip("+") == SCHEMA_KEY and re.match(r'\{\s*"', value):  # Hydra cannot parse JSON.
        return parser.parse_overrides([f"{key}={quote(escape(value))}"])[0]
    as_text = f"{key}={quote(value)}"
    # Hydra's grammar cannot parse most paths or nested interpolations, and would read `007` and
    # some commit hashes as numbers.
    is_path = not re.fullmatch(r"[\w.-]*", value) and os.path.exists(value)
    is_misread = re.fullmatch(r"0\d+|[0-9a-f]{40}|\$\{[^{}]*\$\{.*\}", value)
    if is_path or is_misread or _is_format(key, value):
        return parser.parse_overrides([as_text])[0]
    if re.fullmatch(r"\+*data\.choices", key) and value.startswith("["):
        argument = f"{key}={_ITEM_OF_A_LIST.sub(_as_written, value)}"
    try:
        parsed = parser.parse_overrides([argument])[0]
    except RecursionError:
        raise UserError(f"{key}: its value {TOO_DEEP}.") from None
    except HydraException:
        if choices := re.fullmatch(r"choice\((.*\bnull\b.*)\)", value, re.DOTALL):
            return parse_override(f"{key}={choices[1]}")  # Hydra's `choice` refuses `null`.
        if re.match(r"""[\[{'"]|\w+\(""", value) or "," in value:
            raise UserError(f"{argument}: cannot be parsed. {quoting_hint(key, value)}") from None
        return parser.parse_overrides([as_text])[0]
    require_within_limits(parsed.value(), key)
    if parsed.is_range_sweep() and re.search(r"\bsort\s*\(", value):
        listed = re.sub(r"\brange\s*\([^()]*\)", _range_as_choice, value)
        return parse_override(f"{key}={listed}")
    return parsed


def require_few_enough_trials(trials: float) -> None:
    """Raises an error if a sweep has more trials than `MOST_TRIALS`."""
    if not trials <= MOST_TRIALS:
        raise UserError(
            f"A sweep takes at most {MOST_TRIALS:,} trials, and this one has {trials:,.0f}. List "
            "fewer values, or search an interval with sweep=tpe."
        )


def sweep_values(override: Override, options: Iterable[str] = ()) -> list[str]:
    """Returns the distinct values of an override that sweeps over a list or a range, as text.

    `options` are the names that `glob(...)` selects from, if the key is a config group.
    """
    sweep: Any = override.value()
    if isinstance(sweep, Glob):
        if matches := sweep.filter(list(options)):
            return matches
        raise UserError(f"{override.input_line}: this matches no option of a config group.")
    if isinstance(sweep, RangeSweep):  # A huge range must be refused before Hydra lists it.
        span = (sweep.stop or 0) - (sweep.start or 0)
        require_few_enough_trials(span / sweep.step if sweep.step else math.inf)
    if override.is_choice_sweep() or override.is_range_sweep():
        # Hydra's own text for a string has no quotes, and so cannot hold every character.
        texts = (
            spell_for(override.key_or_group, value)
            if isinstance(value, str)
            else Transformer.str(value)
            for value in override.sweep_iterator()
        )
        if values := list(dict.fromkeys(texts)):
            return values
    example = f"{override.key_or_group}=a,b"
    raise UserError(f"{override.input_line}: list the values to sweep, as in {example}.")


def _range_as_choice(match: re.Match[str]) -> str:
    """Rewrites a sweep's `range(...)`, given as a regex match, as a `choice(...)` of its values.

    Hydra 1.3 sorts a range by swapping its ends, which gives other values.
    """
    values = sweep_values(parse_override(f"key={match[0]}"))
    return f"choice({','.join(values)})"


def single_values(overrides: Iterable[Override]) -> list[Override]:
    """Returns the overrides as a list, and raises an error if one of them sweeps over values."""
    overrides = list(overrides)
    for override in overrides:
        if override.is_sweep_override():
            key, value = override.key_or_group, override_value_text(override)
            raise UserError(f"{key}={value}: to sweep, add -m. {quoting_hint(key, value)}")
    return overrides


def parse_overrides(arguments: Sequence[str]) -> list[Override]:
    return [parse_override(argument) for argument in arguments]


def override_value_text(override: Override) -> str:
    """Returns the text after the `=` of a command-line override, before any parsing."""
    return (override.input_line or "").partition("=")[2]


def is_for_hydra(override: Override) -> bool:
    """Returns whether the override sets one of Hydra's own keys rather than a recipe's."""
    return override.key_or_group.startswith(("hydra.", "hydra/"))
