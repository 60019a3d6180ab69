"""Resolves the `${...}` interpolations in a recipe's settings."""

import copy
import re
from contextlib import suppress
from functools import partial
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from runner.config import keys
from runner.config.keys import Settings
from runner.config.library import VARS
from runner.config.yaml_files import map_texts, texts_in
from runner.errors import UserError
from runner.system.limits import LIMITS, exceeds_limits

# Up to this many interpolations are cheap to resolve, however they refer to one another.
_FEW_INTERPOLATIONS = 12
_HYDRA_RESOLVER = re.compile(r"(?<!\\)((?:\\\\)*\$\{)\s*hydra\s*:\s*")


def _multiply(left: Any, right: Any) -> Any:
    if not all(isinstance(factor, int | float) for factor in (left, right)):
        raise ValueError("mul takes two numbers")
    return left * right


def register_resolvers() -> None:
    OmegaConf.register_new_resolver("mul", _multiply, replace=True)


def variables_read_by(settings: Settings) -> set[str]:
    """Returns the dotted keys under `vars` that the interpolations in the settings name."""
    texts = [text for text in texts_in(settings) if "${" in text]
    return {key for text in texts for key in re.findall(rf"\b{VARS}(?:\.[\w-]+)*", text)}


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


def _value_of(node: Any, name: str) -> Any:
    value = node[name]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _resolved(written: Settings, node: DictConfig, may_fail: bool = False) -> Settings:
    """Returns the written settings with the values that their keys have in the config `node`.

    With `may_fail`, a value that cannot be resolved stays as written. That is so for helper values,
    as one that nothing uses may well need an environment variable that is not set. It is so
    inside a JSON Schema too, whose descriptions and constants may hold any text.
    """
    resolved = dict(written)
    for name, value in written.items():
        if isinstance(value, dict):
            resolved[name] = _resolved(value, node[name], may_fail or name in (VARS, "schema"))
        elif "${" in str(value):
            errors = (OmegaConfBaseException,) if may_fail else ()
            with suppress(*errors):
                resolved[name] = _value_of(node, name)
    return resolved


class Interpolator:
    """Resolves the settings of one command's recipes, for all of which `${now:...}` is the same."""

    def __init__(self) -> None:
        self._with_resolver_cache = OmegaConf.create()
        """The config resolved last, in which OmegaConf keeps the values of `${now:...}`."""

    def __call__(self, settings: Settings, hydra: Settings) -> Settings:
        """Returns the settings with each `${key}` resolved, even if that key has its default.

        `hydra` holds Hydra's own settings, which `${hydra:KEY}` reads.
        """
        interpolations = str(settings).count("${")
        if not interpolations:
            return settings
        readable = _with_scalar_defaults(settings)
        if "hydra" in str(settings):
            # Hydra's resolver works only inside a job, and gives None for a value that is missing.
            readable = map_texts(partial(_HYDRA_RESOLVER.sub, r"\1hydra."), readable)
            readable["hydra"] = hydra
        config = OmegaConf.create(readable)
        OmegaConf.copy_cache(self._with_resolver_cache, config)
        self._with_resolver_cache = config
        resolve = partial(_resolved, settings, config)
        if interpolations > _FEW_INTERPOLATIONS and exceeds_limits(resolve):
            raise UserError(
                f"The recipe's interpolations take more than {LIMITS} to resolve. Each `${{key}}` "
                "is expanded anew wherever it stands, so keys that repeat one another multiply."
            )
        return resolve()
