"""Computes the precision and recall of each field, for a run that is scored by `json_f1`."""

from dataclasses import dataclass
from typing import Any

from runner.scoring.json_fields import FieldCounts, Path, path_text
from runner.scoring.metrics import Metric

MOST_FIELDS = 100


@dataclass(frozen=True)
class FieldRow:
    """The counts of one field, or of all fields together, over the scored rows."""

    name: str
    matched: int
    predicted: int
    expected: int

    @property
    def precision(self) -> float | None:
        return self.matched / self.predicted if self.predicted else None

    @property
    def recall(self) -> float | None:
        return self.matched / self.expected if self.expected else None

    @property
    def f1(self) -> float | None:
        total = self.predicted + self.expected
        return 2 * self.matched / total if total else None

    @property
    def mistakes(self) -> int:
        """The number of wrong values that were given, plus that of right ones that were missed."""
        return self.predicted + self.expected - 2 * self.matched


@dataclass(frozen=True)
class FieldTable:
    """What the report shows of a run's JSON answers."""

    total: FieldRow
    fields: list[FieldRow]
    """A row for each path in the answers or the references, with the most mistakes first."""
    unreadable: int
    """The number of answers that are not JSON."""


def field_table(metric: Metric, answers: list[dict[str, Any]]) -> FieldTable:
    """Counts the fields of the stored answers, as `metric` with its `args` counts them."""
    counts = FieldCounts()
    for row in answers:
        counts.add(row["prediction"], row["reference"], **metric.args)
    columns = counts.matched, counts.predicted, counts.expected

    def row_of(path: Path) -> FieldRow:
        return FieldRow(path_text(path), *(column[path] for column in columns))

    fields = map(row_of, counts.expected + counts.predicted)
    return FieldTable(
        total=FieldRow("all fields", *(column.total() for column in columns)),
        fields=sorted(fields, key=lambda field: (-field.mistakes, field.name)),
        unreadable=counts.unreadable,
    )
