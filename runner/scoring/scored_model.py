"""Collects what one model scored and answered on all its held-out sets."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from runner.config.private import hide
from runner.runs.summary import DataCounts, Rows
from runner.scoring.answer_scores import RowValues, SetScores, in_digest_order
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.scored_answer import Prediction
from runner.series.calibration import BandCalibration

if TYPE_CHECKING:
    from runner.scoring.scorer import Scorer


@dataclass
class Scored:
    """The per-row scores and generated answers of one model, on all of a run's held-out sets."""

    rows: Rows = field(default_factory=dict)
    examples: int = 0
    """The number of examples in the held-out set from `data.eval` or `data.holdout`."""
    counts: dict[str, DataCounts] = field(default_factory=dict)
    """How many rows were truncated or split for the losses, by the held-out set's name."""
    predictions: list[Prediction] = field(default_factory=list)
    """The answers generated for the rows of `data.eval` or `data.holdout`, in file order."""
    values: RowValues = field(default_factory=dict)
    """The own score of each of `predictions`, by the score's name."""
    by_place: dict[int, Prediction] = field(default_factory=dict)
    """The answers in `predictions`, keyed by each row's index in the stored per-row scores."""
    calibration: BandCalibration | None = None
    """The calibration of the forecast band, if the rows that the run held out were forecast."""

    def add_losses(self, scorer: "Scorer", is_reference: bool = False) -> None:
        """Computes and adds the losses on the scorer's set."""
        held_out = scorer.held_out
        self.rows |= scorer.score(held_out.loss_names, is_reference=is_reference).rows
        self.counts[held_out.name] = scorer.counts
        if held_out.is_main:
            self.examples = len(scorer.examples)

    def add_answers(self, held_out: HeldOutSet, scores: SetScores) -> None:
        """Adds the scores of a set's answers, and the answers themselves if it is the main set."""
        self.rows |= scores.rows
        if held_out.is_main and scores.predictions:
            self.predictions = scores.predictions
            self.values = scores.values
            self.by_place = in_digest_order(held_out, scores.predictions)
            self.examples = self.examples or len(scores.predictions)


def answer_records(trained: Scored, base: Scored, private: list[str]) -> list[dict[str, Any]]:
    """Returns the answers of a run and of its base as `predictions.json` stores them."""
    return [
        {
            "row": place,
            "source": hide(private, prediction.source),
            "prompt": prediction.prompt,
            "reference": prediction.reference,
            "prediction": prediction.answer,
            "base_prediction": base.by_place[place].answer if base.by_place else None,
            **({"reasons": hide(private, prediction.reasons)} if prediction.reasons else {}),
        }
        for place, prediction in trained.by_place.items()
    ]
