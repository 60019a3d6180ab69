"""Builds a validated recipe from the config files and the command-line overrides."""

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
from runner.errors import UserError, first_line, with_full_stop
from runner.system.console import log
from runner.system.limits import LIMITS, exceeds_limits

# Setting a key here clears the keys listed with it, if their values came from an earlier layer.
_CLEARED_BY = {
    "train.max_steps": ["train.epochs"],
    "train.epochs": ["train.max_steps"],
    "model.source": ["model.architecture", "model.tokenizer", "model.revision"],
    "model.architecture": ["model.source", "model.revision"],
    "model.tokenizer.source": ["model.tokenizer.vocab_size"],
    "model.tokenizer.vocab_size": ["model.tokenizer.source"],
}
# Up to this many interpolations are cheap to resolve, however they refer to one another.
_FEW_INTERPOLATIONS = 12


class Level(IntEnum):
    """The kinds of place that a setting can come from, in rising order of priority."""

    OPTION = 0
    RECIPE = 1
    COMMAND_LINE_OPTION = 2
    COMMAND_LINE_KEY = 3


@dataclass(frozen=True)
class Layer:
    """The settings that one config file or the command line contributes, by their dotted keys."""

    level: Level
    name: str
    flat: Settings

    def sets(self, key: str) -> bool:
        """Returns whether this config file or command line sets the dotted key.

        Setting a key below it, or a section that holds it, counts too.
        """
        return any(
            f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name in self.flat
        )


@dataclass
class Layers:
    """A recipe's merged settings, with the config files and overrides that they came from."""

    settings: Settings
    layers: list[Layer]
    """The settings of each config file and of the command line, in order. Later ones win."""
    notices: list[str] = field(default_factory=list)
    """Messages about recipe values that a choice such as `adapter=dora` replaced or dropped."""

    def depth(self, key: str) -> int:
        """Returns the index of the last config file or command line that sets the key, or -1."""
        indices = [index for index, layer in enumerate(self.layers) if layer.sets(key)]
        return max(indices, default=-1)

    def origin(self, key: str) -> Layer | None:
        """Returns the last config file or command line that sets the key, or None if none does."""
        depth = self.depth(key)
        return self.layers[depth] if depth >= 0 else None

    def level(self, key: str) -> Level:
        origin = self.origin(key)
        return origin.level if origin else Level.OPTION

    def add(self, layer: Layer) -> None:
        """Merges the settings of one more config file or command line over the current ones.

        A message is kept where a choice such as `adapter=dora` replaces a value of the recipe.
        """
        for key, value in layer.flat.items():
            old = keys.get(self.settings, key)
            replaced = self.level(key) == Level.RECIPE and old not in (None, value)
            if layer.level == Level.COMMAND_LINE_OPTION and replaced:
                self.notices.append(f"{layer.name} replaces the recipe's {key}: {old} -> {value}")
            keys.put(self.settings, key, value)
        self.layers.append(layer)

    def add_overrides(self, overrides: list[Override]) -> None:
        """Applies command-line overrides, then removes keys that a higher-priority key excludes."""
        values: Settings = {}
        for override in overrides:
            if override.is_delete():
                if keys.remove(self.settings, override.key_or_group) is None:
                    raise UserError(f"{override.input_line}: the recipe does not set this key.")
            elif not is_for_hydra(override):
                values[override.key_or_group] = override.value()
        self.add(Layer(Level.COMMAND_LINE_KEY, "command line", values))
        self._clear_outdated()

    def _clear_outdated(self) -> None:
        """Removes each key that is excluded by a key from a higher-priority file or override.

        For example, `train.max_steps` on the command line removes a recipe's `train.epochs`.
        """
        for key, excluded_keys in _CLEARED_BY.items():
            if keys.get(self.settings, key) is not None:
                for excluded in excluded_keys:
                    self._clear(excluded, key)
        for group in KINDS:
            kind = keys.get(self.settings, f"{group}.kind")
            for name in sorted(keys.keys_of_other_kinds(group, kind)):
                self._clear(f"{group}.{name}", f"{group}.kind")

    def _clear(self, key: str, because: str) -> None:
        """Removes `key` if the key `because` was set by a higher-priority file or override."""
        cause = self.origin(because)
        if cause and self.depth(key) < self.depth(because):
            old: Any = keys.remove(self.settings, key)
            swapped = cause.level == Level.COMMAND_LINE_OPTION and self.level(key) == Level.RECIPE
            if swapped and old is not None:
                self.notices.append(f"{cause.name} drops the recipe's {key}: {old}")


@dataclass(frozen=True)
class Composed:
    """A validated recipe, together with the files and the overrides that it was composed from."""

    recipe: Recipe
    hydra: DictConfig
    """Hydra's own settings, such as its launcher and its sweeper."""
    notices: list[str]
    """Messages about recipe values that a choice such as `adapter=dora` replaced or dropped."""
    files: list[LoadedFile]
    library: Library
    overrides: Settings
    """The value of each command-line override, by its key or config group."""
    uninterpolated: Settings
    """The recipe's settings before their `${...}` interpolations were resolved."""

    def show_notices(self) -> None:
        for notice in self.notices:
            log.info(notice)


