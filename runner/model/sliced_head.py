"""Log-probabilities through the head on a CPU, a slice of the vocabulary at a time.

A slice's logits stay in the processor's cache, and the head is read once for all tokens and for
both directions. The softmax is kept as a running maximum and sum, as in flash attention.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from runner.config.schema import Hardware
from runner.model import onednn, traits

SLICE = 2048


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return onednn.product(x, weight) if onednn.is_faster(x, weight) else x @ weight


@dataclass(frozen=True)
class SlicedHead:
    layer: torch.nn.Linear
    scale: float

    @classmethod
    def of(cls, model: traits.CausalLM, hardware: Hardware) -> Self | None:
        """None unless the logits are a plain product, in float32 on a CPU, and worth slicing."""
        layer = model.get_output_embeddings()
        is_plain = type(layer) in onednn.PLAIN_LAYERS and not traits.logit_cap(model.config)
        if not is_plain or (hardware.device, hardware.precision) != ("cpu", "fp32"):
            return None
        return cls(layer, traits.logit_scale(model.config)) if len(layer.weight) > SLICE else None

    @property
    def is_frozen(self) -> bool:
        return not any(each.requires_grad for each in self.layer.parameters())

    @torch.no_grad()
    def log_probs(
        self, states: Tensor, targets: Tensor, temperature: float, with_gradients: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and its gradient by its own state if that is wanted."""
        weight, bias, scale = self.layer.weight, self.layer.bias, self.scale / temperature
        states, own = states * scale, states.new_empty(len(states))
        # The target is left out of both sums, where it would drown the rest once it is learnt.
        others, mixed = torch.zeros_like(own), torch.zeros_like(states)
        top = torch.full_like(own, torch.finfo().min)
        for start in range(0, len(weight), SLICE):
            part = weight[start : start + SLICE]
            logits = _product(states, part.T)
            if bias is not None:
                logits.add_(bias[start : start + SLICE], alpha=scale)
            before, top = top, torch.maximum(top, logits.amax(1))
            rows = (targets // SLICE == start // SLICE).nonzero()[:, 0]
            places = rows, targets[rows] - start
            own[rows], logits[places] = logits[places], -torch.inf
            weights, fading = logits.sub_(top[:, None]).exp_(), (before - top).exp_()
            others.mul_(fading).add_(weights.sum(1))
            if with_gradients:
                mixed.mul_(fading[:, None]).add_(_product(weights, part))
        total = others + (own - top).exp_()
        if with_gradients:
            mixed = (others[:, None] * weight[targets] - mixed) * (scale / total[:, None])
        return own - top - total.log(), mixed
