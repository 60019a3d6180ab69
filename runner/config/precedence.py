"""The few rules of precedence that the runner adds to Hydra's, and the origin of each key.

An option on the command line wins over the recipe, and a key clears the keys that it excludes.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import MISSING, OmegaConf

from runner.config import keys
from runner.config.groups import KINDS
from runner.config.key_overrides import apply_override
from runner.config.keys import Settings
from runner.config.yaml_files import texts_in

COMMAND_LINE = "command line"
# Setting a key here clears the keys listed with it, if their values came from an earlier layer.
_CLEARED_BY = {
    "train.max_steps": ["train.epochs"],
    "train.epochs": ["train.max_steps"],
    "model.source": ["model.architecture", "model.tokenizer", "model.revision"],
    "model.architecture": ["model.source", "model.revision"],
    "model.tokenizer.source": ["model.tokenizer.vocab_size"],
    "model.tokenizer.vocab_size": ["model.tokenizer.source"],
}


@dataclass(frozen=True)
class Layer:
    """What one config file, or the command line's overrides of keys, contribute to a recipe."""

    name: str
    """The path of the file, or `COMMAND_LINE`."""
    settings: Settings
    is_recipe: bool = False
    is_bundled: bool = False
    choice: str | None = None
    """The command-line override that chose this file, such as `adapter=dora`, if one did."""

    @cached_property
    def flat(self) -> Settings:
        return keys.flatten(self.settings)

    def sets(self, key: str) -> bool:
        """Returns whether the layer sets the dotted key, a key below it or a key above it."""
        return any(
            f"{name}.".startswith(f"{key}.") or (key.startswith(f"{name}.") and value != {})
            for name, value in self.flat.items()
        )


@dataclass
class Layers:
    """A recipe's merged settings, with the files and the overrides that they came from."""

    settings: Settings
    layers: list[Layer]
    """The layers in the order in which they were merged, so later ones win."""
    notices: list[str] = field(default_factory=list)
    """Messages about recipe values that a choice such as `adapter=dora` replaced or dropped."""

    def copy(self) -> "Layers":
        return Layers(copy.deepcopy(self.settings), list(self.layers), list(self.notices))

    def _depth(self, key: str) -> int:
        """Returns the index of the last layer that sets the key, or -1."""
        indices = [index for index, layer in enumerate(self.layers) if layer.sets(key)]
        return max(indices, default=-1)

    def origin(self, key: str) -> Layer | None:
        """Returns the last layer that sets the key, or None if none does."""
        depth = self._depth(key)
        return self.layers[depth] if depth >= 0 else None

    def _is_from_recipe(self, key: str) -> bool:
        origin = self.origin(key)
        return bool(origin and origin.is_recipe and keys.get(self.settings, key) is not None)

    def put_beneath(self, layer: Layer) -> None:
        """Merges a layer that every other layer wins over."""
        self.settings = _merged(layer.settings, self.settings)
        self.layers.insert(0, layer)

    def put_on_top(self, layer: Layer) -> None:
        """Merges a layer that wins over all others, and notes the recipe's values that change."""
        settings = {key: value for key, value in layer.settings.items() if key != "hydra"}
        for key, value in keys.flatten(settings).items():
            old = keys.get(self.settings, key)
            if layer.choice and self._is_from_recipe(key) and old != value:
                self.notices.append(f"{layer.choice} replaces the recipe's {key}: {old} -> {value}")
        self.settings = _merged(self.settings, settings)
        self.layers.append(layer)

    def override(self, overrides: Sequence[Override]) -> None:
        """Applies the command line's overrides of keys, and then clears all excluded keys."""
        for override in overrides:
            apply_override(self.settings, override)
        values = {each.key_or_group: each.value() for each in overrides if not each.is_delete()}
        self.layers.append(Layer(COMMAND_LINE, values))
        for key, because in self._exclusions():
            self._clear(key, because)

    def _exclusions(self) -> Iterator[tuple[str, str]]:
        """Yields each key that cannot stand beside another that is set, with that other key."""
        for key, excluded_keys in _CLEARED_BY.items():
            if keys.get(self.settings, key) is not None:
                for excluded in excluded_keys:
                    yield excluded, key
        for group in KINDS:
            kind = keys.get(self.settings, f"{group}.kind")
            for name in sorted(keys.keys_of_other_kinds(group, kind)):
                yield f"{group}.{name}", f"{group}.kind"

    def _clear(self, key: str, because: str) -> None:
        """Removes `key` if the key `because` was set by a later layer."""
        cause = self.origin(because)
        if cause and self._depth(key) < self._depth(because):
            if cause.choice and self._is_from_recipe(key):
                old = keys.get(self.settings, key)
                self.notices.append(f"{cause.choice} drops the recipe's {key}: {old}")
            keys.remove(self.settings, key)

    def _marked_keys(self) -> list[str]:
        """Returns the keys that any file marks as mandatory, with the value `???`."""
        flat = (item for layer in self.layers for item in layer.flat.items())
        return list(dict.fromkeys(key for key, value in flat if value == MISSING))

    def ignore_defaults_of_mandatory_keys(self) -> None:
        """Sets each key that is marked `???` back to that, if only a bundled default has filled it.

        For Hydra, any other file's value fills such a key, so a recipe with `data.train: ???` would
        train on the sample data.
        """
        by_user = [layer for layer in self.layers if layer.choice or not layer.is_bundled]
        for key in self._marked_keys():
            is_filled = any(layer.sets(key) and layer.flat.get(key) != MISSING for layer in by_user)
            if not is_filled and keys.get(self.settings, key) is not None:
                keys.put(self.settings, key, MISSING)

    def unfilled_keys(self) -> list[str]:
        """Returns the keys that a file marks as `???`, and that still have that value."""
        return [
            key for key in self._marked_keys() if MISSING in texts_in(keys.get(self.settings, key))
        ]


def _merged(lower: Settings, upper: Settings) -> Settings:
    merged: Any = OmegaConf.to_container(OmegaConf.merge(lower, upper))
    return merged
