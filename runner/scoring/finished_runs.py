"""Loads a finished run's model or its base, and scores it on held-out sets."""

from dataclasses import dataclass, field

from runner.config.schema import Hardware, Recipe
from runner.data.templates import set_template
from runner.data.tokenization import TokenizedData
from runner.engine.core import Step
from runner.engine.ranks import ProcessGroup
from runner.generation.answer_cache import Journal
from runner.generation.generator import Generator
from runner.model import runtime
from runner.model.loader import LoadedModel, load_base, load_trained
from runner.model.padding import padding_reason
from runner.runs import exports
from runner.runs.cache import cache_of
from runner.runs.folder import Run
from runner.runs.summary import Rows
from runner.scoring.losses import examples_of, loss_rows, measure, tokenized
from runner.scoring.metrics import Prediction
from runner.scoring.predictions import in_digest_order, predict, score_predictions
from runner.scoring.reference import Sums, load_reference, sums_of
from runner.scoring.sets import HeldOutSet
from runner.series.forecaster import score_forecasts

_TOKENS_PER_PASS = 2048


@dataclass
class Scored:
    rows: Rows = field(default_factory=dict)
    examples: int = 0
    """In the run's own set, as are the predictions."""
    predictions: list[Prediction] = field(default_factory=list)
    by_place: dict[int, Prediction] = field(default_factory=dict)
    """The same, by their rows' places among the losses."""


@dataclass(frozen=True)
class Job:
    run: Run
    recipe: Recipe
    """The run's, with the data and the metrics to score now."""
    sets: list[HeldOutSet]
    hardware: Hardware
    has_main_losses: bool = False
    """Training has taken them, and has warned about those rows."""
    wants_predictions: bool = False

    def score(self, of_base: bool) -> Scored:
        found, references = Scored(), {} if of_base else self._references()
        with_losses = [each for each in self.sets if self._needs_losses(each)]
        if not of_base and self._is_rounded and with_losses and not with_losses[0].name:
            # Training took this set's losses, on weights that no merge had rounded to 16 bits.
            unmerged = load_trained(self.run, self.hardware, merged=not self._has_unmerged_weights)
            self._score_sets(unmerged, [with_losses.pop(0)], [], False, references, found)
            del unmerged
            if not (with_losses or self.wants_predictions or self.recipe.scorers):
                return found
        if of_base:
            loaded = load_base(self.run, self.hardware)
        else:
            loaded = load_trained(self.run, self.hardware, merged=self._answers_merged)
        self._score_sets(loaded, with_losses, self.sets, of_base, references, found)
        return found

    @property
    def _is_rounded(self) -> bool:
        """Whether merging moves the scores, as it does by rounding the weights to 16 bits."""
        return self.hardware.precision != "fp32" and self.hardware.quantization == "none"

    @property
    def _has_unmerged_weights(self) -> bool:
        is_whole_model = self.run.recipe.adapter.kind == "none"
        return is_whole_model or exports.is_whole(self.run, self.run.adapter_dir)

    @property
    def _answers_merged(self) -> bool:
        """A sweep's winner was scored before it was merged, and is always scored that way."""
        trained = self.run.recipe
        was_unmerged = not trained.merge and trained.adapter.kind != "none"
        return not (self._is_rounded and was_unmerged and self._has_unmerged_weights)

    def _score_sets(
        self,
        loaded: LoadedModel,
        with_losses: list[HeldOutSet],
        with_answers: list[HeldOutSet],
        of_base: bool,
        references: dict[str, Sums],
        found: Scored,
    ) -> None:
        loaded = self._with_template(loaded)
        with runtime.configured(loaded.hardware):
            for held_out in self.sets:
                if held_out in with_losses:
                    self._score_losses(loaded, held_out, of_base, references, found)
                if held_out in with_answers:
                    self._score_answers(loaded, held_out, of_base, found)

    def _with_template(self, loaded: LoadedModel) -> LoadedModel:
        data, trained = self.recipe.data, self.run.recipe.data
        if loaded.chat and (data.system, data.template_args) != (
            trained.system,
            trained.template_args,
        ):
            set_template(loaded.tokenizer, data, keep_own=True)
        return loaded

    def _needs_losses(self, held_out: HeldOutSet) -> bool:
        return bool(held_out.loss_names and (held_out.name or not self.has_main_losses))

    def _needs_reference(self, held_out: HeldOutSet) -> bool:
        return self.recipe.objective.kind == "dpo" and held_out.scan.kind == "pairs"

    def _step(self, loaded: LoadedModel, data: TokenizedData) -> Step:
        model, hardware = loaded.model, loaded.hardware
        padded = padding_reason(model, hardware, data.row_capacity)
        limit = hardware.tokens_per_pass or _TOKENS_PER_PASS
        # Other ranks may be waiting for this one, but take no part.
        return Step(model, hardware, limit, bool(padded), group=ProcessGroup())

    def _sums(self, loaded: LoadedModel, held_out: HeldOutSet) -> Sums:
        """Kept, so that the base and the runs on it do not each take them."""
        data = tokenized(loaded, self.recipe, held_out)[1]
        examples = examples_of(held_out, data)

        def compute() -> list[list[float]]:
            found = sums_of(step := self._step(loaded, data), examples.groups())
            step.release()
            return found

        key = [loaded.stamp, examples.key]
        return dict(enumerate(cache_of(self.recipe).value("reference", key, compute)))

    def _references(self) -> dict[str, Sums]:
        """DPO's, by set. Its model is gone again before the run's own is loaded."""
        due = [
            each for each in self.sets if self._needs_losses(each) and self._needs_reference(each)
        ]
        if not due:
            return {}
        loaded = self._with_template(load_reference(self.run, self.hardware))
        with runtime.configured(loaded.hardware):
            return {each.name: self._sums(loaded, each) for each in due}

    def _score_losses(
        self,
        loaded: LoadedModel,
        held_out: HeldOutSet,
        of_base: bool,
        references: dict[str, Sums],
        found: Scored,
    ) -> None:
        loaded, data = tokenized(loaded, self.recipe, held_out, warn=not of_base)
        examples, reference = examples_of(held_out, data), references.get(held_out.name)
        if of_base and self._needs_reference(held_out):
            reference = self._sums(loaded, held_out)
        measured = measure(step := self._step(loaded, data), examples, reference, of_base)
        found.rows |= loss_rows(measured, self.recipe, held_out, examples, loaded.tokenizer)
        step.release()
        found.examples += len(examples) * (not held_out.name)

    def _score_answers(
        self, loaded: LoadedModel, held_out: HeldOutSet, of_base: bool, found: Scored
    ) -> None:
        is_main = not held_out.name
        title = ("Base" if of_base else self.run.id) + f", {held_out.name}" * (not is_main)
        if held_out.forecasts:
            found.rows |= score_forecasts(loaded, held_out, title)
        predictions = []
        if held_out.metrics or (is_main and self.wants_predictions and not of_base):
            folder = cache_of(self.recipe).folder_of("answers")
            generator, limit = Generator(loaded, held_out.choices), self.recipe.longest_answer
            predictions = predict(generator, held_out, limit, Journal(title, folder, loaded.stamp))
            found.rows |= score_predictions(held_out, predictions, held_out.metrics)
        if is_main:
            found.predictions, found.examples = predictions, found.examples or len(predictions)
            found.by_place = in_digest_order(held_out, predictions) if predictions else {}
