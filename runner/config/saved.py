"""The recipes that runs and sweeps save. Their paths follow the project when it is moved."""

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
FOR_HYDRA = ("hydra", "defaults")
"""No release saves these, and both can make Hydra run code."""
PATHS = ("model.source", "model.tokenizer.source", "data.train", "data.eval", "data.also_eval",
          "data.template", "vocab.tokens", "train.init_from", "backup.dir")  # fmt: skip
_LAST_KEY = "samples.max_new_tokens"
_BESIDE = {RECIPE: ("summary.json", "identity.json"), BEST: ("leaderboard.csv", "report.html")}
_RESULTS = ("adapter/SHA256SUMS", "model/SHA256SUMS", "checkpoints/checkpoint-*/SHA256SUMS")


def slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._-")[:60] or "run"


def output_dir_around(folder: Path, name: object) -> Path | None:
    """That of a run with this name. None for one that was copied out on its own."""
    around = folder.parent.parent
    in_place = folder.parent.name == slug(str(name)) or (around / ".locks").is_dir()
    return around if in_place else None


def output_dir_of(file: Path, name: object, private: Iterable[str]) -> Path | None:
    """The output folder that a saved recipe with this name lies in, if any."""
    folder = Path(os.path.abspath(file)).parent
    if file.name == BEST:
        return folder.parent.parent if folder.parent.name == "sweeps" else None
    return output_dir_around(folder, name) or output_dir_around(folder, hide(private, name))


def is_saved(file: Path) -> bool:
    """Whether the file lies where a run or a sweep has saved it."""
    if file.name == BEST and file.absolute().parent.parent.name == "sweeps":
        return True
    return any(file.with_name(name).exists() for name in _BESIDE.get(file.name, ()))


def _is_complete(settings: Settings) -> bool:
    """A saved recipe spells out every key, as hardly anyone would by hand."""
    return all(keys.get(settings, key) is not None for key in (_LAST_KEY, "data.series.gap"))


def may_be_stored(file: Path) -> bool:
    """Whether it may be a run's or a sweep's, even if that has lost some of its files."""
    if is_saved(file):
        return True
    if file.name != RECIPE:
        return False
    has_results = any(any(file.parent.glob(pattern)) for pattern in _RESULTS)
    return has_results or _is_complete(read_yaml(file))


def _exists(path: str) -> bool:
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def _move_paths(settings: Settings, new_place: Callable[[str], Path | None]) -> None:
    """A path stays as it is if only that leads to a file."""

    def moved(text: str) -> str:
        if not (path := new_place(stored := unescape(text))):
            return text
        return escape(str(path)) if _exists(str(path)) or not _exists(stored) else text

    for key in PATHS:
        if value := keys.get(settings, key):
            keys.put(settings, key, map_texts(moved, value))


def _follow(settings: Settings, old: Path, new: Path) -> None:
    """What `output_dir` went through, from `old` to `new`, the paths beside it may have too."""
    while old.name == new.name != "":
        old, new = old.parent, new.parent
    _move_paths(
        settings,
        lambda text: new / Path(text).relative_to(old) if Path(text).is_relative_to(old) else None,
    )


def _anchor(settings: Settings, project: Path) -> None:
    """Relative paths start from the project, wherever the command is typed."""

    def in_project(text: str) -> Path | None:
        is_relative = text.startswith((os.curdir + os.sep, os.pardir + os.sep)) and "${" not in text
        return Path(os.path.normpath(project / text)) if is_relative else None

    _move_paths(settings, in_project)


def _relocated(settings: Settings, file: Path) -> Settings:
    """A saved file's settings, for the place where it now lies."""
    if keys.get(settings, _LAST_KEY) is None:
        raise _damaged(file, "is cut short")
    old = Path(unescape(str(settings.get("output_dir"))))
    new = output_dir_of(file, settings.get("name"), texts_in(settings.get("private")))
    if not old.is_absolute():
        depth = len(old.parts)
        if new and os.pardir not in old.parts and depth < len(new.parts):
            _anchor(settings, [new, *new.parents][depth])
            settings["output_dir"] = escape(str(new))
    elif not new:
        if not old.is_dir():
            settings["output_dir"] = "outputs"
    elif old.resolve() != new.resolve():
        _follow(settings, old, new)
        settings["output_dir"] = escape(str(new))
    return settings


def brought_up_to_date(settings: Settings, file: Path) -> Settings:
    """A recipe file's settings, relocated and migrated if a run or a sweep has saved them."""
    if is_saved(file):
        return migrations.migrate_saved_recipe(_relocated(settings, file), file)
    if file.name in (RECIPE, BEST) and _is_complete(settings):
        return migrations.migrate_saved_recipe(settings, file)
    return settings


def _damaged(file: Path, what: str) -> UserError:
    return UserError(f"{file} {what}. The command that made it writes it again.")


def read_saved_recipe(file: Path) -> Recipe:
    """Reads what `recipe_to_yaml` wrote, without Hydra and without interpolating."""
    try:
        stored = read_yaml(file)
    except UserError:
        raise _damaged(file, "is damaged" if file.exists() else "is missing") from None
    settings = _relocated({key: stored[key] for key in stored if key not in FOR_HYDRA}, file)
    settings = migrations.migrate_saved_recipe(settings, file)
    try:
        return migrations.with_earlier_defaults(Recipe.model_validate(unescape(settings)))
    except ValueError:
        raise UserError(f"{file} is damaged, or was written by a newer release.") from None
