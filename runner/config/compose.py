"""From a command line to a checked recipe."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache, partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from runner.config import keys, migrations, problems
from runner.config.groups import KINDS
from runner.config.keys import Settings
from runner.config.library import GROUPS, PRIMARY, Library, LibrarySource, LoadedFile
from runner.config.overrides import is_for_hydra, parse_override, single_values
from runner.config.private import with_private_values
from runner.config.schema import Recipe
from runner.config.yaml_files import escape, recipe_settings
from runner.errors import UserError, first_line
from runner.system.console import log
from runner.system.limits import LIMITS, runs_away

# Setting the first key clears those of the others that came from an earlier layer.
RIVALS = {
    "train.max_steps": ["train.epochs"],
    "train.epochs": ["train.max_steps"],
    "model.source": ["model.architecture", "model.tokenizer", "model.revision"],
    "model.architecture": ["model.source", "model.revision"],
    "model.tokenizer.source": ["model.tokenizer.vocab_size"],
    "model.tokenizer.vocab_size": ["model.tokenizer.source"],
}
# So few cannot multiply to much, however they refer to one another.
_FEW_INTERPOLATIONS = 12


class Level(IntEnum):
    OPTION = 0
    RECIPE = 1
    TYPED_OPTION = 2
    TYPED = 3


@dataclass(frozen=True)
class Layer:
    level: Level
    name: str
    flat: Settings

    def sets(self, key: str) -> bool:
        return any(
            f"{own}.".startswith(f"{key}.") or key.startswith(f"{own}.") for own in self.flat
        )


@dataclass
class Layers:
    settings: Settings
    layers: list[Layer]
    """Earliest first."""
    notices: list[str] = field(default_factory=list)

    def depth(self, key: str) -> int:
        setting = [index for index, layer in enumerate(self.layers) if layer.sets(key)]
        return max(setting, default=-1)

    def origin(self, key: str) -> Layer | None:
        depth = self.depth(key)
        return self.layers[depth] if depth >= 0 else None

    def level(self, key: str) -> Level:
        origin = self.origin(key)
        return origin.level if origin else Level.OPTION

    def add(self, layer: Layer) -> None:
        for key, value in layer.flat.items():
            old = keys.get(self.settings, key)
            replaced = self.level(key) == Level.RECIPE and old not in (None, value)
            if layer.level == Level.TYPED_OPTION and replaced:
                self.notices.append(f"{layer.name} replaces the recipe's {key}: {old} -> {value}")
            keys.put(self.settings, key, value)
        self.layers.append(layer)

    def add_typed(self, overrides: list[Override]) -> None:
        typed: Settings = {}
        for override in overrides:
            if override.is_delete():
                if keys.remove(self.settings, override.key_or_group) is None:
                    raise UserError(f"{override.input_line}: the recipe does not set this key.")
            elif not is_for_hydra(override):
                typed[override.key_or_group] = override.value()
        self.add(Layer(Level.TYPED, "command line", typed))
        self._clear_outdated()

    def _clear_outdated(self) -> None:
        for winner, losers in RIVALS.items():
            for loser in losers:
                if keys.get(self.settings, winner) is not None:
                    self._clear(loser, winner)
        for group in KINDS:
            kind = keys.get(self.settings, f"{group}.kind")
            for name in sorted(keys.keys_of_other_kinds(group, kind)):
                self._clear(f"{group}.{name}", f"{group}.kind")

    def _clear(self, key: str, because: str) -> None:
        cause = self.origin(because)
        if cause and self.depth(key) < self.depth(because):
            old: Any = keys.remove(self.settings, key)
            swapped = cause.level == Level.TYPED_OPTION and self.level(key) == Level.RECIPE
            if swapped and old is not None:
                self.notices.append(f"{cause.name} drops the recipe's {key}: {old}")


@dataclass(frozen=True)
class Composed:
    recipe: Recipe
    hydra: DictConfig
    notices: list[str]
    files: list[LoadedFile]
    library: Library
    typed: Settings
    """The command line's overrides, by their keys or groups."""
    written: Settings
    """The recipe's settings before they were interpolated."""

    def show_notices(self) -> None:
        for notice in self.notices:
            log.info(notice)


class _SearchPath(SearchPathPlugin):
    library: Library | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.library:
            search_path.append("recipe-runner", f"recipes://{self.library.config_dir or '-'}")


