"""Computes one micro-batch's loss, and adds its gradients to the model's parameters."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from runner.data.store import Example, Group
from runner.engine.expert_loss import has_usual_expert_loss, loss_over_all_ranks
from runner.engine.forward import ForwardPass
from runner.engine.head import ChunkedHead, TokenStatistics
from runner.engine.objectives import CrossEntropy, Objective
from runner.model.shards import shards_of
from runner.model.traits import CausalLM, has_expert_loss

Backward = Callable[[Tensor], None]
"""A function that backpropagates a loss, and may scale it first."""
T = TypeVar("T")
_FILLER = Example(np.array([0, 1]), np.array([0, 1]))


def rows_of(groups: Iterable[Group]) -> list[Example]:
    return [row for group in groups for row in group.rows]


class BackwardPass:
    """Backpropagates a run's objective through the head and the decoder of one rank's model."""

    def __init__(
        self,
        model: CausalLM,
        forward: ForwardPass,
        head: ChunkedHead,
        objective: Objective,
        *,
        padded: bool,
        measures_tokens: bool,
        ranks: int,
    ) -> None:
        # The model's own loss has the term that balances experts, and Unsloth's fused kernel.
        self.uses_model_loss = padded and type(objective) is CrossEntropy
        self.balances_experts = self.uses_model_loss and has_expert_loss(model)
        self.shares_expert_loss = (
            self.balances_experts and ranks > 1 and has_usual_expert_loss(model.config)
        )
        """Whether the ranks communicate in each pass, to balance the experts over all rows."""
        self._model = model
        self._forward = forward
        self._head = head
        self._padded = padded
        self._measures_tokens = measures_tokens
        self._shards = shards_of(model)

    def accumulate(
        self, groups: list[Group], objective: Objective, backward: Backward
    ) -> dict[str, Tensor | float]:
        """Adds one micro-batch's gradients to the parameters.

        Returns the loss and the other values to log, each summed over the micro-batch.
        """
        statistics = TokenStatistics() if self._measures_tokens else None
        if self.uses_model_loss:
            sums = self._accumulate_model_loss(rows_of(groups), backward, statistics)
        else:
            sums = self._accumulate_objective(groups, objective, backward, statistics)
        if statistics:
            return sums | {"mean_token_accuracy": statistics.correct, "entropy": statistics.entropy}
        return sums

    def keep_step(self, backward: Backward) -> None:
        """Makes a pass that adds no gradient, to take part in that of a rank with more rows."""
        self.accumulate([Group((_FILLER,))], CrossEntropy(), lambda loss: backward(loss * 0))

    def _training_pass(self, forward: Callable[[], T]) -> T:
        return self._shards.training_pass(forward) if self._shards else forward()

    def _accumulate_model_loss(
        self, rows: list[Example], backward: Backward, statistics: TokenStatistics | None
    ) -> dict[str, Tensor]:
        targets = sum(len(row.targets) for row in rows)

        def loss_of(output: Any, mask: Tensor) -> Tensor:
            if not self.shares_expert_loss:
                return output.loss
            if rows[0] is _FILLER:
                return loss_over_all_ranks(output, self._model.config, torch.zeros_like(mask), 0)
            return loss_over_all_ranks(output, self._model.config, mask, targets)

        forward = partial(self._forward.model_loss, rows, bool(statistics), loss_of)
        logits, mean_loss = self._training_pass(forward)
        if logits is not None:
            self._head.log_probs(logits, self._forward.targets(rows), statistics=statistics)
        del logits
        loss = mean_loss * targets
        backward(loss)
        return {"loss": loss.detach()}

    def _accumulate_objective(
        self,
        groups: list[Group],
        objective: Objective,
        backward: Backward,
        statistics: TokenStatistics | None,
    ) -> dict[str, Tensor]:
        """Backpropagates an objective's loss through the output head, and then the decoder.

        The head takes a chunk of tokens at a time and frees its logits before the next chunk, so
        the derivative of the loss with respect to each log-probability is needed first. If the loss
        is linear in the log-probabilities, these derivatives are known without running the head.
        """
        rows = rows_of(groups)
        sizes = [len(row.targets) for row in rows]

        def slopes_at(log_probs: Tensor) -> Tensor:
            values = log_probs.detach().requires_grad_()
            loss = objective.loss(groups, values.split(sizes))["loss"]
            return torch.autograd.grad(loss, values)[0]

        states = self._training_pass(partial(self._forward.states, rows))
        targets = self._forward.targets(rows)
        head = partial(self._head.log_probs, states, targets, objective.temperature)
        if objective.is_linear or self._padded or not self._head.is_frozen(states):
            slopes = slopes_at(targets.float() if objective.is_linear else head()[0])
            log_probs, gradients = head(
                lambda values, tokens: backward(values @ slopes[tokens]), statistics
            )
            if states.requires_grad:
                states.backward(torch.cat(gradients))
        else:
            # With a frozen head, each token's gradient can be taken first and weighted afterwards.
            log_probs, gradients = head(lambda values, _: values.sum().backward(), statistics)
            backward((states * (torch.cat(gradients) * slopes_at(log_probs)[:, None])).sum())
        return objective.loss(groups, log_probs.split(sizes))
