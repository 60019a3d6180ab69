"""Saves and restores a model's trained weights, by their names."""

from pathlib import Path

import torch
from torch import Tensor

from runner.distributed.tensors import Tensors, run_with_whole_tensors, split_like
from runner.errors import UserError
from runner.model.tensor_files import write_tensors
from runner.runs import storage

Weights = dict[str, Tensor]


def parameters_in(model: torch.nn.Module, saved: Tensors) -> Weights:
    """Returns those parameters of the model for which `saved` has values."""
    return {name: weight for name, weight in model.named_parameters() if name in saved}


def require_same_shapes(weights: Tensors, saved: Tensors) -> None:
    for name in sorted(weights.keys() | saved.keys()):
        if name not in weights or name not in saved or weights[name].shape != saved[name].shape:
            raise UserError(f"The saved weights are of another model or adapter: see {name}.")


@torch.no_grad()
def set_weights(weights: Tensors, saved: Tensors) -> None:
    """Copies `saved` into `weights`, after checking that all their names and shapes agree.

    Of a sharded weight, each rank copies its own part.
    """
    require_same_shapes(weights, saved)
    for name, weight in weights.items():
        weight.copy_(split_like(saved[name], weight))


def set_initial_weights(weights: Weights, saved: Tensors) -> None:
    """Copies `saved`, the weights from `train.init_from`, into the model's trained `weights`.

    Trained token embeddings that `saved` lacks keep the base model's values.
    """
    rows = {name: weight for name, weight in weights.items() if "trainable_tokens_delta" in name}
    if any(saved.get(name, weight).shape != weight.shape for name, weight in rows.items()):
        raise UserError(
            "train.init_from: its run trained the rows of other tokens. Set vocab.tokens and "
            "vocab.untrained as that run had them; for an earlier release, vocab.untrained=freeze."
        )
    kept = rows.keys() - saved.keys()
    set_weights({name: weight for name, weight in weights.items() if name not in kept}, saved)


def save_weights(weights: Weights, file: Path) -> None:
    """Has rank 0 write the weights to a safetensors file. All ranks make this call."""

    def write(whole_weights: Tensors) -> None:
        with storage.atomic_path(file) as scratch:
            write_tensors(scratch, weights, whole_weights.__getitem__)

    run_with_whole_tensors(weights, write)
