"""Tokenized rows in a memory-mapped Arrow file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from runner.config.objective_settings import RowKind
from runner.data.encoder import Encoded

IGNORED = -100
_TOKENS_PER_BATCH = 1 << 20
_SIDES = (("input_ids", "trained"), ("rejected_ids", "rejected_trained"))
"""The columns of a row's tokens and of its trained ranges. Only pairs have the second two."""


@dataclass(frozen=True, slots=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted: the token itself where it is trained, and -100 elsewhere."""
    reference: np.ndarray | None = None
    """The starting model's log-probabilities of the targets, or their sum alone."""
    advantage: float = 0
    """How much better a sampled answer is than the others to its prompt."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> np.ndarray:
        """The tokens that the loss is taken on. Nothing predicts a row's first token."""
        return self.labels[1:][self.labels[1:] != IGNORED]


@dataclass(frozen=True, slots=True)
class Group:
    """Rows that an objective needs together, such as a pair. No rank splits them."""

    rows: tuple[Example, ...]
    divisible: bool = False
    """The loss is a sum over its rows, so they may go into several passes."""

    def __len__(self) -> int:
        return sum(map(len, self.rows))

    @property
    def trained_tokens(self) -> int:
        return sum(len(row.targets) for row in self.rows)

    def parts(self, tokens: int) -> "list[Group]":
        """Of even size, and within that many tokens as far as it may be split."""
        if not self.divisible or len(self) <= tokens:
            return [self]
        count = -(-len(self.rows) // max(1, tokens // max(map(len, self.rows))))
        return [Group(self.rows[start::count], True) for start in range(count)]


class RowWriter:
    def __init__(self, path: Path, kind: RowKind) -> None:
        self._sides = _SIDES[: 1 + (kind == "pairs")]
        lists = {name: pa.list_(pa.int32()) for side in self._sides for name in side}
        self._schema = pa.schema({"source": pa.string(), **lists, "row": pa.int64()})
        self._file = pa.ipc.new_file(str(path), self._schema)
        self._waiting: list[Encoded] = []
        self._waiting_tokens = 0
        self.rows = self.trained_tokens = 0
        self.rows_read = 0
        """A row that was read may give several examples, or none."""

    def add(self, rows: list[Encoded]) -> None:
        for row in rows:
            row.number = self.rows_read - 1
            self._waiting.append(row)
            self.rows += 1
            for side in row.sides:
                self._waiting_tokens += len(side.ids)
                self.trained_tokens += sum(end - max(start, 1) for start, end in side.trained)
        if self._waiting_tokens >= _TOKENS_PER_BATCH:
            self._flush()

    def _flush(self) -> None:
        if rows := self._waiting:
            columns: dict[str, list[Any]] = {
                "source": [row.source for row in rows],
                "row": [row.number for row in rows],
            }
            for number, (ids, trained) in enumerate(self._sides):
                sides = [row.sides[number] for row in rows]
                columns[ids] = [side.ids for side in sides]
                columns[trained] = [[*chain(*side.trained)] for side in sides]
            self._file.write_batch(pa.record_batch(columns, schema=self._schema))
        self._waiting, self._waiting_tokens = [], 0

    def close(self) -> None:
        self._flush()
        self._file.close()


class StoredRows:
    def __init__(self, path: Path) -> None:
        self.key = [path.parent.name, path.name]
        """Tells these rows from any others, as their folder is named for its content."""
        self.table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._sides = [side for side in _SIDES if side[0] in self.table.column_names]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example:
        """Of a pair, the chosen side."""
        return self._example(index, _SIDES[0])

    def _example(self, index: int, side: tuple[str, str]) -> Example:
        ids, edges = (self.table[name][index].values for name in side)
        input_ids = np.frombuffer(ids.buffers()[1], np.int32, len(ids), 4 * ids.offset).astype(int)
        labels, bounds = np.full_like(input_ids, IGNORED), edges.to_pylist()
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            labels[start:end] = input_ids[start:end]
        return Example(input_ids, labels)

    def groups(self, indices: Iterable[int] | None = None) -> Iterator[Group]:
        """All, by default. Each is one row, or a pair's chosen and rejected sides."""
        for index in range(len(self)) if indices is None else indices:
            yield Group(tuple(self._example(index, side) for side in self._sides))

    def source(self, index: int) -> str:
        return self.table["source"][index].as_py()

    def row_numbers(self) -> np.ndarray:
        """Which of the rows that were read each example comes from."""
        return np.array(self.table["row"].to_pylist(), int)

    def lengths(self) -> np.ndarray:
        """By row and side."""
        columns = (self.table[ids].chunks for ids, _ in self._sides)
        parts = ([np.diff(ids.offsets.to_numpy()) for ids in chunks] for chunks in columns)
        return np.stack([np.concatenate([np.zeros(0, int), *each]) for each in parts], 1)
