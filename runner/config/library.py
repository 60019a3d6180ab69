"""Finds the YAML files of recipes and of Hydra config groups, and serves them to Hydra."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config.other_trainers import advice
from runner.config.saved import brought_up_to_date
from runner.config.schema import Recipe
from runner.config.text import read_text
from runner.config.yaml_files import parse_yaml, warn_of_unicode_spaces
from runner.errors import UserError, did_you_mean, first_line

_PACKAGE = Path(__file__).parent.parent
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
"""The folder that holds the `conf/` and `recipes/` that come with the runner."""
GROUPS = ("model", "data", "objective", "adapter", "hardware", "trainer", "optimizer", "tracker",
          "sweep")  # fmt: skip
PRIMARY = "recipe_runner"
"""The name of the config file from which Hydra starts to compose."""
# Hydra's option names cannot hold every character, so a recipe's path is given to Hydra in hex.
_FILE_ALIAS = "file-"


@dataclass(frozen=True)
class Library:
    """Finds recipes and config groups' files by name, preferring the user's to the bundled ones."""

    config_dir: Path | None = None

    def folders(self, group: str) -> list[Path]:
        """Returns the folders that may hold a config group's files, highest priority first."""
        subfolder = Path("recipes") if group == "recipe" else Path("conf", group)
        folders = []
        if self.config_dir:
            folders.append(self.config_dir / group)
            if group == "recipe":
                folders.append(self.config_dir / subfolder)
        return [*folders, Path.cwd() / subfolder, BUNDLED / subfolder]

    def options(self, group: str) -> dict[str, Path]:
        """Returns a config group's YAML files by name, such as `dora` in the group `adapter`."""
        files = {
            file.stem: file
            for folder in reversed(self.folders(group))
            for file in folder.glob("*.y*ml")
        }
        return dict(sorted(files.items()))

    def find(self, group: str, name: str) -> Path | None:
        """Returns the YAML file of this name among the recipes or in a config group, or None."""
        if group == "recipe" and re.fullmatch(f"{_FILE_ALIAS}([0-9a-f]{{2}}){{4,}}", name):
            return Path(bytes.fromhex(name.removeprefix(_FILE_ALIAS)).decode())
        return self.options(group).get(name)

    def require(self, group: str, name: str) -> Path:
        """Returns the named YAML file of a recipe or a config group, or raises with a hint."""
        if file := self.find(group, name):
            return file
        options = self.options(group)
        hint = did_you_mean(name, options) or f" There are: {', '.join(options)}."
        raise UserError(f"{group}={name}: no such {group}.{hint}")

    def recipe_file(self, name: str) -> Path:
        """Returns the file for a `recipe=` value: a name, a YAML file or a run's folder."""
        path = Path(name).expanduser()
        for file in (path, path / "recipe.yaml"):
            if file.is_file() and not self.find("recipe", name):
                return file.absolute()
        if path.suffix in (".yaml", ".yml"):
            raise UserError(f"recipe={name}: no such file.")
        return self.require("recipe", name)

    def recipe_option(self, name: str) -> str:
        """Returns the name under which Hydra's config group `recipe` serves a `recipe=` value."""
        file = self.recipe_file(name)
        by_name = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and self.find("recipe", name)
        return name if by_name else _FILE_ALIAS + str(file).encode().hex()


def description(file: Path) -> str:
    """Returns the first comment line of a YAML config file, which describes the file."""
    comments = re.findall(r"^# (?!@|yaml-language-server)(.*)", read_text(file), re.MULTILINE)
    return comments[0] if comments else ""


@dataclass(frozen=True)
class LoadedFile:
    """A YAML config file that Hydra has read, with its config group and its settings."""

    group: str
    path: Path
    settings: dict[str, Any]


class LibrarySource(ConfigSource):
    """The Hydra config source that reads the user's and the bundled configs as YAML 1.2.

    It records each file that it reads in `loaded`, so that an error can name the file.
    """

    loaded: ClassVar[list[LoadedFile]] = []

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self.library = Library(Path(self.path) if self.path != "-" else None)

    @staticmethod
    def scheme() -> str:
        return "recipes"

    def available(self) -> bool:
        return True

    def _file(self, config_path: str) -> Path | None:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        return self.library.find(group, name)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return any(folder.is_dir() for folder in self.library.folders(config_path))

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        assert file is not None
        group = config_path.rpartition("/")[0]
        text = read_text(file)
        warn_of_unicode_spaces(text, file)
        header = self._get_header_dict(text)
        content = parse_yaml(text, file)
        if group == "recipe":
            header["package"] = "_global_"
            content = brought_up_to_date(_checked_recipe(content, file), file)
        at_top = header["package"] == "_global_" or not group
        self.loaded.append(LoadedFile(group, file, content if at_top else {group: content}))
        try:
            config = OmegaConf.create(content)
        except RecursionError:
            raise UserError(f"{file}: its interpolations are nested too deeply.") from None
        except OmegaConfBaseException as error:
            hint = "Write a literal ${ as \\${."
            raise UserError(f"{file}: {error.full_key}: {first_line(error)}. {hint}") from None
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names: set[str] = set()
        if results_filter != ObjectType.GROUP:
            names.update(self.library.options(config_path))
        if results_filter != ObjectType.CONFIG and not config_path:
            names.update(("recipe", *GROUPS))
        return sorted(names)


def _checked_recipe(content: dict[str, Any], file: Path) -> dict[str, Any]:
    """Returns a recipe file's settings without empty sections, and refuses common mistakes.

    Hydra would refuse most of these mistakes too, but its errors are hard to read.
    """
    if not content:
        raise UserError(f"{file} sets nothing; an empty recipe would train the defaults.")
    _refuse_option_as_value(content, file)
    _require_override_in_defaults(content.get("defaults"), file)
    # A section whose keys are all commented out sets nothing.
    return {key: value for key, value in content.items() if value is not None}


def _refuse_option_as_value(content: dict[str, Any], file: Path) -> None:
    """Refuses a recipe line such as `adapter: dora`, a choice that belongs under `defaults`."""
    for group in GROUPS:
        option = content.get(group)
        if not isinstance(option, str):
            continue
        message = (
            f"{file}: {group}: to pick an option, write\n"
            f"  defaults:\n    - override /{group}: {option}"
        )
        # Another trainer's file has such a line too, and many more that need changing.
        for key in content:
            hint = advice(key)
            if hint and key not in Recipe.model_fields:
                message += f"\n{key}: unknown key. {hint}"
        raise UserError(message)


def _require_override_in_defaults(defaults: Any, file: Path) -> None:
    """Refuses a config group in a recipe's `defaults` list that lacks `override /` before it."""
    if not isinstance(defaults, list):
        return
    for entry in defaults:
        if not isinstance(entry, dict):
            continue
        for key, option in entry.items():
            group = key.removeprefix("override ").lstrip("/")
            if group in GROUPS and "override /" not in key:
                raise UserError(f"{file}: defaults: write `- override /{group}: {option}`.")