def _multiply(left: Any, right: Any) -> Any:
    if not all(isinstance(each, int | float) for each in (left, right)):
        raise ValueError("mul takes two numbers")
    return left * right


def start_hydra(library: Library) -> Any:
    """Point Hydra at the library, and return its context."""
    for plugin in (LibrarySource, _SearchPath):
        Plugins.instance().register(plugin)
    OmegaConf.register_new_resolver("mul", _multiply, replace=True)
    GlobalHydra.instance().clear()
    _SearchPath.library = library
    try:
        return hydra.initialize(version_base="1.3", config_path=None, job_name="runner")
    finally:
        _SearchPath.library = None


def uses_launcher(settings: DictConfig) -> bool:
    """Whether a Hydra launcher runs the jobs. Our workers replace only the plain default one."""
    is_default = settings.launcher._target_.endswith(".BasicLauncher")
    return not is_default or bool(settings.callbacks or settings.job.env_set)


def is_choice(override: Override, library: Library) -> bool:
    key = override.key_or_group
    return key in ("recipe", *GROUPS) or (
        key.isidentifier() and key not in Recipe.model_fields and bool(library.options(key))
    )


def choice_line(override: Override, library: Library) -> str:
    group, option = override.key_or_group, str(override.value())
    if group == "recipe":
        return f"recipe={library.recipe_option(option)}"
    library.require(group, option)
    return f"{'' if group in GROUPS else '+'}{group}={option}"


def hydra_line(override: Override, library: Library) -> str:
    """The override as Hydra needs it: a key that no file sets must have `++` before it."""
    line = str(override.input_line)
    if is_for_hydra(override) or override.is_delete():
        return line
    if not is_choice(override, library):
        return "++" + line.lstrip("+")
    return line if override.is_sweep_override() else choice_line(override, library)


def _compose_files(library: Library, *lines: str) -> tuple[DictConfig, list[LoadedFile]]:
    LibrarySource.loaded.clear()
    try:
        with start_hydra(library), warnings.catch_warnings(action="ignore"):
            config = hydra.compose(PRIMARY, list(lines), return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, RecursionError, ValueError) as error:
        recipes = [file.path for file in LibrarySource.loaded if file.group == "recipe"]
        where = f"{recipes[0]}: " if recipes else ""
        if isinstance(error, MissingConfigException):
            group, _, option = (error.missing_cfg_file or "").rpartition("/")
            if group in ("recipe", *GROUPS):
                try:
                    library.require(group, option)
                except UserError as missing:
                    raise UserError(f"{where}{missing}") from None
            if "submitit" in option:
                raise UserError('Slurm support is an extra: pip install ".[slurm]"') from None
        if isinstance(error, RecursionError):
            raise UserError(f"{where}its defaults include itself.") from None
        raise UserError(where + first_line(error)) from None
    finally:
        GlobalHydra.instance().clear()
    return config, list({file.path: file for file in LibrarySource.loaded}.values())


def _layer(level: Level, name: str, settings: keys.Settings) -> Layer:
    own = {key: value for key, value in settings.items() if key not in ("defaults", "hydra")}
    return Layer(level, name, keys.flatten(own))


def _stack(config: DictConfig, files: list[LoadedFile], choices: list[Override]) -> Layers:
    """Hydra's result, with typed options laid over the recipe once more."""
    settings: Any = OmegaConf.to_container(config)
    del settings["hydra"]
    typed = {choice.key_or_group: f"{choice.key_or_group}={choice.value()}" for choice in choices}
    options = [file for file in files if file.group != "recipe"]
    # Hydra reads a recipe before the recipes that it extends.
    recipes = [file for file in reversed(files) if file.group == "recipe"]
    layers = [_layer(Level.OPTION, str(file.path), file.settings) for file in options]
    layers += [_layer(Level.RECIPE, str(file.path), file.settings) for file in recipes]
    stack = Layers(settings, layers)
    for file in reversed(options):
        if file.group in typed:
            stack.add(_layer(Level.TYPED_OPTION, typed[file.group], file.settings))
    if recipes and "name" not in recipes[-1].settings:
        settings["name"] = recipes[-1].path.stem
    return stack


