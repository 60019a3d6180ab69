"""Saves and restores a model's trained weights, by their names."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from runner.errors import UserError

Weights = dict[str, Tensor]


@torch.no_grad()
def set_weights(weights: Weights, saved: Weights) -> None:
    """Copies `saved` into `weights`, after checking that all their names and shapes agree."""
    for name in sorted(weights.keys() | saved.keys()):
        if name not in weights or name not in saved or weights[name].shape != saved[name].shape:
            raise UserError(f"The saved weights are of another model or adapter: see {name}.")
    for name, weight in weights.items():
        weight.copy_(saved[name])


def set_initial_weights(weights: Weights, saved: Weights) -> None:
    """Copies `saved`, the weights from `train.init_from`, into the model's trained `weights`.

    Trained token embeddings that `saved` lacks keep the base model's values.
    """
    rows = {name: weight for name, weight in weights.items() if "trainable_tokens_delta" in name}
    if any(saved.get(name, weight).shape != weight.shape for name, weight in rows.items()):
        raise UserError(
            "train.init_from: its run trained the rows of other tokens. Set vocab.tokens and "
            "vocab.untrained as that run had them; for an earlier release, vocab.untrained=freeze."
        )
    set_weights(weights, rows | saved)


def save_weights(weights: Weights, file: Path) -> None:
    save_file({name: weight.detach().contiguous() for name, weight in weights.items()}, file)