class _SearchPath(SearchPathPlugin):
    """The Hydra plugin that puts the folders of recipes and config groups on the search path."""

    library: Library | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.library:
            search_path.append("recipe-runner", f"recipes://{self.library.config_dir or '-'}")


def _multiply(left: Any, right: Any) -> Any:
    if not all(isinstance(factor, int | float) for factor in (left, right)):
        raise ValueError("mul takes two numbers")
    return left * right


def start_hydra(library: Library) -> Any:
    """Initializes Hydra for the user's and the bundled configs, and returns its context manager."""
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
    """Returns whether Hydra's launcher must run a sweep's jobs, instead of the runner's workers.

    The runner's worker processes replace only Hydra's default launcher, and only if no Hydra
    callback and no `hydra.job.env_set` is configured.
    """
    is_default = settings.launcher._target_.endswith(".BasicLauncher")
    return not is_default or bool(settings.callbacks or settings.job.env_set)


def is_choice(override: Override, library: Library) -> bool:
    """Returns whether the override picks a recipe or another YAML file, as `adapter=dora` does."""
    key = override.key_or_group
    if key in ("recipe", *GROUPS):
        return True
    return key.isidentifier() and key not in Recipe.model_fields and bool(library.options(key))


def choice_line(override: Override, library: Library) -> str:
    """Returns the Hydra argument for a choice such as `adapter=dora`, whose file must exist."""
    group, option = override.key_or_group, str(override.value())
    if group == "recipe":
        return f"recipe={library.recipe_option(option)}"
    library.require(group, option)
    prefix = "" if group in GROUPS else "+"
    return f"{prefix}{group}={option}"


def hydra_line(override: Override, library: Library) -> str:
    """Returns the override as a Hydra argument, with `++` added so that it may set a new key."""
    line = str(override.input_line)
    if is_for_hydra(override) or override.is_delete():
        return line
    if not is_choice(override, library):
        return "++" + line.lstrip("+")
    return line if override.is_sweep_override() else choice_line(override, library)


def _explain_hydra_error(error: Exception, library: Library) -> str:
    """Returns the message for an error that Hydra raised while it composed the config files."""
    recipes = [file.path for file in LibrarySource.loaded if file.group == "recipe"]
    where = f"{recipes[0]}: " if recipes else ""
    if isinstance(error, MissingConfigException):
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group in ("recipe", *GROUPS):
            try:
                library.require(group, option)
            except UserError as missing:
                return f"{where}{missing}"
        if "submitit" in option:
            return 'Slurm support is an extra: pip install ".[slurm]"'
    if isinstance(error, RecursionError):
        return f"{where}its defaults include itself."
    return where + first_line(error)


def _compose_files(library: Library, *lines: str) -> tuple[DictConfig, list[LoadedFile]]:
    """Returns the config that Hydra composes for these arguments, and the files that it read."""
    LibrarySource.loaded.clear()
    try:
        with start_hydra(library), warnings.catch_warnings(action="ignore"):
            config = hydra.compose(PRIMARY, list(lines), return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, RecursionError, ValueError) as error:
        raise UserError(_explain_hydra_error(error, library)) from None
    finally:
        GlobalHydra.instance().clear()
    return config, list({file.path: file for file in LibrarySource.loaded}.values())


def _layer(level: Level, name: str, settings: Settings) -> Layer:
    values = {key: value for key, value in settings.items() if key not in ("defaults", "hydra")}
    return Layer(level, name, keys.flatten(values))


def _stack(config: DictConfig, files: list[LoadedFile], choices: list[Override]) -> Layers:
    """Returns the config that Hydra composed, with a record of which file set which keys.

    A file chosen on the command line, as by `adapter=dora`, is applied again over the recipe.
    """
    settings: Any = OmegaConf.to_container(config)
    del settings["hydra"]
    chosen = {choice.key_or_group: f"{choice.key_or_group}={choice.value()}" for choice in choices}
    options = [file for file in files if file.group != "recipe"]
    # Hydra reads a recipe before the recipes that it extends.
    recipes = [file for file in reversed(files) if file.group == "recipe"]
    layers = [_layer(Level.OPTION, str(file.path), file.settings) for file in options]
    layers += [_layer(Level.RECIPE, str(file.path), file.settings) for file in recipes]
    stack = Layers(settings, layers)
    for file in reversed(options):
        if file.group in chosen:
            stack.add(_layer(Level.COMMAND_LINE_OPTION, chosen[file.group], file.settings))
    if recipes and "name" not in recipes[-1].settings:
        settings["name"] = recipes[-1].path.stem
    return stack


