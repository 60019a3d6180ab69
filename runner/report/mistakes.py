"""Finds where a run goes wrong: which labels it confuses, and its worst held-out rows."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from runner.config.schema import Recipe
from runner.config.scores import JSON_F1, LOG_PROB_METRICS, ScoreName, name_of
from runner.data.rows.row import Row, images_of
from runner.errors import RunnerError
from runner.runs.folder import PREDICTIONS, Run
from runner.runs.summary import Rows, RowScores
from runner.runs.trust import require_for_transforms
from runner.scoring import sets
from runner.scoring.held_out_set import HeldOutSet
from runner.scoring.intervals import row_scores
from runner.scoring.metrics import LOSS, Metric, metric_named

WORST_ROWS = 25
MOST_PAIRS = 15
_MOST_LABELS_IN_A_MATRIX = 12
_MOST_PICTURES = 4
_PICTURE_SIDE = 320
Answers = list[dict[str, Any]]


@dataclass(frozen=True)
class ScoredRows:
    """The scores and answers of a run and its base on one set of rows, which a page shows."""

    recipe: Recipe
    """The run's recipe, with the data and the metrics that were scored."""
    row_scores: RowScores
    answers: Answers
    """The generated answers as `predictions.json` stores them. It is empty if there are none."""
    stored_by: Run | None = None
    """The run that the recipe comes from, if the consent to its code is yet to be checked."""

    @classmethod
    def stored_in(cls, run: Run) -> "ScoredRows":
        return cls(run.recipe, run.row_scores, run.read(PREDICTIONS) or [], run)


@dataclass(frozen=True)
class Confusions:
    """The confusion matrix of a run whose answers are class labels."""

    counts: Counter[tuple[str, str]]
    """The number of held-out rows for each pair of a reference and a prediction."""
    labels: list[str]

    @property
    def fits_a_matrix(self) -> bool:
        """Whether there are few enough labels to show the whole matrix on the page."""
        return len(self.labels) <= _MOST_LABELS_IN_A_MATRIX

    def rows_of(self, label: str) -> int:
        """Returns the number of held-out rows whose reference is this label."""
        return sum(times for (reference, _), times in self.counts.items() if reference == label)

    def others(self, label: str) -> int:
        """Returns how many rows with this true label got an answer that is no known class label."""
        known = sum(self.counts[label, predicted] for predicted in self.labels)
        return self.rows_of(label) - known

    @property
    def has_others(self) -> bool:
        """Whether the model gave any held-out row an answer that is no known class label."""
        return any(map(self.others, self.labels))

    @property
    def mistakes(self) -> list[tuple[tuple[str, str], int]]:
        """Returns each wrong (reference, prediction) pair with its count, the commonest first."""
        return [(pair, times) for pair, times in self.counts.most_common() if pair[0] != pair[1]]


def confusions(scored: ScoredRows) -> Confusions | None:
    """Returns the confusion matrix of the answers, or None if they are not labels."""
    counts = Counter((row["reference"], row["prediction"]) for row in scored.answers)
    labels = {reference for reference, _ in counts}
    if not labels - {""}:
        return None
    recipe = scored.recipe
    if recipe.data.choices:
        return Confusions(counts, sorted(labels | {predicted for _, predicted in counts}))
    has_fields = JSON_F1 in map(name_of, recipe.scorers)
    references_repeat = len(labels) <= counts.total() / 3 and not has_fields
    if "macro_f1" in recipe.metrics or references_repeat:
        return Confusions(counts, sorted(labels))
    return None


def _scored_rows(scored: ScoredRows) -> Iterator[tuple[int, Row]]:
    """Reads the scored rows again, each with its index in the stored scores.

    It yields none if their data is gone or has changed.
    """
    with suppress(RunnerError):
        if scored.stored_by:
            require_for_transforms(scored.stored_by, scored.recipe.data.transforms)
        scan = sets.main_scan(scored.recipe)
        held_out = HeldOutSet("", scan) if scan else None
        if held_out and held_out.digest == scored.row_scores.sets.get(""):
            yield from zip(held_out.order.argsort().tolist(), held_out.rows(), strict=True)


def _rows_from_data_files(scored: ScoredRows) -> Answers:
    answers = []
    for place, row in _scored_rows(scored):
        if row.messages:
            prompt, reference = (turn["content"] for turn in row.messages[-2:])
        else:
            prompt, reference = row.text, None
        answers.append(
            {"row": place, "source": row.source, "prompt": prompt, "reference": reference}
        )
    return sorted(answers, key=itemgetter("row"))


def with_pictures(scored: ScoredRows, answers: Answers) -> Answers:
    """Returns the answers with small copies of their rows' images under `pictures`, as URLs."""
    pictures = {}
    places = {answer["row"] for answer in answers}
    for place, row in _scored_rows(scored):
        if place in places:
            images = images_of(row.messages or [])[:_MOST_PICTURES]
            pictures[place] = [image.as_data_url(_PICTURE_SIDE) for image in images]
    return [answer | {"pictures": pictures.get(answer["row"], [])} for answer in answers]


def _add_row_scores(answers: Answers, metric: Metric, rows: Rows, prefix: str) -> None:
    """Adds the keys `{prefix}loss` and `{prefix}score` to each answer, from its per-row scores.

    A value is None if `rows` does not hold it.
    """
    losses = row_scores(LOSS, rows[LOSS.name]).tolist() if LOSS.name in rows else None
    scores = row_scores(metric, rows[metric.name]).tolist() if metric.name in rows else None
    for index, answer in enumerate(answers):
        answer[f"{prefix}loss"] = None if losses is None else losses[answer["row"]]
        score = None if scores is None else scores[answer["row"] if metric is LOSS else index]
        # A row of weight 0, such as one that a reward does not apply to, has NaN.
        answer[f"{prefix}score"] = None if score is None or math.isnan(score) else score


def worst_rows(scored: ScoredRows) -> tuple[Metric, Answers]:
    """Returns the run's worst held-out rows, and the metric that they were chosen by.

    That metric is the run's first one on generated answers, with ties going to the higher loss, or
    the loss if the run has no stored answers. Each row has the `score` and `loss` of the run and of
    its base model.
    """
    stored = scored.row_scores
    answers = list(map(dict, scored.answers))
    task_scores = [
        name
        for name in stored.rows
        if name not in LOG_PROB_METRICS and not ScoreName.parse(name).held_out_set
    ]
    metric = (
        metric_named(task_scores[0], scored.recipe.scorers) if task_scores and answers else LOSS
    )
    if metric.name not in stored.rows:
        return LOSS, []
    answers = answers or _rows_from_data_files(scored)
    _add_row_scores(answers, metric, stored.rows, "")
    _add_row_scores(answers, metric, stored.initial_rows, "base_")
    answers = [row for row in answers if row["score"] is not None]
    if metric is not LOSS and metric.needs_reference:
        answers = [row for row in answers if row["prediction"] != row["reference"]]
        if metric.kind != "chrf":  # Another spelling of the right answer is no mistake.
            answers = [row for row in answers if row["score"] < 1]

    def worst_first(row: dict[str, Any]) -> tuple[float, float]:
        loss = row["loss"] or 0
        # The comparison is false for NaN, the loss of a row that was too long.
        return -metric.cost(row["score"]), -loss if loss >= 0 else 0

    return metric, sorted(answers, key=worst_first)[:WORST_ROWS]
