"""Applies a command-line override of one key, as Hydra does, to settings that files have composed.

Hydra itself cannot apply them, because a key may be absent from every file: it may have a default
in the schema, or lie inside a short form such as a bare path. A sweep would also pay for composing
all its files again for each trial.
"""

import copy
import re
from functools import cache
from typing import Any, get_args, get_origin

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import keys
from runner.config.answer_schema import SCHEMA_KEY
from runner.config.keys import Settings
from runner.config.overrides import spell
from runner.errors import UserError, first_line

# Where a bare string may stand for a section, the key of that section that the string is.
_SHORT_FORMS = {
    r"data\.(train|eval|also_eval\.[^.]+)(\.\d+)?": "path",
    r"data\.transform": "_target_",
    r"model\.tokenizer": "source",
    r"objective\.rewards(\.\d+)?": "name",
}


def _allows_list(annotation: Any) -> bool:
    if get_origin(annotation) in (list, dict):
        return get_origin(annotation) is list
    return any(map(_allows_list, get_args(annotation)))


@cache
def _list_defaults() -> dict[str, Any]:
    """Returns the default of each key of the schema that takes a list."""
    return {
        key: field.default for key, field in keys.known_fields() if _allows_list(field.annotation)
    }


def _takes_list(key: str) -> bool:
    return key in _list_defaults() or bool(re.fullmatch(r"data\.also_eval\.[^.]+", key))


def is_about_list(override: Override) -> bool:
    """Returns whether the override's key takes a list, or lies inside a key that does."""
    names = override.key_or_group.split(".")
    return any(_takes_list(".".join(names[:length])) for length in range(1, len(names) + 1))


def _in_long_form(value: Any, key: str, following: str) -> Any:
    """Returns the value of `key` in a form that has room for the name or index `following`."""
    if following.isdigit() and _takes_list(key):
        value = copy.deepcopy(_list_defaults().get(key)) if value is None else value
        items = [value] if isinstance(value, str | dict) else value
        items = items if isinstance(items, list) else []
        if int(following) >= len(items):
            raise UserError(f"{key} has no item {following}. To add one, set the whole list.")
        return items
    if isinstance(value, list) and not following.isdigit():
        if len(value) != 1 or not _takes_list(key):
            raise UserError(f"{key} is a list, so name an item, as in {key}.0.{following}.")
        value = value[0]
    for pattern, name in _SHORT_FORMS.items():
        if isinstance(value, str) and re.fullmatch(pattern, key):
            return {name: value}
    return value


def _stands_for_container(settings: Settings, key: str) -> bool:
    """Returns whether the key's value is an interpolation that gives a list or a dict."""
    if not re.fullmatch(r"\$\{.*\}", str(keys.get(settings, key))):
        return False
    value = OmegaConf.select(OmegaConf.create(settings), key, throw_on_resolution_failure=False)
    return OmegaConf.is_config(value)


def make_room_for(key: str, settings: Settings) -> None:
    """Spells out each default and each short form that the dotted key reaches into."""
    names = key.split(".")
    for length, following in enumerate(names[1:], start=1):
        outer = ".".join(names[:length])
        value = keys.get(settings, outer)
        if _stands_for_container(settings, outer):
            raise UserError(f"{outer} is {value}, so override the key that it reads.")
        long_form = _in_long_form(value, outer, following)
        if long_form is not value:
            keys.remove(settings, outer)
            keys.put(settings, outer, long_form)


def _update(settings: Settings, key: str, value: Any) -> None:
    present = keys.get(settings, key)
    section = key.partition(".")[0]
    config = OmegaConf.create({section: settings.get(section)})
    # Hydra fails to merge a list with a dict, but a source may be written as either.
    merge = type(present) is type(value) and key != SCHEMA_KEY
    OmegaConf.update(config, key, value, merge=merge)
    updated: Any = OmegaConf.to_container(config)
    settings |= updated


def _delete(settings: Settings, key: str, expected: Any) -> None:
    present = keys.get(settings, key)
    if present is not None and expected is not None and expected != present:
        raise UserError(f"its value is {spell(present)}. To delete it anyway, type ~{key}.")
    if isinstance(keys.get(settings, key.rpartition(".")[0]), list):
        raise UserError("an item of a list cannot be deleted, so set the whole list.")
    if keys.remove(settings, key) is None:
        raise UserError("the recipe does not set this key.")


def apply_override(settings: Settings, override: Override) -> None:
    """Sets, adds or deletes one key in place. A key that no file sets needs no `+`."""
    key, value = override.key_or_group, override.value()
    try:
        if override.package is not None:
            raise UserError(f"there is no config group {key}.")
        if override.is_delete():
            _delete(settings, key, value)
            return
        is_set = keys.get(settings, key) not in (None, "???")
        if override.is_add() and is_set and not isinstance(value, dict | list):
            raise UserError("the recipe sets this key already, so leave out the +.")
        make_room_for(key, settings)
        _update(settings, key, value)
    except UserError as error:
        raise UserError(f"{override.input_line}: {error}") from None
    except (OmegaConfBaseException, ValueError) as error:
        raise UserError(f"{override.input_line}: {first_line(error)}.") from None
