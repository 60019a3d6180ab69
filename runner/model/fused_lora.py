"""LoRA for float32 on a CPU: PEFT's weights and results, with fewer passes over memory."""

from typing import Any

import numpy as np
import torch
from peft.tuners import lora
from transformers.pytorch_utils import Conv1D

from runner.model import onednn

_LEVELS = 1 << 16
_PLAIN_LAYERS = {*onednn.REPLACEMENTS, *onednn.REPLACEMENTS.values()}


def _keep_mask(like: torch.Tensor, dropout: float) -> torch.Tensor:
    """Torch draws masks one number at a time on a CPU; NumPy fills them in bulk.

    Its seed comes from torch's generator, so seeding and gradient checkpointing work as usual.
    """
    size, seed = like.numel(), int(torch.randint(1 << 62, ()))
    draws = np.random.SFC64(seed).random_raw(-(-size // 4)).view(np.uint16)[:size]
    return torch.from_numpy((draws >= round(dropout * _LEVELS)).view(np.uint8)).view_as(like)


class _LoraProduct(torch.autograd.Function):
    """x W + bias + scale * (mask * x) A' B', with both terms summed inside the products."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        a: torch.Tensor,
        b: torch.Tensor,
        scale: float,
        mask: Any,
    ) -> Any:
        kept = x if mask is None else x * mask
        low = (kept @ a.T).mul_(scale)
        ctx.save_for_backward(kept, low, weight, a, b, mask)
        ctx.scale = scale
        if onednn.is_faster(x, weight):
            out = onednn.product(x, weight).addmm_(low, b.T)
            return out if bias is None else out.add_(bias)
        out = low @ b.T if bias is None else torch.addmm(bias, low, b.T)
        return out.addmm_(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        kept, low, weight, a, b, mask = ctx.saved_tensors
        grad_low, grad_x = (grad @ b).mul_(ctx.scale), None
        if ctx.needs_input_grad[0] and onednn.is_faster(grad, weight):
            grad_x = onednn.product(grad, weight.T)
            grad_x.addmm_(grad_low, a) if mask is None else grad_x.addcmul_(grad_low @ a, mask)
        elif ctx.needs_input_grad[0]:
            grad_x = grad_low @ a
            if mask is not None:
                grad_x.mul_(mask)
            grad_x.addmm_(grad, weight.T)
        return grad_x, None, None, grad_low.T @ kept, (low.T @ grad).T, None, None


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

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        base = self.base_layer
        # A subclass of Linear may compute something else.
        if self.disable_adapters or self.merged or type(base) not in _PLAIN_LAYERS:
            return super().forward(x, *args, **kwargs)
        (name,) = self.active_adapters
        flat, scale, mask = x.reshape(-1, x.shape[-1]), self.scaling[name], None
        if self.training and (dropout := getattr(self.lora_dropout[name], "p", 0)):
            mask, scale = _keep_mask(flat, dropout), scale / (1 - dropout)
        weight = base.weight if self.fan_in_fan_out else base.weight.T
        a, b = self.lora_A[name].weight, self.lora_B[name].weight
        return _LoraProduct.apply(flat, weight, base.bias, a, b, scale, mask).view(
            *x.shape[:-1], -1
        )


def use_fused_layers(config: lora.LoraConfig) -> None:
    # PEFT documents this method, underscore and all, as its hook for custom layers.
    config._register_custom_module({torch.nn.Linear: FusedLora, Conv1D: FusedLora})
