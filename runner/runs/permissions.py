"""Records the user's consent to what a stored run may do, such as running custom code.

The record lies in the user's state folder, so that an unpacked run archive cannot add to it.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.runs.cache import digest_value

# These are the digests of granted permissions that could not be written to the record. They still
# hold for this process.
_unrecorded: set[str] = set()


@dataclass(frozen=True)
class Permission:
    """Something that a stored run may do only with the user's consent, such as running code."""

    description: str
    """The words that tell the user what would be run or used."""
    content: Any
    """What exactly the user allows, such as source files' digests. A change needs new consent."""
    key: str = ""
    """The recipe key that needs the user's consent, such as `metrics`, if there is one."""

    @property
    def digest(self) -> str:
        return digest_value(self.content)


def record_folder() -> Path:
    """Returns the folder that records each consent to run custom code or the like as an empty file.

    Each file is named by the digest of what the user allowed.
    """
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "recipe-runner", "trusted")


def grant(permissions: Iterable[Permission]) -> None:
    """Records the user's consent to actions such as running code, for this and later commands."""
    for permission in not_granted(permissions):
        try:
            record_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            (record_folder() / permission.digest).touch()
        except OSError:
            _unrecorded.add(permission.digest)


def _is_granted(permission: Permission) -> bool:
    return permission.digest in _unrecorded or os.path.exists(record_folder() / permission.digest)


def not_granted(permissions: Iterable[Permission]) -> list[Permission]:
    return [permission for permission in permissions if not _is_granted(permission)]
