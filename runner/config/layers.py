"""Settings with the origin of each key, so that the later word wins and errors name a file."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from runner.config import keys
from runner.config.groups import KINDS
from runner.config.keys import Settings

# Setting the first key clears those of the others that came from an earlier layer.
RIVALS = {
    "train.max_steps": ["train.epochs"],
    "train.epochs": ["train.max_steps"],
    "model.source": ["model.architecture", "model.tokenizer", "model.revision"],
    "model.architecture": ["model.source", "model.revision"],
    "model.tokenizer.source": ["model.tokenizer.vocab_size"],
    "model.tokenizer.vocab_size": ["model.tokenizer.source"],
}


class Level(IntEnum):
    OPTION = 0
    RECIPE = 1
    TYPED_OPTION = 2
    TYPED = 3


@dataclass(frozen=True)
class Layer:
    level: Level
    name: str
    flat: Settings

    def sets(self, key: str) -> bool:
        return any(
            f"{own}.".startswith(f"{key}.") or key.startswith(f"{own}.") for own in self.flat
        )


@dataclass
class Layers:
    settings: Settings
    layers: list[Layer]
    """Earliest first."""
    notices: list[str] = field(default_factory=list)

    def depth(self, key: str) -> int:
        setting = [index for index, layer in enumerate(self.layers) if layer.sets(key)]
        return max(setting, default=-1)

    def origin(self, key: str) -> Layer | None:
        depth = self.depth(key)
        return self.layers[depth] if depth >= 0 else None

    def level(self, key: str) -> Level:
        origin = self.origin(key)
        return origin.level if origin else Level.OPTION

    def add(self, layer: Layer) -> None:
        for key, value in layer.flat.items():
            old = keys.get(self.settings, key)
            replaced = self.level(key) == Level.RECIPE and old not in (None, value)
            if layer.level == Level.TYPED_OPTION and replaced:
                self.notices.append(f"{layer.name} replaces the recipe's {key}: {old} -> {value}")
            keys.put(self.settings, key, value)
        self.layers.append(layer)

    def clear_outdated(self) -> None:
        for winner, losers in RIVALS.items():
            for loser in losers:
                if keys.get(self.settings, winner) is not None:
                    self._clear(loser, winner)
        for group in KINDS:
            kind = keys.get(self.settings, f"{group}.kind")
            for name in sorted(keys.keys_of_other_kinds(group, kind)):
                self._clear(f"{group}.{name}", f"{group}.kind")

    def _clear(self, key: str, because: str) -> None:
        cause = self.origin(because)
        if cause and self.depth(key) < self.depth(because):
            old: Any = keys.remove(self.settings, key)
            swapped = cause.level == Level.TYPED_OPTION and self.level(key) == Level.RECIPE
            if swapped and old is not None:
                self.notices.append(f"{cause.name} drops the recipe's {key}: {old}")
