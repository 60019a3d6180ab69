"""The training objectives. Each sees only log-probabilities, and no micro-batches or ranks."""

import inspect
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
from runner.model.runtime import to_device


class Objective(ABC):
    """A training objective, which turns log-probabilities into the loss and other values to log.

    A group is the examples that the loss needs together, such as a DPO pair. A step's loss is the
    sum of its groups' losses, divided by the sum of the groups' weights. A subclass's constructor
    receives the recipe's `objective` keys that its parameters name.
    """

    needs_reference = False
    """Whether `loss` reads `Example.reference`, the log-probabilities of the starting model."""
    figures: tuple[str, ...] = ()
    """The names of the values that `loss` returns for logging besides the loss, such as `kl`."""
    is_linear = False
    """Whether the loss is linear in the log-probabilities, which saves a pass of the LM head."""
    temperature = 1.0
    """The number that the logits are divided by before the softmax."""

    def weight(self, group: Group) -> float:
        """Returns what this group of examples adds to the divisor of the step's summed loss."""
        return 1

    def is_idle(self, group: Group) -> bool:
        """Returns whether these examples add no loss or gradient, so that they can be skipped."""
        return False

    def for_step(self, groups: Sequence[Group]) -> Self:
        """Returns the objective for one step. Override it if the loss depends on the whole step."""
        return self

    @abstractmethod
    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        """Returns `"loss"` and the logged values named in `figures`, summed over a micro-batch.

        Each of `groups` holds examples that belong together, such as a DPO pair. `log_probs` has a
        tensor for each example, with a value for each trained token.
        """


class CrossEntropy(Objective):
    """The loss of supervised training, in which every trained token has the same weight."""

    is_linear = True

    def weight(self, group: Group) -> float:
        return group.trained_tokens

    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        return {"loss": -torch.cat(log_probs).sum()}


@dataclass
class Preference(Objective):
    """The base class of losses that rank a pair's chosen answer above its rejected one."""

    beta: float
    figures = ("train_accuracy", "margin")

    @abstractmethod
    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor:
        """Returns the score of one answer, from the log-probabilities of its tokens."""

    def pair_losses(self, margins: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        """Returns each pair's loss, from `beta` times the gap between its two answers' rewards."""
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
    """Direct preference optimization (Rafailov et al., 2023)."""

    needs_reference = True

    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor:
        assert reference is not None
        return log_probs.sum() - float(reference.sum())


@dataclass
class Simpo(Preference):
    """Simple preference optimization (Meng et al., 2024), which needs no reference model."""

    gamma: float

    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor:
        return log_probs.mean()

    def pair_losses(self, margins: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        return -logsigmoid(margins - self.gamma)


@dataclass
class Orpo(Preference):
    """Odds ratio preference optimization (Hong et al., 2024).

    Its cross-entropy term is the mean over the tokens of all chosen answers in a step.
    """

    tokens_per_answer: float = 1

    def for_step(self, groups: Sequence[Group]) -> Self:
        return replace(self, tokens_per_answer=fmean(len(pair.rows[0].targets) for pair in groups))

    def implicit_reward(self, log_probs: Tensor, reference: np.ndarray | None) -> Tensor:
        mean = log_probs.mean().clamp(max=-1e-7)  # A certain answer would have infinite odds.
        return mean - (-mean.expm1()).log()

    def pair_losses(self, margins: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        cross_entropy = -torch.stack([answer.sum() for answer in chosen]) / self.tokens_per_answer
        return cross_entropy - self.beta * logsigmoid(margins / self.beta)


@dataclass
class Grpo(Objective):
    """Group relative policy optimization (Shao et al., 2024), with DAPO's mean over all tokens.

    Samples are used once, by the model that generated them. So the ratio of the policy's
    probabilities to the sampler's is 1, is never clipped, and only carries the gradient.
    """

    beta: float
    temperature: float = 1.0

    def __post_init__(self) -> None:
        has_kl_term = self.beta > 0
        self.needs_reference = has_kl_term
        self.is_linear = not has_kl_term
        self.figures = ("kl",) if has_kl_term else ()

    def weight(self, group: Group) -> float:
        return group.trained_tokens

    def is_idle(self, group: Group) -> bool:
        return not self.beta and not any(row.advantage for row in group.rows)

    def loss(self, groups: Sequence[Group], log_probs: Sequence[Tensor]) -> dict[str, Tensor]:
        rows = [row for group in groups for row in group.rows]
        values = torch.cat(log_probs)
        advantages = np.repeat([row.advantage for row in rows], list(map(len, log_probs)))
        ratios = (values - values.detach()).exp()
        loss = -(_beside(values, advantages) * ratios).sum()
        if not self.beta:
            return {"loss": loss}
        gaps = _beside(values, np.hstack([np.asarray(row.reference) for row in rows])) - values
        divergence = ((gaps.exp() - gaps - 1) * ratios).sum()
        return {"loss": loss + self.beta * divergence, "kl": divergence}


def _beside(values: Tensor, array: np.ndarray) -> Tensor:
    """Returns the array as a tensor on the device of the float32 `values`."""
    return to_device(array.astype(np.float32), values.device)


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """Standardises the rewards of one prompt's samples. Equal rewards give exactly 0."""
    if np.ptp(rewards) == 0:
        return np.zeros(len(rewards))
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)


OBJECTIVES: dict[str, type[Objective]] = {
    "sft": CrossEntropy,
    "dpo": Dpo,
    "orpo": Orpo,
    "simpo": Simpo,
    "grpo": Grpo,
}


def objective_of(recipe: Recipe) -> Objective:
    objective_class = OBJECTIVES[recipe.objective.kind]
    names = set(inspect.signature(objective_class).parameters)
    return objective_class(**recipe.objective.model_dump(include=names))
