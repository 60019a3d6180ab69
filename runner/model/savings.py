"""Finds the command-line overrides that make a run fit in memory or on disk.

Each set of overrides is tried on the run's plan before it is suggested.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from operator import attrgetter
from typing import Any

from peft.tuners.lora import ParamWrapper

from runner.config.groups import Lora
from runner.config.machine import planned_rental, resolve_hardware, target_gpus
from runner.config.schema import Hardware, Recipe
from runner.distributed.ranks import rank_count
from runner.errors import UserError
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan, build_skeleton, plan_run
from runner.model.traits import CausalLM, known_padding_reason
from runner.runs.pinning import settle_precision

Change = Callable[[Recipe], Recipe]
"""A function that returns a recipe with one setting changed."""
Changes = dict[str, Change]
"""Changes to a recipe, each keyed by the command-line override that makes it."""
_SHORTEST_ADVISED_LENGTH = 128
_MOST_CARDS_TO_RENT = 8


@dataclass(frozen=True)
class MemoryAdvice:
    """The overrides that save a run memory, with the least costly first."""

    overrides: list[str]
    is_enough: bool
    """Whether the run fits with the overrides. If it does not, they save all that can be saved."""

    def __str__(self) -> str:
        overrides = " ".join(self.overrides)
        if self.is_enough:
            return f"To make it fit, use {overrides}"
        tried = f", not even {overrides}" if overrides else ""
        return f"No overrides make it fit{tried}. It needs a smaller model or more memory"


def _setting(section: str | None, **values: Any) -> Change:
    return lambda recipe: recipe.replace(section, **values)


def _automatic_precision(recipe: Recipe) -> Recipe:
    return settle_precision(resolve_hardware(recipe.replace("hardware", precision="auto")))


def _sharding(plans: Sequence[RunPlan], devices: int | None = None) -> Changes:
    """Returns the changes that shard the model, over the run's own devices or over `devices`."""
    changes: Changes = {}
    if any(getattr(plan.config, "quantization_config", None) for plan in plans):
        return changes
    if any(plan.recipe.hardware.quantization != "none" for plan in plans):
        changes["hardware.quantization=none"] = _setting("hardware", quantization="none")
    changes["hardware.sharding=fsdp"] = _setting("hardware", sharding="fsdp")
    if devices:
        changes[f"hardware.devices={devices}"] = _setting("hardware", devices=devices)
    return changes


def _more_devices(hardware: Hardware) -> list[int]:
    """Returns the larger numbers of GPUs that this machine has, or that one could rent."""
    if hardware.device != "cuda":
        return []
    rental = planned_rental()
    most = _MOST_CARDS_TO_RENT if rental and not rental.count else len(target_gpus())
    return [number for number in sorted({2, 4, 8, most}) if hardware.devices < number <= most]


