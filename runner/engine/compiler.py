"""Runs training steps through the compiled parts, once they are shown to equal the plain ones."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from runner.config.schema import Hardware
from runner.engine.head import ChunkedHead
from runner.errors import first_line
from runner.model import runtime
from runner.model.compilation import CompiledParts, compiler_is_enabled
from runner.model.padding import TOLERANCE
from runner.model.plan import trainable
from runner.model.traits import CausalLM
from runner.system.console import log

T = TypeVar("T")
Figures = dict[str, Tensor]
"""A micro-batch's loss, and a sample of the gradients of each kind of weight."""
_LOSS = "the loss"
# Only this many values of each gradient are compared, as a second copy of all might not fit.
_SAMPLED_VALUES = 1 << 14
# Below `highest`, float32 products on a GPU round as these formats do.
_ROUNDS_LIKE = {"highest": "fp32", "high": "fp16", "medium": "bf16"}


def warn_of_plain_training(reason: str) -> None:
    log.warning(f"Training without torch.compile, as {reason}.")


@contextmanager
def _without_zero_weights(weights: Iterable[Tensor]) -> Iterator[None]:
    """Fills weights that are all zero with noise inside the block.

    While LoRA's B is zero, the adapter adds nothing and A has no gradient, however it is computed.
    """
    zeros = [weight.detach() for weight in weights if weight.ndim > 1 and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.3 / len(weight) ** 0.5)
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def _first_difference(compiled: Figures, plain: Figures, tolerance: float) -> str | None:
    """Returns the name of a figure in which the two differ by more than rounding, if any."""
    if missing := compiled.keys() ^ plain.keys():
        return min(missing)
    sizes = {name: float(values.norm()) for name, values in plain.items()}
    # A gradient that is zero in theory, such as that of the keys' bias, is all rounding.
    least = max((size for name, size in sizes.items() if name != _LOSS), default=0) / 10
    for name, values in plain.items():
        size = sizes[name] if name == _LOSS else sizes[name] + least
        if not (compiled[name] - values).norm() <= tolerance * size:
            return name
    return None


class Compiler:
    """Compiles one rank's training steps, and gives that up for good if anything goes wrong.

    It never communicates, so ranks stay in step even if only some of them give up.
    """

    def __init__(
        self, model: CausalLM, head: ChunkedHead, hardware: Hardware, off_because: str | None
    ) -> None:
        self.off_because = off_because
        """The reason why steps are not compiled, or None if they are."""
        self._model = model
        self._head = head
        self._hardware = hardware
        self._parts: CompiledParts | None = None
        self._is_checked = False

    def run(self, step: Callable[[], T], probe: Callable[[], Tensor]) -> T:
        """Returns `step()`, which accumulates gradients from zero and may be called twice.

        `probe` backpropagates one micro-batch and returns its loss. Before the first step, it is
        called with and without compiling. Kernels are tuned for the sizes that they see there.
        """
        if self.off_because:
            return step()
        try:
            reason = None if self._is_checked else self._check(probe)
            if not reason:
                with self._compiled():
                    return step()
        except Exception as error:
            if runtime.is_out_of_memory(error):
                raise
            log.debug("The compiled step failed.", exc_info=True)
            reason = f"compiling failed ({first_line(getattr(error, 'inner_exception', error))})"
        # This is outside the handler, where the traceback no longer holds the activations.
        self._model.zero_grad()
        result = step()  # An error that is not the compiler's comes again here.
        self.off_because = reason
        warn_of_plain_training(reason)
        return result

    @contextmanager
    def _compiled(self) -> Iterator[None]:
        if not self._parts:
            # The graphs of a sweep's earlier trials would count toward dynamo's limit.
            torch.compiler.reset()
            self._parts = CompiledParts(self._model)
        with self._parts.swapped_in(), self._head.compiled():
            yield

    def _check(self, probe: Callable[[], Tensor]) -> str | None:
        """Compiles the parts, and returns a reason not to use them, or None if there is none."""
        if not compiler_is_enabled():
            return "torch's compiler is switched off"
        log.info("Compiling the model, which may take a minute.")
        with _without_zero_weights(trainable(self._model).values()):
            plain = self._figures(probe)
            if not all(values.isfinite().all() for values in plain.values()):
                return "the plain model overflows, so the compiled one cannot be checked"
            with self._compiled():
                compiled = self._figures(probe)
        precision: str = self._hardware.precision
        if precision == "fp32" and self._hardware.device == "cuda":
            precision = _ROUNDS_LIKE[self._hardware.matmul_precision]
        if name := _first_difference(compiled, plain, TOLERANCE[precision]):
            return f"the compiled model differs from the plain one in {name}"
        self._is_checked = True
        return None

    def _figures(self, probe: Callable[[], Tensor]) -> Figures:
        samples = defaultdict(list, {_LOSS: [probe().flatten()]})
        for name, weight in trainable(self._model).items():
            if weight.grad is not None:
                kind = re.sub(r"^.*?\.\d+\.", "", name)
                stride = (weight.numel() // _SAMPLED_VALUES) | 1  # An odd one visits every column.
                samples[f"the gradient of {kind}"].append(weight.grad.flatten()[::stride].clone())
        self._model.zero_grad()
        return {name: torch.cat(parts) for name, parts in samples.items()}
