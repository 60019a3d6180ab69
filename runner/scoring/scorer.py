"""Scores one model on one held-out set: during training, after it, and for `eval`."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from runner.config.schema import Recipe
from runner.config.scores import FORECAST_ERROR, REWARD
from runner.data.store import Group, StoredRows
from runner.data.tokenization import TokenizedData, warn_about_rows
from runner.distributed.ranks import ProcessGroup
from runner.engine.engine import SCORED_GROUPS_AT_A_TIME, Engine
from runner.engine.objectives import CrossEntropy, Objective, objective_of
from runner.generation.answer_cache import AnswerCache
from runner.generation.generator import Generator
from runner.generation.row_progress import RowProgress
from runner.model.feature_cache import FeatureCache
from runner.model.loader import LoadedModel
from runner.model.padding import padding_reason
from runner.model.vision import image_padding_reason, required_vision, vision_of
from runner.runs.cache import cache_of
from runner.runs.summary import DataCounts, Rows
from runner.scoring import losses
from runner.scoring.answer_scores import SetScores, score_predictions
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.metrics import Metric
from runner.scoring.predictions import predict
from runner.scoring.reference import Sums, with_references
from runner.series.backtests import score_forecast_windows
from runner.series.forecaster import SCORING_SAMPLES, Forecaster

_MICRO_BATCH_TOKENS = 2048


def objective_for(recipe: Recipe, held_out: HeldOutSet) -> Objective:
    """Returns the loss for a held-out set: the recipe's on preference pairs, else cross-entropy."""
    return objective_of(recipe) if held_out.scan.kind == "pairs" else CrossEntropy()


