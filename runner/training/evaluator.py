"""Decides what to score while a run trains, and tracks the best evaluation and its weights."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from pydantic import Field

from runner.config.private import hide
from runner.config.scores import REWARD, ScoreName
from runner.data.rows.row import Prompt
from runner.engine.engine import Engine
from runner.errors import Diverged
from runner.generation.decoding_settings import Sampling
from runner.generation.generator import Generator
from runner.model.loader import LoadedModel
from runner.model.plan import RunPlan
from runner.model.weights import Weights
from runner.runs.cache import cache_of
from runner.runs.summary import Rows, RowScores, Scores
from runner.scoring import sets
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.intervals import scores_of
from runner.scoring.metrics import LOSS, definitions_of, metric_named, metrics_of
from runner.scoring.reference import ReferenceModel
from runner.scoring.restrictions import choices_of
from runner.scoring.scorer import Scorer
from runner.system.console import log
from runner.training.starting_model import BASE_SETTINGS


class EvaluatorState(Scores):
    """What a checkpoint stores of a run's evaluations: the latest scores and the best so far."""

    evaluated_step: int | None = None
    best_scores: dict[str, float] = Field(default_factory=dict)
    evaluations_since_best: int = 0
    row_scores: RowScores = Field(default_factory=RowScores)
    best_rows: Rows = Field(default_factory=dict)


