"""Hydra's own flags: --cfg, --info, --hydra-help, --shell-completion and --version."""

import argparse
from importlib import metadata
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from runner import api
from runner.cli.output import print_json
from runner.config.compose import hydra_line, start_hydra
from runner.config.library import PRIMARY, Library
from runner.config.overrides import parse_overrides
from runner.config.yaml_files import escape
from runner.errors import UserError

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def _let_hydra_print(
    options: argparse.Namespace, library: Library, config_name: str, overrides: list[str]
) -> None:
    """Has Hydra print the output of `--cfg`, `--info`, `--shell-completion` or `--hydra-help`."""
    with start_hydra(library):
        hydra: Any = GlobalHydra.instance().hydra
        if options.cfg:
            kind = "hydra" if options.cfg == "hydra" else "job"
            hydra.show_cfg(config_name, overrides, kind, options.package, options.resolve)
        elif options.info:
            hydra.show_info(options.info, config_name, overrides)
        elif options.shell_completion:
            hydra.shell_completion(config_name, overrides)
        else:
            options.overrides = overrides
            hydra.hydra_help(config_name, get_args_parser(), options)


def _print_recipe(options: argparse.Namespace, library: Library) -> None:
    """Prints the recipe that would really run, with its defaults and command-line overrides."""
    composed = api.compose(None, options.overrides, config_dir=options.config_dir)
    if options.json:
        print_json(composed.as_json())
        return
    if options.cfg == "all":
        print(OmegaConf.to_yaml({"hydra": OmegaConf.to_container(composed.hydra)}), end="")
    ConfigStore.instance().store("composed_recipe", escape(composed.as_json()))
    _let_hydra_print(options, library, "composed_recipe", [])


def show(options: argparse.Namespace) -> None:
    """Prints what one of Hydra's informational flags asks for. Nothing is trained."""
    if options.version:
        for package in ("recipe-runner", "hydra-core"):
            print(package, metadata.version(package))
        return
    if options.info and options.info not in _TOPICS:
        raise UserError(f"--info takes one of: {', '.join(_TOPICS)}.")
    library = Library(options.config_dir)
    if options.cfg in ("job", "all"):
        _print_recipe(options, library)
    elif options.shell_completion:
        _let_hydra_print(options, library, PRIMARY, options.overrides)
    else:
        # Composing first reports a mistake in the runner's words, and not in Hydra's.
        api.compose(None, options.overrides, config_dir=options.config_dir)
        lines = [hydra_line(override, library) for override in parse_overrides(options.overrides)]
        _let_hydra_print(options, library, PRIMARY, lines)
