"""An optimizer step's loss and gradients, and a held-out loss, however the rows are cut."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from runner.console import log
from runner.data.batches import share_of
from runner.data.store import Example, StoredRows
from runner.errors import RunFailed
from runner.model import runtime
from runner.model.plan import trainable
from runner.runs.cache import digest_value
from runner.training.passes import Passes
from runner.training.process_group import ProcessGroup

T = TypeVar("T")
_EVAL_ROWS_AT_A_TIME = 256


@dataclass(frozen=True)
class StepResult:
    loss_sum: float
    trained_tokens: int
    tokens: int
    gradient_norm: float


class Step:
    def __init__(self, passes: Passes, team: ProcessGroup, seed: int, tokens_per_pass: int) -> None:
        self._passes, self._team, self._seed = passes, team, seed
        self._model = passes.model
        self._parameters = list(trainable(passes.model).values())
        self.tokens_per_pass = tokens_per_pass

    def _set_training(self, training: bool) -> None:
        if self._model.training != training:
            self._model.train(training)

    def _seed_pass(self, step: int, number: int) -> None:
        """Evaluating, sampling or resuming in between cannot shift dropout."""
        seed = int(digest_value([self._seed, step, self._team.rank, number])[:15], 16)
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
            self._model.zero_grad()
            runtime.release_memory()
            self.tokens_per_pass = max(1, min(self.tokens_per_pass, sum(map(len, rows))) // 2)
            log.warning(f"Out of memory; going on with {self.tokens_per_pass:,} tokens a pass.")

    def gradients(
        self, rows: Sequence[Example], step: int, backward: Callable[[Any], None]
    ) -> StepResult:
        """Leaves the gradient of the mean loss of all `rows` in every rank's parameters."""
        trained_tokens = sum(len(row.targets) for row in rows)
        own = share_of(rows, self._team.rank, self._team.size)

        def run_passes() -> float:
            losses = []
            for number, part in enumerate(self._passes.cut(own, self.tokens_per_pass)):
                self._seed_pass(step, number)
                losses.append(
                    self._passes.loss_sum(part, lambda loss: backward(loss / trained_tokens))
                )
            return sum(map(float, losses))

        self._set_training(True)
        (loss_sum,) = self._team.add_up(self._halving_on_overflow(own, run_passes))
        self._team.add_up_gradients(self._parameters)
        norm = torch.nn.utils.get_total_norm(
            [p.grad for p in self._parameters if p.grad is not None]
        )
        return StepResult(loss_sum, trained_tokens, sum(map(len, rows)), float(norm))

    @torch.no_grad()
    def loss_sum(self, rows: StoredRows) -> float:
        """Each row counts once, on one rank."""

        def run_passes() -> float:
            parts = self._passes.cut(own, self.tokens_per_pass)
            return sum(float(self._passes.loss_sum(part)) for part in parts)

        self._set_training(False)
        total = 0.0
        for start in range(0, len(rows), _EVAL_ROWS_AT_A_TIME):
            some = [rows[index] for index in range(start, len(rows))[:_EVAL_ROWS_AT_A_TIME]]
            own = share_of(some, self._team.rank, self._team.size)
            total += self._halving_on_overflow(own, run_passes)
        return self._team.add_up(total)[0]
