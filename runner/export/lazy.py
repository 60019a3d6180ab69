"""A model whose weights stay on disk, each read only for as long as it is used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from torch.overrides import TorchFunctionMode

from runner.config.schema import Model
from runner.model import base


def _placeholder(like: Any) -> Any:
    """It takes no memory, and a result that was computed from it shows that."""
    return torch.full((), torch.nan, dtype=like.dtype).expand(like.shape)


class LazyModel(TorchFunctionMode):
    """Inside `with lazy:`, each torch function gets the real weight in place of a placeholder."""

    def __init__(self, settings: Model, dtype: Any, scratch: Path) -> None:
        super().__init__()
        # Transformers indexes the checkpoint, and writes the weights that it converts, such as
        # stacked experts, to `scratch`. Accelerate wants the CPU named, to know where to compute.
        places = {"": "disk", "no module": "cpu"}
        self.model = base.load_weights(settings, dtype, device_map=places, offload_folder=scratch)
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
        """The weight that a placeholder stands for; anything else as it is."""
        if type(value) in (list, tuple):
            return type(value)(map(self.read, value))
        if isinstance(value, torch.Tensor) and value in self._on_disk:
            weights_map, name = self._on_disk[value]
            return weights_map[name]
        return value

    def keep(self, module: Any) -> None:
        """Reads a module's weights for good, so that they can be changed."""
        for parameter in module.parameters():
            parameter.data = self.read(parameter)
            self._on_disk.pop(parameter, None)

    @contextmanager
    def copied(self, module: Any, dtype: Any = None) -> Iterator[None]:
        """Inside, the module has real weights. What is done to them there is then undone."""
        before = {parameter: parameter.data for parameter in module.parameters()}
        for parameter in before:
            # With a dtype, a copy, so that adding to it in place reaches no other module.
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
        if function.__name__ == "__get__" and not torch.is_tensor(answer := function(*args)):
            return answer
        named = {name: self.read(value) for name, value in (kwargs or {}).items()}
        return function(*self.read(args), **named)
