"""A run's held-out scores and sample answers while it trains, and its best weights so far."""

import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

from pydantic import Field
from torch import Tensor

from runner.config.private import hide
from runner.config.scores import REWARD
from runner.data.rows.row import Prompt
from runner.data.tokenization import TokenizedData
from runner.engine.core import Step
from runner.errors import Diverged
from runner.generation.answer_cache import Journal
from runner.generation.generator import Generator
from runner.generation.sampling import Sampling
from runner.model.loader import LoadedModel
from runner.model.plan import RunPlan, trainable
from runner.runs.cache import cache_of
from runner.runs.summary import Rows, RowScores, Scores
from runner.scoring import sets
from runner.scoring.intervals import scores_of
from runner.scoring.losses import examples_of, loss_rows, measure, tokenized
from runner.scoring.metrics import LOSS, metric_named
from runner.scoring.predictions import predict, score_predictions
from runner.scoring.reference import PairReference, Sums
from runner.series.forecaster import score_forecasts


class EvaluatorState(Scores):
    evaluated_step: int | None = None
    best_scores: dict[str, float] = Field(default_factory=dict)
    evaluations_since_best: int = 0
    row_scores: RowScores = Field(default_factory=RowScores)
    best_rows: Rows = Field(default_factory=dict)


class Evaluator:
    """It takes the losses, and any score that steers the run. The others wait for the result."""

    def __init__(
        self, plan: RunPlan, step: Step, stored: dict[str, Any], reference: PairReference | None
    ) -> None:
        self.state = EvaluatorState.model_validate(stored)
        self.best_by = metric_named(plan.recipe.best_by, plan.recipe.scorers)
        self.best_weights: dict[str, Tensor] = {}
        """Empty unless `train.keep_best` is set."""
        self._plan, self._step, self._weights = plan, step, trainable(step.model)
        self._own_set = sets.HeldOutSet("", plan.scan)
        vocabulary, hardware = plan.vocabulary, plan.recipe.hardware
        self._loaded = LoadedModel(
            step.model, vocabulary.tokenizer, hardware, bool(vocabulary.template)
        )
        self._references: dict[str, Sums] = {}
        """DPO's, by set. They can be taken only now, before a checkpoint is restored."""
        if reference:
            self._references[""] = reference.sums(plan.data.eval)
            for name in {plan.recipe.best_by, plan.recipe.sweep.metric}:
                held_out = self._sets[name.partition("/")[0]] if "/" in name else None
                if held_out and held_out.scan.kind == "pairs":
                    data = tokenized(self._loaded, plan.recipe, held_out)[1]
                    self._references[held_out.name] = reference.sums(examples_of(held_out, data))

    def evaluate(self, number: int) -> dict[str, Any]:
        """What to record at step `number`: the scores, and the samples if there are any."""
        recipe, state, rows = self._plan.recipe, self.state, {}
        if len(self._plan.data.eval):
            state.row_scores.sets = {"": self._own_set.digest}
            if recipe.rewards:
                rows = self._rows_of(REWARD, (), number)
            else:
                rows = self._cached(
                    number, recipe.objective.model_dump(), partial(self._own_losses, number)
                )
        rows |= self._rows_of(self.best_by.name, [*rows, *recipe.objective.scores], number)
        state.row_scores.rows, state.scores = rows, scores_of(rows, recipe.scorers)
        if not number:
            state.row_scores.initial_rows, state.initial_scores = rows, state.scores
        row: dict[str, Any] = dict(state.scores)
        if recipe.samples.prompts and self._step.group.leads:
            asked = [recipe.samples.model_dump(), recipe.seed, recipe.data.choices, recipe.private]
            row["samples"] = self._cached(number, asked, self._samples)
        return row

    def score_for_sweep(self, number: int) -> dict[str, float]:
        """After `evaluate`, at a pause: what the trials are compared by."""
        recipe = self._plan.recipe
        rows = self._rows_of(
            recipe.sweep.metric, ["auto", *self.state.scores, *recipe.objective.scores], number
        )
        self.state.scores = self.state.scores | (scores := scores_of(rows, recipe.scorers))
        return scores

    def track_best(self, number: int) -> bool:
        """Takes note of the last scores. True once `train.patience` has run out."""
        state, train = self.state, self._plan.recipe.train
        state.evaluations_since_best += 1
        if self._cost(state.scores) < self._cost(state.best_scores):
            state.best_scores, state.best_step = state.scores, number
            state.evaluations_since_best = 0
            if train.keep_best:
                weights, state.best_rows = self._weights.items(), state.row_scores.rows
                self.best_weights = {name: w.detach().to("cpu", copy=True) for name, w in weights}
        return state.evaluations_since_best >= (train.patience or math.inf)

    def finish(self) -> None:
        """A run's final scores are those of the weights that it returns."""
        if self.best_weights:
            self.state.scores, self.state.row_scores.rows = (
                self.state.best_scores,
                self.state.best_rows,
            )

    def _cost(self, scores: dict[str, float]) -> float:
        return (
            self.best_by.cost(scores[self.best_by.name])
            if self.best_by.name in scores
            else math.inf
        )

    def _cached(self, number: int, asked: object, compute: Callable[[], Any]) -> Any:
        """A new adapter changes nothing yet, so runs on one base share their first evaluation."""
        plan, recipe = self._plan, self._plan.recipe
        if (
            number
            or not recipe.starts_as_base
            or recipe.train.callbacks
            or self._step.group.size > 1
        ):
            return compute()
        base = [
            plan.resolved.only("model.", "hardware.", "training_revision"),
            recipe.hardware.device,
        ]
        key = [*base, plan.data.key, recipe.adapter.kind == "none", asked]
        return cache_of(recipe).value("baseline", key, compute)

    def _losses(
        self, held_out: sets.HeldOutSet, loaded: LoadedModel, data: TokenizedData, number: int
    ) -> Rows:
        examples = examples_of(held_out, data)
        measured = measure(self._step, examples, self._references.get(held_out.name), not number)
        return loss_rows(measured, self._plan.recipe, held_out, examples, loaded.tokenizer)

    def _own_losses(self, number: int) -> Rows:
        rows = self._losses(self._own_set, self._loaded, self._plan.data, number)
        if not math.isfinite(loss := scores_of(rows, [])[LOSS.name]):
            raise Diverged("held-out loss", loss, number)
        return rows

    @cached_property
    def _sets(self) -> dict[str, sets.HeldOutSet]:
        return {each.name: each for each in sets.held_out_sets(self._plan.recipe)}

    def _rows_of(self, name: str, known: Collection[str], number: int) -> Rows:
        """Of that score, unless it is known. The reward comes with its parts."""
        if name in known:
            return {}
        held_out, recipe = self._sets[name.rpartition("/")[0]], self._plan.recipe
        if metric_named(name, recipe.scorers).forecasts:
            self._step.release()
            return {
                name: self._step.group.lead(partial(score_forecasts, self._loaded, held_out))[name]
            }
        loaded, data = tokenized(self._loaded, recipe, held_out)
        if name in held_out.loss_names:
            return {name: self._losses(held_out, loaded, data, number)[name]}
        parts = [each for each in held_out.metrics if each.weight is not None]
        is_sum = parts and name == held_out.prefix + REWARD
        metrics = parts if is_sum else [each for each in held_out.metrics if each.name == name]

        def answer() -> Rows:
            generator = Generator(loaded, held_out.choices)
            predictions = predict(generator, held_out, recipe.longest_answer, Journal())
            rows = score_predictions(held_out, predictions, metrics)
            return rows if is_sum else {name: rows[name]}

        self._step.release()
        return self._step.group.lead(answer)

    def _samples(self) -> list[dict[str, str]]:
        recipe, prompts = self._plan.recipe, self._plan.recipe.samples.prompts
        self._step.release()
        generator = Generator(self._loaded, sets.choices_of(recipe))
        sampling = Sampling(recipe.samples.max_new_tokens, seed=recipe.seed)
        replies = generator.answers(list(map(Prompt.of, prompts)), sampling)
        samples = [{"prompt": p, "text": r.text} for p, r in zip(prompts, replies, strict=True)]
        return hide(recipe.private, samples)
