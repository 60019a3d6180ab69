"""Counts the bytes that autograd saves for each token of a micro-batch on a CUDA GPU.

The count follows the model's modules, and assumes plain PyTorch layers under autocast. Compiled
layers and Unsloth's kernels save less.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from runner.config.machine import target_gpus
from runner.config.schema import Hardware
from runner.model.attention import flash_takes_head_size
from runner.model.base import weights_dtype
from runner.model.plan import RunPlan
from runner.model.runtime import DTYPES
from runner.model.traits import caps_attention, language_modules, without_adapter_wrapper

_FLOAT32 = 4
# A block of an unknown kind is taken to save this multiple of its linear layers' widths.
_UNKNOWN_BLOCK = 1.4
# GPT-2's GELU is written out in several operations, whose results autocast keeps in float32.
_WRITTEN_OUT_GELU_BYTES = 12


@dataclass(frozen=True)
class Projection:
    """A linear layer of the language model, together with its adapter."""

    inputs: int
    outputs: int
    is_trained: bool
    """Whether the layer's own weight or an adapter on it is trained."""
    is_adapted: bool


def _projection(module: Any) -> Projection | None:
    is_adapted = isinstance(module, BaseTunerLayer)
    layer = module.get_base_layer() if is_adapted else module
    if not isinstance(layer, torch.nn.Linear | Conv1D):
        return None
    outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
    return Projection(inputs, outputs, is_adapted or layer.weight.requires_grad, is_adapted)


def _in_use(plan: RunPlan) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yields the language model's modules, without the head and the insides of adapted layers."""
    skipped = set(plan.skeleton.get_output_embeddings().modules())
    for name, module in language_modules(without_adapter_wrapper(plan.skeleton)):
        if module in skipped:
            continue
        if isinstance(module, BaseTunerLayer) and _projection(module):
            skipped.update(module.modules())
        if hasattr(module, "original_module"):  # PEFT trains and runs a copy of this one.
            skipped.update(module.original_module.modules())
        yield name, module


def projections_of(plan: RunPlan) -> list[Projection]:
    """Returns the language model's linear layers, without the output head."""
    return [layer for _, module in _in_use(plan) if (layer := _projection(module))]


def experts_per_token(plan: RunPlan) -> int:
    """Returns the number of experts that each token passes in a mixture-of-experts layer."""
    config = plan.config.get_text_config()
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0) or 1


