"""The recipes that runs and sweeps save. Their paths follow the project when it is moved."""

import glob
import os
import re
from pathlib import Path

from runner.config import keys
from runner.config.keys import Settings
from runner.config.schema import Recipe
from runner.config.yaml_files import escape, map_texts, read_yaml, unescape
from runner.errors import UserError

RECIPE, BEST = "recipe.yaml", "best.yaml"
FOR_HYDRA = ("hydra", "defaults")
"""No release saves these, and both can make Hydra run code."""
_PATHS = ("model.source", "model.tokenizer.source", "data.train", "data.eval", "data.also_eval",
          "data.template", "vocab.tokens", "train.init_from", "backup.dir")  # fmt: skip
_LAST_KEY = "samples.max_new_tokens"


def slug(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text).strip("._-")[:60] or "run"


def output_dir_around(folder: Path, name: object) -> Path | None:
    """That of a run or a sweep with this name. None for one that was copied out on its own."""
    around = folder.parent.parent
    in_place = folder.parent.name in (slug(str(name)), "sweeps") or (around / ".locks").is_dir()
    return around if in_place else None


def is_saved(file: Path) -> bool:
    beside = {RECIPE: ("summary.json", "identity.json"), BEST: ("leaderboard.csv", "report.html")}
    return any(file.with_name(name).exists() for name in beside.get(file.name, ()))


def _exists(path: str) -> bool:
    return os.path.exists(path) or bool(glob.glob(path, recursive=True))


def _follow(settings: Settings, old: Path, new: Path) -> None:
    """What `output_dir` went through, from `old` to `new`, the paths beside it may have too."""
    while old.name == new.name != "":
        old, new = old.parent, new.parent

    def moved(text: str) -> str:
        if not (stored := Path(unescape(text))).is_relative_to(old):
            return text
        path = str(new / stored.relative_to(old))
        return escape(path) if _exists(path) or not _exists(str(stored)) else text

    for key in _PATHS:
        if value := keys.get(settings, key):
            keys.put(settings, key, map_texts(moved, value))


def relocated(settings: Settings, file: Path) -> Settings:
    """A saved file's settings, for the place where it now lies."""
    if keys.get(settings, _LAST_KEY) is None:
        raise _damaged(file, "is cut short")
    old = Path(unescape(str(settings.get("output_dir"))))
    new = output_dir_around(Path(os.path.abspath(file)).parent, settings.get("name"))
    if not old.is_absolute() or (new and old.resolve() == new.resolve()):
        return settings
    if new:
        _follow(settings, old, new)
    if new or not old.is_dir():
        settings["output_dir"] = escape(str(new or "outputs"))
    return settings


def _damaged(file: Path, what: str) -> UserError:
    return UserError(f"{file} {what}. The command that made it writes it again.")


def read_saved_recipe(file: Path) -> Recipe:
    """Reads what `recipe_to_yaml` wrote, without Hydra and without interpolating."""
    try:
        stored = read_yaml(file)
    except UserError:
        raise _damaged(file, "is damaged" if file.exists() else "is missing") from None
    settings = relocated({key: stored[key] for key in stored if key not in FOR_HYDRA}, file)
    try:
        return Recipe.model_validate(unescape(settings))
    except ValueError:
        raise UserError(f"{file} is damaged, or was written by a newer release.") from None
