"""Loads a finished run's model or its base, and has a `Scorer` score it on each held-out set."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from runner.config.schema import Hardware, Recipe
from runner.data.templates import set_template
from runner.distributed.rank_launcher import with_sharding_ranks
from runner.errors import UserError
from runner.generation.answer_cache import AnswerCache
from runner.model import runtime
from runner.model.loader import LoadedModel, load_base, load_trained
from runner.runs import checksums, exports
from runner.runs.cache import cache_of
from runner.runs.checkpoints import WEIGHTS
from runner.runs.folder import Run
from runner.scoring.forecast_bands import calibration_of
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.reference import REFERENCE_FOLDER, ReferenceModel, Sums
from runner.scoring.scored_model import Scored
from runner.scoring.scorer import Scorer, objective_for
from runner.series.backtests import score_forecast_windows
from runner.series.calibration import BandCalibration


def load_reference(run: Run, hardware: Hardware) -> LoadedModel:
    """Loads a finished run's model as it was before its first step."""
    if run.recipe.starts_as_base:
        return load_base(run, hardware)
    folder = run.path / REFERENCE_FOLDER
    if fault := checksums.find_damage(folder, [WEIGHTS]):
        raise UserError(f"{folder} is damaged ({fault}), so pairs cannot be scored; see --fresh.")
    if run.adapter_dir.is_dir() and (fault := exports.find_damage(run, run.adapter_dir)):
        raise UserError(f"{run.adapter_dir} is damaged ({fault}); `merge` rebuilds it.")
    loaded = load_trained(run, hardware, merged=False, weights=folder / WEIGHTS)
    return replace(loaded, stamp=[loaded.stamp, REFERENCE_FOLDER])


