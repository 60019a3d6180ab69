"""A run's held-out scores and sample answers while it trains, and its best weights so far."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from pydantic import Field
from torch import Tensor

from runner.data.rows import Prompt
from runner.errors import Diverged
from runner.evaluation.generation import Generator, Sampling
from runner.evaluation.metrics import LOSS, METRICS, scores_of, target_bytes
from runner.model import runtime
from runner.model.plan import RunPlan, trainable
from runner.runs.cache import cache_of
from runner.runs.summary import Scores
from runner.training.step import Step


class EvaluatorState(Scores):
    evaluated_step: int | None = None
    best_scores: dict[str, float] = Field(default_factory=dict)
    evaluations_since_best: int = 0


class Evaluator:
    def __init__(self, plan: RunPlan, step: Step, stored: dict[str, Any]) -> None:
        self.state = EvaluatorState.model_validate(stored)
        self.best_weights: dict[str, Tensor] = {}
        """Empty unless `train.keep_best` is set."""
        self._plan, self._step, self._weights = plan, step, trainable(step.model)

    def evaluate(self, number: int) -> dict[str, Any]:
        """What to record at step `number`: the scores, and the samples if there are any."""
        recipe, row = self._plan.recipe, {}
        if len(self._plan.data.eval):
            row = self._cached(number, "scores", partial(self._scores, number))
        self.state.scores = dict(row)
        if not number:
            self.state.initial_scores = dict(row)
        if recipe.samples.prompts and self._step.group.leads:
            asked = [recipe.samples.model_dump(), recipe.seed]
            row["samples"] = self._cached(number, asked, self._samples)
        return row

    def track_best(self, number: int) -> bool:
        """Takes note of the last scores. True once `train.patience` has run out."""
        state, train = self.state, self._plan.recipe.train
        state.evaluations_since_best += 1
        if state.scores.get(LOSS.name, math.inf) < state.best_scores.get(LOSS.name, math.inf):
            state.best_scores, state.best_step = state.scores, number
            state.evaluations_since_best = 0
            if train.keep_best:
                weights = self._weights.items()
                self.best_weights = {name: w.detach().to("cpu", copy=True) for name, w in weights}
        return state.evaluations_since_best >= (train.patience or math.inf)

    def finish(self) -> None:
        """A run's final scores are those of the weights that it returns."""
        if self.best_weights:
            self.state.scores = self.state.best_scores

    def _cached(self, number: int, asked: object, compute: Callable[[], Any]) -> Any:
        """A new adapter changes nothing yet, so runs on one base share their first evaluation."""
        plan, recipe = self._plan, self._plan.recipe
        changed = number or recipe.adds_tokens or recipe.train.init_from or not recipe.model.source
        if changed or recipe.train.callbacks or self._step.group.size > 1:
            return compute()
        base = [plan.resolved.only("model.", "hardware.", "corrections"), recipe.hardware.device]
        key = [*base, plan.data.key, recipe.adapter.kind == "none", list(METRICS), asked]
        return cache_of(recipe).value("baseline", key, compute)

    @cached_property
    def _text_bytes(self) -> int:
        return target_bytes(self._plan.data.eval.groups(), self._plan.vocabulary.tokenizer)

    def _scores(self, number: int) -> dict[str, float]:
        held_out = self._step.held_out(self._plan.data.eval.groups(), self._text_bytes)
        if not math.isfinite(held_out.loss):
            raise Diverged("held-out loss", held_out.loss, number)
        return scores_of(held_out)

    def _samples(self) -> list[dict[str, str]]:
        recipe, vocabulary, model = self._plan.recipe, self._plan.vocabulary, self._step.model
        self._step.release()
        generator = Generator(model.eval(), vocabulary.tokenizer, bool(vocabulary.template))
        sampling = Sampling(recipe.samples.max_new_tokens, seed=recipe.seed)
        with runtime.autocast(recipe.hardware):
            return [
                {"prompt": prompt, "text": generator.answer(Prompt.of(prompt), sampling).text}
                for prompt in recipe.samples.prompts
            ]
