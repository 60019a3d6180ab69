"""What a model's structure tells about it, with or without its weights."""

from collections.abc import Iterator
from typing import TypeAlias

import torch
from peft import PeftModel
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig, PreTrainedModel

from runner.config.schema import Hardware

CausalLM: TypeAlias = PreTrainedModel | PeftModel
"""A model with or without its adapter."""
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def without_adapter_wrapper(model: CausalLM) -> PreTrainedModel:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_multimodal(config: PreTrainedConfig) -> bool:
    has_parts = config.get_text_config() is not config
    return has_parts and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def language_modules(model: PreTrainedModel) -> Iterator[tuple[str, torch.nn.Module]]:
    """All named modules but those of the towers for images and sound, and their projectors."""
    parts = (model.get_decoder(), model.get_output_embeddings())
    own = {module for part in parts for module in part.modules()}
    whole = not is_multimodal(model.config)
    return ((name, module) for name, module in model.named_modules() if whole or module in own)


def expert_weights(model: PreTrainedModel) -> dict[str, torch.nn.Parameter]:
    """Transformers keeps a layer's experts stacked in tensors of three dimensions."""
    return {
        f"{path}.{name}": weight
        for path, module in language_modules(model)
        if "expert" in type(module).__name__.lower()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }


def caps_attention(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def after_head(config: PreTrainedConfig, logits: torch.Tensor) -> torch.Tensor:
    """The scale or cap that the model's own forward pass gives its logits."""
    text = config.get_text_config()
    scale = (getattr(text, "logit_scale", None) or 1) / (getattr(text, "logits_scaling", None) or 1)
    logits = logits if scale == 1 else logits * scale
    cap = getattr(text, "final_logit_softcapping", None)
    return torch.tanh(logits / cap) * cap if cap else logits


def decoder_of(model: CausalLM) -> torch.nn.Module:
    """The layers from the tokens to the last hidden states."""
    inner = without_adapter_wrapper(model)
    return inner.get_decoder() if is_multimodal(inner.config) else inner.base_model


def logits_of(model: CausalLM, states: torch.Tensor) -> torch.Tensor:
    inner = without_adapter_wrapper(model)
    return after_head(inner.config, inner.get_output_embeddings()(states).float())


def rope_type(config: PreTrainedConfig) -> str | None:
    return (getattr(config.get_text_config(), "rope_parameters", None) or {}).get("rope_type")


def rope_switch(config: PreTrainedConfig) -> int | None:
    """The length above which one row changes the positions of all rows in its forward pass."""
    text = config.get_text_config()
    if rope_type(config) == "longrope":
        return text.rope_parameters["original_max_position_embeddings"]
    return text.max_position_embeddings if rope_type(config) == "dynamic" else None


def has_expert_loss(model: CausalLM) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def has_dropout(model: CausalLM) -> bool:
    rates = [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]
    settings = model.config.get_text_config().to_dict()
    settings.pop("summary_first_dropout", None)  # GPT-2's, for a head that we never build.
    return any(rates) or any(rate for name, rate in settings.items() if "dropout" in name)


def switch_off_dropout(model: CausalLM) -> None:
    """The base's own. Its config stays as it is, and so does the adapter's dropout."""
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in path:
            module.p = 0.0
        for name, rate in vars(module).items():
            if "dropout" in name and type(rate) is float:
                setattr(module, name, 0.0)


def known_padding_reason(model: CausalLM, hardware: Hardware) -> str | None:
    """Why this model's rows cannot lie side by side, if its structure already says so."""
    inner = without_adapter_wrapper(model)
    config = inner.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or []) - _PLAIN_LAYERS
    obstacles = {
        "hardware.padded is set": hardware.padded,
        "Unsloth has its own kernels": hardware.backend == "unsloth",
        "the model brings its own code": not type(inner).__module__.startswith("transformers."),
        "the model has a loss that balances its experts": has_expert_loss(inner),
        "the model has layers other than plain attention": other_layers,
        "the model's attention cannot be replaced": not inner.is_backend_compatible(),
        "its attention has sinks": any(hasattr(module, "sinks") for module in inner.modules()),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
