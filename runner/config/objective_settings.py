"""The `objective` group: what is minimised, which rows that takes, and how it is scored."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from runner.config.scores import LOSSES, PREFERENCE_ACCURACY, REWARD, Rewards
from runner.config.section import Count, Section

RowKind = Literal["answers", "pairs", "prompts"]


class Sft(Section):
    reads: ClassVar[RowKind] = "answers"
    scores: ClassVar[tuple[str, ...]] = LOSSES
    """Those that every evaluation takes. The first is the one to go by."""
    kind: Literal["sft"] = "sft"
    """The cross-entropy of the trained tokens."""


class _OnPairs(Section):
    reads: ClassVar[RowKind] = "pairs"
    scores: ClassVar[tuple[str, ...]] = (*LOSSES, PREFERENCE_ACCURACY)


class Dpo(_OnPairs):
    kind: Literal["dpo"]
    """Makes the chosen answer likelier, and the rejected one less so, than the starting model has them."""
    beta: float = Field(0.1, gt=0)
    """Higher keeps the model nearer to the starting one."""


class Orpo(_OnPairs):
    kind: Literal["orpo"]
    """The chosen answer's cross-entropy, and a term for its odds against the rejected one."""
    beta: float = Field(0.1, gt=0)
    """The weight of the odds' term."""


class Simpo(_OnPairs):
    kind: Literal["simpo"]
    """Sets the two answers' mean log-probabilities apart."""
    beta: float = Field(2.0, gt=0)
    """The gap between them is multiplied by this."""
    gamma: float = Field(0.5, ge=0)
    """The margin that the product should pass."""


class Grpo(Section):
    reads: ClassVar[RowKind] = "prompts"
    scores: ClassVar[tuple[str, ...]] = (REWARD,)
    kind: Literal["grpo"]
    """Samples answers to each prompt, and makes those with the higher rewards likelier."""
    rewards: Rewards = []
    """As `metrics`, and each may add a `weight`, as in `{name: exact_match, weight: 2}`. Their code counts in the id."""
    samples: Annotated[Count, Field(ge=2, le=1024)] = 8
    """Answers to each prompt in a step."""
    max_new_tokens: Count = 256
    """The longest answer."""
    temperature: float = Field(1.0, gt=0)
    """The temperature of the samples."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the starting model."""


Objective = Sft | Dpo | Orpo | Simpo | Grpo


def scores_that_differ(objectives: Iterable[dict[str, Any]]) -> set[str]:
    """Those that mean something else under each of these objectives' settings."""
    settings = list(objectives)
    on_pairs = {str(each) for each in settings if each["kind"] not in ("sft", "grpo")}
    rewards = {str(each["rewards"]) for each in settings if each["kind"] == "grpo"}
    return {name for name, kinds in ((LOSSES[0], on_pairs), (REWARD, rewards)) if len(kinds) > 1}