class Evaluator:
    """Scores the held-out losses during training, and `train.best_by` and `sweep.metric` too.

    Under GRPO, the rewards take the place of the losses. All other metrics are scored once, after
    training. Create an evaluator before a checkpoint is restored, because the reference model's
    scores are taken from the starting weights.
    """

    def __init__(
        self,
        plan: RunPlan,
        engine: Engine,
        stored: dict[str, Any],
        reference: ReferenceModel | None,
    ) -> None:
        recipe = plan.recipe
        self.state = EvaluatorState.model_validate(stored)
        self.best_by = metric_named(recipe.best_by, recipe.scorers)
        self.best_weights: Weights = {}
        """A copy of the weights at the best evaluation, if `train.keep_best` is set."""
        self._plan = plan
        self._engine = engine
        is_chat = bool(plan.vocabulary.template)
        self._loaded = LoadedModel(
            engine.model, plan.vocabulary.tokenizer, recipe.hardware, is_chat
        )
        held_out = HeldOutSet("", plan.scan)
        self._loss_scorer = Scorer(recipe, held_out, self._loaded, engine, plan.data)
        self._forget_best_of_other_definition()
        if reference:
            self._take_reference_scores(reference)

    def _forget_best_of_other_definition(self) -> None:
        """Starts the search for the best step anew if `train.best_by`'s metric has been revised."""
        state = self.state
        name = self.best_by.name
        set_name = self.best_by.held_out_set
        metrics = metrics_of(self._plan.recipe.scorers, f"{set_name}/" if set_name else "")
        is_unchanged = state.row_scores.definitions.get(name) == definitions_of(metrics).get(name)
        if state.best_scores and not is_unchanged:
            log.warning(f"This release defines {name} differently, so earlier steps do not count.")
            state.best_scores = {}
            state.evaluations_since_best = 0

    def _take_reference_scores(self, reference: ReferenceModel) -> None:
        self._loss_scorer.reference = reference.sums(self._plan.data.eval)
        for name in (self._plan.recipe.best_by, self._plan.recipe.sweep.metric):
            set_name = ScoreName.parse(name).held_out_set
            if set_name and self._scorers[set_name].objective.needs_reference:
                scorer = self._scorers[set_name]
                # The set's own engine pads its rows if their images need that.
                scorer.reference = replace(reference, engine=scorer.engine).sums(scorer.examples)

    @cached_property
    def _scorers(self) -> dict[str, Scorer]:
        """A scorer for each held-out set with its metrics, by the set's name."""
        recipe = self._plan.recipe
        return {
            held_out.name: Scorer(recipe, held_out, self._loaded, self._engine)
            for held_out in sets.held_out_sets(recipe)
        }

    def evaluate(self, step: int) -> dict[str, Any]:
        """Scores the model, and returns the scores and sample answers to record for this step."""
        recipe = self._plan.recipe
        state = self.state
        rows: Rows = {}
        if len(self._plan.data.eval):
            self._loss_scorer.held_out.describe_in(state.row_scores)
            if recipe.rewards:
                rows = self._score(REWARD, step)
            else:
                losses = partial(self._held_out_losses, step)
                rows = self._cached_at_start(step, recipe.objective.model_dump(), losses)
        if self.best_by.name not in (*rows, *recipe.objective.scores):
            rows |= self._score(self.best_by.name, step)
        state.row_scores.rows = rows
        state.scores = scores_of(rows, recipe.scorers)
        if step == 0:
            state.row_scores.initial_rows = rows
            state.initial_scores = state.scores
        record: dict[str, Any] = dict(state.scores)
        if recipe.samples.prompts:
            key = [recipe.samples.model_dump(), recipe.seed, recipe.data.choices, recipe.private]
            record["samples"] = self._cached_at_start(step, key, self._samples)
        return record

    def score_for_sweep(self, step: int) -> dict[str, float]:
        """Scores `sweep.metric` when a trial pauses, unless the last evaluation already has it."""
        recipe = self._plan.recipe
        if recipe.sweep.metric in ("auto", *self.state.scores, *recipe.objective.scores):
            return {}
        scores = scores_of(self._score(recipe.sweep.metric, step), recipe.scorers)
        self.state.scores = self.state.scores | scores
        return scores

    def track_best(self, step: int) -> bool:
        """Keeps the last evaluation if it is the best so far, and returns whether to stop early.

        Training stops after `train.patience` evaluations without a new best.
        """
        state = self.state
        train = self._plan.recipe.train
        state.evaluations_since_best += 1
        if self._cost(state.scores) < self._cost(state.best_scores):
            state.best_scores = state.scores
            state.best_step = step
            state.evaluations_since_best = 0
            if train.keep_best:
                state.best_rows = state.row_scores.rows
                self.best_weights = self._engine.copy_of_weights()
        return state.evaluations_since_best >= (train.patience or math.inf)

    def finish(self) -> None:
        """Reports the best evaluation's scores as the final ones, if `train.keep_best` is set."""
        if self.best_weights:
            self.state.scores = self.state.best_scores
            self.state.row_scores.rows = self.state.best_rows

    def _cost(self, scores: dict[str, float]) -> float:
        if self.best_by.name not in scores:
            return math.inf
        return self.best_by.cost(scores[self.best_by.name])

    def _cached_at_start(self, step: int, key: object, compute: Callable[[], Any]) -> Any:
        """Returns `compute()`, cached at step 0 for all runs with the same base model and data.

        A new adapter does not change the base's outputs, so such runs get the same result.
        """
        plan = self._plan
        recipe = plan.recipe
        is_base = step == 0 and recipe.starts_as_base and not recipe.train.callbacks
        if not is_base or self._engine.group.size > 1:
            return compute()
        base = [plan.resolved.only(*BASE_SETTINGS), recipe.hardware.device]
        whole_key = [*base, plan.data.key, recipe.adapter.kind == "none", key]
        return cache_of(recipe).value("baseline", whole_key, compute)

    def _held_out_losses(self, step: int) -> Rows:
        rows = self._loss_scorer.score([LOSS.name], is_reference=step == 0).rows
        loss = scores_of(rows, [])[LOSS.name]
        if not math.isfinite(loss):
            raise Diverged("held-out loss", loss, step)
        return rows

    def _score(self, name: str, step: int) -> Rows:
        """Returns one metric's per-row scores, and each reward's if `name` is the total reward."""
        parsed = ScoreName.parse(name)
        scorer = self._scorers[parsed.held_out_set]
        scorer.held_out.describe_in(self.state.row_scores)
        rows = scorer.score([name], is_reference=step == 0).rows
        return rows if parsed.metric == REWARD else {name: rows[name]}

    def _samples(self) -> list[dict[str, str]]:
        recipe = self._plan.recipe
        prompts = recipe.samples.prompts
        generator = Generator(
            self._loaded,
            choices_of(recipe),
            self._engine.new_decoder(),
            self._plan.scan.schema,
        )
        sampling = Sampling(recipe.samples.max_new_tokens, seed=recipe.seed)
        replies = generator.answers(list(map(Prompt.of, prompts)), sampling)
        samples = [
            {"prompt": prompt, "text": reply.text}
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        return hide(recipe.private, samples)