def head_size(config: Any) -> int:
    """Returns the size of a query's head in the language model of this config."""
    heads = getattr(config, "num_attention_heads", None) or 1
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    return max(getattr(each, "head_dim", None) or config.hidden_size // heads for each in layers)


def _has_flash_kernel(hardware: Hardware) -> bool:
    """Returns whether the run's GPU has flash attention, without starting CUDA in this process.

    The kernel came with the same generation of cards as bf16.
    """
    in_16_bits = hardware.device == "cuda" and hardware.precision != "fp32"
    return in_16_bits and target_gpus()[0].has_bf16


def attention_kernel(plan: RunPlan) -> str:
    """Returns how a GPU computes the run's attention: `flash`, `row by row` or `padded`."""
    if plan.padded_because:
        return "padded"
    config = plan.config.get_text_config()
    # The objectives other than SFT switch the model's dropout off.
    has_dropout = plan.recipe.objective.kind == "sft" and any(
        getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop")
    )
    # The values of latent attention are smaller than its keys.
    has_latent_heads = getattr(config, "kv_lora_rank", None)
    is_plain = not (has_dropout or has_latent_heads or caps_attention(config))
    is_supported = is_plain and flash_takes_head_size(head_size(config))
    return "flash" if is_supported and _has_flash_kernel(plan.recipe.hardware) else "row by row"


@dataclass(frozen=True)
class SavedActivations:
    """What the forward pass of a planned run keeps for the backward pass, in bytes per token."""

    plan: RunPlan

    @property
    def total(self) -> float:
        """All that is saved at the end of the forward pass."""
        config = self._config
        final_norm = self._norm_bytes(config.hidden_size, self.plan.recipe.adapter.kind == "none")
        if not self.plan.recipe.hardware.gradient_checkpointing:
            return self._without_checkpointing
        return config.num_hidden_layers * config.hidden_size * self._state_bytes + final_norm

    @property
    def per_layer(self) -> float:
        """What one layer saves, which gradient checkpointing computes again for one at a time."""
        return self._without_checkpointing / self._config.num_hidden_layers

    @cached_property
    def _config(self) -> Any:
        return self.plan.config.get_text_config()

    @property
    def _value_bytes(self) -> int:
        """The size of an input or output value of a matrix product."""
        return DTYPES[self.plan.recipe.hardware.precision].itemsize

    @property
    def _state_bytes(self) -> int:
        """The size of a value of the hidden state, which has the type of the embedding."""
        embedding = self.plan.skeleton.get_input_embeddings()
        if embedding.weight.requires_grad:
            return _FLOAT32
        return weights_dtype(self.plan.recipe).itemsize

    @cached_property
    def _without_checkpointing(self) -> float:
        size = 0.0
        for name, module in _in_use(self.plan):
            kind = type(module).__name__.lower()
            if "norm" in kind:
                size += self._of_norm(name, module)
            elif "expert" in kind and (weights := list(module.parameters(recurse=False))):
                size += self._of_experts(weights)
            elif not _projection(module):
                size += self._of_block(module)
        return size

    def _norm_bytes(self, width: int, is_trained: bool) -> int:
        """An RMS norm saves its input in float32, and for a trained weight the normed values."""
        return width * _FLOAT32 * (2 if is_trained else 1)

    def _of_norm(self, name: str, norm: torch.nn.Module) -> int:
        weight = getattr(norm, "weight", None)
        width = self._config.hidden_size if weight is None else weight.numel()
        is_of_each_head = width < self._config.hidden_size and width == head_size(self._config)
        if is_of_each_head:
            is_of_queries = name.rpartition(".")[2].startswith("q")
            width *= self._config.num_attention_heads if is_of_queries else self._key_heads
        is_fused = isinstance(norm, torch.nn.LayerNorm)
        return self._norm_bytes(width, weight is not None and weight.requires_grad and not is_fused)

    @property
    def _key_heads(self) -> int:
        config = self._config
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[0]
        return getattr(config, "num_key_value_heads", 0) or config.num_attention_heads

    def _of_experts(self, weights: list[torch.nn.Parameter]) -> int:
        """Each of a token's experts is a gated MLP, whose output is saved to be weighted."""
        hidden = self._config.hidden_size
        matrices = [weight[0].numel() for weight in weights if weight.ndim == 3]
        inner = min(matrices, default=0) // hidden
        values = 3 * inner + hidden
        if self._trains_experts:  # The inputs of its matrices are saved too.
            values += inner + hidden
        return experts_per_token(self.plan) * values * self._value_bytes

    @cached_property
    def _trains_experts(self) -> bool:
        is_adapted = any(
            isinstance(module, ParamWrapper) for module in self.plan.skeleton.modules()
        )
        return is_adapted or self.plan.recipe.adapter.kind == "none"

    def _of_block(self, block: torch.nn.Module) -> float:
        """Returns what a module with linear layers saves, such as an attention block or an MLP."""
        layers = [layer for child in block.children() if (layer := _projection(child))]
        if layers and self.plan.skeleton.get_output_embeddings() in block.children():
            return 0
        kind = type(block).__name__.lower()
        back = [layer for layer in layers if layer.outputs == self._config.hidden_size]
        is_attention = "attention" in kind
        if len(layers) < 2 or not back or not (is_attention or "mlp" in kind):
            widths = sum(layer.inputs + layer.outputs for layer in layers)
            return _UNKNOWN_BLOCK * widths * self._value_bytes
        last = back[-1]
        first = [layer for layer in layers if layer is not last]
        own = self._of_attention(first, last) if is_attention else self._of_mlp(block, first, last)
        return own + self._of_shared_input(first) + sum(map(self._of_adapter, layers))

    def _of_attention(self, first: list[Projection], last: Projection) -> float:
        """Attention saves its queries, keys, values and output."""
        values = sum(layer.outputs for layer in first) + last.inputs
        keys = last.inputs * self._key_heads / self._config.num_attention_heads
        if len(first) == 1 and getattr(self._config, "rope_parameters", None):
            # The values keep a fused layer's whole output, beside the rotated queries and keys.
            values += last.inputs + keys
        if attention_kernel(self.plan) != "flash":
            # Each query head gets its own keys and values, and the rows' outputs are joined.
            values += 2 * (last.inputs - keys) + (last.inputs if self._saves_input(last) else 0)
        return values * self._value_bytes

    def _of_mlp(self, block: torch.nn.Module, first: list[Projection], last: Projection) -> float:
        """An MLP saves its activation function's input, and with a gate both of its factors."""
        values = sum(layer.outputs for layer in first)
        if values > last.inputs:
            values += last.inputs
        if self._saves_input(last):
            values += last.inputs
        size = values * self._value_bytes
        if any(isinstance(child, NewGELUActivation) for child in block.children()):
            size += last.inputs * _WRITTEN_OUT_GELU_BYTES
        return size

    def _saves_input(self, layer: Projection) -> bool:
        """Returns whether a layer saves its input itself. After dropout, LoRA saves a copy."""
        return layer.is_trained and not (layer.is_adapted and self._has_dropout)

    @property
    def _has_dropout(self) -> bool:
        return bool(getattr(self.plan.recipe.adapter, "dropout", 0))

    def _of_shared_input(self, layers: list[Projection]) -> int:
        """Layers share their saved input, unless autocast makes a 16-bit copy of it for each."""
        widths = [layer.inputs for layer in layers if self._saves_input(layer)]
        is_copied = self._state_bytes != self._value_bytes
        return (sum(widths) if is_copied else max(widths, default=0)) * self._value_bytes

    def _of_adapter(self, layer: Projection) -> int:
        if not layer.is_adapted:
            return 0
        adapter = self.plan.recipe.adapter
        size = getattr(adapter, "rank", 0) * self._value_bytes
        if self._has_dropout:  # The mask takes one byte for each value.
            size += layer.inputs * (self._value_bytes + 1)
        if getattr(adapter, "dora", False):  # It rescales the base's output and the adapter's.
            size += 2 * layer.outputs * self._value_bytes
        return size
