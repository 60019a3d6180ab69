"""Where a step's groups come from: stored rows, pairs with their reference, or new samples."""

import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from transformers import set_seed

from runner.config.objective_settings import Grpo
from runner.config.scores import REWARD
from runner.data.store import IGNORED, Example, Group
from runner.engine.core import Step
from runner.engine.objectives import advantages_of
from runner.generation.generator import Generator
from runner.generation.sampling import Sampling
from runner.model.loader import LoadedModel
from runner.model.plan import RunPlan
from runner.runs.cache import digest_value
from runner.scoring.metrics import metrics_of
from runner.scoring.predictions import prediction_of, reward_of
from runner.scoring.reference import PairReference, TokenReference, with_references
from runner.scoring.sets import Question


@dataclass
class Batch:
    groups: list[Group] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    """To be logged, each summed over the groups."""


class Feed:
    """It is made while the model still has its starting weights."""

    reference: PairReference | None = None

    def __init__(self, plan: RunPlan, step: Step) -> None:
        self._plan, self._step = plan, step

    def batch(self, rows: list[int], number: int) -> Batch:
        """For step `number`, which has these training rows."""
        return Batch(list(self._plan.data.train.groups(rows)))


class ReferencedPairs(Feed):
    def __init__(self, plan: RunPlan, step: Step) -> None:
        super().__init__(plan, step)
        self.reference = PairReference(plan, step.model)
        batches, rows = plan.batches, plan.data.train
        reached = {row for number in range(batches.steps) for row in batches.rows(number)}
        # A callback that ends an epoch early leads on to other rows.
        wanted = None if plan.recipe.train.callbacks else sorted(reached)
        self._sums = self.reference.sums(rows, wanted)

    def batch(self, rows: list[int], number: int) -> Batch:
        pairs = super().batch(rows, number).groups
        return Batch(list(map(with_references, pairs, map(self._sums.__getitem__, rows))))


class Samples(Feed):
    """They follow from the seed, the step and the weights, so a resumed run draws the same."""

    def __init__(self, plan: RunPlan, step: Step) -> None:
        super().__init__(plan, step)
        recipe = plan.recipe
        assert isinstance(recipe.objective, Grpo)
        self._settings, self._rewards = recipe.objective, metrics_of(recipe.rewards)
        loaded = LoadedModel(step.model, plan.vocabulary.tokenizer, recipe.hardware, chat=True)
        self._generator = Generator(loaded)
        self._start = TokenReference(recipe, step) if self._settings.beta else None

    def batch(self, rows: list[int], number: int) -> Batch:
        seed = int(digest_value([self._plan.recipe.seed, number])[:8], 16)
        prompts = [self._plan.data.train[row].input_ids.tolist() for row in rows]
        answers = self._sample(prompts, seed)
        scores = self._step.group.lead(partial(self._score, rows, prompts, answers, seed))
        groups = list(map(_group, prompts, answers, scores[REWARD]))
        measures: dict[str, Any] = {f"train_{name}": each for name, each in scores.items()} | {
            "answer_tokens": [list(map(len, own)) for own in answers],
            "answers_cut": [[not self._generator.ended(each) for each in own] for own in answers],
            "equal_groups": np.ptp(scores[REWARD], axis=1, keepdims=True) == 0,
        }
        figures = {name: float(np.mean(each, 1).sum()) for name, each in measures.items()}
        return Batch(self._start.add_to(groups) if self._start else groups, figures)

    def _sample(self, prompts: list[list[int]], seed: int) -> list[list[list[int]]]:
        """One rank draws all of a prompt's answers, so that a repeated prompt gets new ones."""
        settings, group = self._settings, self._step.group
        sampling = Sampling(settings.max_new_tokens, settings.temperature, top_k=0, seed=seed)
        own = [*dict.fromkeys(map(tuple, prompts))][group.rank :: group.size]
        times = Counter(map(tuple, prompts))
        wanted = [(each, n) for each in own for n in range(times[each] * settings.samples)]
        self._step.release()
        written = self._generator.tokens([list(prompt) for prompt, _ in wanted], sampling)
        found = group.gather(dict(zip(wanted, written, strict=True)))
        numbers = {prompt: iter(range(n * settings.samples)) for prompt, n in times.items()}
        return [
            [found[prompt, next(numbers[prompt])] for _ in range(settings.samples)]
            for prompt in map(tuple, prompts)
        ]

    @cached_property
    def _questions(self) -> list[Question]:
        """Of the stored training rows. A reward gets a row's own fields, which no token holds."""
        read = [row for _, row, held_out in self._plan.scan.rows(every_field=True) if not held_out]
        return [Question.of(n, read[n]) for n in self._plan.data.train.row_numbers().tolist()]

    def _score(
        self, rows: list[int], prompts: list[list[int]], answers: list[list[list[int]]], seed: int
    ) -> dict[str, np.ndarray]:
        """Each reward and their weighted sum, by prompt and sample."""
        predictions = [
            prediction_of(self._generator, self._questions[row], prompt, written)
            for row, prompt, own in zip(rows, prompts, answers, strict=True)
            for written in own
        ]
        set_seed(seed)  # A user's function may draw at random, and may print.
        with redirect_stdout(sys.stderr):
            scores = {
                reward: np.reshape([reward.of_row(x)[0] for x in predictions], (len(rows), -1))
                for reward in self._rewards
            }
        return {REWARD: reward_of(scores)} | {each.name: x for each, x in scores.items()}


def _group(prompt: list[int], answers: list[list[int]], rewards: np.ndarray) -> Group:
    unlabelled = [IGNORED] * len(prompt)
    rows = (
        Example(np.array(prompt + answer), np.array(unlabelled + answer), advantage=advantage)
        for answer, advantage in zip(answers, advantages_of(rewards).tolist(), strict=True)
    )
    return Group(tuple(rows), divisible=True)


def feed_for(plan: RunPlan, step: Step) -> Feed:
    kind = {"dpo": ReferencedPairs, "grpo": Samples}.get(plan.recipe.objective.kind, Feed)
    return kind(plan, step)
