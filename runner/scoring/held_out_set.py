"""Defines `HeldOutSet`: a set of held-out rows, and the metrics that score a model on them."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from runner.config.scores import (
    FORECAST_COMPANIONS,
    FORECAST_ERROR,
    LOG_PROB_METRICS,
    LOSSES,
    REWARD,
)
from runner.data.rows.row import Message, Prompt, Row, Window
from runner.data.scan import Scan
from runner.runs.cache import digest_value
from runner.runs.summary import RowScores
from runner.scoring.metrics import Metric, definitions_of
from runner.series.time_blocks import window_groups


@dataclass(frozen=True)
class Question:
    """A conversation split into the prompt to generate from and the reference answer."""

    number: int
    """The index of the conversation's row within its set of rows."""
    prompt: Prompt
    answer: Message
    """The reference answer, which is the conversation's last trained assistant message."""
    fields: dict[str, Any]
    """The row's original fields, which are passed to a user's metric function."""

    @classmethod
    def of(cls, number: int, row: Row) -> "Question":
        """Splits a row's conversation at its last answer, and drops any later messages."""
        *before, answer = (row.messages or [])[: row.answers[-1] + 1]
        return cls(number, Prompt(before, row.tools, row.source), answer, row.fields or {})

    def with_label_from(self, spellings: dict[str, str]) -> "Question":
        """Returns the question with its answer respelt, if `spellings` has that answer."""
        label = spellings.get(self.answer["content"].strip())
        return replace(self, answer=self.answer | {"content": label}) if label else self

    @property
    def is_given_as_turns(self) -> bool:
        """Whether the data gives the prompt as a conversation, rather than as a text."""
        if sum(turn["role"] != "system" for turn in self.prompt.messages) > 1:
            return True
        return any(map(_holds_turns, self.fields.values()))


def twins_of_whole_numbers(choices: Collection[str]) -> dict[str, str]:
    """Maps "1.0" to the choice "1", and the reverse, unless both are among the choices.

    pandas writes the integer labels of a column with a gap as floats, and those of another file as
    integers.
    """
    twins = {}
    for choice in choices:
        if number := re.fullmatch(r"(-?\d+)(\.0)?", choice):
            twins[number[1] if number[2] else f"{choice}.0"] = choice
    return {twin: twins[twin] for twin in twins.keys() - set(choices)}


def _holds_turns(value: Any) -> bool:
    """Returns whether a field is a list of chat turns, also one that a table's cell spells out."""
    if isinstance(value, str):
        return bool(re.match(r"""\[\s*\{\s*["'](role|content|from)["']""", value))
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return value[0].keys() >= {"role", "content"} or value[0].keys() >= {"from", "value"}


def label_of(answer: Message) -> str:
    """Returns an answer's text as a class label, without its reasoning and outer white space."""
    return answer["content"].rpartition("</think>")[2].strip()


