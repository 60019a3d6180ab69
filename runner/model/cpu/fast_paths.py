"""Chooses the CPU fast paths that suit a run's `hardware` settings.

Each fast path gives the same results as the general code that it replaces.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from peft import LoraConfig
from torch import Tensor

from runner.config.schema import Hardware
from runner.model.attention import FastKernel, Layout
from runner.model.cpu import blocked_attention, cached_attention, fused_layers, fused_lora, onednn
from runner.model.traits import CausalLM


@dataclass(frozen=True)
class FastPaths:
    """The faster replacements that are available. Where one is None, the general code runs."""

    packed_kernel: Callable[[list[int], Tensor | None], FastKernel] | None = None
    """Builds an attention kernel for one micro-batch, from its layout's `lengths` and `spread`."""
    cached_kernel: Callable[..., Tensor] | None = None
    """The attention kernel for generation, where new queries attend to cached keys."""
    linear_layers: Callable[[CausalLM], AbstractContextManager[Any]] | None = None
    """A context manager inside which the model's linear layers use a faster matrix product."""
    decoder: Callable[[CausalLM, Tensor, Tensor, Layout, Tensor], Tensor | None] | None = None
    """Computes the last hidden states of packed rows, or returns None for an unsupported model."""
    configure_lora: Callable[[LoraConfig], None] | None = None
    """Changes a LoRA config so that PEFT builds fused layers from it."""


def _fused_decoder(
    model: CausalLM, ids: Tensor, positions: Tensor, layout: Layout, wanted: Tensor
) -> Tensor | None:
    if not fused_layers.supports(model):
        return None
    return fused_layers.hidden_states(model, ids, positions, layout, wanted)


def fast_paths(hardware: Hardware) -> FastPaths:
    """Returns the fast paths that apply to this hardware. A GPU has none."""
    if hardware.device != "cpu" or hardware.padded:
        return FastPaths()
    paths = FastPaths(blocked_attention.BlockedKernel, cached_attention.attend)
    # The paths below replace the same layers that `torch.compile` would.
    if hardware.precision != "fp32" or hardware.compile is True:
        return paths
    paths = replace(paths, linear_layers=onednn.in_linear_layers, decoder=_fused_decoder)
    if hardware.quantization != "none":
        return paths
    return replace(paths, configure_lora=fused_lora.use_fused_layers)