def _memory_savers(plans: Sequence[RunPlan], sharding: Changes | None = None) -> Changes:
    """Returns the changes that may save one of these runs memory, with the least costly first.

    The first ones cost only time, the next ones change the rounding, and the last what is trained.
    """
    savers: Changes = {}
    recipes = [plan.recipe for plan in plans]
    hardware = [recipe.hardware for recipe in recipes]
    is_pretrained = all(recipe.model.source for recipe in recipes)
    if any(each.tokens_per_pass for each in hardware):
        savers["hardware.tokens_per_pass=auto"] = _setting("hardware", tokens_per_pass=None)
    if any(each.padded for each in hardware):
        savers["hardware.padded=false"] = _setting("hardware", padded=False)
    if any(each.device == "cpu" and each.devices > 1 for each in hardware):
        savers["hardware.devices=1"] = _setting("hardware", devices=1)
    can_checkpoint = all(plan.skeleton.supports_gradient_checkpointing for plan in plans)
    if can_checkpoint and not all(each.gradient_checkpointing for each in hardware):
        checkpointing = _setting("hardware", gradient_checkpointing=True)
        savers["hardware.gradient_checkpointing=true"] = checkpointing
    savers |= sharding or {}
    if any(each.device == "cuda" and each.precision == "fp32" for each in hardware):
        savers["hardware.precision=auto"] = _automatic_precision
    if all(recipe.optimizer.kind == "adamw" for recipe in recipes):
        savers["optimizer=adamw_8bit"] = _setting("optimizer", kind="adamw_8bit")
    if is_pretrained and all(recipe.adapter.kind != "lora" for recipe in recipes):
        lora = Lora(kind="lora", targets=["all-linear"])
        savers["adapter=all_linear"] = _setting(None, adapter=lora)
    is_stored_quantized = any(getattr(plan.config, "quantization_config", None) for plan in plans)
    can_quantize = is_pretrained and not is_stored_quantized
    if can_quantize and any(each.quantization == "none" for each in hardware):
        savers["hardware.quantization=nf4"] = _setting("hardware", quantization="nf4")
    if all(recipe.adapter.kind == "lora" for recipe in recipes):
        if any(getattr(recipe.adapter, "dora", False) for recipe in recipes):
            savers["adapter.dora=false"] = _setting("adapter", dora=False)
        layers = (layer for plan in plans for layer in plan.skeleton.modules())
        if any(isinstance(layer, ParamWrapper) for layer in layers):
            savers["adapter.experts=false"] = _setting("adapter", experts=False)
    trains_vocabulary = any(recipe.vocab.train == "all" for recipe in recipes)
    if is_pretrained and trains_vocabulary and all(each.backend != "unsloth" for each in hardware):
        savers["vocab.train=new"] = _setting("vocab", train="new")
    return savers


def _shorter_lengths(plans: Sequence[RunPlan]) -> list[Changes]:
    """Returns ways to save memory that each lower `data.max_length` to a power of two.

    All are below the longest training row's length, and the largest comes first.
    """
    longest = max(int(plan.data.train.lengths().max()) for plan in plans)
    lengths = [1 << power for power in reversed(range((longest - 1).bit_length()))]
    return [
        {f"data.max_length={length}": _setting("data", max_length=length)}
        for length in lengths
        if length >= _SHORTEST_ADVISED_LENGTH
    ]


def _changed(recipe: Recipe, changes: Changes) -> Recipe:
    for change in changes.values():
        recipe = change(recipe)
    return recipe