class Scorer:
    """Computes one model's scores for each row of a held-out set.

    Training passes the `Engine` that runs its model, and all its ranks then call `score` together.
    Without an engine, the scorer makes one for this process alone. Pass `data` if the set is
    already tokenized.
    """

    def __init__(
        self,
        recipe: Recipe,
        held_out: HeldOutSet,
        loaded: LoadedModel,
        engine: Engine | None = None,
        data: TokenizedData | None = None,
    ) -> None:
        self.held_out = held_out
        self.objective = objective_for(recipe, held_out)
        self.reference: Sums | None = None
        """The reference model's summed log-probabilities of `examples`. DPO's loss needs them."""
        self._recipe = recipe
        loaded = replace(loaded, reasoning=recipe.data.reasoning)
        self._loaded = losses.with_chat_template(loaded, recipe, held_out)
        self._given_engine = engine
        self._given_data = data
        if (vision := vision_of(loaded.model)) and not vision.cache:
            vision.cache = FeatureCache(cache_of(recipe))
        self._title = f"Scoring {held_out.name or 'the held-out rows'}"

    @cached_property
    def _data(self) -> TokenizedData:
        return self._given_data or losses.tokenized(self._loaded, self._recipe, self.held_out)

    @property
    def counts(self) -> DataCounts:
        """The counts of the tokenized data that the set is part of."""
        return self._data.counts

    @property
    def examples(self) -> StoredRows:
        """The held-out set's tokenized examples.

        A set that is not split off from the training data is tokenized as if its files were
        training data, so its examples are in the `train` part.
        """
        return self._data.eval if self.held_out.is_split_off else self._data.train

    @cached_property
    def engine(self) -> Engine:
        """The engine that computes log-probabilities of the set's examples."""
        pads_images = self.counts.images and image_padding_reason(self._loaded.model.config)
        if self._given_engine:
            return self._given_engine.with_padding() if pads_images else self._given_engine
        reason = padding_reason(self._loaded.model, self._loaded.hardware, self._data.row_capacity)
        return self._new_engine(padded=bool(reason or pads_images))

    @cached_property
    def _generating_engine(self) -> Engine:
        """The engine that generates answers and forecasts, for which the set is not tokenized."""
        return self._given_engine or self._new_engine(padded=False)

    def _new_engine(self, padded: bool) -> Engine:
        hardware = self._loaded.hardware
        tokens = hardware.tokens_per_pass or _MICRO_BATCH_TOKENS
        # Other ranks may be waiting for this one, but they take no part.
        return Engine(self._loaded.model, hardware, tokens, padded, group=ProcessGroup())

    def warn_about_rows(self) -> None:
        """Logs a warning for rows of the set that were cut or dropped in tokenizing."""
        # The main set's notes are given before any model is loaded.
        with_notes = not self.held_out.is_main
        warn_about_rows(self._data, self.held_out.scan, self._loaded.tokenizer, with_notes)

    def score(
        self,
        names: Collection[str],
        *,
        is_reference: bool = False,
        wants_predictions: bool = False,
        answer_cache: AnswerCache | None = None,
    ) -> SetScores:
        """Returns the per-row scores of the metrics in `names`, and of any computed with them.

        `is_reference` says that the model is DPO's reference model itself, so that the two answers
        of every preference pair tie.
        """
        held_out = self.held_out
        answer_cache = answer_cache or AnswerCache(title_if_long=self._title)
        scores = SetScores()
        if any(name in names for name in held_out.loss_names):
            scores.rows |= self._losses(is_reference)
        if held_out.forecasts and held_out.prefix + FORECAST_ERROR in names:
            scores.forecasts = self.forecast(answer_cache.title)
        if scores.forecasts is not None:
            rows = score_forecast_windows(held_out.windows, scores.forecasts)
            scores.rows |= {held_out.prefix + name: values for name, values in rows.items()}
        metrics = self._metrics_for(names)
        if metrics or wants_predictions:
            if held_out.scan.images and self._recipe.data.bad_rows == "stop":
                required_vision(self._loaded.model).processor.require_support()
            engine = self._generating_engine
            generator = Generator(
                self._loaded, held_out.choices, engine.new_decoder(), held_out.scan.schema
            )
            limit = self._recipe.longest_answer
            predictions = predict(generator, held_out, limit, answer_cache)
            on_this_device = self._recipe.replace(hardware=self._loaded.hardware)
            # A user's metric may have side effects, so only one rank calls it.
            answered = engine.group.run_on_leader(
                partial(score_predictions, on_this_device, held_out, predictions, metrics)
            )
            scores = replace(answered, rows=scores.rows | answered.rows, forecasts=scores.forecasts)
        return scores

    def _metrics_for(self, names: Collection[str]) -> list[Metric]:
        """Returns the set's metrics in `names`, and all rewards if `names` has the total reward."""
        wants_reward = self.held_out.prefix + REWARD in names
        return [
            metric
            for metric in self.held_out.metrics
            if metric.name in names or (wants_reward and metric.weight is not None)
        ]

    def _losses(self, is_reference: bool) -> Rows:
        groups: Iterable[Group] = self.examples.groups()
        if self.objective.needs_reference:
            assert self.reference is not None
            groups = map(with_references, groups, self.reference.values())
        scored: Iterable[tuple[Group, list[Tensor]]]
        if self.objective.needs_reference and is_reference:
            scored = ((pair, [torch.tensor(row.reference) for row in pair.rows]) for pair in groups)
        else:
            if self._given_engine and self.engine is not self._given_engine:
                self._given_engine.release()
            progress = RowProgress(self._title, "", len(self.examples))
            scored = progress.following(self.engine.log_probs(groups), SCORED_GROUPS_AT_A_TIME)
        tokenizer = self._loaded.tokenizer
        rows = losses.loss_rows(scored, self.objective, self.held_out, self.examples, tokenizer)
        if self.engine is not self._given_engine:
            self.engine.release()
        return rows

    def forecast(self, title: str) -> np.ndarray | None:
        """Forecasts the held-out windows of numeric series, in the order of `held_out.windows`.

        The result is None if the tokenizer lacks the tokens that stand for a series' values.
        """
        settings = self.held_out.scan.data.series
        if not self._loaded.tokenizer.get_added_vocab().keys() >= set(settings.tokens()):
            return None
        windows = self.held_out.windows
        forecaster = Forecaster(
            self._loaded, settings, SCORING_SAMPLES, decoder=self._generating_engine.new_decoder()
        )
        return forecaster.forecast([window.past for window in windows], settings.horizon, title)
