"""What a model's structure tells about it, with or without its weights."""

from typing import TypeAlias

import torch
from peft import PeftModel
from transformers import PreTrainedModel

from runner.config.schema import Hardware

CausalLM: TypeAlias = PreTrainedModel | PeftModel
"""A model with or without its adapter."""
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def without_adapter_wrapper(model: CausalLM) -> PreTrainedModel:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def has_expert_loss(model: CausalLM) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def has_dropout(model: CausalLM) -> bool:
    rates = [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]
    settings = model.config.get_text_config().to_dict()
    return any(rates) or any(rate for name, rate in settings.items() if "dropout" in name)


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
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
