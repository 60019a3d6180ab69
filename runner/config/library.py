"""Finds recipes and options, the user's before the bundled ones, and serves them to Hydra."""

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
from runner.config.yaml_files import parse_yaml, warn_of_false_spaces
from runner.errors import UserError, did_you_mean, first_line

_PACKAGE = Path(__file__).parent.parent
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
GROUPS = ("model", "data", "objective", "adapter", "hardware", "trainer", "optimizer", "tracker",
          "sweep")  # fmt: skip
PRIMARY = "recipe_runner"
# Hydra's option names cannot hold every path, so a recipe file goes by its path in hex.
_FILE_ALIAS = "file-"


@dataclass(frozen=True)
class Library:
    config_dir: Path | None = None

    def folders(self, group: str) -> list[Path]:
        extra = [self.config_dir / group] if self.config_dir else []
        if group == "recipe":
            extra += [self.config_dir / "recipes"] if self.config_dir else []
            return [*extra, Path.cwd() / "recipes", BUNDLED / "recipes"]
        return [*extra, Path.cwd() / "conf" / group, BUNDLED / "conf" / group]

    def options(self, group: str) -> dict[str, Path]:
        found = {
            file.stem: file
            for folder in reversed(self.folders(group))
            for file in folder.glob("*.y*ml")
        }
        return dict(sorted(found.items()))

    def find(self, group: str, name: str) -> Path | None:
        if group == "recipe" and re.fullmatch(f"{_FILE_ALIAS}([0-9a-f]{{2}}){{4,}}", name):
            return Path(bytes.fromhex(name.removeprefix(_FILE_ALIAS)).decode())
        return self.options(group).get(name)

    def require(self, group: str, name: str) -> Path:
        if file := self.find(group, name):
            return file
        options = self.options(group)
        hint = did_you_mean(name, options) or f" There are: {', '.join(options)}."
        raise UserError(f"{group}={name}: no such {group}.{hint}")

    def recipe_file(self, name: str) -> Path:
        """`recipe=` takes a name, a YAML file or a run's folder."""
        path = Path(name).expanduser()
        for file in (path, path / "recipe.yaml"):
            if file.is_file() and not self.find("recipe", name):
                return file.absolute()
        if path.suffix in (".yaml", ".yml"):
            raise UserError(f"recipe={name}: no such file.")
        return self.require("recipe", name)

    def recipe_option(self, name: str) -> str:
        file = self.recipe_file(name)
        by_name = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and self.find("recipe", name)
        return name if by_name else _FILE_ALIAS + str(file).encode().hex()


def description(file: Path) -> str:
    """A file's first comment."""
    comments = re.findall(r"^# (?!@|yaml-language-server)(.*)", read_text(file), re.MULTILINE)
    return comments[0] if comments else ""


@dataclass(frozen=True)
class LoadedFile:
    group: str
    path: Path
    settings: dict[str, Any]


class LibrarySource(ConfigSource):
    """Reads with our YAML rules, and remembers what it read so that errors can name the file."""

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
        group, text = config_path.rpartition("/")[0], read_text(file)
        warn_of_false_spaces(text, file)
        header, content = self._get_header_dict(text), parse_yaml(text, file)
        if group == "recipe":
            header["package"] = "_global_"
            content = brought_up_to_date(_tidy_recipe(content, file), file)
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
        options = () if results_filter == ObjectType.GROUP else self.library.options(config_path)
        groups = () if results_filter == ObjectType.CONFIG or config_path else ("recipe", *GROUPS)
        return sorted({*options, *groups})


def _tidy_recipe(content: dict[str, Any], file: Path) -> dict[str, Any]:
    """Names the common slips in a recipe file, for which Hydra's errors are hard to read."""
    if not content:
        raise UserError(f"{file} sets nothing; an empty recipe would train the defaults.")
    for group in GROUPS:
        if isinstance(option := content.get(group), str):
            # Another trainer's file has such a line too, and many more that need changing.
            others = {key: advice(key) for key in content if key not in Recipe.model_fields}
            raise UserError(
                f"{file}: {group}: to pick an option, write\n"
                f"  defaults:\n    - override /{group}: {option}"
                + "".join(f"\n{key}: unknown key. {text}" for key, text in others.items() if text)
            )
    defaults = content.get("defaults")
    for entry in defaults if isinstance(defaults, list) else []:
        for key, option in entry.items() if isinstance(entry, dict) else []:
            if key.removeprefix("override ").lstrip("/") in GROUPS and "override /" not in key:
                group = key.split()[-1].lstrip("/")
                raise UserError(f"{file}: defaults: write `- override /{group}: {option}`.")
    # A section whose keys are all commented out sets nothing.
    return {key: value for key, value in content.items() if value is not None}
