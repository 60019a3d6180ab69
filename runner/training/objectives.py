"""What is minimised. An objective sees log-probabilities, and no passes, chunks or ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from runner.data.store import Group


class Objective(ABC):
    """A step's loss is the sum of its groups' losses, over the sum of their weights."""

    figures: tuple[str, ...] = ()
    """What `loss` returns beside the loss. Each is averaged like it, and logged."""
    is_linear = False
    """The loss is a weighted sum of log-probabilities, so one pass through the head is enough."""

    def weight(self, group: Group) -> float:
        return 1

    @abstractmethod
    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        """`"loss"` and the `figures`, each summed over `groups`, which may be any part of a step.

        `log_probs` has a tensor for each row of each group, with a value for each trained token.
        """


class CrossEntropy(Objective):
    """Supervised training: every trained token counts the same."""

    is_linear = True

    def weight(self, group: Group) -> float:
        return sum(len(row.targets) for row in group.rows)

    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"loss": -torch.cat(log_probs).sum()}
