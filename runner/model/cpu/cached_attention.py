"""Attention over cached keys on a CPU, for the few queries of one decoding step."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_FEW_QUERIES = 8


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Computes SDPA with plain matrix products, which beat torch's kernel for a few queries."""
    if q.dtype != torch.float32 or q.shape[2] > _FEW_QUERIES:
        return scaled_dot_product_attention(q, k, v, mask, scale=scale)
    scores = (q * (scale or q.shape[-1] ** -0.5)) @ k.mT
    return scores.where(mask, -torch.inf).softmax(-1) @ v
