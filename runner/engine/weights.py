"""The tensors in a checkpoint. `runs/checkpoints.py` looks after the folders that hold them."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from runner.errors import UserError
from runner.runs.checkpoints import BEST_WEIGHTS, OPTIMIZER, WEIGHTS

Weights = dict[str, Tensor]


@torch.no_grad()
def set_weights(own: Weights, saved: Weights) -> None:
    for name in sorted(own.keys() | saved.keys()):
        if name not in own or name not in saved or own[name].shape != saved[name].shape:
            raise UserError(f"The saved weights are of another model or adapter: see {name}.")
    for name, weight in own.items():
        weight.copy_(saved[name])


def set_initial_weights(own: Weights, saved: Weights) -> None:
    """For `train.init_from`. Token rows that the earlier run left frozen start as the base's."""
    rows = {name: weight for name, weight in own.items() if "trainable_tokens_delta" in name}
    if any(saved.get(name, weight).shape != weight.shape for name, weight in rows.items()):
        raise UserError(
            "train.init_from: its run trained the rows of other tokens. Set vocab.tokens and "
            "vocab.untrained as that run had them; for an earlier release, vocab.untrained=freeze."
        )
    set_weights(own, rows | saved)


def save_weights(weights: Weights, file: Path) -> None:
    save_file({name: each.detach().contiguous() for name, each in weights.items()}, file)


def save_tensors(folder: Path, weights: Weights, best: Weights, parts: dict[str, Any]) -> None:
    """`parts` are the optimizer and whatever else has a `state_dict` with tensors in it."""
    save_weights(weights, folder / WEIGHTS)
    if best:
        save_file(best, folder / BEST_WEIGHTS)
    with (folder / OPTIMIZER).open("wb") as file:
        try:
            torch.save({name: part.state_dict() for name, part in parts.items()}, file)
        except RuntimeError as error:  # Torch reports a full disk as a wrong file position.
            raise (error.__context__ or error) from None


def load_tensors(folder: Path, weights: Weights, parts: dict[str, Any]) -> Weights:
    """Fills `weights` and `parts`. Returns the best weights so far, where the run keeps them."""
    set_weights(weights, load_file(folder / WEIGHTS))
    # Mapped when it is bound for a GPU, as it may be larger than the host's memory.
    mapped = next(iter(weights.values())).device.type != "cpu"
    states = torch.load(folder / OPTIMIZER, "cpu", weights_only=True, mmap=mapped)
    for name, part in parts.items():
        part.load_state_dict(states[name])
    return load_file(folder / BEST_WEIGHTS) if (folder / BEST_WEIGHTS).exists() else {}
