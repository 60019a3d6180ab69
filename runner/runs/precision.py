"""The precision on a GPU without bf16, which depends on the model."""

from runner.config.machine import gpus
from runner.config.schema import Recipe
from runner.runs import hub

# Their activations exceed 65,504, the largest number of fp16.
_OVERFLOWING = ("gemma3", "qwen3_5", "gpt_oss")


def overflows_in_fp16(recipe: Recipe) -> bool:
    return str(hub.config_of(recipe.model).get("model_type")).startswith(_OVERFLOWING)


def settle_precision(recipe: Recipe) -> Recipe:
    """For a recipe whose base is pinned. `resolve_hardware` has settled `auto` everywhere else."""
    if recipe.hardware.precision != "auto" or recipe.hardware.device != "cuda":
        return recipe
    return recipe.replace("hardware", precision="fp32" if overflows_in_fp16(recipe) else "fp16")


def precision_notice(recipe: Recipe) -> str | None:
    hardware = recipe.hardware
    if hardware.device == "cpu" or not recipe.model.source or not overflows_in_fp16(recipe):
        return None
    if hardware.precision == "fp16":
        return "This model overflows in fp16. Type hardware.precision=auto."
    if hardware.device == "cuda" and not gpus()[0].has_bf16:
        return f"This model overflows in fp16, and {gpus()[0].name} has no bf16, so it is in fp32."
    return None
