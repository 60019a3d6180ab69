"""Estimates a run's memory and disk use, sizes its micro-batches, and suggests savings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from transformers.pytorch_utils import Conv1D

from runner.config.groups import Lora
from runner.config.objective_settings import Grpo
from runner.config.schema import Recipe
from runner.data.batches import packed_micro_batches, share_of
from runner.model.plan import RunPlan, build_skeleton, trainable
from runner.model.runtime import device_memory
from runner.model.traits import caps_attention, language_modules, without_adapter_wrapper

# The most logits (tokens x vocabulary size) that are computed at a time, by device.
LOGITS_PER_CHUNK = {"cpu": 1 << 23, "mps": 1 << 25, "cuda": 1 << 27}
# The memory that the interpreter with its libraries, or the CUDA context, takes before any model.
_RUNTIME_BYTES = {"cpu": 520 << 20, "mps": 300 << 20, "cuda": 500 << 20}
# The size of the optimizer's state for each trained parameter.
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "prodigy": 16}
# The size of one 4-bit weight, with its share of the quantization scales.
_NF4_BYTES = 0.57
# On a CPU, activations may always take the minimum, and more than the maximum is no faster.
_MIN_CPU_ACTIVATION_BYTES = 1200 << 20
_MAX_CPU_ACTIVATION_BYTES = 2400 << 20
# The largest micro-batch, in tokens, that is chosen automatically.
_CPU_MAX_TOKENS = 2048
_GPU_MAX_TOKENS = 32768


@dataclass(frozen=True)
class MemoryEstimate:
    """Rough estimates of a planned run's memory and disk use, made without loading any weights."""

    plan: RunPlan

    @property
    def _bytes_per_value(self) -> int:
        return 4 if self.plan.recipe.hardware.precision == "fp32" else 2

    @cached_property
    def _trained_sizes(self) -> list[int]:
        return [weight.numel() for weight in trainable(self.plan.skeleton).values()]

    @property
    def _trained_parameters(self) -> int:
        return sum(self._trained_sizes)

    @property
    def _checkpoint_bytes(self) -> int:
        """The bytes in a checkpoint: trained weights, optimizer state and any best weights."""
        recipe = self.plan.recipe
        per_parameter = 4 + _OPTIMIZER_BYTES[recipe.optimizer.kind]
        if recipe.train.keep_best:
            per_parameter += 4
        return self._trained_parameters * per_parameter

    @cached_property
    def _linear_layers(self) -> list[torch.nn.Module]:
        """The language model's linear layers, without the output head and LoRA's matrices."""
        skeleton = self.plan.skeleton
        head = set(skeleton.get_output_embeddings().modules())
        return [
            layer
            for name, layer in language_modules(without_adapter_wrapper(skeleton))
            if isinstance(layer, torch.nn.Linear | Conv1D)
            and layer not in head
            and "lora_" not in name
        ]

    def fixed_bytes(self) -> int:
        """Returns the memory that a run needs whatever its micro-batch size.

        That is mainly the weights, the gradients, the optimizer's state and one chunk of logits.
        """
        device = self.plan.recipe.hardware.device
        gradients = 4 * self._trained_parameters
        temporaries = 12 * max(self._trained_sizes)
        vocabulary_size = self.plan.skeleton.config.get_text_config().vocab_size
        logits = 16 * min(LOGITS_PER_CHUNK[device], vocabulary_size * _CPU_MAX_TOKENS)
        return (
            _RUNTIME_BYTES[device]
            + self._frozen_bytes()
            + self._checkpoint_bytes
            + gradients
            + temporaries
            + logits
            + self._adapted_expert_bytes()
        )

    def _frozen_bytes(self) -> int:
        parameters = sum(weight.numel() for weight in self.plan.skeleton.parameters())
        size = (parameters - self._trained_parameters) * self._bytes_per_value
        if self.plan.recipe.hardware.quantization != "none":
            quantized = sum(layer.weight.numel() for layer in self._linear_layers)
            size -= int(quantized * (self._bytes_per_value - _NF4_BYTES))
        return size

    def _adapted_expert_bytes(self) -> int:
        """Returns the extra memory that LoRA takes on the experts of a mixture-of-experts model.

        PEFT adds each update to a copy of the experts' weights, which the backward pass needs.
        """
        sizes = [
            module.get_param().numel()
            for module in self.plan.skeleton.modules()
            if isinstance(module, ParamWrapper)
        ]
        saved_for_backward = 0 if self.plan.recipe.hardware.gradient_checkpointing else sum(sizes)
        return (saved_for_backward + 4 * max(sizes, default=0)) * self._bytes_per_value

    def bytes_per_token(self) -> int:
        """Returns the activation memory that each token of a micro-batch takes.

        The estimate is a measured multiple of the input and output widths of the linear layers.
        """
        recipe = self.plan.recipe
        config = self.plan.config.get_text_config()
        widths = sum(sum(layer.weight.shape) for layer in self._linear_layers)
        values = widths * (1.9 if getattr(recipe.adapter, "dropout", 0) else 1.4)
        if getattr(recipe.adapter, "dora", False):
            values *= 2
        if recipe.hardware.gradient_checkpointing:
            layers = config.num_hidden_layers
            values = layers * config.hidden_size + 2 * values / layers
        size = int(values * self._bytes_per_value) + self._attention_score_bytes()
        keeps_all_logits = self.plan.padded_because and recipe.hardware.backend != "unsloth"
        if keeps_all_logits:
            size += 16 * max(config.vocab_size, len(self.plan.vocabulary.tokenizer))
        return size

    def _attention_score_bytes(self) -> int:
        """Returns the memory per token for attention scores, or 0 unless the model soft-caps them.

        With padded batches and no gradient checkpointing, every layer keeps its scores.
        """
        plan = self.plan
        config = plan.config.get_text_config()
        if not caps_attention(config):
            return 0
        longest = min(int(plan.data.train.lengths().max()), plan.recipe.data.max_length or 1 << 30)
        per_layer = 16 * config.num_attention_heads * longest
        if plan.padded_because and not plan.recipe.hardware.gradient_checkpointing:
            return per_layer * config.num_hidden_layers
        return per_layer

    def tokens_per_pass(self) -> int:
        """Returns the most tokens in one micro-batch: `hardware.tokens_per_pass`, or what fits.

        What fits is computed from the device's total memory and not its free memory, so that a
        resumed run gets the same micro-batches.
        """
        hardware = self.plan.recipe.hardware
        if hardware.tokens_per_pass:
            return hardware.tokens_per_pass
        budget = 0.6 * (device_memory(hardware) - self.fixed_bytes())
        max_tokens = _GPU_MAX_TOKENS
        if hardware.device == "cpu":
            # The memory is shared with the other ranks, and with whatever else the machine does.
            share = budget / hardware.devices / 2
            budget = min(max(share, _MIN_CPU_ACTIVATION_BYTES), _MAX_CPU_ACTIVATION_BYTES)
            max_tokens = _CPU_MAX_TOKENS
        tokens = int(budget / self.bytes_per_token()) // 64 * 64
        return min(max(tokens, 256), max_tokens)

    def peak_bytes(self) -> int:
        """Returns the estimated peak memory of one device. On a CPU, that covers all its ranks."""
        recipe = self.plan.recipe
        batches = self.plan.batches
        # `overrides_to_fit` tries a lower data.max_length without tokenizing, so clip the lengths.
        lengths = self.plan.data.train.lengths().clip(0, recipe.data.max_length).sum(1)
        samples = 1
        if isinstance(recipe.objective, Grpo):
            lengths = lengths + recipe.objective.max_new_tokens
            samples = recipe.objective.samples
        ranks = recipe.hardware.devices * recipe.hardware.nodes
        limit = self.tokens_per_pass()
        longest_row = int(lengths.max())
        most_tokens = longest_row
        for step in range(min(batches.steps, 50)):
            # Packing needs only each row's length, so a range stands in for the row.
            rows = [range(lengths[index]) for index in batches.rows(step)] * samples
            for micro_batch in packed_micro_batches(share_of(rows, 0, ranks), limit):
                most_tokens = max(most_tokens, sum(map(len, micro_batch)))
        per_rank = self.fixed_bytes() + most_tokens * self.bytes_per_token()
        if recipe.hardware.device != "cpu":
            return per_rank
        # On a CPU, attention holds a float32 mask for half of all pairs of a row's tokens.
        masks = 2 * longest_row**2
        return recipe.hardware.devices * (per_rank + masks)

    def disk_bytes(self, existing_checkpoints: int = 0) -> int:
        """Returns the disk space that the run still needs for its checkpoints and exports.

        One more checkpoint is counted than is kept, as a new one is written before an old one goes.
        """
        recipe = self.plan.recipe
        saves = math.ceil(self.plan.batches.steps / recipe.train.save_every)
        new_checkpoints = min(recipe.train.keep_checkpoints + 1, saves) - existing_checkpoints
        size = self._checkpoint_bytes * max(new_checkpoints, 1) + 4 * self._trained_parameters
        if recipe.merge and recipe.adapter.kind != "none":
            size += self._bytes_per_value * self.plan.base_parameters
        return size


