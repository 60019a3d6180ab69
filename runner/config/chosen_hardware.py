"""Reads the `hardware` overrides that `eval` and `generate` take for a finished run."""

import re
from typing import Any

from runner.config.compose import compose
from runner.errors import UserError

_KEYS = ("device", "precision", "quantization", "matmul_precision", "threads", "tokens_per_pass",
         "padded", "sharding", "devices")  # fmt: skip


def is_hardware_override(text: str) -> bool:
    return bool(re.match(r"\+*hardware(\.[\w.]*)?=", text))


def chosen_hardware(overrides: list[str], command: str) -> dict[str, Any]:
    """Returns the values that hardware overrides set, and refuses keys that only training uses.

    An override is either a profile such as `hardware=cpu`, or one key under `hardware`.
    """
    if not overrides:
        return {}
    if others := [line for line in overrides if not is_hardware_override(line)]:
        raise UserError(f"{others[0]}: {command} takes only keys under hardware.")
    composed = compose(overrides)
    hardware = composed.recipe.hardware
    chosen = {key.removeprefix("hardware.") for key in composed.overrides}
    if "hardware" in chosen:
        chosen |= composed.uninterpolated["hardware"].keys() & _KEYS
    if refused := sorted(chosen - {"hardware", *_KEYS}):
        raise UserError(
            f"hardware.{refused[0]} applies only to training. {command} takes {', '.join(_KEYS)}."
        )
    if hardware.sharding == "none" and "devices" in chosen:
        raise UserError(
            "hardware.devices applies only to training, unless the model is sharded. To spread it "
            f"over the devices in {command}, add hardware=fsdp."
        )
    return hardware.model_dump(include=chosen)
