"""Defines `PromptedModel`: a model that is used as it is, without having been trained as a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from runner.config.schema import Recipe


@dataclass(frozen=True)
class PromptedModel:
    """A model from the Hub, from a folder or behind an endpoint, with how it is to be prompted."""

    name: str
    """The name that the user gave."""
    recipe: Recipe
    """The settings under `data` that shape its prompts and answers, and its pinned `model`."""
    endpoint: str | None
    shots: Sequence[dict[str, Any]] = ()
    """The turns of the few-shot examples that go before each prompt."""

    @property
    def label(self) -> str:
        """The name in results, which differs from that of the same model on this machine."""
        return f"{self.name}@{urlsplit(self.endpoint).netloc}" if self.endpoint else self.name

    @property
    def needs_template(self) -> bool:
        """Whether the settings call for a conversation, even if the model has no chat template."""
        data = self.recipe.data
        return bool(
            self.shots or data.system or data.choices or data.schema or data.template != "auto"
        )
