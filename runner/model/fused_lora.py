"""LoRA for float32 on a CPU: PEFT's weights and results, with fewer passes over memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from runner.model import onednn

_LEVELS = 1 << 16
_PLAIN_LAYERS = {*onednn.REPLACEMENTS, *onednn.REPLACEMENTS.values()}


def _keep_mask(like: Tensor, dropout: float) -> Tensor:
    """Torch draws masks one number at a time on a CPU; NumPy fills them in bulk.

    Its seed comes from torch's generator, so seeding and gradient checkpointing work as usual.
    """
    size, seed = like.numel(), int(torch.randint(1 << 62, ()))
    draws = np.random.SFC64(seed).random_raw(-(-size // 4)).view(np.uint16)[:size]
    return torch.from_numpy((draws >= round(dropout * _LEVELS)).view(np.uint8)).view_as(like)


def _add_product(total: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if onednn.is_faster(x, weight):
        return total.add_(onednn.product(x, weight))
    return total.addmm_(x, weight)


class _LoraProducts(torch.autograd.Function):
    """x W + bias + (mask * x) A' B' for each layer, with both terms summed inside the products.

    `a` stacks the layers' scaled A, so that `x` is read once for all of them. Every thin matrix has
    the rank as its rows: in its strict mode, MKL takes up to twice as long the other way round.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mask: Any, frozen: list[tuple[Tensor, Any]], a: Tensor, *bs: Tensor
    ) -> tuple[Tensor, ...]:
        kept, bs = x if mask is None else x * mask, tuple(b.T.contiguous() for b in bs)
        lows, outputs = (a @ kept.T).split([len(b) for b in bs]), []
        ctx.save_for_backward(kept, mask, a, *lows, *bs)
        ctx.weights = [weight for weight, _ in frozen]
        for low, b, (weight, bias) in zip(lows, bs, frozen, strict=True):
            update = low.T @ b if bias is None else torch.addmm(bias, low.T, b)
            outputs.append(_add_product(update, x, weight))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept, mask, a, *thin = ctx.saved_tensors
        lows, bs = thin[: len(grads)], thin[len(grads) :]
        grad_lows, grad_bs, grad_x = [], [], None
        for grad, low, b in zip(grads, lows, bs, strict=True):
            grad_lows.append(b @ grad.T)
            grad_bs.append((low @ grad).T)
        grad_low = torch.cat(grad_lows)
        if ctx.needs_input_grad[0]:
            grad_x = grad_low.T @ a
            if mask is not None:
                grad_x.mul_(mask)
            for grad, weight in zip(grads, ctx.weights, strict=True):
                _add_product(grad_x, grad, weight.T)
        return grad_x, None, None, grad_low @ kept, *grad_bs


class FusedLora(lora.Linear):
    def __init__(
        self,
        base_layer: torch.nn.Module,
        adapter_name: str,
        config: lora.LoraConfig,
        **options: Any,
    ) -> None:
        is_conv = config.fan_in_fan_out = isinstance(base_layer, Conv1D)
        super().__init__(
            base_layer, adapter_name, config, is_target_conv_1d_layer=is_conv, **options
        )

    @property
    def is_fused(self) -> bool:
        # A subclass of Linear may compute something else.
        return not (self.disable_adapters or self.merged) and type(self.base_layer) in _PLAIN_LAYERS

    @property
    def active_dropout(self) -> float:
        (name,) = self.active_adapters
        return getattr(self.lora_dropout[name], "p", 0) if self.training else 0

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_fused:
            return super().forward(x, *args, **kwargs)
        (output,) = _together(x.reshape(-1, x.shape[-1]), [self], self.active_dropout)
        return output.view(*x.shape[:-1], -1)


def _together(x: Tensor, layers: Sequence[FusedLora], dropout: float = 0) -> Sequence[Tensor]:
    frozen, scaled, bs = [], [], []
    for layer in layers:
        (name,), base = layer.active_adapters, layer.base_layer
        frozen.append((base.weight if layer.fan_in_fan_out else base.weight.T, base.bias))
        scaled.append(layer.lora_A[name].weight * (layer.scaling[name] / (1 - dropout)))
        bs.append(layer.lora_B[name].weight)
    mask = _keep_mask(x, dropout) if dropout else None
    return _LoraProducts.apply(x, mask, frozen, torch.cat(scaled), *bs)


def project(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """What each of the linear layers makes of `x`, which is tokens by values."""
    if all(isinstance(e, FusedLora) and e.is_fused and not e.active_dropout for e in layers):
        return _together(x, layers)
    return [layer(x) for layer in layers]


def use_fused_layers(config: lora.LoraConfig) -> None:
    # PEFT documents this method, underscore and all, as its hook for custom layers.
    config._register_custom_module({torch.nn.Linear: FusedLora, Conv1D: FusedLora})
