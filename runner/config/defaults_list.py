"""Has Hydra compose the config files that a command chooses, and lists them in Hydra's order."""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from zlib import crc32

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.default_element import ResultDefault
from hydra.core.override_parser.types import Override
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import keys
from runner.config.hydra_source import running_hydra
from runner.config.keys import Settings
from runner.config.library import GROUPS, PRIMARY, Library
from runner.config.overrides import override_value_text, spell
from runner.config.yaml_files import read_yaml
from runner.errors import UserError, first_line

_LISTED_TWICE = re.compile(r"Multiple values for (\w+)|(\w+)\S* appears more than once")
_NOT_LISTED = re.compile(r"Could not override '([^']+)'\. No match in the defaults list")
# For a phrase in one of Hydra's errors, the advice that is added to the message.
_ADVICE = {
    "possible interpolation keys": "List those config groups in the same defaults list, as in "
    "`- /model: NAME`.",
    "Cannot merge (Dict|List)Config": "One file has a list where another has keys. For a source "
    "of data, write a list of one.",
}
_LAUNCHER_PACKAGES = {"submitit": '".[slurm]"', "joblib": "hydra-joblib-launcher"}


@dataclass(frozen=True)
class ConfigFile:
    """One config that Hydra merged into a recipe."""

    config_path: str
    """Hydra's name for the config, such as `adapter/dora`."""
    path: Path | None
    """The YAML file, or None for a config that a plugin or Hydra's `ConfigStore` provides."""
    settings: Settings
    """What the config sets, with each key at its place in the recipe."""
    included_by: tuple[str, ...]
    """The `config_path` of each config whose defaults list led to this one, the nearest first."""

    @property
    def is_recipe(self) -> bool:
        return self.config_path.startswith("recipe/")


@dataclass(frozen=True)
class ComposedFiles:
    """What plain Hydra composes for a command's choices, before any override of a recipe key."""

    config_name: str
    """The primary config that Hydra started from."""
    config: DictConfig
    files: list[ConfigFile]
    """The files in the order in which Hydra merged them, so later ones win."""

    @cached_property
    def settings(self) -> Settings:
        """The composed values as plain dicts, with Hydra's own under `hydra`."""
        values: Any = OmegaConf.to_container(self.config)
        return values


def option_names(choice: Override, library: Library) -> list[str]:
    """Returns Hydra's names for the options that an override such as `adapter=dora` chooses."""
    value = choice.value()
    if isinstance(value, list):
        names = list(map(str, value))
    else:
        names = [value if isinstance(value, str) else override_value_text(choice)]
    return list(map(library.recipe_option, names)) if choice.key_or_group == "recipe" else names


def choice_argument(choice: Override, library: Library) -> str:
    """Returns the argument for Hydra that makes a choice such as `adapter=dora` or `~tracker`."""
    if choice.is_delete():
        return str(choice.input_line)
    group = choice.get_key_element()
    if group.lstrip("+") in ("recipe", *GROUPS):
        group = group.lstrip("+")  # The defaults list has a place for each of these already.
    names = option_names(choice, library)
    return f"{group}={spell(names if isinstance(choice.value(), list) else names[0])}"


class _PrimaryConfig:
    """The runner's primary config, whose defaults list is adapted to the user's own files.

    Hydra wants each config group in exactly one defaults list. Which groups the user's files list
    is known only to Hydra, so its complaints tell what to take out of this list or to add to it.
    """

    def __init__(self, library: Library) -> None:
        file = library.find(PRIMARY)
        assert file is not None
        self._content = read_yaml(file)
        self._defaults = list(self._content["defaults"])
        if library.config_name != PRIMARY:
            self._defaults.insert(self._place_of("recipe") or 0, library.config_name)
            # This spares most of Hydra's complaints, each of which costs a pass over all files.
            entries = read_yaml(library.primary_file()).get("defaults")
            for entry in entries if isinstance(entries, list) else []:
                if isinstance(entry, dict):
                    self._leave_out(next(iter(entry), ""))

    def _place_of(self, group: str) -> int | None:
        groups = [
            next(iter(entry)) if isinstance(entry, dict) else None for entry in self._defaults
        ]
        return groups.index(group) if group in groups else None

    def _leave_out(self, group: str) -> bool:
        """Takes a config group out of the defaults list, and returns whether it was there."""
        place = self._place_of(group)
        if place is not None:
            del self._defaults[place]
        return place is not None

    def name(self) -> str:
        """Returns the name under which Hydra finds the config, and stores it if it was adapted."""
        if self._defaults == self._content["defaults"]:
            return PRIMARY
        name = f"{PRIMARY}_{crc32(json.dumps(self._defaults).encode()):x}"
        ConfigStore.instance().store(name, self._content | {"defaults": self._defaults})
        return name

    def adapt_to(self, complaint: str) -> bool:
        """Changes the defaults list to answer an error of Hydra, and returns whether it could."""
        if twice := _LISTED_TWICE.match(complaint):
            return self._leave_out(twice[1] or twice[2])
        if (missing := _NOT_LISTED.match(complaint)) and self._place_of(missing[1]) is None:
            self._defaults.append({missing[1]: None})
            return True
        return False


