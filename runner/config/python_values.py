"""Converts the overrides that a Python caller passes into command-line arguments."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from runner.config import keys
from runner.config.fingerprint import behaves_alike
from runner.config.library import GROUPS
from runner.config.overrides import spell, spell_for
from runner.config.user_code import forget_imports, import_target
from runner.config.yaml_files import escape
from runner.errors import UserError, prefix_errors

# These keys accept a list as one value, but in a sweep a flat list still means values to try.
_SWEPT_BY_A_LIST = ("model.source",)


def _target_of(key: str, value: Any) -> str:
    """Returns the dotted name by which a run can import the given function or class.

    A run imports its code by name, so a value that differs from what the name gives is refused.
    """
    name = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '<>')}"
    if "<" in name or name.startswith("__main__."):
        raise UserError(
            f"{key}: code counts in a run's id by its file, so save {value!r:.60} in a module "
            "in the working folder, and import it from there."
        )
    with prefix_errors(f"{key}: {name}"):
        imported = import_target(name)
    if not behaves_alike(value, imported):
        raise UserError(
            f"{key}: {value!r:.60} is not what {name} is in its file, and a run takes its code "
            "from there. It was wrapped or changed, or the file was edited since. Define it with "
            "`def` in a module in the working folder, and import that anew. To run it as the file "
            f"has it, give {{'_target_': '{name}'}}."
        )
    return name


def _plain(key: str, value: Any) -> Any:
    """Converts a value to plain lists, dicts and scalars. A callable becomes `{_target_: name}`."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        if callable(value.get("_target_")):
            value = {**value, "_target_": _target_of(key, value["_target_"])}
        return {name: _plain(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(key, item) for item in value]
    if callable(value):
        return {"_target_": _target_of(key, value)}
    if not isinstance(value, str | int | float | os.PathLike | None):
        raise UserError(f"{key}: {value!r:.60} is no text, number, list or dict.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_json(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


def _line(key: str, value: Any, sweeps: bool, is_under_over: bool = False) -> str:
    """Returns one `key=value` argument. If `sweeps` is true, a list becomes values to sweep over.

    Under `sweep.over`, it does so even for a key that takes a list.
    """
    if sweeps and isinstance(value, list) and value:
        takes_list = "list[" in keys.annotation_of(key) and key not in _SWEPT_BY_A_LIST
        if is_under_over or not takes_list or all(isinstance(item, list) for item in value):
            return f"{key}=choice({','.join(spell_for(key, escape(item)) for item in value)})"
    # For a key that takes no strings, a string is command-line syntax: `1e-4`, `4,8`, `range(1,4)`.
    if isinstance(value, str) and (key in GROUPS or keys.takes_no_strings(key)):
        return f"{key}={value}"
    return f"{key}={spell(escape(value))}"


def as_override_arguments(
    overrides: Sequence[str] | Mapping[str, Any], sweeps: bool = False
) -> list[str]:
    """Returns a Python caller's overrides (a string, a list or a dict) as `key=value` arguments.

    A dict's keys may be dotted or nested, and `${...}` in its strings is never interpolated.
    """
    if isinstance(overrides, str):
        return shlex.split(overrides)
    if not isinstance(overrides, Mapping):
        if wrong := [item for item in overrides or () if not isinstance(item, str)]:
            raise UserError(f"overrides: expected texts as in 'key=value', not {wrong[0]!r:.60}.")
        return list(overrides or ())
    forget_imports()
    flat = keys.flatten({key: _plain(key, value) for key, value in overrides.items()})
    lines, over = [], {}
    for key, value in flat.items():
        if key.startswith("sweep.over."):  # The keys under `sweep.over` are dotted themselves.
            over[key.removeprefix("sweep.over.")] = value
        else:
            lines.append(_line(key, value, sweeps))
    return lines + [_line(key, value, True, is_under_over=True) for key, value in over.items()]
