"""Keeps the ranks of a sharded model in step while they gather its weights from each other.

FSDP2 gathers a unit's weights just before they are used, and every rank has to take part. Each
transformer block is a unit. All other weights, such as the embedding and the head, are the root.

In a training step, all ranks make the same passes. Anywhere else they may call the model unequally
often, as in generating. A rank then announces each unit that it needs, and the others take part in
gathering that unit without running it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module

from runner.distributed.ranks import ProcessGroup
from runner.distributed.tensors import is_split, own_part
from runner.errors import RunFailed, UserError
from runner.model.traits import CausalLM, without_adapter_wrapper

T = TypeVar("T")
_NO_UNIT = -1


class Root(Module):
    """FSDP's outermost unit, which holds the model's weights outside its blocks.

    The model itself cannot be that unit: PEFT calls its `forward` without hooks, the engine applies
    its head after it has returned, and transformers looks up its source by its class.
    """

    def __init__(self, model: CausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        output = call()
        # If only the head is trained, FSDP still needs a backward pass to reduce its gradient.
        return output.requires_grad_() if isinstance(output, Tensor) else output


class Shards:
    """The FSDP units of one model on one rank. Creating it attaches it to the model."""

    def __init__(self, root: Any, blocks: list[Any]) -> None:
        self.announce: Callable[[int], None] = self._wait_for_turn
        """Returns once the other ranks are ready to gather the unit with the given number."""
        self._root = root
        # The unit with the highest number is gathered first, so the numbers fall along a pass.
        self._units = [*reversed(blocks), root]
        self._group = ProcessGroup.current()
        self._is_in_training_pass = False
        self._keeps_root = False
        self._depth = 0
        """How many calls of modules outside the blocks have begun and not yet returned."""
        in_blocks = {module for block in blocks for module in block.modules()}
        outside = [module for module in root.model.modules() if module not in in_blocks]
        self._weights_of_root = [
            (module, name)
            for module in outside
            for name, weight in module.named_parameters(recurse=False)
            if is_split(weight)
        ]
        self._addresses = self._addresses_of_root()
        for module in outside:
            module.register_forward_pre_hook(self._enter_root, prepend=True)
            module.register_forward_hook(self._leave_root, always_call=True)
        for number, block in enumerate(self._units[:-1]):
            block.register_forward_pre_hook(partial(self._gather_block, number), prepend=True)
        model = without_adapter_wrapper(root.model)
        model.shards = self
        # Under FSDP, transformers would wait at each token for all ranks to be in `generate` too.
        model.generate = partial(model.generate, synced_gpus=False)

    def training_pass(self, forward: Callable[[], T]) -> T:
        """Runs a forward pass that all ranks make, and that each follows with a backward pass.

        The head can be applied between the two.
        """
        self._is_in_training_pass = True
        self._follow_moved_weights()
        return self._root(forward)

    def keep_root(self) -> None:
        """Keeps the root gathered between calls until `finish`, for work that changes no weight."""
        self._keeps_root = True

    def finish(self) -> None:
        """Takes part in the other ranks' passes until they are done, and frees what is gathered.

        All ranks call this after work that may have called the model.
        """
        self._is_in_training_pass = self._keeps_root = False
        self._wait_for_turn(_NO_UNIT)
        for unit in self._units:
            unit.reshard()

    def take_part(self, number: int) -> None:
        """Takes part in gathering a unit that another rank needs."""
        unit = self._units[number]
        # In the middle of its own pass, this rank still needs the root's weights.
        is_in_use = unit is self._root and self._root_is_gathered
        self._gather(unit)
        if not is_in_use:
            unit.reshard()

    @property
    def _root_is_gathered(self) -> bool:
        return not any(is_split(getattr(*place)) for place in self._weights_of_root[:1])

    def _addresses_of_root(self) -> list[int]:
        weights = (getattr(*place) for place in self._weights_of_root)
        return [own_part(weight.detach()).data_ptr() for weight in weights]

    def _follow_moved_weights(self) -> None:
        """Shows FSDP the root's weights again, if `model.to` has replaced them with copies.

        Trainer makes that call, and so may a callback. FSDP notices it only on its own units, and
        would go on gathering the old values.
        """
        if self._addresses != self._addresses_of_root():
            self._root.to(self._root.model.device)
            self._addresses = self._addresses_of_root()

    def _gather(self, unit: Any) -> None:
        with self._group.in_step():
            unit.reshard()  # A unit that is gathered already would leave the other ranks waiting.
            if unit is self._root:
                self._follow_moved_weights()
            try:
                unit.unshard()
            except torch.OutOfMemoryError:  # Smaller batches cannot be tried, as others may wait.
                raise RunFailed(
                    "Out of memory in gathering the model's weights. Use more devices."
                ) from None

    def _wait_for_turn(self, number: int) -> None:
        while (chosen := self._group.maximum(number)) != number:
            self.take_part(chosen)

    def _gather_block(self, number: int, *unused: object) -> None:
        if not self._is_in_training_pass:
            with self._group.in_step():
                self.announce(number)
                self._gather(self._units[number])

    def _enter_root(self, *unused: object) -> None:
        self._depth += 1
        if not self._root_is_gathered:
            self._gather_block(len(self._units) - 1)

    def _leave_root(self, module: Module, inputs: object, output: object) -> None:
        """Frees the root after a callback's call, which might otherwise go on to edit that copy."""
        self._depth = max(0, self._depth - 1)
        if self._is_in_training_pass or self._keeps_root:
            return
        if isinstance(output, Tensor) and output.requires_grad:
            output.register_hook(_refuse_backward)
        if not self._depth:
            self._root.reshard()


def _refuse_backward(gradient: Tensor) -> None:
    raise UserError(
        "train.callbacks: a callback cannot run a backward pass through a sharded model. "
        "Type hardware.sharding=none."
    )


def shards_of(model: torch.nn.Module) -> Shards | None:
    """Returns the units of a sharded model, or None if this process holds the whole model."""
    return vars(without_adapter_wrapper(model)).get("shards")
