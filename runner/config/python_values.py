"""Overrides that a Python caller gives as a dict, in the grammar of the command line."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from runner.config import keys
from runner.config.fingerprint import behaves_alike
from runner.config.library import GROUPS
from runner.config.overrides import spell
from runner.config.user_code import forget_imports, import_target
from runner.config.yaml_files import escape
from runner.errors import UserError, as_sentence

# Each may list several things that make one value, and a plain list sweeps it all the same.
_SWEPT_BY_A_LIST = ("model.source",)


def _target_of(key: str, value: Any) -> str:
    """A run imports its code by name, so that name has to give this very object."""
    name = f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', '<>')}"
    if "<" in name or name.startswith("__main__."):
        raise UserError(
            f"{key}: code counts in a run's id by its file, so save {value!r:.60} in a module "
            "in the working folder, and import it from there."
        )
    with as_sentence(f"{key}: {name}"):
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
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {name: _plain(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(key, item) for item in value]
    if callable(value):
        return {"_target_": _target_of(key, value)}
    if not isinstance(value, str | int | float | os.PathLike | None):
        raise UserError(f"{key}: {value!r:.60} is no text, number, list or dict.")
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _line(key: str, value: Any, kind: str, sweeps: bool) -> str:
    """`kind` is the key's type, as text."""
    takes_list = "list[" in kind and key not in _SWEPT_BY_A_LIST
    is_listed = sweeps and isinstance(value, list) and value
    if is_listed and (not takes_list or all(isinstance(each, list) for each in value)):
        return f"{key}=choice({','.join(spell(escape(each)) for each in value)})"
    # Where a key takes no text, a text is what would be typed: `1e-4`, `4,8` or `range(1,4)`.
    is_typed = key in GROUPS or (kind and not re.search(r"str|Literal|Source|list\[", kind))
    return f"{key}={value if isinstance(value, str) and is_typed else spell(escape(value))}"


def as_lines(overrides: Sequence[str] | Mapping[str, Any], sweeps: bool = False) -> list[str]:
    """A dict's keys may be dotted or nested, and its texts are never interpolated."""
    if isinstance(overrides, str):
        return shlex.split(overrides)
    if not isinstance(overrides, Mapping):
        if wrong := [each for each in overrides or () if not isinstance(each, str)]:
            raise UserError(f"overrides: expected texts as in 'key=value', not {wrong[0]!r:.60}.")
        return list(overrides or ())
    forget_imports()
    kinds = {key: str(field.annotation) for key, field in keys.known_fields()}
    flat = keys.flatten({key: _plain(key, value) for key, value in overrides.items()})
    lines, over = [], {}
    for key, value in flat.items():
        if key.startswith("sweep.over."):  # Its own keys have dots in them.
            over[key.removeprefix("sweep.over.")] = value
        else:
            lines.append(_line(key, value, kinds.get(key, ""), sweeps))
    return lines + [_line(key, value, "", sweeps=True) for key, value in over.items()]