Change = Callable[[Recipe], Recipe]
"""A function that returns a recipe with one setting changed."""
_SHORTEST_ADVISED_LENGTH = 128


def _setting(section: str, **values: Any) -> Change:
    return lambda recipe: recipe.replace(section, **values)


def _memory_savers(plan: RunPlan) -> dict[str, Change]:
    """Returns the changes that would save this run memory, mildest first.

    Each change is keyed by the command-line override that makes it.
    """
    recipe = plan.recipe
    hardware = recipe.hardware
    is_pretrained = bool(recipe.model.source)
    savers: dict[str, Change] = {}
    if hardware.tokens_per_pass:
        savers["hardware.tokens_per_pass=auto"] = _setting("hardware", tokens_per_pass=None)
    if not hardware.gradient_checkpointing:
        checkpointing = _setting("hardware", gradient_checkpointing=True)
        savers["hardware.gradient_checkpointing=true"] = checkpointing
    if recipe.optimizer.kind == "adamw":
        savers["optimizer=adamw_8bit"] = _setting("optimizer", kind="adamw_8bit")
    if is_pretrained and recipe.adapter.kind != "lora":
        lora = Lora(kind="lora", targets=["all-linear"])
        savers["adapter=all_linear"] = lambda original: original.replace(adapter=lora)
    if is_pretrained and hardware.quantization == "none":
        savers["hardware.quantization=nf4"] = _setting("hardware", quantization="nf4")
    if any(isinstance(layer, ParamWrapper) for layer in plan.skeleton.modules()):
        savers["adapter.experts=false"] = _setting("adapter", experts=False)
    if is_pretrained and recipe.vocab.train == "all" and hardware.backend != "unsloth":
        savers["vocab.train=new"] = _setting("vocab", train="new")
    return savers


