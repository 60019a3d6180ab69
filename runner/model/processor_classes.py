"""Finds a model's processor classes in transformers, whether or not torchvision is installed.

PyPI's torchvision does not load beside a CPU build of torch. Without it, transformers resizes
images with Pillow, but version 5.17 hides several classes that would work all the same.
"""

import importlib
import sys
from contextlib import suppress
from typing import Any

from transformers import PreTrainedConfig

from runner.errors import UserError

_PIXTRAL = "transformers.models.pixtral"


def image_processor_loader(config: PreTrainedConfig) -> Any:
    """Returns `AutoImageProcessor`, or the model's class for Pillow if that one would miss it."""
    from transformers.models.auto import image_processing_auto as auto

    family = config.model_type
    name = auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(family, {}).get("pil")
    if name and getattr(auto.get_image_processor_class_from_name(name), "is_dummy", False):
        with suppress(ImportError):
            module = f"transformers.models.{family}.image_processing_pil_{family}"
            return getattr(importlib.import_module(module), name)
    return auto.AutoImageProcessor


def _pixtral_processor() -> Any:
    """Imports Pixtral's processor, which takes one function from either of its image processors."""
    needs_torchvision = f"{_PIXTRAL}.image_processing_pixtral"
    sys.modules[needs_torchvision] = importlib.import_module(
        f"{_PIXTRAL}.image_processing_pil_pixtral"
    )
    try:
        return importlib.import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[needs_torchvision]


def processor_class_of(config: PreTrainedConfig) -> Any:
    """Returns the class of the model's processor, or raises `UserError` if there is none."""
    from transformers import PROCESSOR_MAPPING

    if type(config) not in PROCESSOR_MAPPING:
        raise UserError(f"model.source: transformers has no processor for {config.model_type}.")
    found = PROCESSOR_MAPPING[type(config)]
    if not getattr(found, "is_dummy", False):
        return found
    if found.__name__ == "PixtralProcessor":
        return _pixtral_processor()
    raise UserError(
        f"model.source: {found.__name__} needs torchvision, from the same index as your torch."
    )


def for_images_only(processor_class: Any) -> Any:
    """Returns a subclass that accepts None as its part for video, which needs torchvision."""

    class ImagesOnly(processor_class):
        def check_argument_for_proper_class(self, argument_name: str, argument: Any) -> Any:
            if argument is None:
                return None
            return super().check_argument_for_proper_class(argument_name, argument)

    return ImagesOnly
