"""Runs float32 matrix products through oneDNN on AMD's CPUs with AVX-512.

Torch's own products go through MKL, which does not use AVX-512 on them and takes twice as long.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

# The CPU's model decides, not a timing, so that a resumed run rounds as an unbroken one does.
ENABLED = (
    "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
)
# oneDNN compiles a kernel for each new shape, which is not worth it for smaller products.
LEAST_ROWS, LEAST_WEIGHTS = 8, 100_000

if ENABLED:  # Most micro-batches have a new shape, and the default 1,024 kernels hold 600 MB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def is_faster(x: Tensor, weight: Tensor, repeats_shape: bool = False) -> bool:
    has_rows = x.shape[:-1].numel() >= (1 if repeats_shape else LEAST_ROWS)
    is_large = weight.numel() >= LEAST_WEIGHTS and has_rows
    return ENABLED and is_large and x.dtype == weight.dtype == torch.float32


def product(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight`, computed by oneDNN. Autograd does not record it."""
    # The operator that torch.compile emits. `to_mkldnn` would copy, and cost a quarter more.
    return torch.ops.mkldnn._linear_pointwise(x, weight.T, None, "none", [], "")


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        out = product(x, weight)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            product(grad, weight.T) if wanted[0] else None,
            product(grad.T, x).T if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        )


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Affine.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])


class _Linear(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        # Decoding has the same few shapes at every token, so there even one row repays its kernel.
        if is_faster(x, self.weight, repeats_shape=not torch.is_grad_enabled()):
            return _affine(x, self.weight.T, self.bias)
        return super().forward(x)


class _Conv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        if is_faster(x, self.weight):
            return _affine(x, self.weight, self.bias)
        return super().forward(x)


# Layers are matched by their exact type, because a subclass may compute something else.
REPLACEMENTS: dict[type, type] = {torch.nn.Linear: _Linear, Conv1D: _Conv1D}


@contextmanager
def in_linear_layers(model: torch.nn.Module) -> Iterator[None]:
    """Makes the model's linear layers use oneDNN inside the block, on AMD CPUs with AVX-512."""
    originals = {}
    if ENABLED:
        originals = {layer: type(layer) for layer in model.modules() if type(layer) in REPLACEMENTS}
    for layer, original in originals.items():
        layer.__class__ = REPLACEMENTS[original]
    try:
        yield
    finally:
        for layer, original in originals.items():
            layer.__class__ = original