def _with_scalar_defaults(settings: Settings) -> Settings:
    """Returns a copy of the settings with the schema's default for each unset number or string."""
    complete = copy.deepcopy(settings)
    for key, schema_field in keys.known_fields():
        section = keys.get(complete, key.rpartition(".")[0])
        has_room = key.count(".") < 2 and isinstance(section, dict | None)
        is_scalar = isinstance(schema_field.default, str | float | int)
        if has_room and is_scalar and keys.get(complete, key) is None:
            keys.put(complete, key, schema_field.default)
    return complete


def _interpolated(settings: Settings) -> Settings:
    """Returns the settings with each `${key}` resolved, even if that key is left at its default."""
    if "${" not in str(settings):
        return settings
    config = OmegaConf.create(_with_scalar_defaults(settings))
    resolve = partial(OmegaConf.to_container, config, resolve=True)
    if str(settings).count("${") > _FEW_INTERPOLATIONS and exceeds_limits(resolve):
        raise UserError(
            f"The recipe's interpolations take more than {LIMITS} to resolve. Each `${{key}}` is "
            "expanded anew wherever it stands, so keys that repeat one another multiply."
        )
    values: Any = resolve()
    resolved = copy.deepcopy(settings)
    for key, value in keys.flatten(settings).items():
        if "${" in str(value) and keys.get(settings, key) is not None:
            keys.put(resolved, key, keys.get(values, key))
    return resolved


def _validate(stack: Layers, known_problems: Sequence[tuple[str, str]] = ()) -> Recipe:
    """Returns the validated recipe, or raises one error that lists every problem with its key."""
    all_problems = list(known_problems)
    try:
        recipe = Recipe.model_validate(_interpolated(stack.settings))
        recipe = with_private_values(recipe, stack.settings)
        all_problems += [(key, with_full_stop(reason)) for key, reason in recipe.conflicts()]
    except OmegaConfBaseException as error:
        message = f"{first_line(error)}. Write a literal ${{ as \\${{."
        all_problems.append((str(error.full_key), message))
    except ValidationError as error:
        all_problems += problems.describe(error)
    if not all_problems:
        return migrations.with_earlier_defaults(recipe).with_implied_metrics()
    lines = []
    if len(all_problems) > 1:
        lines.append(f"{len(all_problems)} problems:")
    for key, message in all_problems:
        origin = stack.origin(key)
        place = f"{key} ({origin.name})" if origin else key
        lines.append(f"{place}: {message}")
    raise UserError("\n  ".join(lines))


class Composer:
    """Turns command lines into validated recipes, as a sweep needs for each of its trials.

    Hydra is slow, so its result is cached for each combination of a recipe and config-group choices
    such as `adapter=dora`.
    """

    def __init__(self, config_dir: Path | None = None) -> None:
        self._library = Library(config_dir)
        self._parse = cache(parse_override)
        self._files = cache(partial(_compose_files, self._library))

    def _rate_problems(self, stack: Layers, choices: list[Override]) -> list[tuple[str, str]]:
        """Reports a learning rate that was meant for another optimizer than the chosen one.

        Prodigy's rates are near 1 and AdamW's near 1e-4, so neither may inherit the other's.
        """
        key = "train.learning_rate"
        if stack.level(key) == Level.COMMAND_LINE_KEY:
            return []
        prodigy = keys.get(stack.settings, "optimizer.kind") == "prodigy"
        inherited = prodigy and stack.origin(key) is None
        others = [choice for choice in choices if choice.key_or_group != "optimizer"]
        if len(others) < len(choices):
            before, _ = self._files(*(choice_line(choice, self._library) for choice in others))
            was_prodigy = OmegaConf.select(before, "optimizer.kind") == "prodigy"
            inherited = inherited or was_prodigy != prodigy
        if not inherited:
            return []
        name, usual = ("Prodigy", "1") if prodigy else ("AdamW", "2e-4")
        return [(key, f"{name} needs a rate of its own, such as {key}={usual}.")]

    def __call__(self, arguments: Sequence[str]) -> Composed:
        overrides = single_values(map(self._parse, arguments))
        choices = [override for override in overrides if is_choice(override, self._library)]
        lines = [choice_line(choice, self._library) for choice in choices]
        lines += [str(override.input_line) for override in overrides if is_for_hydra(override)]
        config, files = self._files(*lines)

        stack = _stack(config, copy.deepcopy(files), choices)
        stack.add_overrides([override for override in overrides if override not in choices])
        recipe = _validate(stack, self._rate_problems(stack, choices))
        values = {override.key_or_group: override.value() for override in overrides}
        return Composed(
            recipe, config.hydra, stack.notices, files, self._library, values, stack.settings
        )


def compose(arguments: Sequence[str], config_dir: Path | None = None) -> Composed:
    """Returns the validated recipe that command-line arguments describe, and its config files."""
    return Composer(config_dir)(arguments)


def with_overrides(recipe: Recipe, arguments: Sequence[str]) -> Recipe:
    """Returns the recipe with command-line overrides applied, without reading any config file."""
    stack = Layers(escape(recipe_settings(recipe)), [])
    stack.add_overrides(single_values(map(parse_override, arguments)))
    return _validate(stack)
