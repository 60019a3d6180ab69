"""Finds the git commit of the folder that a command's recipe comes from."""

import subprocess
from pathlib import Path

from runner.config.compose import Composed
from runner.config.library import PRIMARY
from runner.config.saved import may_be_stored

_TIMEOUT_SECONDS = 10


def _git(folder: Path, *arguments: str) -> str | None:
    """Returns what a git command prints, or None if it fails, as it does outside a repository."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-c", "core.fsmonitor=false"]
    try:
        return subprocess.check_output(
            [*command, *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_TIMEOUT_SECONDS,
            errors="surrogateescape",
        ).removesuffix("\n")
    except (OSError, subprocess.SubprocessError):
        return None


def _recipe_folder(composed: Composed) -> Path:
    """Returns the folder of the command's recipe, of its primary config, or the working one."""
    library = composed.library
    for file in reversed(composed.files):
        is_extended = any(name.startswith("recipe/") for name in file.included_by)
        if file.is_recipe and file.path and not is_extended:
            return file.path.resolve().parent
    return Path.cwd() if library.config_name == PRIMARY else library.primary_file().resolve().parent


def git_state(composed: Composed) -> tuple[str | None, bool | None]:
    """Returns the commit of the recipe's repository, and whether that has uncommitted changes.

    A new file counts as a change only if the recipe was composed from it, as every run adds files
    under `outputs`.
    """
    paths = [file.path.resolve() for file in composed.files if file.path]
    # A stored run may be anyone's, and the settings of a repository can make git run any program.
    if any(map(may_be_stored, paths)):
        return None, None
    folder = _recipe_folder(composed)
    found = _git(folder, "rev-parse", "--show-toplevel", "HEAD")
    if not found:
        return None, None
    top, _, commit = found.rpartition("\n")
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    if changes is None:
        return commit, None
    inside = [str(path) for path in paths if path.is_relative_to(top)]
    new_files = inside and _git(folder, "ls-files", "--others", "--exclude-standard", "--", *inside)
    return commit, bool(changes or new_files)
