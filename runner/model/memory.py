"""Estimates a run's memory and disk use, and sizes its micro-batches."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from peft.tuners.lora import ParamWrapper
from transformers.pytorch_utils import Conv1D

from runner.config.objective_settings import Grpo
from runner.data.batches import packed_micro_batches, padded_micro_batches, share_of
from runner.data.store import Example, Group
from runner.distributed.ranks import is_sharded, rank_count
from runner.model.activations import SavedActivations, projections_of
from runner.model.base import weights_dtype
from runner.model.plan import RunPlan, trainable
from runner.model.runtime import device_memory
from runner.model.traits import (
    blocks_of,
    caps_attention,
    has_expert_loss,
    language_modules,
    without_adapter_wrapper,
)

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
# CUDA's allocator is assumed to reserve this multiple of the activations, as sizes keep changing.
_FRAGMENTATION = 1.1
_STEPS_EXAMINED = 50


@lru_cache(maxsize=4096)
def _blank_row(length: int) -> Example:
    """Returns a stand-in for a row, which takes no memory. Batching needs only its length."""
    tokens = np.broadcast_to(0, length)
    return Example(tokens, tokens)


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
    def _optimizer_bytes(self) -> int:
        kind = self.plan.recipe.optimizer.kind
        size = self._trained_parameters * _OPTIMIZER_BYTES[kind]
        embedding = self.plan.skeleton.get_input_embeddings().weight
        if kind == "adamw_8bit" and embedding.requires_grad:  # Its state stays in 32 bits.
            size += embedding.numel() * (_OPTIMIZER_BYTES["adamw"] - _OPTIMIZER_BYTES[kind])
        return size

    @property
    def _best_weights_bytes(self) -> int:
        return 4 * self._trained_parameters if self.plan.recipe.train.keep_best else 0

    @property
    def checkpoint_bytes(self) -> int:
        """The bytes in a checkpoint: trained weights, optimizer state and any best weights."""
        return 4 * self._trained_parameters + self._optimizer_bytes + self._best_weights_bytes

    @property
    def merged_bytes(self) -> int:
        """The size of the model that the adapter is merged into, or 0 if there is no merge."""
        recipe = self.plan.recipe
        merges = recipe.merge and recipe.adapter.kind != "none"
        return self._bytes_per_value * self.plan.base_parameters if merges else 0

    @property
    def is_in_4_bits(self) -> bool:
        """Whether the base is quantized as it is loaded, or is stored in 4 bits."""
        stored = getattr(self.plan.config, "quantization_config", None) or {}
        return self.plan.recipe.hardware.quantization != "none" or bool(stored.get("load_in_4bit"))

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

    @cached_property
    def _fixed_parts(self) -> dict[str, int]:
        """The memory that a run needs whatever its micro-batch size, by its use."""
        device = self.plan.recipe.hardware.device
        vocabulary_size = self.plan.skeleton.config.get_text_config().vocab_size
        trained_shards = self.shards if self.plan.recipe.adapter.kind == "none" else 1
        return {
            "frozen_weights": self.frozen_bytes() // self.shards,
            "trained_weights": 4 * self._trained_parameters // trained_shards,
            "gradients": 4 * self._trained_parameters // trained_shards,
            "optimizer": self._optimizer_bytes // trained_shards,
            # The best weights are kept in the host's memory.
            "best_weights": 0 if device == "cuda" else self._best_weights_bytes // trained_shards,
            "gathered_weights": self._gathered_bytes(),
            "weight_copies": self._weight_copy_bytes(),
            "logits": 16 * min(LOGITS_PER_CHUNK[device], vocabulary_size * _CPU_MAX_TOKENS),
            "overhead": _RUNTIME_BYTES[device] + 12 * max(self._trained_sizes),
        }

    @property
    def shards(self) -> int:
        """The number of ranks that each hold a part of the model, which is 1 without sharding."""
        hardware = self.plan.recipe.hardware
        return rank_count(hardware) if is_sharded(hardware) else 1

    def _gathered_bytes(self) -> int:
        """Returns the memory of the whole weights that a rank of a sharded model holds at a time.

        Those are the weights outside the blocks, and three blocks: one that runs, one that is
        prefetched, and the buffer that it arrives in. In full tuning, the former and one block also
        have whole gradients, and a float32 buffer to reduce those in.
        """
        if self.shards == 1:
            return 0
        skeleton = self.plan.skeleton
        blocks = [sum(map(torch.numel, block.parameters())) for block in blocks_of(skeleton)]
        root = sum(map(torch.numel, skeleton.parameters())) - sum(blocks)
        block = max(blocks, default=0)
        if self.plan.recipe.adapter.kind != "none":
            return self._bytes_per_value * (2 * root + 3 * block)
        return 12 * root + (4 * self._bytes_per_value + 4) * block

    def fixed_bytes(self) -> int:
        """Returns the memory that a run needs whatever its micro-batch size."""
        return sum(self._fixed_parts.values())

    def frozen_bytes(self) -> int:
        """Returns the memory of the weights that are not trained."""
        parameters = sum(weight.numel() for weight in self.plan.skeleton.parameters())
        frozen = parameters - self._trained_parameters
        size = frozen * weights_dtype(self.plan.recipe).itemsize
        if self.is_in_4_bits:
            quantized = sum(layer.weight.numel() for layer in self._linear_layers)
            size -= int(quantized * (self._bytes_per_value - _NF4_BYTES))
        return size

    def _weight_copy_bytes(self) -> int:
        size = self._autocast_bytes() + self._adapted_expert_bytes()
        if self.plan.recipe.hardware.device == "cuda":
            size += self._whole_update_bytes()
        return size

    def _whole_update_bytes(self) -> int:
        """Returns the memory of the updates that LoKr and DoRA build in their layers' full sizes.

        Each is built in float32 with a few temporaries, and LoKr's is saved for the backward pass.
        """
        recipe = self.plan.recipe
        is_lokr = recipe.adapter.kind == "lokr"
        if not (is_lokr or getattr(recipe.adapter, "dora", False)):
            return 0
        sizes = [
            each.inputs * each.outputs for each in projections_of(self.plan) if each.is_adapted
        ]
        saved = sum(sizes) * self._bytes_per_value if is_lokr else 0
        if recipe.hardware.gradient_checkpointing:
            saved //= self.plan.config.get_text_config().num_hidden_layers
        return saved + 16 * max(sizes, default=0)

    def _autocast_bytes(self) -> int:
        """Returns the memory of the 16-bit copies that autocast makes of the trained matrices.

        It keeps them for a whole forward pass, also with gradient checkpointing.
        """
        if self.plan.recipe.hardware.precision == "fp32":
            return 0
        if self.shards > 1 and self.plan.recipe.adapter.kind == "none":
            # FSDP gathers the blocks in 16 bits, which leaves only the head to copy.
            return 2 * self.plan.skeleton.get_output_embeddings().weight.numel()
        matrices = {
            weight
            for module in self.plan.skeleton.modules()
            if not isinstance(module, torch.nn.Embedding)
            for weight in module.parameters(recurse=False)
            if weight.requires_grad and weight.ndim > 1
        }
        return 2 * sum(weight.numel() for weight in matrices)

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

    @cached_property
    def _bytes_per_token(self) -> int:
        """The activation memory that each token of a micro-batch takes at the peak."""
        hardware = self.plan.recipe.hardware
        size = self._counted_bytes() if hardware.device == "cuda" else self._calibrated_bytes()
        size += self._attention_score_bytes()
        keeps_all_logits = self.plan.padded_because and hardware.backend != "unsloth"
        if keeps_all_logits:
            config = self.plan.config.get_text_config()
            size += 16 * max(config.vocab_size, len(self.plan.vocabulary.tokenizer))
        return size

    def _counted_bytes(self) -> int:
        """Returns what autograd saves for a token, and what the backward pass adds for one layer.

        That is the layer's gradients, and with gradient checkpointing its activations too.
        """
        saved = SavedActivations(self.plan)
        layers = 2 if self.plan.recipe.hardware.gradient_checkpointing else 1
        return int(_FRAGMENTATION * (saved.total + layers * saved.per_layer))

    def _calibrated_bytes(self) -> int:
        """Returns a multiple of the linear layers' widths that was measured on a CPU.

        A CPU has its own fused layers, and its allocator holds on to more than autograd saves.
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
        return int(values * self._bytes_per_value)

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
        tokens = int(budget / self._bytes_per_token) // 64 * 64
        return min(max(tokens, 256), max_tokens)

    @cached_property
    def _lengths(self) -> np.ndarray:
        """The training rows' lengths. A lower `data.max_length` can be tried without tokenizing."""
        return self.plan.data.train.lengths().clip(0, self.plan.recipe.data.max_length)

    def micro_batches(self, step: int, new_tokens: int | None = None) -> list[list[int]]:
        """Returns the lengths of the rows in each of the first rank's micro-batches in a step.

        Padding counts as part of a row. GRPO's answers have `new_tokens` tokens, or else the most.
        """
        recipe = self.plan.recipe
        groups = []
        for lengths in self._lengths[self.plan.batches.rows(step)].tolist():
            if isinstance(recipe.objective, Grpo):
                row = _blank_row(lengths[0] + (new_tokens or recipe.objective.max_new_tokens))
                groups.append(Group((row,) * recipe.objective.samples, divisible=True))
            else:
                groups.append(Group(tuple(map(_blank_row, lengths))))
        limit = self.tokens_per_pass()
        share = share_of(groups, 0, rank_count(recipe.hardware))
        parts = [part for group in share for part in group.parts(limit)]
        if not self.plan.padded_because:
            divided = packed_micro_batches(parts, limit)
        elif has_expert_loss(self.plan.skeleton) and recipe.objective.kind == "sft":
            divided = [parts]  # The loss that balances the experts needs all rows at once.
        else:
            divided = padded_micro_batches(parts, limit)
        batches = [[len(row) for group in batch for row in group.rows] for batch in divided]
        return (
            [[max(rows)] * len(rows) for rows in batches] if self.plan.padded_because else batches
        )

    @property
    def _longest_row(self) -> int:
        """The most tokens that must be in one micro-batch, such as both sides of a pair."""
        new_tokens = getattr(self.plan.recipe.objective, "max_new_tokens", 0)
        return int(self._lengths.sum(1).max()) + new_tokens

    def _parts_with(self, tokens: int) -> dict[str, int]:
        hardware = self.plan.recipe.hardware
        activations = tokens * self._bytes_per_token
        ranks = 1
        if hardware.device == "cpu":
            # On a CPU, attention holds a float32 mask for half of all pairs of a row's tokens.
            activations += 2 * self._longest_row**2
            ranks = hardware.devices
        parts = self._fixed_parts | {"activations": activations}
        return {name: ranks * size for name, size in parts.items() if size}

    def parts(self) -> dict[str, int]:
        """Returns one device's peak memory by its use. On a CPU, that covers all its ranks."""
        steps = range(min(self.plan.batches.steps, _STEPS_EXAMINED))
        sizes = [sum(rows) for step in steps for rows in self.micro_batches(step)]
        return self._parts_with(max(self._longest_row, *sizes))

    def peak_bytes(self) -> int:
        """Returns the estimated peak memory of one device. On a CPU, that covers all its ranks."""
        return sum(self.parts().values())

    def least_bytes(self) -> int:
        """Returns the peak memory with micro-batches that are as small as they can be."""
        return sum(self._parts_with(self._longest_row).values())

    def disk_bytes(self, existing_checkpoints: int = 0) -> int:
        """Returns the disk space that the run still needs for its checkpoints and exports.

        One more checkpoint is counted than is kept, as a new one is written before an old one goes.
        """
        recipe = self.plan.recipe
        saves = math.ceil(self.plan.batches.steps / recipe.train.save_every)
        new_checkpoints = min(recipe.train.keep_checkpoints + 1, saves) - existing_checkpoints
        checkpoints = self.checkpoint_bytes * max(new_checkpoints, 1)
        return checkpoints + 4 * self._trained_parameters + self.merged_bytes
