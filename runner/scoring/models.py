"""Loads a finished run's model or its base, and scores it on held-out sets."""

from dataclasses import dataclass, field
from pathlib import Path

from runner.config.schema import Hardware, Recipe
from runner.data.templates import set_template
from runner.evaluation.answering import in_digest_order, predict, score_predictions
from runner.evaluation.forecasting import score_forecasts
from runner.evaluation.generation import Generator
from runner.evaluation.journal import Journal
from runner.evaluation.metrics import Prediction
from runner.evaluation.sets import HeldOutSet
from runner.model import base, runtime
from runner.model.loading import LoadedModel, load_base, load_trained
from runner.model.padding import padding_reason
from runner.runs.cache import cache_of
from runner.runs.folder import Run
from runner.runs.summary import Rows
from runner.training.held_out import examples_of, loss_rows, measure, tokenized
from runner.training.ranks import ProcessGroup
from runner.training.reference import Sums, load_reference, sums_of
from runner.training.step import Step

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
    hardware: Hardware | None = None
    """By default, what suits the run on this machine."""
    has_main_losses: bool = False
    """Training has taken them, and has warned about those rows."""
    wants_predictions: bool = False

    def score(self, of_base: bool) -> Scored:
        found, references = Scored(), {} if of_base else self._references()
        loaded = self._with_template(
            (load_base if of_base else load_trained)(self.run, self.hardware)
        )
        with runtime.configured(loaded.hardware):
            for held_out in self.sets:
                if self._needs_losses(held_out):
                    self._score_losses(loaded, held_out, of_base, references, found)
                self._score_answers(loaded, held_out, of_base, found)
        return found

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

    def _step(self, loaded: LoadedModel) -> Step:
        model, hardware = loaded.model, loaded.hardware
        padded = padding_reason(model, hardware, base.max_length_for(self.recipe, model.config))
        # Other ranks may be waiting for this one, but take no part.
        return Step(model, hardware, _TOKENS_PER_PASS, bool(padded), group=ProcessGroup())

    def _sums(self, loaded: LoadedModel, held_out: HeldOutSet) -> Sums:
        """Kept, so that the base and the runs on it do not each take them."""
        examples = examples_of(held_out, tokenized(loaded, self.recipe, held_out)[1])

        def compute() -> list[list[float]]:
            found = sums_of(step := self._step(loaded), examples.groups())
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
        measured = measure(step := self._step(loaded), examples, reference, of_base)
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
            folder = Path(self.recipe.output_dir, ".cache", "answers")
            generator, limit = Generator(loaded, held_out.choices), self.recipe.longest_answer
            predictions = predict(generator, held_out, limit, Journal(title, folder, loaded.stamp))
            found.rows |= score_predictions(held_out, predictions, held_out.metrics)
        if is_main:
            found.predictions, found.examples = predictions, found.examples or len(predictions)
            found.by_place = in_digest_order(held_out, predictions) if predictions else {}
