"""Builds a validated recipe from the config files and the command-line overrides.

Hydra composes the files. The runner then applies its own rules of precedence and the overrides of
keys, resolves the interpolations, and validates the result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from runner.config import keys, migrations, problems
from runner.config.choices import Choices
from runner.config.defaults_list import ConfigFile
from runner.config.hydra_settings import refused_settings, with_record_of_command
from runner.config.interpolation import Interpolator, variables_read_by
from runner.config.key_overrides import is_about_list
from runner.config.keys import Settings
from runner.config.library import VARS, Library
from runner.config.overrides import is_for_hydra, parse_override, single_values
from runner.config.precedence import COMMAND_LINE, Layers
from runner.config.private import with_private_values
from runner.config.schema import Recipe
from runner.config.yaml_files import escape, recipe_settings
from runner.errors import UserError, did_you_mean, with_full_stop
from runner.system.console import log

Problem = tuple[str, str]
"""A dotted key, and what is wrong with it."""


@dataclass(frozen=True)
class Composed:
    """A validated recipe, together with the files and the overrides that it was composed from."""

    recipe: Recipe
    variables: Settings
    """The helper values under `vars`."""
    hydra: DictConfig
    """Hydra's own settings, such as its launcher and its sweeper."""
    notices: list[str]
    """Messages about recipe values that a choice such as `adapter=dora` replaced or dropped."""
    files: list[ConfigFile]
    library: Library
    overrides: Settings
    """The value of each command-line override, by its key or config group."""
    uninterpolated: Settings
    """The recipe's settings before their `${...}` interpolations were resolved."""
    config_name: str
    """The primary config from which Hydra itself composes this recipe, as for a launcher."""
    hydra_arguments: list[str]
    """The command-line overrides in the form that Hydra itself needs for that."""

    @property
    def is_sweep(self) -> bool:
        """Whether the recipe or its Hydra settings ask for a sweep, even without `-m`."""
        is_multirun = self.hydra.mode == RunMode.MULTIRUN
        return bool(self.recipe.is_sweep or is_multirun or self.hydra.sweeper.get("params"))

    def show_notices(self) -> None:
        for notice in self.notices:
            log.info(notice)


def _unknown_variables(overrides: Sequence[Override], layers: Layers) -> Iterator[Problem]:
    """Yields each overridden helper value that no file sets and nothing reads, as it is a typo.

    An override with `+` says that its helper value is new.
    """
    in_files = [key for layer in layers.layers if layer.name != COMMAND_LINE for key in layer.flat]
    known = {key for key in in_files if key.startswith(f"{VARS}.")}
    known |= variables_read_by(layers.settings)
    for override in overrides:
        if override.key_or_group.partition(".")[0] != VARS or override.is_delete():
            continue
        for key in keys.flatten({override.key_or_group: override.value()}):
            is_new = override.is_add() or override.is_force_add()
            if is_new or any(keys.overlap(key, other) for other in known):
                known.add(key)
            else:
                hint = did_you_mean(key, known)
                yield key, f"no file sets it, and no interpolation reads it.{hint}"


def _error(all_problems: list[Problem], layers: Layers) -> UserError:
    """Returns one error that lists every problem with its key, and the file that set that key."""
    lines = []
    if len(all_problems) > 1:
        lines.append(f"{len(all_problems)} problems:")
    for key, message in all_problems:
        origin = layers.origin(key)
        place = f"{key} ({origin.name})" if origin else key
        lines.append(f"{place}: {message}")
    return UserError("\n  ".join(lines))


