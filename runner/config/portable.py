"""Prepares a sweep's `best.yaml` for git: it must work in another clone and hold no secret."""

import os
from pathlib import Path

from runner.config import keys
from runner.config.compose import Composed
from runner.config.input_files import absolute
from runner.config.keys import Settings
from runner.config.library import VARS
from runner.config.private import hide
from runner.config.saved import PATHS
from runner.config.schema import STAGE_PREFIX, Recipe
from runner.config.yaml_files import escape, map_texts, recipe_settings, texts_in


def _make_paths_relative(settings: Settings, as_composed: Settings) -> None:
    """Rewrites the paths in `settings` as relative to the working folder.

    A path stays absolute only if the user wrote it so and it lies outside the working folder.
    """
    path_keys = ("output_dir", *PATHS)
    written = texts_in([keys.get(as_composed, key) for key in path_keys])
    outside = [absolute(path) for path in written if path.startswith(os.pardir + os.sep)]
    folders = [os.getcwd(), *outside]

    def relative(text: str) -> str:
        if not any(map(Path(text).is_relative_to, folders)):
            return text
        path = os.path.relpath(text)
        # Without a dot in front, a missing folder would be looked up on the Hub.
        return path if path.startswith(os.pardir + os.sep) else os.path.join(os.curdir, path)

    for key in path_keys:
        if value := keys.get(settings, key):
            keys.put(settings, key, map_texts(relative, value))


def _restore_variables(settings: Settings, written: Settings, private: list[str]) -> None:
    """Replaces values from environment variables by the `${...}` expressions that gave them.

    The saved file then reads those values from the environment again, and does not reveal them.
    """
    for key, expression in keys.flatten(written).items():
        # A source that has only a path is saved as that path.
        value = keys.get(settings, key) or keys.get(settings, key.removesuffix(".path"))
        if "${" in str(expression) and hide(private, value) != value:
            keys.put(settings, key, expression)
    if VARS in written and VARS in str(settings):
        settings[VARS] = written[VARS]
    settings["private"] = written.get("private", [])


def portable_settings(recipe: Recipe, composed: Composed) -> Settings:
    """Returns the recipe's settings with relative paths and without values from the environment.

    `recipe` is the result of resolving `composed`, which shows how the user wrote each value.
    """
    settings = recipe_settings(recipe)
    sources = composed.recipe.model.source or []
    stages = [source for source in sources if source.startswith(STAGE_PREFIX)]
    if stages:  # A clone lacks the stage's run, so it trains the stage again.
        runs = [path for path in recipe.model.source or [] if hide(recipe.private, path) == path]
        settings["model"]["source"] = [*runs, *stages]
    settings = escape(settings)
    _restore_variables(settings, composed.uninterpolated, escape(recipe.private))
    _make_paths_relative(settings, recipe_settings(composed.recipe))
    return settings
