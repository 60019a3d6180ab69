"""The base model and its config, from a folder, the Hub or nothing."""

import copy
import errno
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from runner.config.schema import Hardware, Model, Recipe
from runner.data.length_limits import LengthLimits
from runner.errors import RunFailed, RunnerError, UserError, did_you_mean, first_line
from runner.model.loaded_base import LoadedBase
from runner.model.runtime import DTYPES, device_of, is_out_of_memory
from runner.model.traits import caps_attention, is_multimodal
from runner.runs import hub

_TEXT_ROW_TOKENS = 2048
# For a model that states no context, such as a recurrent one.
_UNLIMITED_CONTEXT = 1 << 20


def hub_options(settings: Model) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


@contextmanager
def as_config_error(key: str, repo_id: str | None = None) -> Iterator[None]:
    """Turns a library's error into a short one that names the setting `key`."""
    try:
        yield
    except RunnerError:
        raise
    except Exception as error:
        from runner.runs.downloads import explain

        cause = " ".join(str(error).split())[:300] or first_line(error)
        if repo_id and (from_hub := explain(repo_id, error)):
            raise type(from_hub)(f"{key}: {from_hub}.") from error
        if is_out_of_memory(error):
            raise RunFailed(
                "The model does not fit in this device's memory. Type hardware.quantization=nf4 "
                "with an adapter, or take a smaller model; `check` estimates what a run needs."
            ) from None
        if "trust_remote_code" in str(error):
            cause = "it comes with its own code. To run that, type model.trust_remote_code=true."
        elif "no file named model.safetensors" in cause:
            cause = f"{hub.NO_SAFETENSORS}."
        elif _is_own_failure(error):
            raise RunFailed(f"{key}: a library failed: {type(error).__name__}: {cause}") from error
        raise UserError(f"{key}: {cause}") from error


def _is_own_failure(error: Exception) -> bool:
    """Libraries refuse input with a ValueError or the like, or with an OSError of their own."""
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM)
    from_disk = "os error 28" in str(error)  # safetensors' words for a full one.
    mismatch = "ignore_mismatched_sizes" in str(error)
    internal = isinstance(error, ImportError | RuntimeError | AttributeError | NameError)
    return from_disk or (internal and not mismatch)


def hub_name(settings: Model) -> str | None:
    return settings.source[0] if settings.source and settings.revision else None


def _new_config(architecture: dict[str, Any]) -> PreTrainedConfig:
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
    with as_config_error("model.architecture"):
        return AutoConfig.for_model(model_type, **fields)


def load_config(settings: Model, tokenizer: PreTrainedTokenizerFast) -> PreTrainedConfig:
    if settings.source:
        with as_config_error("model.source", hub_name(settings)):
            return AutoConfig.from_pretrained(settings.source[0], **hub_options(settings))
    config = _new_config(settings.architecture or {})
    config.vocab_size = len(tokenizer)
    for name in ("bos_token_id", "eos_token_id"):
        setattr(config, name, getattr(tokenizer, name))
    config.pad_token_id = None
    return config


def context_length(config: PreTrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def length_limits(recipe: Recipe, config: PreTrainedConfig) -> LengthLimits:
    context, asked = context_length(config), recipe.data.max_length
    # Rotary positions go on past the context; a table of positions ends there.
    has_table = not getattr(config.get_text_config(), "rope_parameters", None)
    if asked and context and asked > context and has_table:
        raise UserError(f"data.max_length: this model takes at most {context:,} tokens.")
    longest = asked or context or _UNLIMITED_CONTEXT
    return LengthLimits(text=asked or min(longest, _TEXT_ROW_TOKENS), conversation=longest)


def _auto_class(config: PreTrainedConfig) -> Any:
    """A multimodal model is loaded whole, so that its export is of the base's class."""
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def _attention_for(config: PreTrainedConfig) -> dict[str, str]:
    """Transformers' default, SDPA, silently leaves out a cap on the attention scores."""
    return {"attn_implementation": "eager"} if caps_attention(config) else {}


def new_model(settings: Model, config: PreTrainedConfig) -> PreTrainedModel:
    with as_config_error("model"):
        return _auto_class(config).from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            trust_remote_code=settings.trust_remote_code,
            **_attention_for(config),
        )


def bare_model(settings: Model, config: PreTrainedConfig) -> PreTrainedModel:
    """The base as shapes without values, and without an adapter."""
    with torch.device("meta"):
        return new_model(settings, config)


def load_weights(
    settings: Model, dtype: torch.dtype, text_only: bool = False, **options: Any
) -> PreTrainedModel:
    """`text_only` is for an adapter that was trained on a multimodal model without its tower."""
    assert settings.source
    hub.fetch_weights(settings)
    config = load_config(settings, None)
    if "quantization_config" in options and hasattr(config.get_text_config(), "altup_num_inputs"):
        # Gemma 3n clamps these small weights in place, which fails on 4 bits.
        options["quantization_config"].llm_int8_skip_modules = ["lm_head", r".*\.altup"]
    auto = AutoModelForCausalLM if text_only else _auto_class(config)
    # Else each load asks the Hub whether there is an adapter to add, and on the main branch.
    is_on_disk = hub.has_file(settings, "generation_config.json") and not settings.trust_remote_code
    lookup = {"revision": settings.revision, "local_files_only": is_on_disk}
    with as_config_error("model.source", hub_name(settings)):
        model, report = auto.from_pretrained(
            settings.source[0],
            dtype=dtype,
            use_safetensors=None if settings.allow_pickle else True,
            output_loading_info=True,
            local_files_only=is_on_disk,
            adapter_kwargs=lookup,
            use_kernels=False,  # They are code from the Hub, which newer releases fetch unasked.
            **_attention_for(config),
            **hub_options(settings),
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model.source: {len(missing)} weights are missing, such as {missing[0]}.")
    for layer in model.modules():
        # On such a CPU, evaluating would switch a 4-bit layer for good to a bf16 kernel that
        # passes no gradient back.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def four_bits(dtype: torch.dtype) -> BitsAndBytesConfig:
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


def load_on_device(
    settings: Model, dtype: torch.dtype, hardware: Hardware, text_only: bool = False
) -> PreTrainedModel:
    """Each tensor goes from its file to the device, so the host never holds the model."""
    options = {"quantization_config": four_bits(dtype)} if hardware.quantization == "nf4" else {}
    device = device_of(hardware)
    # Only a multimodal model loads differently, so the others need not be loaded twice.
    text_only = text_only and is_multimodal(load_config(settings, None))
    load = partial(load_weights, settings, dtype, text_only, device_map={"": device}, **options)
    return LoadedBase.lend(settings, (dtype, device, hardware.quantization, text_only), load)


def weights_dtype(recipe: Recipe) -> torch.dtype:
    """Frozen weights take the run's precision, whatever they were stored in."""
    return torch.float32 if recipe.adapter.kind == "none" else DTYPES[recipe.hardware.precision]


def load_base(recipe: Recipe, config: PreTrainedConfig) -> PreTrainedModel:
    if recipe.model.source:
        return load_on_device(recipe.model, weights_dtype(recipe), recipe.hardware)
    # Drawn on the CPU, so that a seed gives the same weights on any hardware.
    return new_model(recipe.model, config).to(device_of(recipe.hardware))
