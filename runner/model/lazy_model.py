"""Runs a model whose weights stay on disk, reading each weight only while it is used."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any, Self

import torch
from accelerate import init_empty_weights
from accelerate.hooks import remove_hook_from_module
from torch import Tensor
from torch.nn import Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel

from runner.config.schema import Model
from runner.model import base
from runner.model.embeddings import extra_embeddings
from runner.model.traits import embedding_and_head

# These change a parameter itself, and need none of its values.
_ON_THE_PLACEHOLDER = ("__set__", "requires_grad_", "__hash__")


def _placeholder(like: Tensor) -> Tensor:
    """Returns a tensor of this shape that takes no memory. It is NaN, so that misuse shows."""
    return torch.full((), torch.nan, dtype=like.dtype).expand(like.shape)


def tensors_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Returns all parameters and buffers by name. A tied weight has each of its names."""
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def layout_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Returns `tensors_of(model)` on the meta device, where tied weights are still one object."""
    tensors = tensors_of(model)
    shapes = {id(each): torch.empty_like(each.detach(), device="meta") for each in tensors.values()}
    return {name: shapes[id(tensor)] for name, tensor in tensors.items()}


class LazyModel(TorchFunctionMode):
    """Holds a model whose parameters are placeholders for weights on disk.

    While it is entered as a context manager, every torch function that is given a placeholder gets
    the real weight instead, so the model can run without being in memory.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self._readers: dict[Tensor, Callable[[], Tensor]] = {}

    @classmethod
    def pretrained(cls, settings: Model, dtype: torch.dtype, scratch: str, text_only: bool) -> Self:
        """Returns a pretrained model that reads its weights from its checkpoint."""
        # Transformers indexes the checkpoint, and writes the weights that it converts, such as
        # stacked experts, to `scratch`. The dummy entry makes Accelerate compute on the CPU.
        device_map = {"": "disk", "no module": "cpu"}
        model = base.load_weights(
            settings, dtype, text_only, device_map=device_map, offload_folder=scratch
        )
        stored = [
            (module, name, weight, module._hf_hook.weights_map)
            for module in model.modules()
            for name, weight in module.named_parameters(recurse=False)
            if weight.is_meta
        ]
        remove_hook_from_module(model, recurse=True)
        del model.hf_device_map
        for module in model.modules():
            # Accelerate leaves this bound method behind, which would hide a faster class's own.
            vars(module).pop("forward", None)
        lazy = cls(model)
        for module, name, weight, weights_map in stored:
            placeholder = lazy._new_placeholder(weight, partial(getitem, weights_map, name))
            module.register_parameter(name, placeholder)
        model.tie_weights(recompute_mapping=False)
        return lazy

    @classmethod
    def from_scratch(cls, settings: Model, config: PreTrainedConfig, scratch: str) -> Self:
        """Returns a newly initialized model whose weights are mapped to files in `scratch`.

        A seed gives the same weights as it does in memory, and the system can page them out.
        """
        numbers = itertools.count()

        def move_to_file(module: object, name: str, weight: Parameter) -> None:
            file = str(Path(scratch, str(next(numbers))))
            mapped = torch.from_file(file, shared=True, size=weight.numel(), dtype=weight.dtype)
            weight.data = mapped.view(weight.shape).copy_(weight.detach())

        with register_module_parameter_registration_hook(move_to_file):
            return cls(base.new_model(settings, config))

    @classmethod
    def blank(
        cls,
        settings: Model,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        layout: dict[str, Tensor] | None = None,
    ) -> Self:
        """Returns a model whose weights have no values yet.

        `layout` is that of a loaded model, whose types and tied weights may not follow its config.
        """
        with init_empty_weights(include_buffers=False):
            model = base.new_model(settings, config, dtype).eval()
        model.tie_weights()
        lazy = cls(model)
        layout = layout or layout_of(model)
        placeholders: dict[Tensor, Parameter] = {}
        for name, tensor in tensors_of(model).items():
            like = layout[name]
            if not isinstance(tensor, Parameter):
                tensor.data = tensor.to(like.dtype)
                continue
            if like not in placeholders:
                reader = partial(torch.empty_like, like, device="cpu")
                placeholders[like] = lazy._new_placeholder(like, reader)
            path, _, own_name = name.rpartition(".")
            placeholder = placeholders[like].requires_grad_(tensor.requires_grad)
            model.get_submodule(path).register_parameter(own_name, placeholder)
        return lazy

    def _new_placeholder(self, like: Tensor, reader: Callable[[], Tensor]) -> Parameter:
        parameter = Parameter(_placeholder(like), like.requires_grad)
        self._readers[parameter] = reader
        return parameter

    def read(self, value: Any) -> Any:
        """Returns a tensor, list or tuple with each placeholder weight in it read from disk."""
        if type(value) in (list, tuple):
            return type(value)(map(self.read, value))
        if isinstance(value, Tensor) and value in self._readers:
            return self._readers[value]()
        return value

    def read_from(self, parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
        """Turns these parameters into placeholders for the `weights` of the same names."""
        for name, parameter in parameters.items():
            parameter.data = _placeholder(parameter)
            self._readers[parameter] = partial(getitem, weights, name)

    def take(self, tensor: Tensor) -> Tensor:
        """Returns the values of a parameter or a buffer, which then is no placeholder any more."""
        return self._readers.pop(tensor, tensor.detach)()

    def load_token_tables(self) -> None:
        """Reads the embeddings and the head into memory for good, so that they can be changed."""
        extra = extra_embeddings(self.model).values()
        for table in (*embedding_and_head(self.model), *extra):
            for parameter in table.parameters():
                parameter.data = self.take(parameter)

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
        if function.__name__ in _ON_THE_PLACEHOLDER:
            return function(*args, **(kwargs or {}))
        # Asking for a weight's shape or dtype need not read it.
        if function.__name__ == "__get__":
            attribute = function(*args)
            if not torch.is_tensor(attribute):
                return attribute
        named = {name: self.read(value) for name, value in (kwargs or {}).items()}
        return function(*self.read(args), **named)
