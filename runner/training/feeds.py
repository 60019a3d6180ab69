"""Supplies each training step's examples.

They are the tokenized training rows, for DPO with the reference model's log-probabilities, or for
GRPO newly sampled answers.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from transformers import set_seed

from runner.config.objective_settings import Grpo
from runner.config.scores import REWARD
from runner.data.images.tokens import images_in, with_own_ids, with_placeholders
from runner.data.store import IGNORED, Example, Group
from runner.engine.engine import Engine
from runner.engine.objectives import advantages_of
from runner.generation.answer_cache import Generated
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.model.loader import LoadedModel
from runner.model.plan import RunPlan
from runner.runs.cache import digest_value
from runner.scoring.answer_scores import score_answers
from runner.scoring.held_out_set import Question
from runner.scoring.metrics import metrics_of
from runner.scoring.predictions import prediction_of
from runner.scoring.reference import ReferenceModel, with_references
from runner.scoring.user_functions import TrainingProgress
from runner.training.starting_model import TokenReference, reference_at_start

Tokens = list[int]


@dataclass
class Batch:
    """The examples of one optimizer step."""

    groups: list[Group] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    """Values to log about GRPO's samples, such as their reward, each summed over the prompts."""
    unscored: dict[str, float] = field(default_factory=dict)
    """How many prompts' worth of samples each of `figures` leaves out, as their reward is None."""


class Feed:
    """Gives each training step its examples from the tokenized training data.

    Create a feed before a checkpoint is restored, as subclasses need the starting weights.
    """

    reference: ReferenceModel | None = None
    """The model before step 1, if the objective uses it as a reference for the training rows."""

    def __init__(self, plan: RunPlan, engine: Engine) -> None:
        self._plan = plan
        self._engine = engine

    def batch(self, rows: list[int], step: int) -> Batch:
        """Returns the examples of a step, given the indices of its training rows."""
        return Batch(list(self._plan.data.train.groups(rows)))


class ReferenceFeed(Feed):
    """Gives each step its preference pairs with the starting model's log-probabilities, for DPO."""

    def __init__(self, plan: RunPlan, engine: Engine) -> None:
        super().__init__(plan, engine)
        self.reference = reference_at_start(plan, engine)
        # A callback that ends an epoch early can lead to any row, and not only to the planned ones.
        needed = None
        if not plan.recipe.train.callbacks:
            steps = range(plan.batches.steps)
            needed = sorted({row for step in steps for row in plan.batches.rows(step)})
        self._sums = self.reference.sums(plan.data.train, needed)

    def batch(self, rows: list[int], step: int) -> Batch:
        groups = super().batch(rows, step).groups
        pairs = zip(groups, rows, strict=True)
        return Batch([with_references(group, self._sums[row]) for group, row in pairs])


