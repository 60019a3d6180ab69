"""A LoRA layer for float32 on a CPU, with PEFT's weights and results but less memory traffic."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from runner.model.cpu import onednn

_LEVELS = 1 << 16
_PLAIN_LAYERS = {*onednn.REPLACEMENTS, *onednn.REPLACEMENTS.values()}


def _keep_mask(like: Tensor, dropout: float) -> Tensor:
    """Returns a dropout mask from NumPy, which is faster than torch's one number at a time.

    The seed comes from torch's generator, so seeding and gradient checkpointing work as usual.
    """
    size, seed = like.numel(), int(torch.randint(1 << 62, ()))
    draws = np.random.SFC64(seed).random_raw(-(-size // 4)).view(np.uint16)[:size]
    return torch.from_numpy((draws >= round(dropout * _LEVELS)).view(np.uint8)).view_as(like)


def _add_product(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if onednn.is_faster(x, weight):
        return total.add_(onednn.product(x, weight))
    return total.addmm_(x, weight)


class _Frozen(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    scale: float


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def _output(x: Tensor, low: Tensor, b: Tensor, layer: _Frozen) -> Tensor:
    """Returns a LoRA layer's output. `low` is the input projected by A, and is scaled in place."""
    low = low.mul_(layer.scale).T
    update = low @ b.T if layer.bias is None else torch.addmm(layer.bias, low, b.T)
    return _add_product(update, x, layer.weight)


class _LoraProducts(torch.autograd.Function):
    """Computes `x W + bias + scale * (mask * x) A' B'` for several layers that share an input.

    The A matrices are stacked into one product, so that `x` is read once. The low-rank results have
    the rank as their first dimension, as MKL's strict mode takes up to twice as long otherwise.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Any, layers: list[_Frozen], *factors: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns each layer's output. `factors` holds all A matrices, then all B matrices."""
        a, bs = _stacked(factors[: len(layers)]), factors[len(layers) :]
        kept = x if mask is None else x * mask
        ctx.layers, ctx.ranks = layers, [b.shape[1] for b in bs]
        lows = a @ kept.T
        outputs = tuple(map(partial(_output, x), lows.split(ctx.ranks), bs, layers))
        ctx.save_for_backward(kept, mask, a, lows, *bs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept, mask, a, lows, *bs = ctx.saved_tensors
        grad_lows, grad_bs, grad_x = [], [], None
        for grad, low, b, layer in zip(grads, lows.split(ctx.ranks), bs, ctx.layers, strict=True):
            grad_lows.append((b.T.contiguous() @ grad.T).mul_(layer.scale))
            grad_bs.append((low @ grad).T)
        grad_low = _stacked(grad_lows)
        if ctx.needs_input_grad[0]:
            grad_x = grad_low.T @ a
            if mask is not None:
                grad_x.mul_(mask)
            for grad, layer in zip(grads, ctx.layers, strict=True):
                _add_product(grad_x, grad, layer.weight.T)
        return grad_x, None, None, *(grad_low @ kept).split(ctx.ranks), *grad_bs


class FusedLora(lora.Linear):
    """PEFT's LoRA layer with a fused forward pass. It saves, loads and merges like the original."""

    def __init__(
        self,
        base_layer: torch.nn.Module,
        adapter_name: str,
        config: lora.LoraConfig,
        **options: Any,
    ) -> None:
        is_conv = isinstance(base_layer, Conv1D)
        config.fan_in_fan_out = is_conv
        super().__init__(
            base_layer, adapter_name, config, is_target_conv_1d_layer=is_conv, **options
        )

    @property
    def is_fused(self) -> bool:
        # A subclass of Linear may compute something else.
        return not (self.disable_adapters or self.merged) and type(self.base_layer) in _PLAIN_LAYERS

    @property
    def active_dropout(self) -> float:
        return getattr(self.lora_dropout[self.active_adapters[0]], "p", 0) if self.training else 0

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_fused:
            return super().forward(x, *args, **kwargs)
        (output,) = _apply_fused(x.reshape(-1, x.shape[-1]), [self], self.active_dropout)
        return output.view(*x.shape[:-1], -1)


def _apply_fused(x: Tensor, layers: Sequence[FusedLora], dropout: float = 0) -> Sequence[Tensor]:
    frozen, downs, ups = [], [], []
    for layer in layers:
        (name,), base = layer.active_adapters, layer.base_layer
        weight = base.weight if layer.fan_in_fan_out else base.weight.T
        frozen.append(_Frozen(weight, base.bias, layer.scaling[name] / (1 - dropout)))
        downs.append(layer.lora_A[name].weight)
        ups.append(layer.lora_B[name].weight)
    if len(layers) == 1 and not (dropout or torch.is_grad_enabled()):
        # Going through autograd would cost a generated token several percent.
        return [_output(x, downs[0] @ x.T, ups[0], frozen[0])]
    mask = _keep_mask(x, dropout) if dropout else None
    return _LoraProducts.apply(x, mask, frozen, *downs, *ups)


def project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """Applies several linear layers to one input of shape (tokens, features), fused if possible."""
    if all(
        isinstance(layer, FusedLora) and layer.is_fused and not layer.active_dropout
        for layer in layers
    ):
        return _apply_fused(x, layers)
    return [layer(x) for layer in layers]


def use_fused_layers(config: lora.LoraConfig) -> None:
    # PEFT documents this method, underscore and all, as its hook for custom layers.
    config._register_custom_module({torch.nn.Linear: FusedLora, Conv1D: FusedLora})