def _interpolated(settings: keys.Settings) -> keys.Settings:
    """`${key}` may also name a key that is left at its default."""
    if "${" not in str(settings):
        return settings
    complete, resolved = copy.deepcopy(settings), copy.deepcopy(settings)
    for key, known in keys.known_fields():
        section = keys.get(complete, key.rpartition(".")[0])
        has_room = key.count(".") < 2 and isinstance(section, dict | None)
        if (
            has_room
            and isinstance(known.default, str | float | int)
            and keys.get(complete, key) is None
        ):
            keys.put(complete, key, known.default)
    resolve = partial(OmegaConf.to_container, OmegaConf.create(complete), resolve=True)
    if str(settings).count("${") > _FEW_INTERPOLATIONS and runs_away(resolve):
        raise UserError(
            f"The recipe's interpolations take more than {LIMITS} to resolve. Each `${{key}}` is "
            "expanded anew wherever it stands, so keys that repeat one another multiply."
        )
    values: Any = resolve()
    for key, value in keys.flatten(settings).items():
        if "${" in str(value) and keys.get(settings, key) is not None:
            keys.put(resolved, key, keys.get(values, key))
    return resolved


def _validate(stack: Layers, found: list[tuple[str, str]]) -> Recipe:
    try:
        recipe = Recipe.model_validate(_interpolated(stack.settings))
        recipe = with_private_values(recipe, stack.settings)
        found += [
            (key, reason.removesuffix(".") + "." * (reason[-1] != "?"))
            for key, reason in recipe.conflicts()
        ]
    except OmegaConfBaseException as error:
        found.append((str(error.full_key), f"{first_line(error)}. Write a literal ${{ as \\${{."))
    except ValidationError as error:
        found += problems.describe(error)
    if not found:
        return migrations.with_earlier_defaults(recipe).with_implied_metrics()
    lines = []
    for key, message in found:
        origin = stack.origin(key)
        lines.append(f"{key}{f' ({origin.name})' if origin else ''}: {message}")
    heading = [f"{len(lines)} problems:"] if len(lines) > 1 else []
    raise UserError("\n  ".join(heading + lines))


class Composer:
    """Composes many command lines. Hydra is slow, so it sees each choice of files only once."""

    def __init__(self, config_dir: Path | None = None) -> None:
        self._library, self._parse = Library(config_dir), cache(parse_override)
        self._files = cache(partial(_compose_files, self._library))

    def _rate_problems(self, stack: Layers, choices: list[Override]) -> list[str]:
        """Prodigy's rates are near 1 and AdamW's near 1e-4: one must never inherit the other's."""
        if stack.level("train.learning_rate") == Level.TYPED:
            return []
        prodigy = keys.get(stack.settings, "optimizer.kind") == "prodigy"
        swapped = prodigy and stack.origin("train.learning_rate") is None
        others = [choice for choice in choices if choice.key_or_group != "optimizer"]
        if len(others) < len(choices):
            before, _ = self._files(*(choice_line(each, self._library) for each in others))
            swapped |= (OmegaConf.select(before, "optimizer.kind") == "prodigy") != prodigy
        name, usual = ("Prodigy", "1") if prodigy else ("AdamW", "2e-4")
        return [f"{name} needs a rate of its own, such as train.learning_rate={usual}."] * swapped

    def __call__(self, arguments: Sequence[str]) -> Composed:
        overrides = single_values(map(self._parse, arguments))
        choices = [override for override in overrides if is_choice(override, self._library)]
        lines = [choice_line(choice, self._library) for choice in choices]
        lines += [str(override.input_line) for override in overrides if is_for_hydra(override)]
        config, files = self._files(*lines)

        stack = _stack(config, copy.deepcopy(files), choices)
        stack.add_typed([each for each in overrides if each not in choices])
        found = [("train.learning_rate", text) for text in self._rate_problems(stack, choices)]
        recipe, typed = _validate(stack, found), {x.key_or_group: x.value() for x in overrides}
        return Composed(
            recipe, config.hydra, stack.notices, files, self._library, typed, stack.settings
        )


def compose(arguments: Sequence[str], config_dir: Path | None = None) -> Composed:
    return Composer(config_dir)(arguments)


def with_overrides(recipe: Recipe, arguments: Sequence[str]) -> Recipe:
    """Keys typed over a finished recipe. No file is read."""
    stack = Layers(escape(recipe_settings(recipe)), [])
    stack.add_typed(single_values(map(parse_override, arguments)))
    return _validate(stack, [])
