"""The base model and its config, from a folder, the Hub or nothing."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from runner.config.schema import Model, Recipe
from runner.errors import RunnerError, UserError, did_you_mean, first_line
from runner.model.runtime import DTYPES, device_of

DEFAULT_MAX_LENGTH = 2048


def hub_options(settings: Model) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """What a library refuses here comes from the user's setting."""
    try:
        yield
    except (RunnerError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300] or first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it comes with its own code. To run that, type model.trust_remote_code=true."
        elif "model.safetensors" in str(error) and isinstance(error, OSError):
            cause = "it has no safetensors. To load .bin weights, type model.allow_pickle=true."
        raise UserError(f"{key}: {cause}") from error


def _new_config(architecture: dict[str, Any]) -> Any:
    fields = dict(architecture)
    model_type = str(fields.pop("model_type"))
    if model_type not in CONFIG_MAPPING:
        hint = did_you_mean(model_type, CONFIG_MAPPING.keys())
        raise UserError(f"model.architecture.model_type: {model_type} is unknown.{hint}")
    blank = AutoConfig.for_model(model_type)
    known = {*blank.to_dict(), *blank.attribute_map, "rope_theta"}
    for name in sorted(fields.keys() - known):
        raise UserError(f"model.architecture.{name}: unknown key.{did_you_mean(name, known)}")
    if "vocab_size" in fields:
        raise UserError("model.architecture.vocab_size: set model.tokenizer.vocab_size instead.")
    with blaming("model.architecture"):
        return AutoConfig.for_model(model_type, **fields)


def load_config(settings: Model, tokenizer: Any) -> Any:
    if settings.source:
        with blaming("model.source"):
            return AutoConfig.from_pretrained(settings.source[0], **hub_options(settings))
    config = _new_config(settings.architecture or {})
    config.vocab_size = len(tokenizer)
    for name in ("bos_token_id", "eos_token_id"):
        setattr(config, name, getattr(tokenizer, name))
    config.pad_token_id = None
    return config


def context_length(config: Any) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def max_length_for(recipe: Recipe, config: Any) -> int:
    context, asked = context_length(config), recipe.data.max_length
    # Rotary positions go on past the context; a table of positions ends there.
    has_table = not getattr(config.get_text_config(), "rope_parameters", None)
    if asked and context and asked > context and has_table:
        raise UserError(f"data.max_length: this model takes at most {context:,} tokens.")
    return asked or min(context or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)


def new_model(settings: Model, config: Any) -> Any:
    with blaming("model"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=settings.trust_remote_code
        )


def load_weights(settings: Model, dtype: Any, **options: Any) -> Any:
    assert settings.source
    with blaming("model.source"):
        model, report = AutoModelForCausalLM.from_pretrained(
            settings.source[0],
            dtype=dtype,
            use_safetensors=None if settings.allow_pickle else True,
            output_loading_info=True,
            **hub_options(settings),
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model.source: {len(missing)} weights are missing, such as {missing[0]}.")
    return model


def load_base(recipe: Recipe, config: Any) -> Any:
    """Frozen weights take the run's precision, whatever they were stored in."""
    hardware = recipe.hardware
    if not recipe.model.source:
        return new_model(recipe.model, config)
    dtype = torch.float32 if recipe.adapter.kind == "none" else DTYPES[hardware.precision]
    if hardware.quantization == "none":
        return load_weights(recipe.model, dtype)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return load_weights(
        recipe.model, dtype, quantization_config=four_bits, device_map={"": device_of(hardware)}
    )
