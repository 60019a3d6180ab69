"""Writes and reads the tensors of a checkpoint. `runs/checkpoints.py` manages the folders.

A checkpoint holds whole tensors, so it fits any number of ranks, with or without sharding.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from runner.distributed.tensors import Tensors, is_split, split_like
from runner.engine.engine import Engine
from runner.model.tensor_files import TensorFile, write_tensors
from runner.model.weights import Weights
from runner.runs.checkpoints import BEST_WEIGHTS, OPTIMIZER, SHARDED_STATE, WEIGHTS


@dataclass(frozen=True)
class CheckpointTensors:
    """The tensors that one rank holds of a checkpoint."""

    weights: Weights
    best_weights: Weights
    states: dict[str, Any]
    """The state dicts of the optimizer, the schedule and the like, by their names."""

    @cached_property
    def _by_file(self) -> dict[str, Weights]:
        sharded_state = {
            f"{index}.{key}": value
            for index, state in self.states["optimizer"]["state"].items()
            for key, value in state.items()
            if is_split(value)
        }
        return {
            WEIGHTS: self.weights,
            BEST_WEIGHTS: self.best_weights,
            SHARDED_STATE: sharded_state,
        }

    @property
    def by_path(self) -> Weights:
        """All tensors that go into safetensors files, each under the key `FILE/NAME`."""
        return {
            f"{file}/{name}": tensor
            for file, tensors in self._by_file.items()
            for name, tensor in tensors.items()
        }

    def write(self, whole: Tensors, folder: Path) -> None:
        """Writes the files into a checkpoint's folder. `whole` has the values of `by_path`."""

        def value_of(file: str, name: str) -> torch.Tensor:
            return whole[f"{file}/{name}"]

        for file, tensors in self._by_file.items():
            if tensors:
                write_tensors(folder / file, tensors, partial(value_of, file))
        optimizer = self.states["optimizer"]
        unsplit = {
            index: {key: value for key, value in state.items() if not is_split(value)}
            for index, state in optimizer["state"].items()
        }
        with (folder / OPTIMIZER).open("wb") as stream:
            try:
                torch.save(self.states | {"optimizer": optimizer | {"state": unsplit}}, stream)
            except RuntimeError as error:  # Torch reports a full disk as a wrong file position.
                raise (error.__context__ or error) from None


def _complete_optimizer_state(folder: Path, optimizer: Any, by_index: dict[int, Any]) -> None:
    """Adds any state that a sharded run has saved, and splits all state as its weight is split."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, state in by_index.items():
        for key, value in state.items():
            if is_split(weights[index]) and value.shape == weights[index].shape:
                state[key] = split_like(value, weights[index])
    if (folder / SHARDED_STATE).exists():
        saved = TensorFile(folder / SHARDED_STATE)
        for name in saved:
            number, _, key = name.partition(".")
            weight = weights[int(number)]
            by_index[int(number)][key] = split_like(saved[name], weight).to(weight, copy=True)


def load_tensors(folder: Path, engine: Engine, parts: dict[str, Any]) -> Weights:
    """Restores the trained weights from a checkpoint, and returns any best weights saved in it.

    Each of `parts`, such as the optimizer or the scheduler, gets its saved state dict too.
    """
    best_weights = {}
    if (folder / BEST_WEIGHTS).exists():
        engine.load_weights(TensorFile(folder / BEST_WEIGHTS))
        best_weights = engine.copy_of_weights()
    engine.load_weights(TensorFile(folder / WEIGHTS))
    # State that is bound for a GPU or for several ranks is memory-mapped, as it may be larger than
    # the host's memory.
    mapped = engine.hardware.device != "cpu" or engine.is_sharded
    states = torch.load(folder / OPTIMIZER, "cpu", weights_only=True, mmap=mapped)
    _complete_optimizer_state(folder, parts["optimizer"], states["optimizer"]["state"])
    for name, part in parts.items():
        part.load_state_dict(states[name])
    return best_weights
