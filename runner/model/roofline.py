"""Estimates the time of one pass through a model on a GPU, from the card's published rates.

Nothing here has been measured on a card. Each assumption has a fast and a slow value, and
docs/planning.md explains them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from runner.config.cards import Card
from runner.model.activations import (
    Projection,
    attention_kernel,
    experts_per_token,
    head_size,
    projections_of,
)
from runner.model.key_value_cache import cached_values_per_token
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan
from runner.model.runtime import DTYPES
from runner.model.traits import expert_weights, without_adapter_wrapper

# In training, each input and output value of a linear layer passes through the card's memory about
# this many times for norms, activation functions and sums, and that many more for an adapter.
_TRAFFIC_OF_LAYER = 10
_TRAFFIC_OF_ADAPTER = 9
_BYTES_PER_LOGIT = 36
# The forward pass's part in the traffic and the launches of a training pass.
_FORWARD_SHARE = 0.36
_LAUNCHES_PER_LAYER = 47
_LAUNCHES_PER_ADAPTER = 4.3
_LAUNCHES_PER_EXPERT = 8


@dataclass(frozen=True)
class Pace:
    """The assumptions behind one end of a range of times."""

    is_fast: bool

    def pick(self, fast: float, slow: float) -> float:
        return fast if self.is_fast else slow


FAST, SLOW = Pace(is_fast=True), Pace(is_fast=False)


@dataclass(frozen=True)
class Roofline:
    """The seconds that a planned run's model takes for a micro-batch or a generated token."""

    plan: RunPlan
    card: Card
    pace: Pace
    is_compiled: bool

    @property
    def bandwidth(self) -> float:
        """The bytes that the card reads or writes in a second."""
        return 1e9 * self.card.gigabytes_per_second * self.pace.pick(0.9, 0.65)

    def training(self, lengths: Sequence[int], trained_share: float, computed: float = 1) -> float:
        """Returns the time of the forward and the backward pass over rows of these lengths.

        `trained_share` of the tokens count in the loss. Only the share `computed` of them goes
        through the layers, as shared prefixes are computed once.
        """
        hardware = self.plan.recipe.hardware
        repeats = 1 if hardware.gradient_checkpointing else 0
        tokens = sum(lengths)
        products = (2 + repeats) * self._active_weights + self._trained_weights
        head_products = 3 if self.plan.skeleton.get_output_embeddings().weight.requires_grad else 2
        logits = self._logits(tokens, trained_share)
        flops = 2 * (computed * tokens * products + logits * self._hidden * head_products)
        passes = 1 + repeats * _FORWARD_SHARE
        is_fused = self.is_compiled or hardware.backend == "unsloth"
        fusion = self.pace.pick(0.4 if is_fused else 0.8, 1)
        traffic = fusion * (computed * tokens * passes * self._traffic + logits * _BYTES_PER_LOGIT)
        # Each micro-batch adds its gradients to the earlier ones in float32.
        traffic += (2 + repeats) * self._weight_traffic + 16 * self._trained_parameters
        attention = (3.5 + repeats) * self._attention(lengths)
        launches = self._launches(len(lengths)) * passes / _FORWARD_SHARE
        return self._seconds(flops, traffic, launches, attention)

    def forward(self, lengths: Sequence[int], trained_share: float) -> float:
        """Returns the time of a pass without gradients, as for scoring or reading prompts."""
        tokens = sum(lengths)
        logits = self._logits(tokens, trained_share)
        flops = 2 * (tokens * self._active_weights + logits * self._hidden)
        traffic = _FORWARD_SHARE * (tokens * self._traffic + logits * _BYTES_PER_LOGIT)
        traffic += self._weight_traffic
        return self._seconds(flops, traffic, self._launches(len(lengths)), self._attention(lengths))

    def next_tokens(self, rows: int, context: float) -> float:
        """Returns the time to generate one token for each row, after `context` earlier tokens."""
        logits = rows * self._config.vocab_size
        flops = 2 * (rows * self._active_weights + logits * self._hidden)
        traffic = self._weight_traffic + logits * _BYTES_PER_LOGIT
        traffic += rows * (context * self.cache_bytes_per_token + _FORWARD_SHARE * self._traffic)
        sampling = rows * self.pace.pick(10e-6, 100e-6)
        return self._seconds(flops, traffic, self._launches(1)) + sampling

    @cached_property
    def cache_bytes_per_token(self) -> int:
        """The size of one token's keys and values in all layers."""
        return cached_values_per_token(self.plan.config) * self._value_bytes

    def _seconds(
        self, flops: float, traffic: float, launches: float, attention: float = 0
    ) -> float:
        """The card works while Python launches the next kernels, so the slower of them decides."""
        on_card = flops / self._flops_per_second + traffic / self.bandwidth + attention
        return max(on_card, launches * self.pace.pick(7e-6, 20e-6))

    @cached_property
    def _flops_per_second(self) -> float:
        hardware = self.plan.recipe.hardware
        teraflops = self.card.teraflops
        if hardware.precision == "fp32":
            is_exact = hardware.matmul_precision == "highest"
            teraflops = self.card.float32_teraflops if is_exact else self.card.tf32_teraflops
        return 1e12 * teraflops * self.pace.pick(*self.card.sustained)

    def _logits(self, tokens: int, trained_share: float) -> float:
        """A padded batch computes every token's logits, and a packed one only those of the loss."""
        return tokens * (1 if self.plan.padded_because else trained_share) * self._config.vocab_size

    def _attention(self, lengths: Sequence[int]) -> float:
        """Returns the seconds of attention in a forward pass."""
        window = getattr(self._config, "sliding_window", None)
        kinds = getattr(self._config, "layer_types", None) or ["sliding_attention"]
        sliding = kinds.count("sliding_attention") / len(kinds) if window else 0
        pairs = 0.0
        for length in lengths:
            beyond_window = max(length - (window or length), 0)
            pairs += (length**2 - sliding * beyond_window**2) / 2
        flops = 4 * pairs * self._layers * self._heads * head_size(self._config)
        efficiency = self.pace.pick(0.65, 0.4 if self._kernel == "flash" else 0.2)
        return flops / (efficiency * self._flops_per_second)

    def _launches(self, rows: int) -> float:
        """Returns the number of kernels in a forward pass."""
        per_row = rows * self._layers if self._kernel == "row by row" else 0
        return self._launches_of_layers + per_row

    @cached_property
    def _launches_of_layers(self) -> float:
        adapters = sum(layer.is_adapted for layer in self._projections)
        # The experts of a layer may share one kernel, or each have their own.
        experts = self.pace.pick(0, self._experts * _LAUNCHES_PER_EXPERT)
        return self._layers * (_LAUNCHES_PER_LAYER + experts) + adapters * _LAUNCHES_PER_ADAPTER

    @cached_property
    def _traffic(self) -> float:
        """The bytes that training moves for each token, outside the large matrix products."""
        adapter = self.plan.recipe.adapter
        is_heavy = getattr(adapter, "dora", False) or getattr(adapter, "dropout", 0)
        of_adapter = _TRAFFIC_OF_ADAPTER * (2 if is_heavy else 1)
        if adapter.kind == "none" and self._value_bytes == 2:
            of_layer = 1.5 * _TRAFFIC_OF_LAYER  # The hidden states are in float32.
        else:
            of_layer = _TRAFFIC_OF_LAYER
        values = sum(
            (layer.inputs + layer.outputs) * (of_layer + (of_adapter if layer.is_adapted else 0))
            for layer in self._projections
        )
        of_experts = sum(sum(weight.shape[1:]) for weight in self._expert_weights)
        values += of_layer * of_experts * experts_per_token(self.plan)
        return values * self._value_bytes

    @cached_property
    def _weight_traffic(self) -> float:
        """The bytes of weights that one pass reads and writes, however few its tokens are."""
        memory = MemoryEstimate(self.plan)
        size = memory.frozen_bytes() + 4 * self._trained_parameters
        if memory.is_in_4_bits:  # Each matrix is written out in 16 bits, and read again.
            size += 2 * self._value_bytes * self._dense_weights
        return size

    @cached_property
    def _trained_parameters(self) -> int:
        return self.plan.trainable_parameters

    @cached_property
    def _projections(self) -> list[Projection]:
        return projections_of(self.plan)

    @cached_property
    def _expert_weights(self) -> list[Any]:
        return list(expert_weights(without_adapter_wrapper(self.plan.skeleton)).values())

    @property
    def _experts(self) -> int:
        return max(map(len, self._expert_weights), default=0)

    @cached_property
    def _dense_weights(self) -> int:
        return sum(layer.inputs * layer.outputs for layer in self._projections)

    @cached_property
    def _active_weights(self) -> int:
        """The weights that each token is multiplied with, without those of the head."""
        one_expert = sum(weight[0].numel() for weight in self._expert_weights)
        return self._dense_weights + one_expert * experts_per_token(self.plan)

    @cached_property
    def _trained_weights(self) -> int:
        """The products that each token takes beyond those of a frozen model, counted in weights."""
        adapter = self.plan.recipe.adapter
        if adapter.kind == "none":
            return self._active_weights
        adapted = [layer for layer in self._projections if layer.is_adapted]
        if adapter.kind == "lokr":  # PEFT builds the whole update, and multiplies with it too.
            return 3 * sum(layer.inputs * layer.outputs for layer in adapted)
        return 3 * adapter.rank * sum(layer.inputs + layer.outputs for layer in adapted)

    @cached_property
    def _kernel(self) -> str:
        return attention_kernel(self.plan)

    @cached_property
    def _config(self) -> Any:
        return self.plan.skeleton.config.get_text_config()

    @property
    def _value_bytes(self) -> int:
        return DTYPES[self.plan.recipe.hardware.precision].itemsize

    @property
    def _hidden(self) -> int:
        return self._config.hidden_size

    @property
    def _layers(self) -> int:
        return self._config.num_hidden_layers

    @property
    def _heads(self) -> int:
        return getattr(self._config, "num_attention_heads", None) or 0
