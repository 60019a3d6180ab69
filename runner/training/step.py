"""An optimizer step's loss and gradients, and a held-out loss, however the rows are cut."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from runner.config.schema import Hardware
from runner.console import log
from runner.data.batches import share_of
from runner.data.store import Example, StoredRows
from runner.errors import RunFailed
from runner.evaluation.metrics import HeldOut
from runner.model import runtime
from runner.model.plan import trainable
from runner.runs.cache import digest_value
from runner.training.passes import PackedPasses, PaddedPasses, tune_for_passes
from runner.training.process_group import ProcessGroup

T = TypeVar("T")
_EVAL_ROWS_AT_A_TIME = 256


@dataclass
class StepResult:
    loss_sum: float = 0.0
    trained_tokens: int = 0
    tokens: int = 0
    gradient_norm: float = 0.0

    @property
    def loss(self) -> float:
        return self.loss_sum / self.trained_tokens


class Step:
    def __init__(
        self,
        model: Any,
        hardware: Hardware,
        tokens_per_pass: int,
        padded: bool = False,
        seed: int = 0,
        neftune_alpha: float = 0,
    ) -> None:
        self.model, self.group, self.tokens_per_pass = (
            model,
            ProcessGroup.current(),
            tokens_per_pass,
        )
        self._hardware, self._padded, self._seed = hardware, padded, seed
        self._passes = (PaddedPasses if padded else PackedPasses)(model, hardware, neftune_alpha)
        self._parameters = list(trainable(model).values())
        self._tuning: ExitStack | None = None

    def _set_training(self, training: bool) -> None:
        self._tuning = self._tuning or tune_for_passes(self.model, self._hardware, self._padded)
        if self.model.training != training:
            self.model.train(training)

    def release(self) -> None:
        """Makes the model the stock one again, for generating or saving, until the next pass."""
        if self._tuning:
            self._tuning.close()
        self._tuning = None

    def _seed_pass(self, step: int, number: int) -> None:
        """Evaluating, sampling or resuming in between cannot shift dropout."""
        seed = int(digest_value([self._seed, step, self.group.rank, number])[:15], 16)
        if self._parameters[0].device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _halving_on_overflow(self, rows: Sequence[Example], work: Callable[[], T]) -> T:
        longest = max(map(len, rows), default=0)
        while True:
            try:
                result = work()
                runtime.drop_shape_caches(self._passes.hardware)
                return result
            except RuntimeError as error:
                if not runtime.is_out_of_memory(error):
                    raise
                if self.tokens_per_pass <= longest:
                    raise RunFailed(
                        f"Out of memory on a row of {longest:,} tokens. Type "
                        "hardware.gradient_checkpointing=true, or a lower data.max_length."
                    ) from None
            # Outside the handler, where the traceback no longer holds the activations.
            self.model.zero_grad()
            runtime.release_memory()
            self.tokens_per_pass = max(1, min(self.tokens_per_pass, sum(map(len, rows))) // 2)
            log.warning(f"Out of memory; going on with {self.tokens_per_pass:,} tokens a pass.")

    def gradients(
        self, rows: Sequence[Example], step: int, backward: Callable[[Any], None]
    ) -> StepResult:
        """Leaves the gradient of the mean loss of all `rows` in every rank's parameters."""
        trained_tokens = sum(len(row.targets) for row in rows)
        own = share_of(rows, self.group.rank, self.group.size)

        def run_passes() -> float:
            losses = []
            for number, part in enumerate(self._passes.cut(own, self.tokens_per_pass)):
                self._seed_pass(step, number)
                losses.append(
                    self._passes.loss_sum(part, lambda loss: backward(loss / trained_tokens))
                )
            return sum(map(float, losses))

        self._set_training(True)
        (loss_sum,) = self.group.add_up(self._halving_on_overflow(own, run_passes))
        self.group.add_up_gradients(self._parameters)
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters if p.grad is not None]
        )
        return StepResult(loss_sum, trained_tokens, sum(map(len, rows)), float(norm))

    @torch.no_grad()
    def held_out(self, rows: StoredRows, text_bytes: int) -> HeldOut:
        """Each row counts once, on one rank."""

        def run_passes() -> float:
            parts = self._passes.cut(own, self.tokens_per_pass)
            return sum(float(self._passes.loss_sum(part)) for part in parts)

        self._set_training(False)
        total = 0.0
        for start in range(0, len(rows), _EVAL_ROWS_AT_A_TIME):
            some = [rows[index] for index in range(start, len(rows))[:_EVAL_ROWS_AT_A_TIME]]
            own = share_of(some, self.group.rank, self.group.size)
            total += self._halving_on_overflow(own, run_passes)
        (total,) = self.group.add_up(total)
        return HeldOut(total / sum(len(row.targets) for row in rows), -total, text_bytes)