@dataclass(frozen=True)
class MemoryAdvisor:
    """Finds one set of overrides with which a run fits, or with which all trials of a sweep do."""

    plans: Sequence[RunPlan]
    _skeletons: dict[str, CausalLM] = field(default_factory=dict)
    """The models with other adapters, which take seconds to build if they are large."""

    def fits(self, available: int) -> bool:
        """Returns whether the peak is within `available` bytes without any override."""
        return self._fits({}, available)

    def advice(self, available: int) -> MemoryAdvice:
        """Returns the fewest and mildest overrides that bring the peak within `available` bytes."""
        if self.fits(available):
            return MemoryAdvice([], True)
        # Sharding changes no result, but rules out 4 bits and 8-bit AdamW, so both ways are tried.
        savers = self._compatible(_memory_savers(self.plans))
        hardware = self.plans[0].recipe.hardware
        ways = [savers]
        if hardware.device == "cuda" and rank_count(hardware) > 1:
            ways.insert(0, self._compatible(_memory_savers(self.plans, _sharding(self.plans))))
        lengths = filter(None, map(self._unswept, _shorter_lengths(self.plans)))
        for shorter, way in product([{}, *lengths], ways):
            if not self._fits(way | shorter, available):
                continue
            if shorter and not self._can_tokenize(shorter):
                break
            return self._fewest(way | shorter, available)
        for devices in _more_devices(hardware):
            changes = self._compatible(_memory_savers(self.plans, _sharding(self.plans, devices)))
            if self._fits(changes, available):
                return self._fewest(changes, available)
        savers = min(ways, key=self._least_bytes)
        least = self._least_bytes(savers)
        return MemoryAdvice(_needed(savers, lambda fewer: self._least_bytes(fewer) <= least), False)

    def _fewest(self, changes: Changes, available: int) -> MemoryAdvice:
        return MemoryAdvice(_needed(changes, lambda fewer: self._fits(fewer, available)), True)

    def _compatible(self, changes: Changes) -> Changes:
        """Leaves out each change that would make a recipe invalid after the earlier ones."""
        kept: Changes = {}
        for override, change in self._unswept(changes).items():
            if self._estimates(kept | {override: change}):
                kept[override] = change
        return kept

    def _unswept(self, changes: Changes) -> Changes:
        """Leaves out the changes to a key in which trials differ, as they would undo the sweep."""

        def is_swept(override: str) -> bool:
            key = override.partition("=")[0]
            value_in = attrgetter("optimizer.kind" if key == "optimizer" else key)
            return len({repr(value_in(plan.recipe)) for plan in self.plans}) > 1

        return {override: change for override, change in changes.items() if not is_swept(override)}

    def _estimates(self, changes: Changes) -> list[MemoryEstimate]:
        """Returns each run's estimate with the changes, or none if they make a recipe invalid."""
        estimates = []
        for plan in self.plans:
            recipe = _changed(plan.recipe, changes)
            if recipe.conflicts():
                return []
            changed = plan.with_recipe(recipe)
            if (recipe.adapter, recipe.vocab) != (plan.recipe.adapter, plan.recipe.vocab):
                key = repr([recipe.model, recipe.adapter, recipe.vocab, plan.data.key])
                if key not in self._skeletons:
                    self._skeletons[key], _ = build_skeleton(recipe, plan.config, plan.vocabulary)
                changed = replace(changed, skeleton=self._skeletons[key])
            if recipe.hardware.padded != plan.recipe.hardware.padded:
                reason = known_padding_reason(changed.skeleton, recipe.hardware)
                changed = replace(changed, padded_because=reason)
            estimates.append(MemoryEstimate(changed))
        return estimates

    def _fits(self, changes: Changes, available: int) -> bool:
        estimates = self._estimates(changes)
        return bool(estimates) and all(each.peak_bytes() <= available for each in estimates)

    def _least_bytes(self, changes: Changes) -> float:
        return max((each.least_bytes() for each in self._estimates(changes)), default=float("inf"))

    def _can_tokenize(self, shorter: Changes) -> bool:
        """Returns whether the data takes a lower length limit, which `data.too_long` may refuse."""
        try:
            for plan in {plan.data.key: plan for plan in self.plans}.values():
                plan_run(plan.with_recipe(_changed(plan.recipe, shorter)).resolved)
        except UserError:
            return False
        return True


def _needed(changes: Changes, suffice: Callable[[Changes], bool]) -> list[str]:
    """Drops each change that the others suffice without, the most costly first."""
    for override in reversed(list(changes)):
        others = {other: change for other, change in changes.items() if other != override}
        if suffice(others):
            changes = others
    return list(changes)


def overrides_to_fit_disk(plan: RunPlan, existing_checkpoints: int, free: int) -> list[str]:
    """Returns the fewest overrides with which the run needs at most `free` bytes of disk, or []."""
    steps = plan.batches.steps
    savers = {
        "train.keep_checkpoints=1": _setting("train", keep_checkpoints=1),
        "merge=false": _setting(None, merge=False),
        f"train.save_every={steps}": _setting("train", save_every=steps),
    }
    for size in range(1, len(savers) + 1):
        for chosen in combinations(savers.items(), size):
            changed = plan.with_recipe(_changed(plan.recipe, dict(chosen)))
            if MemoryEstimate(changed).disk_bytes(existing_checkpoints) <= free:
                return [override for override, _ in chosen]
    return []
