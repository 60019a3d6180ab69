"""Loads the base model and its config from a folder or the Hub, or builds them from scratch."""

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

from runner.config.data_settings import TEXT_ROW_TOKENS
from runner.config.schema import Hardware, Model, Recipe
from runner.data.length_limits import LengthLimits
from runner.errors import RunFailed, RunnerError, UserError, did_you_mean, first_line
from runner.model.loaded_base import LoadedBase
from runner.model.runtime import DTYPES, device_of, is_out_of_memory
from runner.model.traits import caps_attention, is_multimodal
from runner.runs import hub

# The context length assumed for a model that states none, such as a recurrent one.
_UNLIMITED_CONTEXT = 1 << 20


def hub_options(settings: Model) -> dict[str, Any]:
    """Returns the keyword arguments that every `from_pretrained` call for this model needs."""
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


@contextmanager
def as_config_error(key: str, repo_id: str | None = None) -> Iterator[None]:
    """Turns a library's exception inside the block into a short error about the recipe key `key`.

    Pass `repo_id` if the block reads from the Hub, so that Hub errors are explained too.
    """
    try:
        yield
    except RunnerError:
        raise
    except Exception as error:
        from runner.runs.downloads import explain

        cause = " ".join(str(error).split())[:300] or first_line(error)
        hub_error = explain(repo_id, error) if repo_id else None
        if hub_error:
            raise type(hub_error)(f"{key}: {hub_error}.") from error
        if is_out_of_memory(error):
            raise RunFailed(
                "The model does not fit in this device's memory. Unless it is in 4 bits already, "
                "type hardware.quantization=nf4 with an adapter. To spread it over N devices, type "
                "hardware=fsdp hardware.devices=N. `check` says what would fit."
            ) from None
        if "trust_remote_code" in str(error):
            cause = "it comes with its own code. To run that, type model.trust_remote_code=true."
        elif "no file named model.safetensors" in cause:
            cause = f"{hub.NO_SAFETENSORS}."
        elif _is_library_failure(error):
            raise RunFailed(f"{key}: a library failed: {type(error).__name__}: {cause}") from error
        raise UserError(f"{key}: {cause}") from error


def _is_library_failure(error: Exception) -> bool:
    """Returns whether a library or the machine is to blame for the error, and not the user's input.

    Libraries reject bad input with a ValueError or the like, or with an OSError of their own.
    """
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM)
    is_disk_full = "os error 28" in str(error)  # This is how safetensors reports a full disk.
    is_shape_mismatch = "ignore_mismatched_sizes" in str(error)
    is_internal = isinstance(error, ImportError | RuntimeError | AttributeError | NameError)
    return is_disk_full or (is_internal and not is_shape_mismatch)


def _hub_repo_id(settings: Model) -> str | None:
    """Returns the model's Hub id, or None if the model is a local folder or has no source."""
    return settings.source[0] if settings.source and settings.revision else None


def _new_config(architecture: dict[str, Any]) -> PreTrainedConfig:
    """Builds a transformers config from `model.architecture`, and refuses unknown keys."""
    fields = dict(architecture)
    model_type = str(fields.pop("model_type"))
    if model_type not in CONFIG_MAPPING:
        hint = did_you_mean(model_type, CONFIG_MAPPING.keys())
        raise UserError(f"model.architecture.model_type: {model_type} is unknown.{hint}")
    blank = AutoConfig.for_model(model_type)
    known = {*blank.to_dict(), *blank.attribute_map, "rope_theta"}
    if unknown := fields.keys() - known:
        name = min(unknown)
        raise UserError(f"model.architecture.{name}: unknown key.{did_you_mean(name, known)}")
    if "vocab_size" in fields:
        raise UserError("model.architecture.vocab_size: set model.tokenizer.vocab_size instead.")
    with as_config_error("model.architecture"):
        return AutoConfig.for_model(model_type, **fields)


def load_config(settings: Model, tokenizer: PreTrainedTokenizerFast) -> PreTrainedConfig:
    """Returns the base model's config.

    For a model trained from scratch, `tokenizer` gives the vocabulary size and the special tokens.
    """
    if settings.source:
        with as_config_error("model.source", _hub_repo_id(settings)):
            return AutoConfig.from_pretrained(settings.source[0], **hub_options(settings))
    config = _new_config(settings.architecture or {})
    config.vocab_size = len(tokenizer)
    for name in ("bos_token_id", "eos_token_id"):
        setattr(config, name, getattr(tokenizer, name))
    config.pad_token_id = None
    return config


def context_length(config: PreTrainedConfig) -> int | None:
    """Returns the model's context length in tokens, or None if its config states none."""
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def length_limits(recipe: Recipe, config: PreTrainedConfig) -> LengthLimits:
    """Returns the most tokens that a plain-text example and a conversation may have."""
    context = context_length(config)
    requested = recipe.data.max_length
    # Rotary positions extend past the context length, but a table of position embeddings does not.
    has_position_table = not getattr(config.get_text_config(), "rope_parameters", None)
    if requested and context and requested > context and has_position_table:
        raise UserError(f"data.max_length: this model takes at most {context:,} tokens.")
    longest = requested or context or _UNLIMITED_CONTEXT
    return LengthLimits(text=requested or min(longest, TEXT_ROW_TOKENS), conversation=longest)


