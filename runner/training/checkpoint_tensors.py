"""Writes and reads the tensors of a checkpoint. `runs/checkpoints.py` manages the folders."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from runner.engine.engine import Engine
from runner.engine.weights import Weights, save_weights
from runner.runs.checkpoints import BEST_WEIGHTS, OPTIMIZER, WEIGHTS


def save_tensors(folder: Path, weights: Weights, best: Weights, states: dict[str, Any]) -> None:
    """Saves the weights, any best weights, and state dicts such as the optimizer's."""
    save_weights(weights, folder / WEIGHTS)
    if best:
        save_file(best, folder / BEST_WEIGHTS)
    with (folder / OPTIMIZER).open("wb") as file:
        try:
            torch.save(states, file)
        except RuntimeError as error:  # Torch reports a full disk as a wrong file position.
            raise (error.__context__ or error) from None


def load_tensors(folder: Path, engine: Engine, parts: dict[str, Any]) -> Weights:
    """Restores the trained weights from a checkpoint, and returns any best weights saved in it.

    Each of `parts`, such as the optimizer or the scheduler, gets its saved state dict too.
    """
    engine.load_weights(load_file(folder / WEIGHTS))
    # State that is bound for a GPU is memory-mapped, as it may be larger than the host's memory.
    mapped = engine.hardware.device != "cpu"
    states = torch.load(folder / OPTIMIZER, "cpu", weights_only=True, mmap=mapped)
    for name, part in parts.items():
        part.load_state_dict(states[name])
    return load_file(folder / BEST_WEIGHTS) if (folder / BEST_WEIGHTS).exists() else {}
