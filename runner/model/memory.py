"""How much memory and disk a run needs, the pass size that follows, and the keys that save some."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller

import torch
from peft.tuners.lora import ParamWrapper
from transformers.pytorch_utils import Conv1D

from runner.config.groups import Lora
from runner.config.objective_settings import Grpo
from runner.config.schema import Recipe
from runner.data.batches import packed_passes, share_of
from runner.model.plan import RunPlan, build_skeleton, trainable
from runner.model.runtime import device_memory
from runner.model.traits import caps_attention, language_modules, without_adapter_wrapper

# Logits are taken for this many (tokens x vocabulary) at a time.
LOGITS_PER_CHUNK = {"cpu": 1 << 23, "mps": 1 << 25, "cuda": 1 << 27}
# The interpreter with its libraries, or the CUDA context.
_RUNTIME_BYTES = {"cpu": 520 << 20, "mps": 300 << 20, "cuda": 500 << 20}
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "prodigy": 16}
# On a CPU, activations may always take the first amount, and more than the second is no faster.
_CPU_ACTIVATION_BYTES = 1200 << 20, 2400 << 20
_CPU_MAX_TOKENS, _GPU_MAX_TOKENS = 2048, 32768


@dataclass(frozen=True)
class MemoryEstimate:
    plan: RunPlan

    @property
    def _width(self) -> int:
        return 4 if self.plan.recipe.hardware.precision == "fp32" else 2

    @cached_property
    def _trained_sizes(self) -> list[int]:
        return [weight.numel() for weight in trainable(self.plan.skeleton).values()]

    @property
    def _trainable(self) -> int:
        return sum(self._trained_sizes)

    @cached_property
    def _layers(self) -> list[torch.nn.Module]:
        """The base's linear layers, without the head."""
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
        """Weights, gradients, the optimizer's state and one chunk of logits."""
        recipe, trained = self.plan.recipe, self._trainable
        weights = [weight.numel() for weight in self.plan.skeleton.parameters()]
        frozen = (sum(weights) - trained) * self._width
        if recipe.hardware.quantization != "none":
            frozen -= int(
                sum(layer.weight.numel() for layer in self._layers) * (self._width - 0.57)
            )
        state = trained * (8 + _OPTIMIZER_BYTES[recipe.optimizer.kind] + 4 * recipe.train.keep_best)
        largest = max(self._trained_sizes)
        logits = min(
            LOGITS_PER_CHUNK[recipe.hardware.device],
            self.plan.skeleton.config.get_text_config().vocab_size * _CPU_MAX_TOKENS,
        )
        held = _RUNTIME_BYTES[recipe.hardware.device] + frozen + state + 12 * largest + 16 * logits
        return held + self._adapted_expert_bytes()

    def _adapted_expert_bytes(self) -> int:
        """PEFT adds each update to a copy of its experts, which the backward pass needs."""
        wrappers = (each for each in self.plan.skeleton.modules() if isinstance(each, ParamWrapper))
        sizes = [wrapper.get_param().numel() for wrapper in wrappers]
        kept = 0 if self.plan.recipe.hardware.gradient_checkpointing else sum(sizes)
        return (kept + 4 * max(sizes, default=0)) * self._width

    def bytes_per_token(self) -> int:
        """What the forward pass keeps for the backward pass: by measurement, this many times each
        layer's input and output."""
        recipe, config = self.plan.recipe, self.plan.config.get_text_config()
        shapes = [sum(layer.weight.shape) for layer in self._layers]
        values = sum(shapes) * (1.9 if getattr(recipe.adapter, "dropout", 0) else 1.4)
        if getattr(recipe.adapter, "dora", False):
            values *= 2
        if recipe.hardware.gradient_checkpointing:
            layers = config.num_hidden_layers
            values = layers * config.hidden_size + 2 * values / layers
        keeps_logits = self.plan.padded_because and recipe.hardware.backend != "unsloth"
        logits = (
            16 * max(config.vocab_size, len(self.plan.vocabulary.tokenizer)) if keeps_logits else 0
        )
        return int(values * self._width) + logits + self._score_bytes()

    def _score_bytes(self) -> int:
        """Capped attention spells out each token's scores. Padded, every layer keeps them."""
        plan, config = self.plan, self.plan.config.get_text_config()
        if not caps_attention(config):
            return 0
        kept = plan.padded_because and not plan.recipe.hardware.gradient_checkpointing
        longest = min(int(plan.data.train.lengths().max()), plan.recipe.data.max_length or 1 << 30)
        return 16 * config.num_attention_heads * longest * (config.num_hidden_layers if kept else 1)

    def tokens_per_pass(self) -> int:
        """From the device's total memory, not its free memory, so that a resume cuts alike."""
        hardware = self.plan.recipe.hardware
        if hardware.tokens_per_pass:
            return hardware.tokens_per_pass
        budget, most = 0.6 * (device_memory(hardware) - self.fixed_bytes()), _GPU_MAX_TOKENS
        if hardware.device == "cpu":
            # The memory is shared with the other ranks, and with whatever else the machine does.
            least, enough = _CPU_ACTIVATION_BYTES
            budget, most = min(max(budget / hardware.devices / 2, least), enough), _CPU_MAX_TOKENS
        return min(max(int(budget / self.bytes_per_token()) // 64 * 64, 256), most)

    def peak_bytes(self) -> int:
        """The estimated peak on one device. Processes on a CPU share its memory."""
        recipe, batches = self.plan.recipe, self.plan.batches
        # The rows may have been cut longer than this recipe asks, when a saving is being tried.
        lengths = self.plan.data.train.lengths().clip(0, recipe.data.max_length).sum(1)
        samples = 1
        if isinstance(objective := recipe.objective, Grpo):
            lengths, samples = lengths + objective.max_new_tokens, objective.samples
        ranks = recipe.hardware.devices * recipe.hardware.nodes
        limit, largest = self.tokens_per_pass(), int(lengths.max())
        for step in range(min(batches.steps, 50)):
            rows = [range(lengths[index]) for index in batches.rows(step)] * samples
            for part in packed_passes(share_of(rows, 0, ranks), limit):
                largest = max(largest, sum(map(len, part)))
        # On a CPU, attention holds a float32 mask for half of all pairs of a row's tokens.
        masks = 2 * int(lengths.max()) ** 2 if recipe.hardware.device == "cpu" else 0
        sharing = recipe.hardware.devices if recipe.hardware.device == "cpu" else 1
        return sharing * (self.fixed_bytes() + largest * self.bytes_per_token() + masks)

    def disk_bytes(self, existing_checkpoints: int = 0) -> int:
        """Checkpoints, with one more while it is written, and the exports."""
        plan, recipe = self.plan, self.plan.recipe
        each = self._trainable * (
            4 + _OPTIMIZER_BYTES[recipe.optimizer.kind] + 4 * recipe.train.keep_best
        )
        saves = -(-plan.batches.steps // recipe.train.save_every)
        kept = min(recipe.train.keep_checkpoints + 1, saves) - existing_checkpoints
        merged = recipe.merge and recipe.adapter.kind != "none"
        return (
            each * max(kept, 1) + 4 * self._trainable + merged * self._width * plan.base_parameters
        )


Change = Callable[[Recipe], Recipe]
_SHORTEST_ADVISED = 128


def _changes(plan: RunPlan) -> dict[str, Change]:
    """The ways to save memory that apply to the recipe, the mildest first."""
    recipe = plan.recipe
    hardware, pretrained = recipe.hardware, bool(recipe.model.source)
    lora = Lora(kind="lora", targets=["all-linear"])
    whole_embeddings = recipe.vocab.train == "all" and hardware.backend != "unsloth"
    options: dict[str, tuple[object, Change]] = {
        "hardware.tokens_per_pass=auto": (
            hardware.tokens_per_pass,
            lambda each: each.replace("hardware", tokens_per_pass=None),
        ),
        "hardware.gradient_checkpointing=true": (
            not hardware.gradient_checkpointing,
            lambda each: each.replace("hardware", gradient_checkpointing=True),
        ),
        "optimizer=adamw_8bit": (
            recipe.optimizer.kind == "adamw",
            lambda each: each.replace("optimizer", kind="adamw_8bit"),
        ),
        "adapter=all_linear": (
            pretrained and recipe.adapter.kind != "lora",
            lambda each: each.replace(adapter=lora),
        ),
        "hardware.quantization=nf4": (
            pretrained and hardware.quantization == "none",
            lambda each: each.replace("hardware", quantization="nf4"),
        ),
        "adapter.experts=false": (
            any(isinstance(layer, ParamWrapper) for layer in plan.skeleton.modules()),
            lambda each: each.replace("adapter", experts=False),
        ),
        "vocab.train=new": (
            pretrained and whole_embeddings,
            lambda each: each.replace("vocab", train="new"),
        ),
    }
    return {key: change for key, (applies, change) in options.items() if applies}


def keys_to_fit(plan: RunPlan, available: int) -> list[str]:
    """The fewest keys that together make the run fit in `available` bytes; none if it does."""

    def fits_with(changes: dict[str, Change]) -> bool:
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

    if fits_with({}):
        return []
    general = _changes(plan)
    longest = int(plan.data.train.lengths().max())
    lengths = [1 << power for power in reversed(range((longest - 1).bit_length()))]
    cuts: list[dict[str, Change]] = [
        {f"data.max_length={n}": methodcaller("replace", "data", max_length=n)}
        for n in lengths
        if n >= _SHORTEST_ADVISED
    ]
    chosen = next((general | cut for cut in [{}, *cuts] if fits_with(general | cut)), None)
    if chosen is None:
        return [*general, "a smaller model"]
    for key in reversed(general):
        without = {other: change for other, change in chosen.items() if other != key}
        if fits_with(without):
            chosen = without
    return list(chosen)