def _explain(error: Exception, library: Library, arguments: Sequence[str]) -> str:
    """Returns the message for one of Hydra's errors, with files in place of config names."""
    message = str(error).partition("\nConfig search path:")[0]
    includer = re.match(r"In '([^']+)': ", message)
    file = includer and library.find(includer[1])
    where = f"{file}: " if file and file != library.find(PRIMARY) else ""
    if isinstance(error, RecursionError):
        chosen = [argument.replace("'", "").replace("=", "/").lstrip("+") for argument in arguments]
        files = [str(file) for file in map(library.find, chosen) if file]
        return f"{', '.join(files) or library.primary_file()}: its defaults include itself."
    if isinstance(error, MissingConfigException):
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        package = _LAUNCHER_PACKAGES.get(option.partition("_")[0])
        if group == "hydra/launcher" and package:
            return f"hydra/launcher={option} is a plugin of Hydra: pip install {package}"
        if group and not group.startswith("hydra"):
            return f"{where}{library.no_such_option(group, option)}"
    if includer:
        message = message.removeprefix(includer[0])
    message = re.sub(r"recipe/[\w/-]+", lambda name: str(library.find(name[0]) or name[0]), message)
    message = " ".join(message.split()) or first_line(error.__cause__ or error)
    advice = [text for phrase, text in _ADVICE.items() if re.search(phrase, message)]
    return " ".join([where + message, *advice])


@contextmanager
def _composing(library: Library, arguments: Sequence[str]) -> Iterator[Any]:
    """Yields Hydra's config loader for the library, and turns Hydra's errors into short ones."""
    try:
        with running_hydra(library) as running, warnings.catch_warnings(action="ignore"):
            yield running.config_loader
    except (HydraException, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise UserError(_explain(error, library, arguments)) from None


def _settings_of(default: ResultDefault, loader: Any) -> Settings:
    """Returns what one entry of Hydra's final defaults list sets, placed in its package."""
    for source in loader.get_sources():
        if source.is_config(default.config_path):
            content: Any = OmegaConf.to_container(source.load_config(default.config_path).config)
            if isinstance(content, dict):
                content.pop("defaults", None)
            if not default.package:
                return content
            settings: Settings = {}
            keys.put(settings, default.package, content)
            return settings
    return {}


def _list_files(
    loader: Any, library: Library, arguments: Sequence[str]
) -> tuple[str, list[ConfigFile]]:
    """Returns the name of the primary config, and the files that Hydra would merge, in order."""
    primary = _PrimaryConfig(library)
    while True:
        try:
            listed = loader.compute_defaults_list(primary.name(), list(arguments), RunMode.RUN)
            break
        except ConfigCompositionException as error:
            if not primary.adapt_to(str(error)):
                raise
    parents = {default.config_path: default.parent for default in listed.defaults}

    def included_by(config_path: str) -> tuple[str, ...]:
        parent = parents.get(config_path)
        return (parent, *included_by(parent)) if parent else ()

    files = [
        ConfigFile(path, library.find(path), _settings_of(default, loader), included_by(path))
        for default in listed.defaults
        if not (path := default.config_path).startswith("hydra/")
    ]
    return primary.name(), files


def list_files(library: Library, arguments: Sequence[str]) -> list[ConfigFile]:
    """Returns the files that Hydra would merge for these arguments, without merging them."""
    with _composing(library, arguments) as loader:
        return _list_files(loader, library, arguments)[1]


def compose_files(library: Library, arguments: Sequence[str]) -> ComposedFiles:
    """Returns what Hydra composes for arguments that choose options or set Hydra's own keys."""
    with _composing(library, arguments) as loader:
        config_name, files = _list_files(loader, library, arguments)
        config = hydra.compose(config_name, list(arguments), return_hydra_config=True)
    return ComposedFiles(config_name, config, files)
