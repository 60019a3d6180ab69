"""Loads a model's processor with `model.processor_args`, and saves those with an export."""

import inspect
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from runner.config.schema import Model
from runner.data.images.processor import ImageProcessor
from runner.errors import UserError, did_you_mean
from runner.model.base import as_config_error, hub_options, load_config
from runner.model.processor_classes import (
    for_images_only,
    image_processor_loader,
    processor_class_of,
)
from runner.runs import hub

_SETTINGS_FILE, _IMAGE_SETTINGS_FILE = "processor_config.json", "preprocessor_config.json"
# These say how one call returns its result, and are no settings of a processor.
_ONLY_PER_CALL = {
    "return_tensors",
    "device",
    "data_format",
    "input_data_format",
    "disable_grouping",
}


def _own_settings(processor_class: Any) -> set[str]:
    """Returns the names of a processor's settings, apart from those of its part for images."""
    names = set(inspect.signature(processor_class).parameters)
    return names - {*processor_class.get_attributes(), "chat_template", "kwargs"}


def _check_arguments(arguments: dict[str, Any], processor_class: Any, part_class: Any) -> None:
    """Refuses a key of `model.processor_args` that is unknown, or that a saved model would lose."""
    known = _own_settings(processor_class) | part_class.valid_kwargs.__annotations__.keys()
    known -= _ONLY_PER_CALL
    of_calls = getattr(processor_class.valid_processor_kwargs, "_defaults", {})
    for name, value in arguments.items():
        if name not in known:
            hint = did_you_mean(name, known) or f" It has {', '.join(sorted(known))}."
            raise UserError(
                f"model.processor_args.{name}: the processor has no such setting.{hint}"
            )
        if of_calls.get("images_kwargs", {}).get(name, value) != value:
            raise UserError(
                f"model.processor_args.{name}: {processor_class.__name__} resets that in every "
                "call, so a served model would not keep it."
            )


@lru_cache(maxsize=2)
def _load(settings_json: str, stamps: str) -> ImageProcessor:
    settings = Model.model_validate_json(settings_json)
    (source,) = settings.source or []
    config = load_config(settings, None)
    processor_class = processor_class_of(config)
    auto_class = image_processor_loader(config)
    options = hub_options(settings)
    own_names = _own_settings(processor_class)
    with as_config_error("model.source: its processor"):
        part = auto_class.from_pretrained(source, **options)
        _check_arguments(settings.processor_args, processor_class, type(part))
        stored, _ = processor_class.get_processor_dict(source, revision=settings.revision)
        tokenizer = AutoTokenizer.from_pretrained(source, **options)
    with as_config_error("model.processor_args" if settings.processor_args else "model.source"):
        if of_part := {k: v for k, v in settings.processor_args.items() if k not in own_names}:
            part = auto_class.from_pretrained(source, **options, **of_part)
        own = {k: v for k, v in (stored | settings.processor_args).items() if k in own_names}
        parts = dict.fromkeys(processor_class.get_attributes())
        parts |= {"image_processor": part, "tokenizer": tokenizer}
        whole = for_images_only(processor_class)(**parts, **own)
        return ImageProcessor(whole, config.image_token_id)


def load_processor(settings: Model) -> ImageProcessor:
    """Returns the processor of a model that has a vision tower. It is loaded once in a process."""
    hub.fetch_processor((settings.source or [])[0], settings.revision)
    return _load(settings.model_dump_json(), repr(hub.file_stamps(settings)))


def save_processor_args(settings: Model, folder: Path) -> None:
    """Writes `model.processor_args` into the copies of the base's processor files in `folder`."""
    if not settings.processor_args:
        return
    own_names = _own_settings(processor_class_of(load_config(settings, None)))
    files = (folder / name for name in (_SETTINGS_FILE, _IMAGE_SETTINGS_FILE))
    stored = {file.name: json.loads(file.read_bytes()) for file in files if file.is_file()}
    for name, value in settings.processor_args.items():
        if name in own_names:
            section = stored.setdefault(_SETTINGS_FILE, {})
        else:  # Newer models keep these settings inside the processor's file.
            nested = stored.get(_SETTINGS_FILE, {}).get("image_processor")
            section = nested or stored[_IMAGE_SETTINGS_FILE]
        section[name] = value
    for name, content in stored.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
