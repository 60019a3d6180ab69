"""Hydra's own flags: --cfg, --info, --hydra-help, --shell-completion and --version."""

import argparse
from importlib import metadata
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from runner.cli.output import print_json
from runner.config.compose import compose, hydra_line, start_hydra
from runner.config.library import PRIMARY, Library
from runner.config.overrides import parse_overrides
from runner.config.yaml_files import escape, recipe_settings
from runner.errors import UserError

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def show(options: argparse.Namespace) -> int:
    if options.version:
        print(
            *(f"{name} {metadata.version(name)}" for name in ("recipe-runner", "hydra-core")),
            sep="\n",
        )
        return 0
    if options.info and options.info not in _TOPICS:
        raise UserError(f"--info takes one of: {', '.join(_TOPICS)}.")
    library, name, lines = Library(options.config_dir), PRIMARY, options.overrides
    if not options.shell_completion:
        composed = compose(options.overrides, options.config_dir)
        lines = [hydra_line(override, library) for override in parse_overrides(options.overrides)]
    if options.cfg in ("job", "all"):
        # What would really run: with the defaults filled in, and typed options over the recipe.
        settings = recipe_settings(composed.recipe) | {"sweep": composed.recipe.sweep.model_dump()}
        if options.json:
            print_json(settings)
            return 0
        name, lines = "composed_recipe", []
        if options.cfg == "all":
            print(OmegaConf.to_yaml({"hydra": OmegaConf.to_container(composed.hydra)}), end="")
        ConfigStore.instance().store(name, escape(settings))
    with start_hydra(library):
        hydra: Any = GlobalHydra.instance().hydra
        if options.cfg:
            kind = "hydra" if options.cfg == "hydra" else "job"
            hydra.show_cfg(name, lines, kind, options.package, options.resolve)
        elif options.info:
            hydra.show_info(options.info, name, lines)
        elif options.shell_completion:
            hydra.shell_completion(name, lines)
        else:
            options.overrides = lines
            hydra.hydra_help(name, get_args_parser(), options)
    return 0