class SampleFeed(Feed):
    """Samples and rewards answers to each prompt, for GRPO.

    The samples depend only on the seed, the step and the weights, so a resumed run gets the same.
    """

    def __init__(self, plan: RunPlan, engine: Engine) -> None:
        super().__init__(plan, engine)
        recipe = plan.recipe
        assert isinstance(recipe.objective, Grpo)
        self._settings = recipe.objective
        self._rewards = metrics_of(recipe.rewards)
        loaded = LoadedModel(engine.model, plan.vocabulary.tokenizer, recipe.hardware, chat=True)
        self._generator = Generator(loaded, decoder=engine.new_decoder())
        self._start = TokenReference(recipe, engine) if engine.objective.needs_reference else None

    def batch(self, rows: list[int], step: int) -> Batch:
        seed = int(digest_value([self._plan.recipe.seed, step])[:8], 16)
        examples = map(self._plan.data.train.__getitem__, rows)
        prompts = [with_own_ids(each.input_ids.tolist(), each.images) for each in examples]
        answers = self._sample(prompts, seed)
        rewards = self._engine.group.run_on_leader(
            partial(self._reward, rows, prompts, answers, seed, step)
        )
        groups = list(map(_group_of_samples, prompts, answers, rewards[REWARD]))
        if self._start:
            groups = self._start.add_to(groups)
        by_sample = self._figures(answers, rewards)
        figures = {
            name: float(np.nan_to_num(each).mean(1).sum()) for name, each in by_sample.items()
        }
        unscored = {name: float(np.isnan(each).mean(1).sum()) for name, each in by_sample.items()}
        return Batch(groups, figures, {name: share for name, share in unscored.items() if share})

    def _sample(self, prompts: list[Tokens], seed: int) -> list[list[Tokens]]:
        """Samples `objective.samples` answers to each prompt.

        A prompt that occurs twice in `prompts` gets independent samples for each occurrence.
        """
        settings = self._settings
        sampling = Sampling(settings.max_new_tokens, settings.temperature, top_k=0, seed=seed)
        repeated = [prompt for prompt in prompts for _ in range(settings.samples)]
        answers = list(self._generator.tokens(repeated, sampling))
        starts = range(0, len(answers), settings.samples)
        return [answers[start : start + settings.samples] for start in starts]

    @cached_property
    def _questions(self) -> list[Question]:
        """The training rows with all their original fields, which reward functions receive."""
        rows = [row for _, row, held_out in self._plan.scan.rows(every_field=True) if not held_out]
        numbers = self._plan.data.train.row_numbers().tolist()
        return [Question.of(number, rows[number]) for number in numbers]

    def _reward(
        self,
        rows: list[int],
        prompts: list[Tokens],
        answers: list[list[Tokens]],
        seed: int,
        step: int,
    ) -> dict[str, np.ndarray]:
        """Returns each reward and their weighted sum, as arrays of shape (prompts, samples).

        NaN stands for a reward that does not apply to a sample.
        """
        predictions = [
            prediction_of(self._generator, self._questions[row], prompt, Generated(answer, None))
            for row, prompt, samples in zip(rows, prompts, answers, strict=True)
            for answer in samples
        ]
        set_seed(seed)  # A user's function may use random numbers.
        progress = TrainingProgress(step, self._plan.batches.steps)
        by_name = score_answers(predictions, self._rewards, progress, self._plan.recipe)
        return {
            name: np.array([score.value for score in scores], float).reshape(len(rows), -1)
            for name, scores in by_name.items()
        }

    def _figures(
        self, answers: list[list[Tokens]], rewards: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Returns GRPO's values to log, such as the rewards, with a row for each prompt."""
        by_sample: dict[str, Any] = {f"train_{name}": values for name, values in rewards.items()}
        by_sample["answer_tokens"] = [list(map(len, samples)) for samples in answers]
        by_sample["answers_cut"] = [
            [not self._generator.ended(answer) for answer in samples] for samples in answers
        ]
        by_sample["equal_groups"] = [[not _advantages(group).any()] for group in rewards[REWARD]]
        return {name: np.array(values, float) for name, values in by_sample.items()}


def _advantages(rewards: np.ndarray) -> np.ndarray:
    """Returns each sample's advantage. As in TRL, one without a reward gets 0 and is left out."""
    advantages = np.zeros(len(rewards))
    has_reward = ~np.isnan(rewards)
    if has_reward.any():
        advantages[has_reward] = advantages_of(rewards[has_reward])
    return advantages


def _group_of_samples(prompt: Tokens, answers: list[Tokens], rewards: np.ndarray) -> Group:
    unlabelled = [IGNORED] * len(prompt)
    start, images = with_placeholders(prompt), images_in(prompt)
    rows = (
        Example(np.array(start + answer), np.array(unlabelled + answer), None, advantage, images)
        for answer, advantage in zip(answers, _advantages(rewards).tolist(), strict=True)
    )
    return Group(tuple(rows), divisible=True)


def feed_for(plan: RunPlan, engine: Engine) -> Feed:
    """Returns the source of each step's examples that the recipe's objective needs.

    GRPO samples answers, DPO adds reference log-probabilities, and the others use the data as is.
    """
    if plan.recipe.objective.reads == "prompts":
        return SampleFeed(plan, engine)
    if engine.objective.needs_reference:
        return ReferenceFeed(plan, engine)
    return Feed(plan, engine)
