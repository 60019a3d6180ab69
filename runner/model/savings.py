"""The keys that make a run fit in memory, found by estimating the run with them."""

from collections.abc import Callable
from dataclasses import replace

from runner.config.groups import Lora
from runner.config.schema import Recipe
from runner.model.memory import MemoryEstimate
from runner.model.plan import RunPlan, build_skeleton

Change = Callable[[Recipe], Recipe]
_SHORTEST_ADVISED = 128


def _changes(recipe: Recipe) -> dict[str, Change]:
    """Those that apply to the recipe, the mildest first."""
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
        "vocab.train=new": (
            pretrained and whole_embeddings,
            lambda each: each.replace("vocab", train="new"),
        ),
    }
    return {key: change for key, (applies, change) in options.items() if applies}


def _cut_to(length: int) -> Change:
    return lambda recipe: recipe.replace("data", max_length=length)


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
    general = _changes(plan.recipe)
    longest = int(plan.data.train.lengths().max())
    lengths = [1 << power for power in reversed(range((longest - 1).bit_length()))]
    cuts = [{f"data.max_length={n}": _cut_to(n)} for n in lengths if n >= _SHORTEST_ADVISED]
    chosen = next((general | cut for cut in [{}, *cuts] if fits_with(general | cut)), None)
    if chosen is None:
        return [*general, "a smaller model"]
    for key in reversed(general):
        without = {other: change for other, change in chosen.items() if other != key}
        if fits_with(without):
            chosen = without
    return list(chosen)
