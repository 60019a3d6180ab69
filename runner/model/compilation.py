"""Finds the parts of a model that gain from `torch.compile`, and swaps compiled ones in and out.

Each part works on one token at a time, so its input is flattened to (tokens, features) and only the
number of tokens varies. The module is an argument of the compiled function, so that one graph
serves every layer. Attention stays outside, as its kernels are fused and depend on the rows.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn import Module
from transformers.pytorch_utils import Conv1D

from runner.model.traits import CausalLM, has_hooks, language_modules, without_adapter_wrapper

# Inductor then rounds to 16 bits where plain torch does, and samples the same dropout masks.
_INDUCTOR_OPTIONS = {"emulate_precision_casts": True, "fallback_random": True}


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function whole, so that a graph break or too many graphs raise an error."""
    return torch.compile(function, fullgraph=True, dynamic=False, options=_INDUCTOR_OPTIONS)


def compiler_is_enabled() -> bool:
    """Returns False if `torch.compile` does nothing, as with `TORCHDYNAMO_DISABLE=1`."""

    def is_traced(unused: Tensor) -> bool:
        return torch.compiler.is_compiling()

    return torch.compile(is_traced, backend="eager")(torch.zeros(2))


def for_any_length(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` compiled for tensor arguments whose first dimension counts the tokens.

    Calls that would need a graph of their own run plainly: those with fewer than two tokens, and
    those whose first argument needs no gradient, as in the first layer under a frozen embedding.
    """
    compiled = compile_function(function)

    def call(first: Tensor, *others: Any) -> Any:
        if len(first) < 2 or not (first.requires_grad and torch.is_grad_enabled()):
            return function(first, *others)
        arguments = [_of_any_length(each) for each in (first, *others)]
        return compiled(*arguments)

    return call


def _of_any_length(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        argument = argument.contiguous()
        torch._dynamo.maybe_mark_dynamic(argument, 0)
    return argument


# Dynamo keeps and limits graphs by function, so each kind of part has its own.
def _norm(x: Tensor, norm: Module) -> Tensor:
    return type(norm).forward(norm, x)


def _mlp(x: Tensor, mlp: Module) -> Tensor:
    return type(mlp).forward(mlp, x)


def _lora_sum(frozen: Tensor, low_rank: Tensor, lora_b: Module, scale: float) -> Tensor:
    # PEFT scales B's output, which is hundreds of times as large as its input.
    return (frozen + lora_b(low_rank * scale)).to(frozen.dtype)


def _by_token(function: Callable[..., Tensor], module: Module, x: Tensor) -> Tensor:
    return function(x.flatten(0, -2), module).unflatten(0, x.shape[:-1])


def _lora_forward(add: Callable[..., Tensor], layer: Any, x: Tensor) -> Tensor:
    """Computes a LoRA layer's output. The frozen layer runs as it is, so it may be quantized."""
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x)
    (name,) = layer.active_adapters
    tokens = x.flatten(0, -2)
    frozen = layer.base_layer(tokens)
    low_rank = layer.lora_A[name](layer.lora_dropout[name](tokens))
    return add(frozen, low_rank, layer.lora_B[name], layer.scaling[name]).unflatten(0, x.shape[:-1])


def _takes_one_tensor(module: Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _is_norm(module: Module) -> bool:
    """Returns whether this is a norm over the last dimension. Torch's own are fused already."""
    kind = type(module)
    is_own = kind.__name__.endswith("Norm") and kind.__module__.startswith("transformers.")
    has_one_vector = getattr(getattr(module, "weight", None), "ndim", None) == 1
    return is_own and has_one_vector and _takes_one_tensor(module)


def _is_plain_mlp(module: Module) -> bool:
    """Returns whether this is an MLP of ordinary linear layers, with or without plain LoRA.

    Quantized layers, DoRA, LoKr and routed experts all keep weights in other kinds of modules.
    """
    kind = type(module)
    if not (kind.__name__.endswith("MLP") and kind.__module__.startswith("transformers.")):
        return False
    weighted = {type(each) for each in module.modules() if list(each.parameters(recurse=False))}
    return weighted <= {torch.nn.Linear, Conv1D} and _takes_one_tensor(module)


def _is_plain_lora(module: Module) -> bool:
    is_linear = isinstance(module, lora.LoraLayer) and type(module).__name__.startswith("Linear")
    return is_linear and not module.lora_variant


class CompiledParts:
    """A model's norms, MLPs and LoRA sums, each compiled when it is first called."""

    def __init__(self, model: CausalLM) -> None:
        norm, mlp, lora_sum = for_any_length(_norm), for_any_length(_mlp), for_any_length(_lora_sum)
        self._forwards: dict[Module, Callable[[Tensor], Tensor]] = {}
        within_mlps: set[Module] = set()
        for _, module in language_modules(without_adapter_wrapper(model)):
            if module in within_mlps:
                continue
            if _is_norm(module):
                self._forwards[module] = partial(_by_token, norm, module)
            elif _is_plain_mlp(module):
                self._forwards[module] = partial(_by_token, mlp, module)
                within_mlps.update(module.modules())
            elif _is_plain_lora(module):
                self._forwards[module] = partial(_lora_forward, lora_sum, module)
        self._members = {module: list(module.modules()) for module in self._forwards}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Makes the model use the compiled parts inside the block, and leaves no trace after it.

        A graph that all layers share would skip one layer's hooks, so a part that a callback has
        hooked or patched stays plain.
        """
        swapped = [
            module
            for module, members in self._members.items()
            if not any(has_hooks(each) or "forward" in vars(each) for each in members)
        ]
        for module in swapped:
            module.forward = self._forwards[module]
        try:
            yield
        finally:
            for module in swapped:
                del module.forward
