"""Runs a model whose weights stay on disk, reading each weight only while it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch.overrides import TorchFunctionMode

from runner.config.schema import Model
from runner.model import base


def _placeholder(like: torch.Tensor) -> torch.Tensor:
    """Returns a tensor of this shape that takes no memory. It is NaN, so that misuse shows."""
    return torch.full((), torch.nan, dtype=like.dtype).expand(like.shape)


class LazyModel(TorchFunctionMode):
    """Holds a model whose parameters are placeholders for weights on disk.

    While it is entered as a context manager, every torch function that is given a placeholder gets
    the real weight instead, so the model can run without being in memory.
    """

    def __init__(self, settings: Model, dtype: torch.dtype, scratch: str, text_only: bool) -> None:
        super().__init__()
        # Transformers indexes the checkpoint, and writes the weights that it converts, such as
        # stacked experts, to `scratch`. The dummy entry makes Accelerate compute on the CPU.
        device_map = {"": "disk", "no module": "cpu"}
        self.model = base.load_weights(
            settings, dtype, text_only, device_map=device_map, offload_folder=scratch
        )
        stored = [
            (module, name, weight, module._hf_hook.weights_map)
            for module in self.model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.is_meta
        ]
        remove_hook_from_module(self.model, recurse=True)
        del self.model.hf_device_map
        self._on_disk: dict[Any, tuple[Any, str]] = {}
        for module, name, weight, weights_map in stored:
            parameter = torch.nn.Parameter(_placeholder(weight), requires_grad=False)
            module.register_parameter(name, parameter)
            self._on_disk[parameter] = weights_map, name
        self.model.tie_weights(recompute_mapping=False)

    def read(self, value: Any) -> Any:
        """Returns a tensor, list or tuple with each placeholder weight in it read from disk."""
        if type(value) in (list, tuple):
            return type(value)(map(self.read, value))
        if isinstance(value, torch.Tensor) and value in self._on_disk:
            weights_map, name = self._on_disk[value]
            return weights_map[name]
        return value

    def load(self, module: torch.nn.Module) -> None:
        """Reads a module's weights into memory permanently, so that they can be changed."""
        for parameter in module.parameters():
            parameter.data = self.read(parameter)
            self._on_disk.pop(parameter, None)

    @contextmanager
    def loaded_temporarily(
        self, module: torch.nn.Module, dtype: torch.dtype | None = None
    ) -> Iterator[None]:
        """Loads a module's weights from disk for a `with` block, then puts its former ones back."""
        before = {parameter: parameter.data for parameter in module.parameters()}
        for parameter in before:
            # With a dtype the weight is copied, so that changing it affects no other module.
            parameter.data = self.read(parameter).to(dtype, copy=dtype is not None)
        try:
            yield
        finally:
            for parameter, data in before.items():
                parameter.data = data

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Asking for a weight's shape or dtype need not read it.
        if function.__name__ == "__get__":
            attribute = function(*args)
            if not torch.is_tensor(attribute):
                return attribute
        named = {name: self.read(value) for name, value in (kwargs or {}).items()}
        return function(*self.read(args), **named)
