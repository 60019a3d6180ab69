"""Which of Hydra's own settings, under `hydra`, take effect here, and which are refused."""

from collections.abc import Iterator, Sequence

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from runner.config import keys
from runner.config.keys import Settings
from runner.config.library import BUNDLED, Library
from runner.config.overrides import is_for_hydra, override_value_text
from runner.config.precedence import Layers
from runner.config.yaml_files import escape, read_yaml

_NAMED_BY_ID = (
    "the folders of runs and sweeps are named by their ids, so that the same command continues "
    "them. Type output_dir=FOLDER for their place, and name=NAME for their label."
)
_OWN_LOG = "every run writes its own log, with all details, to run.log in its folder. Leave it out."
# The settings that would be ignored, or would do harm, with any but the runner's own value.
_FIXED_VALUES = {
    "run.dir": _NAMED_BY_ID,
    "sweep.dir": _NAMED_BY_ID,
    "sweep.subdir": _NAMED_BY_ID,
    "job.chdir": "a recipe's paths start from the working folder, which a run never changes. "
    "Leave it out, and type output_dir=FOLDER for the place of the runs.",
    "output_subdir": "every run saves its settings as recipe.yaml in its folder. Leave it out.",
    "verbose": _OWN_LOG,
}
# The same for Hydra's config groups, each with the runner's own option.
_FIXED_OPTIONS = {
    "job_logging": ("none", _OWN_LOG),
    "hydra_logging": ("none", _OWN_LOG),
    "help": ("default", "the runner prints its own help. Leave it out."),
}


def uses_launcher(settings: DictConfig) -> bool:
    """Returns whether Hydra's launcher must run a sweep's jobs, instead of the runner's workers.

    The runner's worker processes replace only Hydra's default launcher, and only if no Hydra
    callback and no `hydra.job.env_set` is configured.
    """
    return not has_default_launcher(settings) or bool(settings.callbacks or settings.job.env_set)


def has_default_launcher(settings: DictConfig) -> bool:
    return settings.launcher._target_.endswith(".BasicLauncher")


def has_own_sweeper(settings: DictConfig) -> bool:
    return settings.sweeper._target_.endswith(".RecipeSweeper")


def refused_settings(hydra: Settings, layers: Layers) -> Iterator[tuple[str, str]]:
    """Yields each of Hydra's settings that cannot work here, with what to type in its place."""
    own = read_yaml(BUNDLED / "conf/hydra/runner.yaml")["hydra"]
    for key, advice in _FIXED_VALUES.items():
        value = keys.get(hydra, key)
        if value and value != keys.get(own, key):
            yield f"hydra.{key}", advice
    for group, (option, advice) in _FIXED_OPTIONS.items():
        sets_keys = any(
            key.startswith(f"hydra.{group}.") for layer in layers.layers for key in layer.flat
        )
        if sets_keys or hydra["runtime"]["choices"].get(f"hydra/{group}") != option:
            yield f"hydra.{group}", advice


def with_record_of_command(
    hydra: Settings, overrides: Sequence[Override], library: Library
) -> Settings:
    """Returns Hydra's settings with its record of the command, as the user gave that command.

    Hydra itself saw only the choices of options, and those under the names that it knows them by.
    """
    task = [override for override in overrides if not is_for_hydra(override)]
    naming = hydra["job"]["config"]["override_dirname"]
    parts = [
        f"{override.get_key_element()}{naming['kv_sep']}{override_value_text(override)}"
        for override in task
        if override.key_or_group not in naming["exclude_keys"]
    ]
    job = {
        "override_dirname": escape(naming["item_sep"].join(sorted(parts))),
        "config_name": library.config_name,
    }
    lines = escape([override.input_line for override in task])
    choices = dict(hydra["runtime"]["choices"])
    if recipe_file := library.find(f"recipe/{choices.get('recipe')}"):
        choices["recipe"] = escape(recipe_file.stem)
    return hydra | {
        "job": hydra["job"] | job,
        "overrides": hydra["overrides"] | {"task": lines},
        "runtime": hydra["runtime"] | {"choices": choices},
    }
