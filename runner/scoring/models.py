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
from runner.runs.folder import Run
from runner.runs.summary import Rows
from runner.training.held_out import loss_rows, tokenized
from runner.training.ranks import ProcessGroup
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
        loaded = (load_base if of_base else load_trained)(self.run, self.hardware)
        found = Scored()
        data, trained = self.recipe.data, self.run.recipe.data
        if loaded.chat and (data.system, data.template_args) != (
            trained.system,
            trained.template_args,
        ):
            set_template(loaded.tokenizer, data, keep_own=True)
        with runtime.configured(loaded.hardware):
            for held_out in self.sets:
                self._score_set(loaded, held_out, of_base, found)
        return found

    def _score_set(
        self, loaded: LoadedModel, held_out: HeldOutSet, of_base: bool, found: Scored
    ) -> None:
        model, hardware, is_main = loaded.model, loaded.hardware, not held_out.name
        if not (is_main and self.has_main_losses):
            loaded, data = tokenized(loaded, self.recipe, held_out, warn=not of_base)
            padded = padding_reason(model, hardware, base.max_length_for(self.recipe, model.config))
            # Other ranks may be waiting for this one, but take no part.
            step = Step(model, hardware, _TOKENS_PER_PASS, bool(padded), group=ProcessGroup())
            found.rows |= loss_rows(step, held_out, data, loaded.tokenizer)
            step.release()
            found.examples += is_main * len(data.eval if held_out.is_split_off else data.train)
        title = ("Base" if of_base else self.run.id) + f", {held_out.name}" * (not is_main)
        if held_out.forecasts:
            found.rows |= score_forecasts(loaded, held_out, title)
        predictions = []
        if held_out.metrics or (is_main and self.wants_predictions and not of_base):
            folder = Path(self.recipe.output_dir, ".cache", "answers")
            generator, limit = Generator(loaded, held_out.choices), self.recipe.data.max_new_tokens
            predictions = predict(generator, held_out, limit, Journal(title, folder, loaded.stamp))
            found.rows |= score_predictions(held_out, predictions, held_out.metrics)
        if is_main:
            found.predictions = predictions
            found.by_place = in_digest_order(held_out, predictions) if predictions else {}