@dataclass(frozen=True)
class ScoringJob:
    """Scores a finished run or its base, with only one model in memory at a time."""

    run: Run
    recipe: Recipe
    """The run's recipe, with the data and the metrics that are to be scored now."""
    sets: list[HeldOutSet]
    hardware: Hardware
    has_main_losses: bool = False
    """Whether to skip the losses on `data.eval` or `data.holdout`, as training has stored them."""
    wants_predictions: bool = False
    """Whether to answer the rows of `data.eval` or `data.holdout` even if no metric needs that."""

    def score(self, of_base: bool) -> Scored:
        return with_sharding_ranks(partial(self._score, of_base), self.hardware)

    def _score(self, of_base: bool) -> Scored:
        scored = Scored()
        with_losses = [held_out for held_out in self.sets if self._needs_losses(held_out)]
        references = {} if of_base else self._reference_sums(with_losses)
        if not of_base and self._merging_rounds and with_losses and with_losses[0].is_main:
            # Training took this set's losses on weights that no merge had rounded to 16 bits.
            self._score_unmerged(with_losses.pop(0), references, scored)
            if not (with_losses or self.wants_predictions or self.recipe.scorers):
                return scored
        if of_base:
            loaded = load_base(self.run, self.hardware)
        else:
            loaded = load_trained(self.run, self.hardware, merged=self._answers_merged)
        self._apply_template_settings(loaded)
        with runtime.configured(loaded.hardware):
            for held_out in self.sets:
                scorer = Scorer(self.recipe, held_out, loaded)
                if held_out in with_losses:
                    if of_base and scorer.objective.needs_reference:
                        references[held_out.name] = self._sums_of(scorer, loaded)
                    self._add_losses(scorer, references, of_base, scored)
                self._add_answers(scorer, loaded, of_base, scored)
        return scored

    @property
    def _merging_rounds(self) -> bool:
        """Whether merging the adapter changes the scores, by rounding the weights to 16 bits."""
        return self.hardware.precision != "fp32" and self.hardware.quantization == "none"

    @property
    def _has_unmerged_weights(self) -> bool:
        is_whole_model = self.run.recipe.adapter.kind == "none"
        return is_whole_model or exports.is_intact(self.run, self.run.adapter_dir)

    @property
    def _answers_merged(self) -> bool:
        """Whether to generate answers with the merged `model/`, and not the adapter on its base.

        The adapter is used if the run was scored unmerged, as a sweep's trials are, and merging
        would change those scores by rounding the weights.
        """
        trained = self.run.recipe
        was_unmerged = not trained.merge and trained.adapter.kind != "none"
        return not (self._merging_rounds and was_unmerged and self._has_unmerged_weights)

    def _needs_losses(self, held_out: HeldOutSet) -> bool:
        return bool(held_out.loss_names) and not (held_out.is_main and self.has_main_losses)

    def _apply_template_settings(self, loaded: LoadedModel) -> None:
        """Updates the chat template if `eval` was given another system prompt or template args."""
        data = self.recipe.data
        trained = self.run.recipe.data
        has_changed = data.system != trained.system or data.template_args != trained.template_args
        if loaded.chat and has_changed:
            set_template(loaded.tokenizer, data, keep_model_template=True)

    def _sums_of(self, scorer: Scorer, loaded: LoadedModel) -> Sums:
        reference = ReferenceModel(scorer.engine, loaded.stamp, cache_of(self.recipe))
        return reference.sums(scorer.examples)

    def _reference_sums(self, sets: list[HeldOutSet]) -> dict[str, Sums]:
        """Returns the reference model's summed log-probabilities by held-out set, for DPO."""
        due = [
            held_out for held_out in sets if objective_for(self.recipe, held_out).needs_reference
        ]
        if not due:
            return {}
        loaded = load_reference(self.run, self.hardware)
        self._apply_template_settings(loaded)
        with runtime.configured(loaded.hardware):
            return {
                held_out.name: self._sums_of(Scorer(self.recipe, held_out, loaded), loaded)
                for held_out in due
            }

    def _score_unmerged(
        self, held_out: HeldOutSet, references: dict[str, Sums], scored: Scored
    ) -> None:
        loaded = load_trained(self.run, self.hardware, merged=not self._has_unmerged_weights)
        self._apply_template_settings(loaded)
        with runtime.configured(loaded.hardware):
            self._add_losses(Scorer(self.recipe, held_out, loaded), references, False, scored)

    def _add_losses(
        self, scorer: Scorer, references: dict[str, Sums], of_base: bool, scored: Scored
    ) -> None:
        held_out = scorer.held_out
        if not of_base:
            scorer.warn_about_rows()
        scorer.reference = references.get(held_out.name)
        scored.add_losses(scorer, is_reference=of_base)

    def _add_answers(
        self, scorer: Scorer, loaded: LoadedModel, of_base: bool, scored: Scored
    ) -> None:
        held_out = scorer.held_out
        is_main = held_out.is_main
        wants_predictions = is_main and self.wants_predictions and not of_base
        if not (held_out.score_names or wants_predictions):
            return
        title = "Base" if of_base else self.run.id
        if not is_main:
            title += f", {held_out.name}"
        answer_cache = AnswerCache(title, cache_of(self.recipe).folder_of("answers"), loaded.stamp)
        scores = scorer.score(
            held_out.score_names, wants_predictions=wants_predictions, answer_cache=answer_cache
        )
        scored.add_answers(held_out, scores)
        if scores.forecasts is not None:
            self._add_calibrated_forecasts(held_out, scores.forecasts, loaded, of_base, scored)

    def _add_calibrated_forecasts(
        self,
        held_out: HeldOutSet,
        forecasts: np.ndarray,
        loaded: LoadedModel,
        of_base: bool,
        scored: Scored,
    ) -> None:
        """Scores the forecasts again with their bands calibrated on the run's held-out values."""
        windows = held_out.windows
        if held_out.is_main and held_out.digest == self.run.row_scores.sets.get(""):
            calibration = scored.calibration = BandCalibration.of(windows, forecasts)
        elif of_base:  # A base has no held-out values of its own, so each set calibrates itself.
            calibration = BandCalibration.of(windows, forecasts)
        else:
            calibration = scored.calibration or calibration_of(self.run, loaded)
        calibrated = np.array(list(map(calibration.apply, forecasts, windows)))
        rows = score_forecast_windows(windows, calibrated)
        scored.rows |= {held_out.prefix + name: values for name, values in rows.items()}