def _numbered(groups: Iterable[Hashable]) -> list[int]:
    """Numbers groups in order of appearance, so that equal sets of rows get equal numbers."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(group, len(numbers)) for group in groups]


@dataclass(frozen=True)
class HeldOutSet:
    """A set of held-out rows, with the metrics that score a model on it."""

    name: str
    """The set's name in `data.also_eval`, or empty for the run's main held-out set."""
    scan: Scan
    """The data that the set's rows are read from. If `is_split_off`, it has training rows too."""
    metrics: Sequence[Metric] = ()
    """The metrics that score generated answers. Losses are not listed here; see `loss_names`."""
    choices: Sequence[str] = ()
    """The answers that generation is restricted to. If empty, any answer may be generated."""
    forecasts: bool = False
    """Whether the set's numeric series are scored by `forecast_error`."""

    @property
    def is_main(self) -> bool:
        """Whether this is the run's main set, from `data.eval` or `data.holdout`.

        All other sets come from `data.also_eval`.
        """
        return not self.name

    @property
    def prefix(self) -> str:
        """The start of this set's score names, such as `general/`; empty for the main set."""
        return "" if self.is_main else f"{self.name}/"

    @property
    def loss_names(self) -> list[str]:
        """The names of the set's scores that come from log-probabilities and need no generation.

        A set whose rows are only prompts has none.
        """
        names = {"answers": LOSSES, "pairs": LOG_PROB_METRICS, "prompts": ()}[self.scan.kind]
        return [self.prefix + name for name in names]

    @property
    def score_names(self) -> list[str]:
        """The names of the set's scores that need generation: reward, metrics, forecast error."""
        total_reward = self.prefix + REWARD
        names = []
        if any(metric.weight is not None for metric in self.metrics):
            names.append(total_reward)
        names += [metric.name for metric in self.metrics if metric.name != total_reward]
        if self.forecasts:
            names.append(self.prefix + FORECAST_ERROR)
        return names

    @property
    def is_split_off(self) -> bool:
        """Whether the set's rows are the held-out part of data that also has the training rows."""
        return self.scan.held_out_hash is not None

    @cached_property
    def order(self) -> np.ndarray:
        """The indices that sort the set's rows by a hash of their content.

        In this order, two runs' per-row scores pair up however their files were sorted.
        """
        return self.scan.digests(self.is_split_off)[:, 0].argsort(kind="stable")

    @property
    def digest(self) -> str:
        """A hash of the content of the set's rows, which does not depend on their order."""
        return digest_value(self.scan.digests(self.is_split_off)[self.order, 0].tolist())

    def rows(self) -> Iterator[Row]:
        """Reads the set's rows from their files, in file order and with all their fields."""
        rows = self.scan.rows(every_field=True)
        return (row for _, row, is_held_out in rows if is_held_out == self.is_split_off)

    @cached_property
    def questions(self) -> list[Question]:
        """The prompt and reference answer of each conversation in the set, in file order."""
        rows = enumerate(self.rows())
        questions = (Question.of(number, row) for number, row in rows if row.messages)
        twins = twins_of_whole_numbers(self.choices)
        return [question.with_label_from(twins) for question in questions]

    @cached_property
    def windows(self) -> list[Window]:
        """The set's forecasting tasks: each is a numeric series and the index to forecast from.

        They are sorted by a hash of their rows' content.
        """
        return list(self._windows_by_place.values())

    @cached_property
    def _windows_by_place(self) -> dict[int, Window]:
        """The windows of numeric series, keyed by their rows' positions in `order`."""
        if "series" not in self.scan.formats:
            return {}
        by_row = [row.window for row in self.rows()]
        in_order = (by_row[number] for number in self.order.tolist())
        return {place: window for place, window in enumerate(in_order) if window}

    def describe_in(self, stored: RowScores) -> None:
        """Records the set's digest, the groups of its rows, and the definitions of its metrics."""
        stored.sets[self.name] = self.digest
        stored.groups[self.name] = self._groups
        stored.groups_by_score |= self._groups_by_score
        stored.definitions |= definitions_of(self.metrics)

    @cached_property
    def _groups(self) -> list[int]:
        """A number for each row in `order`, which is equal for rows that are not independent."""
        groups = self.scan.groups(self.is_split_off)[self.order].tolist()
        if self.windows:
            # A window's loss is taken over its history too.
            settings = self.scan.data.series
            blocks = window_groups(self.windows, settings.history + settings.horizon)
            for place, block in zip(self._windows_by_place, blocks.tolist(), strict=True):
                groups[place] = ("block", block)
        return _numbered(groups)

    @cached_property
    def _groups_by_score(self) -> dict[str, list[int]]:
        """The groups of the scores of forecasts, and of answers if only some rows have one."""
        by_score = {}
        if self.forecasts:
            blocks = window_groups(self.windows, self.scan.data.series.horizon)
            for name in (FORECAST_ERROR, *FORECAST_COMPANIONS):
                by_score[self.prefix + name] = _numbered(blocks.tolist())
        if self.metrics and self.scan.formats.keys() & {"text", "series"}:
            numbers = [question.number for question in self.questions]
            answered = _numbered(compress(self._groups, np.isin(self.order, numbers)))
            by_score = dict.fromkeys(self.score_names, answered) | by_score
        return by_score

    @property
    def has_answers(self) -> bool:
        """Whether the set holds any conversation, and so has answers to generate and score."""
        if not self.scan.has_conversations:
            return False
        # If the data mixes conversations and plain text, the held-out rows may all be plain text.
        return "text" not in self.scan.formats or bool(self.questions)
