"""What is minimised. An objective sees log-probabilities, and no passes, chunks or ranks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from runner.config.schema import Recipe
from runner.data.store import Group


class Objective(ABC):
    """A step's loss is the sum of its groups' losses, over the sum of their weights."""

    figures: tuple[str, ...] = ()
    """What `loss` returns beside the loss. Each is averaged like it, and logged."""
    is_linear = False
    """The loss's slopes do not depend on the log-probabilities, so they are known beforehand."""
    temperature = 1.0
    """The logits are divided by this."""

    def weight(self, group: Group) -> float:
        return 1

    def is_idle(self, group: Group) -> bool:
        """Whether it adds only its weight, so that the model need not see it."""
        return False

    def for_step(self, groups: Sequence[Group]) -> Self:
        """The objective for any part of these groups, if it depends on them all."""
        return self

    @abstractmethod
    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        """`"loss"` and the `figures`, each summed over `groups`, which may be any part of a step.

        `log_probs` has a tensor for each row of each group, with a value for each trained token.
        """


class CrossEntropy(Objective):
    """Supervised training: every trained token counts the same."""

    is_linear = True

    def weight(self, group: Group) -> float:
        return group.trained_tokens

    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"loss": -torch.cat(log_probs).sum()}


@dataclass
class Preference(Objective):
    """Each group is a chosen and a rejected answer, and the first should get the higher reward."""

    beta: float
    figures = ("train_accuracy", "margin")

    @abstractmethod
    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor: ...

    def pair_losses(self, margins: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        return -logsigmoid(margins)

    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        references = (row.reference for group in groups for row in group.rows)
        rewards = torch.stack(list(map(self.implicit_reward, log_probs, references)))
        margins = self.beta * (rewards[::2] - rewards[1::2])
        return {
            "loss": self.pair_losses(margins, log_probs[::2]).sum(),
            "train_accuracy": ((1 + margins.sign()) / 2).sum(),  # A tie counts half.
            "margin": margins.sum(),
        }


class Dpo(Preference):
    """Rafailov et al., 2023."""

    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor:
        assert reference is not None
        return log_probs.sum() - float(reference.sum())


@dataclass
class Simpo(Preference):
    """Meng et al., 2024."""

    gamma: float

    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor:
        return log_probs.mean()

    def pair_losses(self, margins: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        return -logsigmoid(margins - self.gamma)


@dataclass
class Orpo(Preference):
    """Hong et al., 2024. Its cross-entropy is the mean over all of a step's chosen tokens."""

    tokens_per_answer: float = 1

    def for_step(self, groups: Sequence[Group]) -> Self:
        return replace(self, tokens_per_answer=fmean(len(each.rows[0].targets) for each in groups))

    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor:
        mean = log_probs.mean().clamp(max=-1e-7)  # A certain answer would have infinite odds.
        return mean - (-mean.expm1()).log()

    def pair_losses(self, margins: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        cross_entropy = -torch.stack([each.sum() for each in chosen]) / self.tokens_per_answer
        return cross_entropy - self.beta * logsigmoid(margins / self.beta)


class Grpo(Objective):
    """Shao et al., 2024, with every answer token of a step counting the same, as in DAPO.

    Samples are used once, by the model that drew them. So the ratio of its probabilities to the
    sampler's is 1, is never clipped, and only carries the gradient.
    """

    def __init__(self, beta: float, temperature: float) -> None:
        self.beta, self.temperature = beta, temperature
        self.is_linear, self.figures = not beta, ("kl",) * bool(beta)

    def weight(self, group: Group) -> float:
        return group.trained_tokens

    def is_idle(self, group: Group) -> bool:
        return not self.beta and not any(row.advantage for row in group.rows)

    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        rows, values = [row for group in groups for row in group.rows], torch.cat(log_probs)
        advantages = np.repeat([row.advantage for row in rows], list(map(len, log_probs)))
        ratios = (values - values.detach()).exp()
        loss = -(values.new_tensor(advantages) * ratios).sum()
        if not self.beta:
            return {"loss": loss}
        gaps = values.new_tensor(np.hstack([np.asarray(row.reference) for row in rows])) - values
        divergence = ((gaps.exp() - gaps - 1) * ratios).sum()
        return {"loss": loss + self.beta * divergence, "kl": divergence}


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """The rewards of one prompt's samples, standardised. Equal ones give exactly 0."""
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4) * (np.ptp(rewards) > 0)


def objective_of(recipe: Recipe) -> Objective:
    kinds = {"sft": CrossEntropy, "dpo": Dpo, "orpo": Orpo, "simpo": Simpo, "grpo": Grpo}
    settings = recipe.objective.model_dump(include={"beta", "gamma", "temperature"})
    return kinds[recipe.objective.kind](**settings)
