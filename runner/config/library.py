"""Finds the YAML files of recipes and of Hydra's config groups."""

import importlib.resources
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import keys
from runner.config.schema import Recipe
from runner.config.text import read_text
from runner.config.yaml_files import read_yaml
from runner.errors import UserError, did_you_mean, prefix_errors

_PACKAGE = Path(__file__).parent.parent
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
"""The folder that holds the `conf/` and `recipes/` that come with the runner."""
VARS = "vars"
"""The section for helper values, which only interpolations read. It is no part of a `Recipe`."""
GROUPS = ("model", "data", "objective", "adapter", "hardware", "trainer", "optimizer", "tracker",
          "sweep", "train", "vocab", "samples", "alerts", "backup", VARS)  # fmt: skip
"""The sections of a recipe. Each is a config group too, whether or not it has any option yet."""
PRIMARY = "recipe_runner"
"""The name of the config file from which Hydra starts to compose."""
CONFIG_NAME = "hydra.job.config_name"
"""The override that stands for the flag `--config-name`, wherever only overrides are passed on."""
SEARCH_PATH = "hydra.searchpath"
# Hydra's option names cannot hold every character, so a recipe's path is given to Hydra in hex.
_FILE_ALIAS = "file-"


@dataclass(frozen=True)
class Library:
    """Finds recipes and config groups' files by name, preferring the user's to the bundled ones."""

    config_dir: Path | None = None
    search_path: tuple[Path, ...] = ()
    """The folders of `hydra.searchpath`, which come after the user's other folders."""
    config_name: str = PRIMARY
    """The name of the primary config, which `--config-name` changes."""

    @classmethod
    def for_command(cls, config_dir: Path | None, overrides: Sequence[Override]) -> "Library":
        """Returns the library with the primary config and the search path that a command names."""
        values: dict[str, Any] = {override.key_or_group: override.value() for override in overrides}
        name = re.sub(r"\.ya?ml$", "", str(values.get(CONFIG_NAME, PRIMARY)))
        library = cls(config_dir, config_name=name)
        in_primary = keys.get(read_yaml(library.primary_file()), SEARCH_PATH)
        overridden = [
            override.value() for override in overrides if override.key_or_group == SEARCH_PATH
        ]
        folders = [
            folder for entries in overridden or [in_primary] for folder in _folders_of(entries)
        ]
        return replace(library, search_path=tuple(folders))

    def folders(self, group: str) -> list[Path]:
        """Returns the folders that may hold a config group's files, highest priority first."""
        top, _, below = group.partition("/")
        in_project = Path("recipes", below) if top == "recipe" else Path("conf", group)

        def within(folder: Path) -> list[Path]:
            return [folder / group, folder / in_project] if top == "recipe" else [folder / group]

        folders = within(self.config_dir) if self.config_dir else []
        folders.append(Path.cwd() / in_project)
        for folder in self.search_path:
            folders += within(folder)
        return [*folders, BUNDLED / in_project]

    def is_group(self, group: str) -> bool:
        return any(folder.is_dir() for folder in self.folders(group))

    def subgroups(self, group: str) -> list[str]:
        """Returns the names of the config groups directly below `group`, which may be empty."""
        names = {below.name for folder in self.folders(group) for below in folder.glob("[!._]*/")}
        if not group:
            names = (names - {"recipes"}) | {"recipe"}
        return sorted(names)

    def groups(self, below: str = "") -> list[str]:
        """Returns each config group that has an option, apart from `recipe` and Hydra's own.

        The sections of a recipe come first. A nested group is named by its path, as `train/decay`.
        """
        found = []
        for name in self.subgroups(below):
            group = f"{below}/{name}".lstrip("/")
            # A folder without YAML files is not entered, as it may be a large tree of other files.
            if group not in ("recipe", "hydra") and (self.options(group) or group in GROUPS):
                found += [group, *self.groups(group)]
        order = {group: place for place, group in enumerate(GROUPS)}
        found.sort(key=lambda group: order.get(group.partition("/")[0], len(order)))
        return [group for group in found if self.options(group)]

    def options(self, group: str) -> dict[str, Path]:
        """Returns a config group's YAML files by name, such as `dora` in the group `adapter`."""
        files = {
            file.stem: file
            for folder in reversed(self.folders(group))
            for file in folder.glob("*.y*ml")
        }
        return dict(sorted(files.items()))

    def find(self, config_path: str) -> Path | None:
        """Returns the YAML file that Hydra knows by a path such as `adapter/dora`, or None."""
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        if group == "recipe" and re.fullmatch(f"{_FILE_ALIAS}([0-9a-f]{{2}}){{4,}}", name):
            return Path(bytes.fromhex(name.removeprefix(_FILE_ALIAS)).decode())
        return self.options(group).get(name)

    def no_such_option(self, group: str, name: str) -> UserError:
        """Returns the error for a recipe or an option that has no file, with what there is."""
        options = self.options(group)
        if not options:
            hint = f" To add it, save its keys as conf/{group}/{name}.yaml."
        else:
            hint = f"{did_you_mean(name, options)} There are: {', '.join(options)}."
        return UserError(f"{group}={name}: no such {group}.{hint}")

    def primary_file(self) -> Path:
        """Returns the file of the primary config, or raises with what to type instead."""
        name = self.config_name
        if file := self.find(name):
            return file
        if self.find(f"recipe/{name}"):
            raise UserError(f"--config-name {name}: that is a recipe, so type recipe={name}.")
        raise UserError(
            f"--config-name {name}: there is no {name}.yaml in {self.folders('')[0]}."
            f"{did_you_mean(name, self.options(''))} --config-path names another folder."
        )

    def recipe_file(self, name: str) -> Path:
        """Returns the file for a `recipe=` value: a name, a YAML file or a run's folder."""
        path = Path(name).expanduser()
        by_name = self._recipe_by_name(name)
        for file in (path, path / "recipe.yaml"):
            if file.is_file() and not by_name:
                return file.absolute()
        if by_name:
            return by_name
        if path.suffix in (".yaml", ".yml"):
            raise UserError(f"recipe={name}: no such file.")
        raise self.no_such_option("recipe", name)

    def _recipe_by_name(self, name: str) -> Path | None:
        is_path = name.startswith(("/", ".", "~")) or name.endswith(".yaml")
        return None if is_path else self.find(f"recipe/{name}")

    def recipe_option(self, name: str) -> str:
        """Returns the name under which Hydra's config group `recipe` serves a `recipe=` value."""
        file = self.recipe_file(name)
        return name if self._recipe_by_name(name) else _FILE_ALIAS + str(file).encode().hex()

    def is_choice(self, override: Override) -> bool:
        """Returns whether the override is about a config group's option, as `adapter=dora` is."""
        key = override.key_or_group
        if key.startswith(("hydra.", "hydra/")) or isinstance(override.value(), dict):
            return False
        if key in ("recipe", *GROUPS) and not override.is_delete():
            return True
        if key in Recipe.model_fields and key not in GROUPS:
            # A key such as `metrics` keeps taking values, even beside a folder of its name.
            return bool(self.find(f"{key}/{override.value()}"))
        return "." not in key and self.is_group(key)


def _folders_of(entries: Any) -> list[Path]:
    """Returns the folders that the `file://` and `pkg://` entries of `hydra.searchpath` name."""
    if entries is None:
        return []
    if not (isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)):
        raise UserError(f"{SEARCH_PATH}: takes a list, as in '{SEARCH_PATH}=[file://FOLDER]'.")
    folders = []
    with prefix_errors(SEARCH_PATH, OmegaConfBaseException, ImportError):
        for entry in OmegaConf.create(entries):
            scheme, _, place = entry.rpartition("://")
            if scheme == "pkg":
                place = importlib.resources.files(place.replace("/", ".")) / "."
            elif scheme not in ("", "file"):
                continue  # A plugin of Hydra serves this entry.
            if not Path(place).is_dir():
                raise UserError(f"there is no folder {place}")
            folders.append(Path(place).absolute())
    return folders


def description(file: Path) -> str:
    """Returns the first comment line of a YAML config file, which describes the file."""
    comments = re.findall(r"^# (?!@|yaml-language-server)(.*)", read_text(file), re.MULTILINE)
    return comments[0] if comments else ""