def _validate(
    layers: Layers,
    interpolate: Interpolator,
    hydra: Settings,
    known_problems: Sequence[Problem] = (),
    groups: Callable[[], list[str]] = list,
) -> tuple[Recipe, Settings]:
    """Returns the validated recipe and its helper values, or raises with all of its problems.

    `groups` lists the config groups, one of which an unknown key may be a typo of.
    """
    if not isinstance(layers.settings.get(VARS), dict | None):
        raise _error([(VARS, "should be a section of keys.")], layers)
    # A helper value is mandatory only for an interpolation that reads it, which then fails.
    if mandatory := [key for key in layers.unfilled_keys() if not key.startswith(f"{VARS}.")]:
        raise _error([(key, f"is marked ???, so type {key}=VALUE.") for key in mandatory], layers)
    all_problems = list(known_problems)
    try:
        settings = dict(interpolate(layers.settings, hydra))
        variables = settings.pop(VARS, None) or {}
        recipe = with_private_values(Recipe.model_validate(settings), layers.settings)
        all_problems += [(key, with_full_stop(reason)) for key, reason in recipe.conflicts()]
    except OmegaConfBaseException as error:
        all_problems.append(problems.describe_interpolation(error))
    except ValidationError as error:
        all_problems += problems.describe(error, groups())
    if all_problems:
        raise _error(all_problems, layers)
    return migrations.with_earlier_defaults(recipe).with_implied_metrics(), variables


def _as_hydra_arguments(overrides: Sequence[Override], library: Library) -> list[str]:
    """Returns the overrides of keys that plain Hydra can apply, with `++` so that they may be new.

    Hydra applies them only so that a launcher's or a callback's settings can interpolate them.
    """
    return [
        "++" + str(override.input_line).lstrip("+")
        for override in overrides
        if not (override.is_delete() or is_about_list(override))
        and (isinstance(override.value(), dict) or not library.is_group(override.key_or_group))
    ]


class Composer:
    """Turns command lines into validated recipes, as a sweep needs for each of its trials.

    Hydra is slow, so its result is cached for each combination of a recipe and config-group choices
    such as `adapter=dora`.
    """

    def __init__(self, library: Library) -> None:
        self._library = library
        self._parse = cache(parse_override)
        self._choices = cache(lambda *lines: Choices(library, list(map(self._parse, lines))))
        self._interpolate = Interpolator()

    def __call__(self, arguments: Sequence[str]) -> Composed:
        overrides = single_values(map(self._parse, arguments))
        of_files = [
            override
            for override in overrides
            if is_for_hydra(override) or self._library.is_choice(override)
        ]
        of_keys = [override for override in overrides if override not in of_files]
        choices: Choices = self._choices(*(override.input_line for override in of_files))

        layers = choices.layers.copy()
        layers.override(of_keys)
        hydra = with_record_of_command(choices.by_hydra.settings["hydra"], overrides, self._library)
        known_problems = [
            *choices.rate_problems(layers),
            *_unknown_variables(of_keys, layers),
            *refused_settings(hydra, layers),
        ]
        recipe, variables = _validate(
            layers, self._interpolate, hydra, known_problems, self._library.groups
        )
        return Composed(
            recipe=recipe,
            variables=variables,
            hydra=choices.by_hydra.config.hydra,
            notices=layers.notices,
            files=choices.by_hydra.files,
            library=self._library,
            overrides={override.key_or_group: override.value() for override in overrides},
            uninterpolated=layers.settings,
            config_name=choices.by_hydra.config_name,
            hydra_arguments=[*choices.arguments, *_as_hydra_arguments(of_keys, self._library)],
        )


def compose(arguments: Sequence[str], config_dir: Path | None = None) -> Composed:
    """Returns the validated recipe that command-line arguments describe, and its config files."""
    library = Library.for_command(config_dir, list(map(parse_override, arguments)))
    return Composer(library)(arguments)


def with_overrides(recipe: Recipe, arguments: Sequence[str]) -> Recipe:
    """Returns the recipe with command-line overrides applied, without reading any config file."""
    layers = Layers(escape(recipe_settings(recipe)), [])
    layers.override(single_values(map(parse_override, arguments)))
    return _validate(layers, Interpolator(), hydra={})[0]
