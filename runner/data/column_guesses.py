"""Guesses `data.columns` for `init`: which fields hold the texts, and which the answer."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.config.data_folders import is_image_name
from runner.config.schema import Data
from runner.data.class_labels import LabelCounter
from runner.data.files.cells import is_null, is_number
from runner.data.files.readers import folder_of_images, read_files
from runner.data.files.records import BadRow, join_names, normalize_name
from runner.data.rows.formats import KNOWN_FIELD_NAMES
from runner.data.rows.row_flags import IMAGE_FIELDS
from runner.data.rows.stored_answers import as_structure
from runner.errors import UserError

# A column with one of these words in its name probably holds labels.
_LABEL_WORDS = {"label", "labels", "category", "categories", "class", "classes", "intent",
                "intents", "sentiment", "topic", "topics", "target", "tag", "tags", "emotion",
                "emotions", "polarity"}  # fmt: skip
# These say who labelled a row and when, even next to a word such as "label".
_BOOKKEEPING_WORDS = {"annotator", "annotators", "labeler", "labeller", "rater", "reviewer",
                      "worker", "by", "at", "created", "updated", "timestamp", "lead", "agreement",
                      "confidence", "cancelled"}  # fmt: skip
# These probably only describe a document.
_METADATA_WORDS = {"source", "lang", "language", "split", "author", "date", "time", "year", "url",
                   "id", "idx", "index", "uuid", "license", "licence", "title", "file", "domain",
                   "subset", "chapter", "book", "meta", "metadata", "user", "username", "email",
                   "batch", "fold", "project", "version", "session", "origin", "total",
                   "drafts", "predictions"}  # fmt: skip
# A text with one of these words in its name may give the answer away.
_ANSWER_WORDS = {"explanation", "reason", "reasoning", "rationale", "justification", "note",
                 "notes", "comment", "comments", "answer", "response", "reply", "resolution",
                 "prediction", "parse"}  # fmt: skip
_LONGEST_TEXT_WITH_UNNAMED_LABEL = 1000
_MOST_ROWS = 10_000
_MOST_COLUMNS = 1000
_MOST_STEPS = 10


@dataclass(eq=False)
class _Column:
    """Statistics of the values under one name, which is dotted for a value inside another."""

    name: str
    parent: "_Column | None"
    counter: LabelCounter = field(default_factory=LabelCounter)
    letters: int = 0
    """The number of letters in the column's strings, counting 10,000 characters of each at most."""
    phrases: int = 0
    """The number of strings that have several words, or are in a script that may hide spaces."""
    scalars: int = 0
    containers: int = 0
    """The number of values that are lists or objects."""
    longest_list: int = 0
    children: "dict[str, _Column]" = field(default_factory=dict)
    """The columns of an object's keys, or that of a list's first item."""

    def add(self, value: Any, depth: int = 0) -> None:
        value = as_structure(value)
        if isinstance(value, list):
            self.longest_list = max(self.longest_list, len(value))
            value = {"0": value[0]} if value else {}
        if isinstance(value, dict):
            self.containers += 1
            for key, item in value.items() if depth < _MOST_STEPS else ():
                if key not in self.children and len(self.children) < _MOST_COLUMNS:
                    self.children[key] = _Column(f"{self.name}.{key}" if depth else key, self)
                if key in self.children:
                    self.children[key].add(item, depth + 1)
        elif text := "" if is_null(value) else str(value).strip():
            self.scalars += 1
            self.counter.add(text)
            if isinstance(value, str):
                self.letters += sum(map(str.isalpha, text[:10_000]))
                self.phrases += " " in text or not text.isascii()

    def leaves(self) -> "Iterator[_Column]":
        """Yields the columns in or below this one that hold one value, or a list of several."""
        if self.scalars or self.longest_list > 1:
            yield self
        else:
            for child in self.children.values():
                yield from child.leaves()

    @property
    def words(self) -> set[str]:
        """The words of the column's own name. A list's item has those of the list."""
        own = self.name.removeprefix(f"{self.parent.name}.") if self.parent else self.name
        if own == "0" and self.parent:
            return self.parent.words
        return set(re.split(r"[_.]", normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", own))))

    @property
    def is_named_as_label(self) -> bool:
        return bool(self.words & _LABEL_WORDS) and not self.words & _BOOKKEEPING_WORDS

    @property
    def is_metadata(self) -> bool:
        if self.is_named_as_label:
            return False
        is_inside_metadata = bool(self.parent and self.parent.is_metadata)
        return is_inside_metadata or bool(self.words & (_METADATA_WORDS | _BOOKKEEPING_WORDS))

    @property
    def holds_only_numbers(self) -> bool:
        return bool(self.counter.labels) and all(map(is_number, self.counter.labels))


def _read_table(data: Data) -> _Column:
    """Returns the statistics of the first training records, as the column that holds them all."""
    table = _Column("", None)
    ignored = set(map(normalize_name, data.ignore))
    names = KNOWN_FIELD_NAMES | _LABEL_WORDS
    for source in map(data.complete, data.train):
        for _, records in read_files(source, names, True, class_names=data.labels == "auto"):
            for record in records:
                if not isinstance(record, BadRow) and isinstance(record[1], dict):
                    fields = record[1].items()
                    table.add({k: v for k, v in fields if normalize_name(k) not in ignored})
                # A table may be sorted by its label, so it is read on while a column is constant.
                is_round = table.containers and table.containers % _MOST_ROWS == 0
                if is_round and not any(leaf.counter.is_constant for leaf in table.leaves()):
                    return table
    return table


def _answers_in(column: _Column, prompt: _Column) -> list[_Column]:
    """Returns what could be the answer in a top-level column: itself, or values inside of it."""
    leaves = [leaf for leaf in column.leaves() if leaf is not prompt]
    varying = [leaf for leaf in leaves if leaf.containers or not leaf.counter.is_constant]
    possible = [leaf for leaf in varying if leaf.counter.labels or _is_list_of_data(leaf)]
    holds_prompt = any(leaf is prompt for leaf in column.leaves())
    # The export of a labelling tool wraps the label in a record of who gave it, and when.
    is_wrapper = any(leaf.words & (_BOOKKEEPING_WORDS | {"from"}) for leaf in leaves)
    is_wrapper = is_wrapper and bool(column.words & {"annotation", "annotations", "completions"})
    if column.scalars or column.longest_list > 1 or holds_prompt or is_wrapper:
        return possible
    return [column] if varying else []


def _is_list_of_data(column: _Column) -> bool:
    """Returns whether a column holds lists or objects, other than vectors such as embeddings."""
    has_text = any(child.letters or child.containers for child in column.children.values())
    return bool(column.containers) and (has_text or column.is_named_as_label)


def _prompt_format(table: _Column, main: _Column, answer: _Column) -> str:
    """Returns the column of the main text, or a format with each text that is part of the input."""
    texts = [
        leaf
        for leaf in table.leaves()
        if leaf is main
        or (
            leaf.parent is main.parent
            and leaf is not answer
            and leaf.scalars == table.containers < 2 * leaf.phrases
            and not (leaf.is_metadata or leaf.counter.is_constant)
            and not leaf.words & (_LABEL_WORDS | _ANSWER_WORDS)
            and not re.search("[{}]", leaf.name + main.name)
        )
    ]
    if len(texts) == 1:
        return main.name
    return "\n".join(f"{text.name.rpartition('.')[2]}: {{{text.name}}}" for text in texts)


def _question(problem: str, prompt: _Column, is_text: bool, answer: str = "NAME") -> UserError:
    overrides = shlex.join(
        [f"data.columns.prompt={prompt.name}", f"data.columns.completion={answer}"]
    )
    alternative = ", or data.format=text to train on the text alone" if is_text else ""
    return UserError(
        f"{problem} Type {overrides}{alternative}. A prompt may join several fields, as in "
        "'data.columns.prompt={first} {second}'."
    )


def _is_image(value: Any, folder: Path) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_image(value[0], folder)
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"} and (
            is_image_name(str(value["path"])) or value["path"] is None
        )
    return type(value) is str and is_image_name(value) and os.path.isfile(folder / value)


def guess_image_column(data: Data) -> str | None:
    """Returns the first row's field with an image, if it would not be read as one by its name."""
    source = data.complete(data.train[0])
    path, records = next(read_files(source, KNOWN_FIELD_NAMES, True), ("", iter(())))
    record = next(records, None)
    if not isinstance(record, tuple) or not isinstance(record[1], dict):
        return None
    ignored = set(map(normalize_name, data.ignore))
    fields = {key: value for key, value in record[1].items() if normalize_name(key) not in ignored}
    folder = folder_of_images(source, path)
    key = next((key for key, value in fields.items() if _is_image(value, folder)), None)
    has_text = "text" in map(normalize_name, fields)
    return key if key and (has_text or normalize_name(key) not in IMAGE_FIELDS) else None


def guess_columns(data: Data, is_text: bool) -> dict[str, str] | None:
    """Returns the `data.columns` for texts with labels or with objects, or None for other data.

    `is_text` tells that the rows would otherwise be trained as plain text. Long texts are then
    taken as labelled only if a column's name says that it holds labels. If several columns could be
    the answer, the error asks the user.
    """
    table = _read_table(data)
    texts = [leaf for leaf in table.leaves() if leaf.letters and not leaf.containers]
    texts = [leaf for leaf in texts if not (leaf.is_named_as_label and leaf.counter.labels)]
    varying = [leaf for leaf in texts if not (leaf.counter.is_constant or leaf.is_metadata)]
    texts = [leaf for leaf in varying if not leaf.counter.labels] or varying or texts
    if not texts:
        return None
    prompt = max(texts, key=lambda leaf: (normalize_name(leaf.name) == "text", leaf.letters))
    answers = [each for column in table.children.values() for each in _answers_in(column, prompt)]
    answers = [answer for answer in answers if not answer.is_metadata]
    is_short = prompt.letters < _LONGEST_TEXT_WITH_UNNAMED_LABEL * table.containers
    if is_text and not is_short:
        answers = [each for each in answers if each.is_named_as_label and not each.containers]
    elif any(answer.is_named_as_label for answer in answers):
        answers = [answer for answer in answers if answer.is_named_as_label or answer.containers]
    # A column of label numbers adds nothing to a column of label names.
    if any(answer.counter.labels and not answer.holds_only_numbers for answer in answers):
        answers = [answer for answer in answers if not answer.holds_only_numbers]
    if not answers:
        return None
    # Unless a name says what the label is, the answer may as well be one of the other texts.
    others = [leaf for leaf in texts if leaf is not prompt and leaf.parent is prompt.parent]
    others = [leaf for leaf in others if leaf not in answers and 2 * leaf.phrases > leaf.scalars]
    if not any(answer.is_named_as_label for answer in answers) and (
        not is_text or answers[0].containers
    ):
        answers = answers + others
    if len(answers) > 1:
        kind = "label" if all(answer.counter.labels for answer in answers) else "answer"
        names = join_names(answer.name for answer in answers)
        raise _question(f"Any of the columns {names} could be the {kind}.", prompt, is_text)
    [answer] = answers
    if answer.scalars and answer.containers:
        problem = (
            f"`{answer.name}` holds one label in some rows, and a list or an object in others. "
            "A data.transform can make them alike. Or are they to be trained as they are?"
        )
        raise _question(problem, prompt, is_text, answer.name)
    return {"prompt": _prompt_format(table, prompt, answer), "completion": answer.name}
