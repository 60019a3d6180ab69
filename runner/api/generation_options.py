"""The options that steer a run's answers, in the `generate` command and in its functions."""

from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any

from runner.api.calls import Overrides
from runner.api.named_models import is_about_prompting
from runner.api.option_limits import checked_or_none
from runner.config.chosen_hardware import chosen_hardware
from runner.config.python_values import as_override_arguments
from runner.data.files.images import Image
from runner.data.files.in_memory import to_builtin
from runner.data.files.records import RowError
from runner.data.images.finder import ImageFinder
from runner.data.rows.prompts import read_tool_file
from runner.data.rows.tools import read_tools
from runner.errors import prefix_errors
from runner.generation.decoding_settings import Sampling

_SAMPLING = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed")


@dataclass(kw_only=True)
class GenerationOptions:
    """The options of the `generate` command that steer an answer. None stands for the default.

    The values are checked when the object is made.
    """

    max_new_tokens: int | None = None
    temperature: float | None = None
    """The sampling temperature; 0 is greedy. The default is 0 for chat and 0.8 for text models."""
    top_p: float | None = None
    top_k: int | None = None
    """The number of most likely tokens to sample from, or 0 for all."""
    repetition_penalty: float | None = None
    seed: int | None = None
    system: str | None = None
    """A system prompt that replaces the run's, for prompts that do not bring their own."""
    tools: Any = None
    """The tools to offer the model: a list of their JSON schemas, or the `Path` of such a list."""
    images: Any = None
    """The images that go before the text: one or a list of paths, URLs, bytes or Pillow images."""
    any_answer: bool = False
    """Whether the model may give answers outside the run's `data.choices` or `data.schema`."""
    overrides: Overrides = ()
    """Overrides of keys under `hardware`, such as `["hardware=fsdp", "hardware.devices=2"]`.

    A model that is no run also takes `recipe` and keys under `data`, such as `data.choices`.
    """
    endpoint: str | None = None
    """The base URL of an OpenAI-compatible API that has the model."""
    prompting: list[str] = field(default_factory=list, init=False)
    """Those of `overrides` that are for a model that is no run."""
    hardware: dict[str, Any] = field(default_factory=dict, init=False)
    """The values that `overrides` give to keys under `hardware`."""
    found_images: list[Image] = field(default_factory=list, init=False)
    """The images that `images` stands for."""
    tool_file: Path | None = field(default=None, init=False)
    """The file that `tools` was read from, if any. No output may overwrite it."""

    def __post_init__(self) -> None:
        for name in _SAMPLING:
            setattr(self, name, checked_or_none(name, getattr(self, name)))
        lines = as_override_arguments(self.overrides)
        self.prompting = list(filter(is_about_prompting, lines))
        self.hardware = chosen_hardware(list(filterfalse(is_about_prompting, lines)), "generate")
        with prefix_errors("--image", RowError):
            self.found_images = ImageFinder("fetch").in_column(to_builtin(self.images), "it")
        if isinstance(self.tools, Path):
            self.tool_file = self.tools
            self.tools = read_tool_file(self.tool_file)
        else:
            with prefix_errors("tools", RowError):
                self.tools = read_tools(self.tools, "it", from_arrow=False)


def sampling_for(options: GenerationOptions) -> Sampling:
    values = {name: getattr(options, name) for name in _SAMPLING}
    return Sampling(**{name: value for name, value in values.items() if value is not None})