def _shorter_lengths(plan: RunPlan) -> list[dict[str, Change]]:
    """Returns ways to save memory that each lower `data.max_length` to a power of two.

    All are below the longest training row's length, and the largest comes first.
    """
    longest = int(plan.data.train.lengths().max())
    lengths = [1 << power for power in reversed(range((longest - 1).bit_length()))]
    return [
        {f"data.max_length={length}": _setting("data", max_length=length)}
        for length in lengths
        if length >= _SHORTEST_ADVISED_LENGTH
    ]


def _fits_with(plan: RunPlan, changes: dict[str, Change], available: int) -> bool:
    """Returns whether the recipe, with these changes made, is valid and fits `available` bytes."""
    recipe = plan.recipe
    for change in changes.values():
        recipe = change(recipe)
    if recipe.conflicts():
        return False
    skeleton = plan.skeleton
    if (recipe.adapter, recipe.vocab) != (plan.recipe.adapter, plan.recipe.vocab):
        skeleton, _ = build_skeleton(recipe, plan.config, plan.vocabulary)
    changed = replace(plan, resolved=replace(plan.resolved, recipe=recipe), skeleton=skeleton)
    return MemoryEstimate(changed).peak_bytes() <= available


def overrides_to_fit(plan: RunPlan, available: int) -> list[str]:
    """Returns a minimal list of command-line overrides that make the run fit `available` bytes.

    The list is empty if the run already fits, and ends in "a smaller model" if nothing is enough.
    """
    if _fits_with(plan, {}, available):
        return []
    savers = _memory_savers(plan)
    candidates = [savers, *(savers | shorter for shorter in _shorter_lengths(plan))]
    chosen = next((changes for changes in candidates if _fits_with(plan, changes, available)), None)
    if chosen is None:
        return [*savers, "a smaller model"]
    # Drop each change that the run fits without, the most drastic first.
    for override in reversed(savers):
        others = {other: change for other, change in chosen.items() if other != override}
        if _fits_with(plan, others, available):
            chosen = others
    return list(chosen)
