"""Inspects a model's config and modules, so that other code need not know its architecture."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch
from peft import PeftModel
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig, PreTrainedModel

from runner.config.schema import Hardware

CausalLM: TypeAlias = PreTrainedModel | PeftModel
"""A causal language model, either plain or wrapped by PEFT with an adapter."""
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def without_adapter_wrapper(model: CausalLM) -> PreTrainedModel:
    """Returns the transformers model inside a `PeftModel`; its layers keep their adapters."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def embedding_and_head(model: CausalLM) -> tuple[torch.nn.Module, torch.nn.Module]:
    """Returns the model's input embedding and its output head."""
    return model.get_input_embeddings(), model.get_output_embeddings()


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Returns whether the config is of an image-text model with a separate language model in it."""
    has_text_config = config.get_text_config() is not config
    return has_text_config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def language_modules(model: PreTrainedModel) -> Iterator[tuple[str, torch.nn.Module]]:
    """Returns the model's named modules, without any vision or audio towers and projectors."""
    if not is_multimodal(model.config):
        return model.named_modules()
    language = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return ((name, module) for name, module in model.named_modules() if module in language)


def tower_modules(model: PreTrainedModel) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields the named modules of a multimodal model's vision tower and projector."""
    language = {module for _, module in language_modules(model)}
    around_both = (model, model.base_model)
    for name, module in model.named_modules():
        if module not in language and module not in around_both and "audio" not in name:
            yield name, module


def blocks_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yields a model's transformer blocks, which are the compound items of its outermost lists."""
    for child in module.children():
        if isinstance(module, torch.nn.ModuleList) and next(child.children(), None) is not None:
            yield child
        else:
            yield from blocks_of(child)


def expert_weights(model: PreTrainedModel) -> dict[str, torch.nn.Parameter]:
    """Returns the expert weights of a mixture-of-experts model by name, and none for a dense one.

    Transformers stacks all experts of a layer in three-dimensional tensors.
    """
    return {
        f"{path}.{name}": weight
        for path, module in language_modules(model)
        if "expert" in type(module).__name__.lower()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    }


def caps_attention(config: PreTrainedConfig) -> bool:
    """Returns whether the model soft-caps its attention scores, as Gemma 2 does."""
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


class LogitScaling(NamedTuple):
    """The scaling and the soft cap that a model's forward applies to its head's raw logits."""

    factor: float = 1
    cap: float | None = None

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        if self.factor != 1:
            logits = logits * self.factor
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


def logit_scaling(config: PreTrainedConfig) -> LogitScaling:
    text_config = config.get_text_config()
    multiplier = getattr(text_config, "logit_scale", None) or 1
    divisor = getattr(text_config, "logits_scaling", None) or 1
    return LogitScaling(multiplier / divisor, getattr(text_config, "final_logit_softcapping", None))


def scale_and_cap_logits(config: PreTrainedConfig, logits: torch.Tensor) -> torch.Tensor:
    """Applies to the head's raw logits the scaling and soft cap that the model's forward would."""
    return logit_scaling(config).apply(logits)


def decoder_of(model: CausalLM) -> torch.nn.Module:
    """Returns the module that maps token ids to the last hidden states, without the head."""
    inner = without_adapter_wrapper(model)
    return inner.get_decoder() if is_multimodal(inner.config) else inner.base_model


def logits_of(model: CausalLM, states: torch.Tensor) -> torch.Tensor:
    """Returns the model's final float32 logits for the given last hidden states."""
    inner = without_adapter_wrapper(model)
    return scale_and_cap_logits(inner.config, inner.get_output_embeddings()(states).float())


def rope_type(config: PreTrainedConfig) -> str | None:
    return (getattr(config.get_text_config(), "rope_parameters", None) or {}).get("rope_type")


def rope_rescale_length(config: PreTrainedConfig) -> int | None:
    """Returns the sequence length above which the model rescales RoPE, or None if it never does.

    With `longrope` or `dynamic` RoPE, one longer row changes the position encoding of every row in
    the same forward pass.
    """
    text_config = config.get_text_config()
    if rope_type(config) == "longrope":
        return text_config.rope_parameters["original_max_position_embeddings"]
    if rope_type(config) == "dynamic":
        return text_config.max_position_embeddings
    return None


def has_expert_loss(model: CausalLM) -> bool:
    """Returns whether the model's config turns on the load-balancing loss of its experts."""
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))


def has_hooks(module: torch.nn.Module) -> bool:
    forward_hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(forward_hooks or module._backward_hooks or module._backward_pre_hooks)


def has_dropout(model: CausalLM) -> bool:
    """Returns whether any dropout layer, or any dropout rate in the model's config, is nonzero."""
    rates = [layer.p for layer in model.modules() if isinstance(layer, torch.nn.Dropout)]
    settings = model.config.get_text_config().to_dict()
    settings.pop("summary_first_dropout", None)  # GPT-2 has this for a head that is never built.
    return any(rates) or any(rate for name, rate in settings.items() if "dropout" in name)


def switch_off_dropout(model: CausalLM) -> None:
    """Sets the base model's dropout rates to 0, leaving its config and LoRA's dropout unchanged."""
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in path:
            module.p = 0.0
        for name, rate in vars(module).items():
            if "dropout" in name and type(rate) is float:
                setattr(module, name, 0.0)


def known_padding_reason(model: CausalLM, hardware: Hardware) -> str | None:
    """Returns why this model needs padded batches instead of packed ones, or None.

    Only the settings and the model's structure are inspected; the model is not run.
    """
    inner = without_adapter_wrapper(model)
    layer_types = getattr(inner.config.get_text_config(), "layer_types", None) or []
    if hardware.padded:
        return "hardware.padded is set"
    if hardware.backend == "unsloth":
        return "Unsloth has its own kernels"
    if not type(inner).__module__.startswith("transformers."):
        return "the model brings its own code"
    if has_expert_loss(inner):
        return "the model has a loss that balances its experts"
    if set(layer_types) - _PLAIN_LAYERS:
        return "the model has layers other than plain attention"
    if not inner.is_backend_compatible():
        return "the model's attention cannot be replaced"
    if any(hasattr(module, "sinks") for module in inner.modules()):
        return "its attention has sinks"
    return None
