"""Recognises classification data: a column of texts, and a column of short, repeated labels."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.config.schema import Data
from runner.config.scores import MOST_CHOICES
from runner.data.files.cells import is_null, is_number
from runner.data.files.readers import read_files
from runner.data.files.records import BadRow, join_names, normalize_name
from runner.data.rows.formats import KNOWN_FIELD_NAMES
from runner.data.rows.row import REASONING, Message, Row
from runner.errors import UserError

_LONGEST_LABEL = 80
_MIN_ROWS_PER_LABEL = 2
# A column with one of these words in its name probably holds labels.
_LABEL_WORDS = {"label", "labels", "category", "class", "intent", "sentiment", "topic", "target",
                "tag", "emotion", "polarity"}  # fmt: skip
# A column with one of these words in its name probably only describes a document.
_METADATA_WORDS = {"source", "lang", "language", "split", "author", "date", "time", "year", "url",
                   "id", "license", "licence", "title", "file", "domain", "subset", "chapter",
                   "book", "meta"}  # fmt: skip
_LONGEST_TEXT_WITH_UNNAMED_LABEL = 1000


@dataclass
class _Column:
    """Statistics of a column's values, which tell whether it holds labels or text."""

    values: Counter[str] | None = field(default_factory=Counter)
    """The count of each distinct value, or None once the values cannot be class labels."""
    letters: int = 0
    """The number of letters in the column's strings, counting 10,000 characters of each at most."""

    def add(self, value: Any) -> None:
        text = "" if is_null(value) else str(value).strip()
        if isinstance(value, str):
            self.letters += sum(map(str.isalpha, text[:10_000]))
        if self.values is not None and text:
            self.values[text] += 1
            too_long = len(text) > _LONGEST_LABEL or "\n" in text or isinstance(value, list | dict)
            if too_long or len(self.values) > MOST_CHOICES:
                self.values = None

    @property
    def labels(self) -> list[str]:
        """The column's distinct values if they look like class labels, and otherwise no values."""
        values = self.values or Counter()
        return list(values) if 2 <= len(values) <= values.total() / _MIN_ROWS_PER_LABEL else []


def _has_only_content(answer: Message) -> bool:
    return not ("</think>" in answer["content"] or "tool_calls" in answer or REASONING in answer)


def answers_are_labels(rows: Iterable[Row]) -> bool:
    """Returns whether the rows' last answers are a few short, repeated class labels."""
    column = _Column()
    for row in rows:
        # Restricting answers to the labels would leave no room for reasoning or a tool call.
        if not row.messages or not _has_only_content(row.messages[-1]) or column.values is None:
            return False
        column.add(row.messages[-1]["content"])
    return bool(column.labels)


def _records(data: Data) -> Iterator[dict[str, Any]]:
    for source in data.train:
        for _, records in read_files(source, KNOWN_FIELD_NAMES | _LABEL_WORDS, every_field=True):
            for record in records:
                if not isinstance(record, BadRow) and type(record[1]) is dict:
                    yield record[1]


def _read_columns(data: Data) -> tuple[dict[str, _Column], int]:
    """Returns the statistics of each column of the training data, and the number of rows read.

    The reading stops early, and no columns are returned, once none of them can hold labels.
    """
    columns: dict[str, _Column] = {}
    ignored = set(map(normalize_name, data.ignore))
    rows = 0
    for record in _records(data):
        rows += 1
        for name, value in record.items():
            if name not in ignored and normalize_name(name) not in ignored:
                columns.setdefault(name, _Column()).add(value)
        if rows > MOST_CHOICES and all(column.values is None for column in columns.values()):
            return {}, rows
    return columns, rows


def _words_in(name: str) -> set[str]:
    return set(normalize_name(name).split("_"))


def label_columns(data: Data, is_text: bool) -> dict[str, str] | None:
    """Returns the `data.columns` for a table of texts and class labels, or None for other data.

    `is_text` tells that the rows would otherwise be trained as plain text. Long texts are then
    taken as labelled only if a column's name says that it holds labels.
    """
    columns, rows = _read_columns(data)
    possible = [name for name, column in columns.items() if column.labels]
    candidates = [name for name in possible if _words_in(name) & _LABEL_WORDS]
    texts = [name for name in columns if name not in candidates and columns[name].letters]
    if not texts:
        return None
    prompt = max(texts, key=lambda name: (normalize_name(name) == "text", columns[name].letters))
    is_short = columns[prompt].letters < _LONGEST_TEXT_WITH_UNNAMED_LABEL * rows
    if not candidates and (is_short or not is_text):
        candidates = [
            name for name in possible if name != prompt and not _words_in(name) & _METADATA_WORDS
        ]
    # A column of label numbers adds nothing to a column of label names.
    named = [name for name in candidates if not all(map(is_number, columns[name].labels))]
    candidates = named or candidates
    if len(candidates) > 1:
        alternative = ", or data.format=text to train on the text alone" if is_text else ""
        raise UserError(
            f"Any of the columns {join_names(candidates)} could be the label. Type "
            f"data.columns.prompt={prompt} data.columns.completion=NAME{alternative}."
        )
    return {"prompt": prompt, "completion": candidates[0]} if candidates else None