def _auto_class(config: PreTrainedConfig) -> Any:
    """Returns the transformers auto class that loads this model.

    A multimodal model is loaded with all its parts, so that its export has the base model's class.
    """
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def _attention_for(config: PreTrainedConfig) -> dict[str, str]:
    """Returns the loading option for eager attention if the model soft-caps its attention scores.

    Transformers' default, SDPA, would silently leave out the cap.
    """
    return {"attn_implementation": "eager"} if caps_attention(config) else {}


def new_model(
    settings: Model, config: PreTrainedConfig, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """Builds a randomly initialized model from the config."""
    with as_config_error("model"):
        return _auto_class(config).from_config(
            copy.deepcopy(config),
            dtype=dtype,
            trust_remote_code=settings.trust_remote_code,
            **_attention_for(config),
        )


def bare_model(settings: Model, config: PreTrainedConfig) -> PreTrainedModel:
    """Builds the base model on the meta device, so it has shapes but no weights and no adapter."""
    with torch.device("meta"):
        return new_model(settings, config)


def load_weights(
    settings: Model, dtype: torch.dtype, text_only: bool = False, **options: Any
) -> PreTrainedModel:
    """Loads the pretrained base model, downloading it if needed, and refuses missing weights.

    `text_only` loads just the language model of a multimodal base, for an adapter that was trained
    without the vision tower. `options` are passed on to `from_pretrained`.
    """
    assert settings.source
    hub.fetch_weights(settings)
    config = load_config(settings, None)
    if "quantization_config" in options and hasattr(config.get_text_config(), "altup_num_inputs"):
        # Gemma 3n clamps its small AltUp weights in place, which fails if they are in 4 bits.
        options["quantization_config"].llm_int8_skip_modules = ["lm_head", r".*\.altup"]
    auto_class = AutoModelForCausalLM if text_only else _auto_class(config)
    # Without `adapter_kwargs`, every load asks the Hub's main branch whether it holds an adapter.
    is_on_disk = hub.has_file(settings, "generation_config.json") and not settings.trust_remote_code
    adapter_lookup = {"revision": settings.revision, "local_files_only": is_on_disk}
    with as_config_error("model.source", _hub_repo_id(settings)):
        model, report = auto_class.from_pretrained(
            settings.source[0],
            dtype=dtype,
            use_safetensors=None if settings.allow_pickle else True,
            output_loading_info=True,
            local_files_only=is_on_disk,
            adapter_kwargs=adapter_lookup,
            use_kernels=False,  # Kernels are code from the Hub, which newer releases fetch unasked.
            **_attention_for(config),
            **hub_options(settings),
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"model.source: {len(missing)} weights are missing, such as {missing[0]}.")
    for layer in model.modules():
        # On a CPU with AVX512-BF16, evaluating would permanently switch a 4-bit layer to a bf16
        # kernel that passes no gradient back.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def four_bits(dtype: torch.dtype) -> BitsAndBytesConfig:
    """Returns the bitsandbytes config for NF4 weights that compute in `dtype`."""
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


def load_on_device(
    settings: Model, dtype: torch.dtype, hardware: Hardware, text_only: bool = False
) -> PreTrainedModel:
    """Loads a pretrained model onto the hardware's device, in 4 bits if the hardware asks for that.

    Each tensor goes straight from its file to the device, so the host never holds the whole model.
    In a sweep, the result may share its frozen weights with a base that is already loaded.
    """
    options = {"quantization_config": four_bits(dtype)} if hardware.quantization == "nf4" else {}
    device = device_of(hardware)
    # `text_only` is part of the cache key, so it is cleared for a model where it changes nothing.
    text_only = text_only and is_multimodal(load_config(settings, None))
    load = partial(load_weights, settings, dtype, text_only, device_map={"": device}, **options)
    return LoadedBase.lend(settings, (dtype, device, hardware.quantization, text_only), load)


def weights_dtype(recipe: Recipe) -> torch.dtype:
    """Returns the dtype in which the base model is loaded for training, however it was stored.

    A base that is frozen under an adapter takes the run's precision; full fine-tuning uses float32.
    """
    return torch.float32 if recipe.adapter.kind == "none" else DTYPES[recipe.hardware.precision]


def load_base(recipe: Recipe, config: PreTrainedConfig) -> PreTrainedModel:
    """Returns the model that training starts from, on its device: pretrained or newly built."""
    if recipe.model.source:
        return load_on_device(recipe.model, weights_dtype(recipe), recipe.hardware)
    # The weights are initialized on the CPU, so that a seed gives the same ones on any hardware.
    return new_model(recipe.model, config).to(device_of(recipe.hardware))
