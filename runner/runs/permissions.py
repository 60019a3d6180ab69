"""The user's record of what runs may do. It lies outside every run, where no archive reaches."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.runs.cache import digest_value

# Where the record cannot be written, a yes still holds for this process.
_unrecorded: set[str] = set()


@dataclass(frozen=True)
class Permission:
    """One thing that needs the user's yes."""

    description: str
    content: Any
    """What the yes is for, such as the digests of some code. If it changes, the user is asked."""
    key: str = ""
    """The recipe's key that asks for it."""

    @property
    def digest(self) -> str:
        return digest_value(self.content)


def record_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "recipe-runner", "trusted")


def grant(permissions: Iterable[Permission]) -> None:
    for permission in not_granted(permissions):
        try:
            record_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            (record_folder() / permission.digest).touch()
        except OSError:
            _unrecorded.add(permission.digest)


def not_granted(permissions: Iterable[Permission]) -> list[Permission]:
    return [
        each
        for each in permissions
        if each.digest not in _unrecorded and not os.path.exists(record_folder() / each.digest)
    ]
