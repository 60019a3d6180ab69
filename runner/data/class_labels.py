"""Recognises a classifier's data: a column of texts, and one of a few short, repeated labels."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runner.config.schema import Data
from runner.config.scores import MOST_CHOICES
from runner.data.files.readers import read_files
from runner.data.files.records import list_names, plain_name
from runner.data.rows.formats import KNOWN_NAMES
from runner.data.rows.row import REASONING, BadRow, Row
from runner.data.rows.values import is_null
from runner.errors import UserError
from runner.series.numerals import is_number

_LONGEST_LABEL, _ROWS_PER_LABEL = 80, 2
# Words in the names of columns that hold labels, and of those that only describe a document.
_LABELLING = {"label", "labels", "category", "class", "intent", "sentiment", "topic", "target",
              "tag", "emotion", "polarity"}  # fmt: skip
_DESCRIBING = {"source", "lang", "language", "split", "author", "date", "time", "year", "url",
               "id", "license", "licence", "title", "file", "domain", "subset", "chapter", "book",
               "meta"}  # fmt: skip
_LONGEST_TEXT_WITH_UNNAMED_LABEL = 1000


@dataclass
class _Column:
    values: Counter[str] | None = field(default_factory=Counter)
    """None once they cannot be labels."""
    letters: int = 0

    def add(self, value: Any) -> None:
        text = "" if is_null(value) else str(value).strip()
        self.letters += sum(map(str.isalpha, text[:10_000])) * isinstance(value, str)
        if self.values is not None and text:
            self.values[text] += 1
            too_long = len(text) > _LONGEST_LABEL or "\n" in text or isinstance(value, list | dict)
            if too_long or len(self.values) > MOST_CHOICES:
                self.values = None

    @property
    def labels(self) -> list[str]:
        values = self.values or Counter()
        return list(values) if 2 <= len(values) <= values.total() / _ROWS_PER_LABEL else []


def answers_are_labels(rows: Iterable[Row]) -> bool:
    column = _Column()
    for row in rows:
        answer = row.messages[-1] if row.messages else {}
        # Choices would leave no room for reasoning or a call.
        is_bare = (
            answer
            and "</think>" not in answer["content"]
            and not {"tool_calls", REASONING} & {*answer}
        )
        if not is_bare or column.values is None:
            return False
        column.add(answer["content"])
    return bool(column.labels)


def _records(data: Data) -> Iterator[dict[str, Any]]:
    for source in data.train:
        for _, records in read_files(source, KNOWN_NAMES | _LABELLING, every_field=True):
            yield from (r[1] for r in records if not isinstance(r, BadRow) and type(r[1]) is dict)


def label_columns(data: Data, is_text: bool) -> dict[str, str] | None:
    """`data.columns` for a table of texts and labels. `is_text` if it would train as plain text."""
    columns, rows = dict[str, _Column](), 0
    ignored = set(map(plain_name, data.ignore))
    for rows, record in enumerate(_records(data), 1):
        for name, value in record.items():
            if name not in ignored and plain_name(name) not in ignored:
                columns.setdefault(name, _Column()).add(value)
        if rows > MOST_CHOICES and all(each.values is None for each in columns.values()):
            return None

    def words(name: str) -> set[str]:
        return set(plain_name(name).split("_"))

    labelling = [name for name in columns if words(name) & _LABELLING and columns[name].labels]
    texts = [name for name in columns if name not in labelling and columns[name].letters]
    prompt = max(
        texts, key=lambda name: (plain_name(name) == "text", columns[name].letters), default=None
    )
    if prompt is None:
        return None
    is_short = columns[prompt].letters < _LONGEST_TEXT_WITH_UNNAMED_LABEL * rows
    found = labelling or [
        name
        for name, column in columns.items()
        if column.labels
        and name != prompt
        and not words(name) & _DESCRIBING
        and (is_short or not is_text)
    ]
    # Beside its name, a label's number tells nothing more.
    found = [name for name in found if not all(map(is_number, columns[name].labels))] or found
    if found[1:]:
        raise UserError(
            f"Any of the columns {list_names(found)} could be the label. Type "
            f"data.columns.prompt={prompt} data.columns.completion=NAME"
            + ", or data.format=text to train on the text alone" * is_text
            + "."
        )
    return {"prompt": prompt, "completion": found[0]} if found else None
