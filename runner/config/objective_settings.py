"""The recipe's `objective` section: the loss to minimise, the rows it needs, and its scores."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.config.scores import LOSSES, PREFERENCE_ACCURACY, REWARD, Rewards
from runner.config.section import Count, Section

RowKind = Literal["answers", "pairs", "prompts"]


class Sft(Section):
    """The `objective` section for supervised fine-tuning."""

    reads: ClassVar[RowKind] = "answers"
    """The kind of rows that the objective trains on."""
    scores: ClassVar[tuple[str, ...]] = LOSSES
    """The names of the scores that every evaluation computes. The first is the main one."""
    kind: Literal["sft"] = "sft"
    """Supervised fine-tuning minimises the cross-entropy of the trained tokens."""


class _PreferenceObjective(Section):
    """The base class of the objectives that train on pairs of a chosen and a rejected answer."""

    reads: ClassVar[RowKind] = "pairs"
    scores: ClassVar[tuple[str, ...]] = (*LOSSES, PREFERENCE_ACCURACY)


class Dpo(_PreferenceObjective):
    """The `objective` section for direct preference optimization (DPO)."""

    kind: Literal["dpo"]
    """DPO makes the chosen answer more likely and the rejected answer less likely, relative to the model that training started from."""
    beta: float = Field(0.1, gt=0)
    """DPO's beta. A higher value keeps the model closer to the one that training started from."""


class Orpo(_PreferenceObjective):
    """The `objective` section for odds ratio preference optimization (ORPO)."""

    kind: Literal["orpo"]
    """ORPO minimises the chosen answer's cross-entropy, plus a term that raises the odds of the chosen answer over the rejected one."""
    beta: float = Field(0.1, gt=0)
    """The weight of the odds-ratio term in ORPO's loss."""


class Simpo(_PreferenceObjective):
    """The `objective` section for simple preference optimization (SimPO)."""

    kind: Literal["simpo"]
    """SimPO raises the chosen answer's mean log-probability per token above that of the rejected answer."""
    beta: float = Field(2.0, gt=0)
    """The factor by which SimPO multiplies the gap between the two answers' mean log-probabilities."""
    gamma: float = Field(0.5, ge=0)
    """SimPO's target margin: training pushes the gap between the chosen and the rejected answer's mean log-probabilities, multiplied by `objective.beta`, above this value."""


class Grpo(Section):
    """The `objective` section for group relative policy optimization (GRPO)."""

    reads: ClassVar[RowKind] = "prompts"
    scores: ClassVar[tuple[str, ...]] = (REWARD,)
    kind: Literal["grpo"]
    """GRPO samples several answers to each prompt, and makes the answers with higher rewards more likely."""
    rewards: Rewards = []
    """GRPO's reward functions, each a built-in metric's name or your own `{_target_: module.function}`, as in `metrics`, which may also have TRL's signature. Each may have a `weight`, as in `{name: exact_match, weight: 2}`. The code of your own functions is hashed into the run's id, so editing it starts a new run."""
    samples: Annotated[Count, Field(ge=2, le=1024)] = 8
    """The number of answers that GRPO samples for each prompt in a step."""
    max_new_tokens: Count = 256
    """The most tokens in an answer that GRPO samples."""
    temperature: float = Field(1.0, gt=0)
    """The temperature at which answers are sampled during training."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL penalty, which keeps the model close to the one that training started from."""


Objective = Sft | Dpo | Orpo | Simpo | Grpo


def scores_that_differ(objectives: Iterable[dict[str, Any]]) -> set[str]:
    """Returns the names of the scores that cannot be compared among runs with these `objective`s.

    The loss differs in meaning between preference objectives, and GRPO's reward between different
    lists of reward functions.
    """
    preference_settings, reward_lists = set(), set()
    for settings in objectives:
        if settings["kind"] == "grpo":
            reward_lists.add(str(settings["rewards"]))
        elif settings["kind"] != "sft":
            preference_settings.add(str(settings))
    names = set()
    if len(preference_settings) > 1:
        names.add(LOSSES[0])
    if len(reward_lists) > 1:
        names.add(REWARD)
    return names
