"""What goes into a checkpoint, and back out of it."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from runner.errors import UserError
from runner.model.plan import trainable
from runner.runs import checkpoints
from runner.runs.folder import Run
from runner.runs.summary import Progress

Weights = dict[str, Any]


def copy_weights(model: Any) -> Weights:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in trainable(model).items()}


@torch.no_grad()
def set_weights(model: Any, weights: Weights) -> None:
    own = trainable(model)
    for name in sorted(own.keys() | weights.keys()):
        if name not in own or name not in weights or own[name].shape != weights[name].shape:
            raise UserError(f"The saved weights are of another model or adapter: see {name}.")
    for name, weight in own.items():
        weight.copy_(weights[name])


def _stateful(trainer: Any) -> dict[str, Any]:
    parts = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler}
    return parts | ({"scaler": scaler} if (scaler := trainer.accelerator.scaler) else {})


def save(folder: Path, trainer: Any, progress: Progress, best: Weights | None, run: Run) -> None:
    weights = {
        name: weight.detach().contiguous() for name, weight in trainable(trainer.model).items()
    }
    save_file(weights, folder / checkpoints.WEIGHTS)
    if best:
        save_file(best, folder / checkpoints.BEST_WEIGHTS)
    with (folder / checkpoints.OPTIMIZER).open("wb") as file:
        try:
            torch.save({name: part.state_dict() for name, part in _stateful(trainer).items()}, file)
        except RuntimeError as error:  # Torch reports a full disk as a wrong file position.
            raise (error.__context__ or error) from None
    (folder / checkpoints.STATE).write_text(progress.model_dump_json(indent=2))
    shutil.copyfile(run.path / checkpoints.METRICS, folder / checkpoints.METRICS)


def load_weights(checkpoint: Path, model: Any) -> Weights | None:
    """Returns the best weights so far, where the run keeps them."""
    set_weights(model, load_file(checkpoint / checkpoints.WEIGHTS))
    best = checkpoint / checkpoints.BEST_WEIGHTS
    return load_file(best) if best.exists() else None


def load_optimizer(checkpoint: Path, trainer: Any) -> None:
    # Mapped when it is bound for a GPU, as it may be larger than the host's memory.
    mapped = trainer.model.device.type != "cpu"
    states = torch.load(checkpoint / checkpoints.OPTIMIZER, "cpu", weights_only=True, mmap=mapped)
    for name, part in _stateful(trainer).items():
        part.load_state_dict(states[name])


def all_finite(model: Any) -> bool:
    return all(bool(weight.isfinite().all()) for weight in trainable(model).values())
