"""`recipes` lists the available recipes, and `compose` applies overrides and defaults to one.

The choices of each Hydra config group, and the reference of all recipe keys, are listed here too.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from runner.api.calls import Overrides, api_function, config_folder, override_lines
from runner.config import schema_docs
from runner.config.compose import Composed
from runner.config.compose import compose as compose_lines
from runner.config.library import VARS, Library, description
from runner.config.schema import Recipe
from runner.config.yaml_files import recipe_settings


@dataclass(frozen=True)
class Catalog:
    """The available recipes, and the choices in each Hydra config group, such as `model`."""

    recipes: dict[str, str]
    """The one-line description of each recipe, by the recipe's name."""
    options: dict[str, dict[str, str]]
    """For each Hydra config group, such as `model`, the description of each choice by its name."""

    def as_json(self) -> dict[str, dict[str, str]]:
        return {"recipe": self.recipes, **self.options}


@dataclass(frozen=True)
class ComposedRecipe:
    """The settings that would really run: a recipe with its overrides and all defaults."""

    recipe: Recipe
    variables: dict[str, Any]
    """The helper values under `vars`."""
    hydra: DictConfig = field(repr=False)
    """Hydra's own settings, such as its launcher and its sweeper."""

    @classmethod
    def of(cls, composed: Composed) -> "ComposedRecipe":
        return cls(composed.recipe, composed.variables, composed.hydra)

    def as_json(self) -> dict[str, Any]:
        settings = recipe_settings(self.recipe) | {"sweep": self.recipe.sweep.model_dump()}
        return settings | {VARS: self.variables} if self.variables else settings


@api_function
def recipes(*, config_dir: str | Path | None = None) -> Catalog:
    """Lists the recipes and each Hydra config group's choices, including those in `config_dir`."""
    library = Library(config_folder(config_dir))

    def descriptions(group: str) -> dict[str, str]:
        return {name: description(file) for name, file in library.options(group).items()}

    return Catalog(
        descriptions("recipe"), {group: descriptions(group) for group in library.groups()}
    )


@api_function
def recipe_keys() -> str:
    """Returns the reference of every recipe key, as Markdown."""
    return schema_docs.key_reference()


@api_function
def recipe_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a recipe file."""
    return schema_docs.json_schema()


@api_function
def compose(
    recipe: str | Path | None = None,
    overrides: Overrides = (),
    *,
    config_dir: str | Path | None = None,
) -> ComposedRecipe:
    """Returns a recipe with its overrides and all defaults applied, as `--cfg job` prints it."""
    composed = compose_lines(override_lines(recipe, overrides), config_folder(config_dir))
    return ComposedRecipe.of(composed)
