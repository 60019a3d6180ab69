"""Serves a library's files to Hydra, read by the rules of YAML 1.2."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from itertools import takewhile
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import keys
from runner.config.interpolation import register_resolvers
from runner.config.library import GROUPS, SEARCH_PATH, Library
from runner.config.other_trainers import advice
from runner.config.saved import brought_up_to_date, may_be_stored
from runner.config.schema import Recipe
from runner.config.text import read_text
from runner.config.yaml_files import parse_yaml, warn_of_unicode_spaces
from runner.errors import UserError, first_line

_PACKAGE_LINE = re.compile(r"\s*#\s*@package\b")


class LibrarySource(ConfigSource):
    """The Hydra config source for the user's and the bundled files.

    Hydra makes a source from its address alone, so that address holds the library as JSON.
    """

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        config_dir, search_path, config_name = json.loads(self.path)
        folders = tuple(map(Path, search_path))
        self.library = Library(config_dir and Path(config_dir), folders, config_name)

    @staticmethod
    def scheme() -> str:
        return "recipes"

    @classmethod
    def address_of(cls, library: Library) -> str:
        return f"{cls.scheme()}://{json.dumps(astuple(library), default=str)}"

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return self.library.find(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        return config_path in GROUPS or self.library.is_group(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.library.find(config_path)
        assert file is not None
        text = read_text(file)
        warn_of_unicode_spaces(text, file)
        # Hydra would miss a `# @package` line that follows another comment or a `---`.
        preamble = takewhile(_is_preamble, text.splitlines())
        header = self._get_header_dict("\n".join(filter(_PACKAGE_LINE.match, preamble)))
        is_recipe = config_path.startswith("recipe/")
        content = parse_yaml(text, file, may_be_list="/" in config_path and not is_recipe)
        if is_recipe or content == {}:  # An empty option adds no section for its group either.
            header["package"] = "_global_"
        if isinstance(content, dict):
            _check_defaults(content.get("defaults", []), file, is_recipe)
        if is_recipe:
            content = brought_up_to_date(_checked_recipe(content, file), file)
        elif may_be_stored(file):
            # Only as a recipe is a stored file migrated, and checked for code that it would run.
            raise UserError(f"{file} belongs to a run or a sweep, so type recipe={file}.")
        if isinstance(content, dict) and (
            header["package"] == "_global_" or "/" not in config_path
        ):
            content = _without_empty_sections(content)
        if config_path == self.library.config_name:
            keys.remove(content, SEARCH_PATH)  # The library has these folders already.
        try:
            config = OmegaConf.create(content)
        except RecursionError:
            raise UserError(f"{file}: its interpolations are nested too deeply.") from None
        except OmegaConfBaseException as error:
            hint = "Write a literal ${ as \\${."
            raise UserError(f"{file}: {error.full_key}: {first_line(error)}. {hint}") from None
        return ConfigResult(self.provider, self.full_path(), config, header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        names: set[str] = set()
        if results_filter != ObjectType.GROUP:
            names.update(self.library.options(config_path))
        if results_filter != ObjectType.CONFIG:
            names.update(self.library.subgroups(config_path))
        return sorted(names)


class _SearchPath(SearchPathPlugin):
    """The Hydra plugin that puts a library on the search path, while `running_hydra` starts."""

    library: Library | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.library:
            search_path.append("recipe-runner", LibrarySource.address_of(self.library))


@contextmanager
def running_hydra(library: Library) -> Iterator[Any]:
    """Initializes Hydra for a library's files, and yields Hydra's main object."""
    for plugin in (LibrarySource, _SearchPath):
        Plugins.instance().register(plugin)
    register_resolvers()
    GlobalHydra.instance().clear()
    _SearchPath.library = library
    try:
        initialized = hydra.initialize(version_base="1.3", config_path=None, job_name="runner")
    finally:
        _SearchPath.library = None
    with initialized:
        yield GlobalHydra.instance().hydra


def _is_preamble(line: str) -> bool:
    return line.strip() in ("", "---") or line.lstrip().startswith("#")


def _without_empty_sections(content: dict[str, Any]) -> dict[str, Any]:
    """Returns a file's settings without the sections whose keys are all commented out."""
    sections = (*GROUPS, "hydra")
    return {
        key: value for key, value in content.items() if value is not None or key not in sections
    }


def _checked_recipe(content: dict[str, Any], file: Path) -> dict[str, Any]:
    """Returns a recipe file's settings without empty sections, and refuses common mistakes.

    Hydra would refuse most of these mistakes too, but its errors are hard to read.
    """
    if not content:
        raise UserError(f"{file} sets nothing; an empty recipe would train the defaults.")
    _refuse_option_as_value(content, file)
    # A section whose keys are all commented out sets nothing.
    return {key: value for key, value in content.items() if value is not None}


def _refuse_option_as_value(content: dict[str, Any], file: Path) -> None:
    """Refuses a recipe line such as `adapter: dora`, a choice that belongs under `defaults`."""
    for group in GROUPS:
        option = content.get(group)
        if not isinstance(option, str) or "${" in option or option == MISSING:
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


def _check_defaults(defaults: Any, file: Path, is_recipe: bool) -> None:
    """Refuses the slips in a `defaults` list for which Hydra's error names no file, or no cause."""
    if not isinstance(defaults, list | None):
        raise UserError(f"{file}: defaults: takes a list, so start each entry with `- `.")
    for entry in defaults or []:
        if isinstance(entry, str) and not re.search(r"[\s:]", entry):
            continue
        if not (isinstance(entry, dict) and len(entry) == 1):
            raise UserError(
                f"{file}: defaults: {entry} is neither the name of a config nor `GROUP: OPTION`, "
                "with a space after the colon."
            )
        ((key, option),) = entry.items()
        *keywords, group = key.split() or [key]
        if not isinstance(option, str | list | None):
            raise UserError(f"{file}: defaults: put the name of the option of {group} in quotes.")
        if unknown := set(keywords) - {"override", "optional"}:
            raise UserError(f"{file}: defaults: {min(unknown)} is neither override nor optional.")
        # Hydra would look for such a group below `recipes/`.
        if is_recipe and (group in GROUPS or group.startswith("hydra/")):
            raise UserError(f"{file}: defaults: write `- override /{group}: {option}`.")
