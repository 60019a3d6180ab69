"""Reads the recipes that runs and sweeps save, and updates their paths after a move."""

import glob
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from runner.config import keys, migrations
from runner.config.keys import Settings
from runner.config.private import hide
from runner.config.schema import Recipe
from runner.config.yaml_files import escape, map_texts, read_yaml, texts_in, unescape
from runner.errors import UserError

RECIPE, BEST = "recipe.yaml", "best.yaml"
HYDRA_SECTIONS = ("hydra", "defaults")
"""The sections that Hydra itself reads. No release saves them, and both can run code."""
PATHS = ("model.source", "model.tokenizer.source", "data.train", "data.eval", "data.also_eval",
          "data.template", "data.schema", "vocab.tokens", "train.init_from",
          "backup.dir")  # fmt: skip
"""The recipe keys whose values may be paths, apart from `output_dir`."""
# Every saved recipe ends with this key, so a file that lacks it was cut short.
_LAST_KEY = "samples.max_new_tokens"
_COMPANION_FILES = {
    RECIPE: ("summary.json", "identity.json"),
    BEST: ("leaderboard.csv", "report.html"),
}
_RESULTS = ("adapter/SHA256SUMS", "model/SHA256SUMS", "checkpoints/checkpoint-*/SHA256SUMS")


def slug(text: str) -> str:
    """Returns the text as a safe folder name of at most 60 characters."""
    return re.sub(r"[^\w.-]+", "_", text).strip("._-")[:60] or "run"


def output_dir_around(folder: Path, name: object) -> Path | None:
    """Returns the output folder that holds a run's folder, or None if the run was copied out.

    `name` is the name of the run's recipe.
    """
    output_dir = folder.parent.parent
    in_place = folder.parent.name == slug(str(name)) or (output_dir / ".locks").is_dir()
    return output_dir if in_place else None


def output_dir_of(file: Path, name: object, private: Iterable[str]) -> Path | None:
    """Returns the output folder that holds a saved recipe file, or None if it lies in none.

    `name` and `private` are the values of those keys in the recipe.
    """
    folder = Path(os.path.abspath(file)).parent
    if file.name == BEST:
        return folder.parent.parent if folder.parent.name == "sweeps" else None
    return output_dir_around(folder, name) or output_dir_around(folder, hide(private, name))


def is_saved(file: Path) -> bool:
    """Returns whether the recipe file lies in the folder of the run or the sweep that saved it."""
    if file.name == BEST and file.absolute().parent.parent.name == "sweeps":
        return True
    return any(file.with_name(name).exists() for name in _COMPANION_FILES.get(file.name, ()))


def _is_complete(settings: Settings) -> bool:
    """Returns whether the settings seem to list every key, as only a recipe saved by a run does."""
    return all(keys.get(settings, key) is not None for key in (_LAST_KEY, "data.series.gap"))


def may_be_stored(file: Path) -> bool:
    """Returns whether a run or a sweep may have saved the recipe file.

    That includes a run whose folder has since lost some of its other files.
    """
    if is_saved(file):
        return True
    if file.name != RECIPE:
        return False
    has_results = any(any(file.parent.glob(pattern)) for pattern in _RESULTS)
    return has_results or _is_complete(read_yaml(file))


def _exists(path: str) -> bool:
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def _move_paths(settings: Settings, new_place: Callable[[str], Path | None]) -> None:
    """Replaces each path in the settings by what `new_place` returns for it, unless that is None.

    A path is also kept if it exists and its replacement does not.
    """

    def moved(text: str) -> str:
        stored = unescape(text)
        path = new_place(stored)
        if not path:
            return text
        return escape(str(path)) if _exists(str(path)) or not _exists(stored) else text

    for key in PATHS:
        if value := keys.get(settings, key):
            keys.put(settings, key, map_texts(moved, value))


def _follow_move(settings: Settings, old: Path, new: Path) -> None:
    """Updates the paths in the settings after the output folder moved from `old` to `new`.

    Files that lay near the output folder are assumed to have moved with it.
    """
    while old.name == new.name != "":
        old, new = old.parent, new.parent

    def under_new_folder(text: str) -> Path | None:
        path = Path(text)
        return new / path.relative_to(old) if path.is_relative_to(old) else None

    _move_paths(settings, under_new_folder)


def _anchor_relative_paths(settings: Settings, project: Path) -> None:
    """Resolves a saved recipe's relative paths against `project`, not the working folder."""

    def in_project(text: str) -> Path | None:
        is_relative = text.startswith((os.curdir + os.sep, os.pardir + os.sep)) and "${" not in text
        return Path(os.path.normpath(project / text)) if is_relative else None

    _move_paths(settings, in_project)


def _relocated(settings: Settings, file: Path) -> Settings:
    """Returns a saved recipe's settings with their paths adjusted to where the file now lies."""
    if keys.get(settings, _LAST_KEY) is None:
        raise _damaged(file, "is cut short")
    old = Path(unescape(str(settings.get("output_dir"))))
    new = output_dir_of(file, settings.get("name"), texts_in(settings.get("private")))
    if not old.is_absolute():
        depth = len(old.parts)
        if new and os.pardir not in old.parts and depth < len(new.parts):
            _anchor_relative_paths(settings, [new, *new.parents][depth])
            settings["output_dir"] = escape(str(new))
    elif not new:
        if not old.is_dir():
            settings["output_dir"] = "outputs"
    elif old.resolve() != new.resolve():
        _follow_move(settings, old, new)
        settings["output_dir"] = escape(str(new))
    return settings


def brought_up_to_date(settings: Settings, file: Path) -> Settings:
    """Returns a recipe file's settings, updated if a run or a sweep saved the file.

    Its paths are adjusted to where the file now lies, and an older release's format is converted.
    """
    if is_saved(file):
        return migrations.migrate_saved_recipe(_relocated(settings, file), file)
    if file.name in (RECIPE, BEST) and _is_complete(settings):
        return migrations.migrate_saved_recipe(settings, file)
    return settings


def _damaged(file: Path, what: str) -> UserError:
    return UserError(f"{file} {what}. The command that made it writes it again.")


def read_saved_recipe(file: Path) -> Recipe:
    """Reads a recipe that a run or a sweep saved, without Hydra and without interpolation."""
    try:
        stored = read_yaml(file)
    except UserError:
        raise _damaged(file, "is damaged" if file.exists() else "is missing") from None
    settings = _relocated({key: stored[key] for key in stored if key not in HYDRA_SECTIONS}, file)
    settings = migrations.migrate_saved_recipe(settings, file)
    try:
        return migrations.with_earlier_defaults(Recipe.model_validate(unescape(settings)))
    except ValueError:
        raise UserError(f"{file} is damaged, or was written by a newer release.") from None
