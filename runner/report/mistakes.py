"""Where a run goes wrong: which labels it confuses, and its worst held-out rows."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from runner.config.scores import OF_LOG_PROBS
from runner.errors import RunnerError
from runner.runs.folder import PREDICTIONS, Run
from runner.scoring import sets
from runner.scoring.intervals import row_scores
from runner.scoring.metrics import LOSS, Metric, metric_named

WORST_ROWS, MOST_PAIRS = 25, 15
_MOST_LABELS_IN_A_MATRIX = 12
Answers = list[dict[str, Any]]


@dataclass(frozen=True)
class Confusions:
    counts: Counter[tuple[str, str]]
    """By reference and prediction."""
    labels: list[str]

    @property
    def fits_a_matrix(self) -> bool:
        return len(self.labels) <= _MOST_LABELS_IN_A_MATRIX

    def rows_of(self, label: str) -> int:
        return sum(times for (wanted, _), times in self.counts.items() if wanted == label)

    def others(self, label: str) -> int:
        """Answers that are no reference's label."""
        return self.rows_of(label) - sum(self.counts[label, each] for each in self.labels)

    @property
    def has_others(self) -> bool:
        return any(map(self.others, self.labels))

    @property
    def mistakes(self) -> list[tuple[tuple[str, str], int]]:
        return [(pair, times) for pair, times in self.counts.most_common() if pair[0] != pair[1]]


def confusions(run: Run) -> Confusions | None:
    """For a task whose answers are labels."""
    counts = Counter((row["reference"], row["prediction"]) for row in run.read(PREDICTIONS) or [])
    labels = {wanted for wanted, _ in counts}
    if not labels - {""} or not (
        run.recipe.data.choices
        or "macro_f1" in run.recipe.metrics
        or len(labels) <= counts.total() / 3
    ):
        return None
    return Confusions(
        counts, sorted(labels | {said for _, said in counts if run.recipe.data.choices})
    )


def _rows_as_read(run: Run) -> Answers:
    """For a run without stored answers, if its data is still there and the same."""
    try:
        scan = sets.main_scan(run.recipe)
        if not scan or (held_out := sets.HeldOutSet("", scan)).digest != run.row_scores.sets.get(
            ""
        ):
            return []
        rows = [(row.source, row.text, row.messages) for row in held_out.rows()]
    except RunnerError:
        return []
    found = []
    for place, number in enumerate(held_out.order.tolist()):
        source, text, messages = rows[number]
        prompt, reference = (
            [turn["content"] for turn in messages[-2:]] if messages else (text, None)
        )
        found.append({"row": place, "source": source, "prompt": prompt, "reference": reference})
    return found


def worst_rows(run: Run) -> tuple[Metric, Answers]:
    """By the first of its metrics and then by the loss, each row with its `score` and `loss`."""
    stored, answers = run.row_scores, run.read(PREDICTIONS)
    task = [name for name in stored.rows if name not in OF_LOG_PROBS and "/" not in name]
    metric = metric_named(task[0], run.recipe.scorers) if task and answers else LOSS
    if metric.name not in stored.rows:
        return LOSS, []
    answers = answers or _rows_as_read(run)
    for whose, rows in (("", stored.rows), ("base_", stored.initial_rows)):
        values = {m: row_scores(m, rows[m.name]).tolist() for m in {LOSS, metric} if m.name in rows}
        for index, row in enumerate(answers):
            row[f"{whose}loss"] = values[LOSS][row["row"]] if LOSS in values else None
            row[f"{whose}score"] = values[metric][index] if metric in values else None
    answers = [row for row in answers if not math.isnan(row["score"])]
    if metric is not LOSS:
        answers = [
            row
            for row in answers
            if metric.kind in (None, "valid_json", "reward")
            or row["prediction"] != row["reference"]
        ]
    answers.sort(
        key=lambda row: (
            -metric.cost(row["score"]),
            -loss if (loss := row["loss"] or 0) >= 0 else 0,
        )
    )
    return metric, answers[:WORST_ROWS]
