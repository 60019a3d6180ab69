"""Hydra's informational flags: --cfg, --info, --hydra-help and --version."""

import argparse
from importlib import metadata

from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from runner.api import ComposedRecipe
from runner.cli.output import print_json
from runner.config import keys
from runner.config.compose import Composed, compose
from runner.config.hydra_source import running_hydra
from runner.config.overrides import parse_overrides
from runner.config.yaml_files import escape
from runner.errors import UserError
from runner.sweeps.space import read_space
from runner.system.console import log

_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def _compose_trials(options: argparse.Namespace) -> dict[str, Composed]:
    """Returns the recipe of each trial that the command line sweeps over, by its swept values.

    If the command line sweeps nothing, its one recipe is returned under an empty name.
    """
    overrides = parse_overrides(options.overrides)
    if not (options.multirun and any(override.is_sweep_override() for override in overrides)):
        return {"": compose(options.overrides, options.config_dir)}
    space = read_space(options.overrides, options.config_dir)
    return {
        " ".join(point): space.compose([*space.fixed, *point]) for point in space.known_points()
    }


def _print_recipe(composed: Composed, options: argparse.Namespace) -> None:
    """Prints the recipe that would really run, with its defaults and command-line overrides."""
    settings = ComposedRecipe.of(composed).as_json()
    package = options.package
    if package not in (None, "_global_") and keys.get(settings, package) is None:
        if package not in dict(keys.known_fields()):
            raise UserError(f"--package {package}: the recipe has no such key.")
        print("null")
        return
    if options.cfg == "all" and not package:
        print(OmegaConf.to_yaml({"hydra": OmegaConf.to_container(composed.hydra)}), end="")
    ConfigStore.instance().store("composed_recipe", escape(settings))
    with running_hydra(composed.library) as hydra:
        hydra.show_cfg("composed_recipe", [], "job", package, options.resolve)


def _print_trials(trials: dict[str, Composed], options: argparse.Namespace) -> None:
    """Prints one recipe, or a sweep's trials as a JSON list or as a stream of YAML documents."""
    if options.json:
        recipes = [ComposedRecipe.of(composed).as_json() for composed in trials.values()]
        print_json(recipes[0] if "" in trials else recipes)
        return
    for label, composed in trials.items():
        if label:
            print(f"--- # {' '.join(label.split())}")
        _print_recipe(composed, options)


def _explain_info(topic: str, composed: Composed) -> None:
    """Adds what Hydra does not know to its output for `--info`."""
    if topic in ("all", "searchpath"):
        folders = ", ".join(map(str, composed.library.folders("")))
        log.info(f"The provider recipe-runner searches, in this order: {folders}.")
    if topic in ("all", "config"):
        log.info("This config is before the runner's own rules. --cfg job prints what would run.")


def show(options: argparse.Namespace) -> None:
    """Prints what one of Hydra's informational flags asks for. Nothing is trained."""
    if options.version:
        for package in ("recipe-runner", "hydra-core"):
            print(package, metadata.version(package))
        return
    if options.info and options.info not in _TOPICS:
        raise UserError(f"--info takes one of: {', '.join(_TOPICS)}.")
    trials = _compose_trials(options)
    if options.cfg in ("job", "all") and not (options.package or "").startswith("hydra"):
        _print_trials(trials, options)
        return
    first = next(iter(trials.values()))
    name, arguments = first.config_name, first.hydra_arguments
    with running_hydra(first.library) as hydra:
        if options.cfg:
            hydra.show_cfg(name, arguments, "hydra", options.package, options.resolve)
        elif options.info:
            hydra.show_info(options.info, name, arguments)
            _explain_info(options.info, first)
        else:
            options.overrides = arguments
            hydra.hydra_help(name, get_args_parser(), options)
