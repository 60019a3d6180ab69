"""Recognises what kind of answers the rows have: a few class labels, or JSON objects and lists."""

from collections import Counter
from collections.abc import Iterable

from runner.config.scores import MOST_CHOICES
from runner.data.rows.row import REASONING, Message, Row
from runner.data.rows.stored_answers import as_structure

_LONGEST_LABEL = 80
_MIN_ROWS_PER_LABEL = 2


class LabelCounter:
    """Counts the distinct texts of a column, for as long as they could be class labels."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self.is_ruled_out = False

    def add(self, text: str) -> None:
        if self.is_ruled_out or not text:
            return
        self._counts[text] += 1
        if len(text) > _LONGEST_LABEL or "\n" in text or len(self._counts) > MOST_CHOICES:
            self._counts.clear()
            self.is_ruled_out = True

    @property
    def labels(self) -> list[str]:
        """The distinct texts if they look like class labels, and otherwise none."""
        counts = self._counts
        return list(counts) if 2 <= len(counts) <= counts.total() / _MIN_ROWS_PER_LABEL else []

    @property
    def is_constant(self) -> bool:
        return len(self._counts) < 2 and not self.is_ruled_out


def _has_only_content(answer: Message) -> bool:
    return not ("</think>" in answer["content"] or "tool_calls" in answer or REASONING in answer)


def answers_are_labels(rows: Iterable[Row]) -> bool:
    """Returns whether the rows' last answers are a few short, repeated class labels."""
    counter = LabelCounter()
    for row in rows:
        # Restricting answers to the labels would leave no room for reasoning or a tool call.
        if not row.messages or not _has_only_content(row.messages[-1]) or counter.is_ruled_out:
            return False
        counter.add(row.messages[-1]["content"].strip())
    return bool(counter.labels)


def answers_are_json(rows: Iterable[Row]) -> bool:
    """Returns whether every answer that the rows train is an object or a list."""
    for row in rows:
        if not row.messages:
            return False
        for answer in (row.messages[turn] for turn in row.answers):
            is_json = isinstance(as_structure(answer["content"]), dict | list)
            if not (is_json and _has_only_content(answer)):
                return False
    return True
