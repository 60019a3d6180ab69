"""Tokenized examples, and the memory-mapped Arrow file that stores them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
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
"""The columns of a row's tokens and trained ranges. Only pairs have the second, rejected side."""


@dataclass(frozen=True, slots=True)
class Example:
    """One sequence as the model receives it, with the labels of the tokens to train."""

    input_ids: np.ndarray
    labels: np.ndarray
    """The token's id at each trained position and -100 elsewhere, not shifted by one."""
    reference: np.ndarray | None = None
    """The reference model's log-probability of each trained token, or only the sum of these."""
    advantage: float = 0
    """In GRPO, how much better this sampled answer is than the others to the same prompt."""
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Further arguments for the model's `forward`, such as `pixel_values`.

    The arrays of a micro-batch's examples are concatenated along their first dimension.
    """

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> np.ndarray:
        """The ids of the trained tokens. The first token is left out, as nothing predicts it."""
        return self.labels[1:][self.labels[1:] != IGNORED]


@dataclass(frozen=True, slots=True)
class Group:
    """Examples that an objective needs together, such as a DPO pair. They stay on one rank."""

    rows: tuple[Example, ...]
    divisible: bool = False
    """Whether the loss is a plain sum over the rows, which may then span several micro-batches."""

    def __len__(self) -> int:
        return sum(map(len, self.rows))

    @property
    def trained_tokens(self) -> int:
        return sum(len(row.targets) for row in self.rows)

    def parts(self, tokens: int) -> "list[Group]":
        """Splits the examples evenly into groups of at most `tokens` tokens, or of one example.

        A group stays whole unless it is `divisible`, which means that its loss is a plain sum.
        """
        if not self.divisible or len(self) <= tokens:
            return [self]
        rows_per_part = max(1, tokens // max(map(len, self.rows)))
        count = math.ceil(len(self.rows) / rows_per_part)
        return [Group(self.rows[start::count], True) for start in range(count)]


class RowWriter:
    """Writes tokenized examples to an Arrow file, in batches of about a million tokens."""

    def __init__(self, path: Path, kind: RowKind) -> None:
        self._sides = _SIDES if kind == "pairs" else _SIDES[:1]
        lists = {name: pa.list_(pa.int32()) for side in self._sides for name in side}
        self._schema = pa.schema({"source": pa.string(), **lists, "row": pa.int64()})
        self._file = pa.ipc.new_file(str(path), self._schema)
        self._waiting: list[Encoded] = []
        self._waiting_tokens = 0
        self.rows = self.trained_tokens = 0
        self.rows_read = 0
        """The number of input rows so far. One input row may give several examples, or none."""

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
        rows = self._waiting
        if rows:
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
    """Reads the examples of a file that `RowWriter` wrote, without loading it into memory."""

    def __init__(self, path: Path) -> None:
        self.key = [path.parent.name, path.name]
        """A cache key for these examples. Their folder is named by a digest of its content."""
        self.table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._sides = [side for side in _SIDES if side[0] in self.table.column_names]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example:
        """Returns the example at this index. For a preference pair, that is the chosen example."""
        return self._example(index, _SIDES[0])

    def _example(self, index: int, side: tuple[str, str]) -> Example:
        ids, edges = (self.table[name][index].values for name in side)
        input_ids = np.frombuffer(ids.buffers()[1], np.int32, len(ids), 4 * ids.offset).astype(int)
        labels, bounds = np.full_like(input_ids, IGNORED), edges.to_pylist()
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            labels[start:end] = input_ids[start:end]
        return Example(input_ids, labels)

    def groups(self, indices: Iterable[int] | None = None) -> Iterator[Group]:
        """Yields each row at `indices`, or every row, as a group: one example or a DPO pair."""
        for index in range(len(self)) if indices is None else indices:
            yield Group(tuple(self._example(index, side) for side in self._sides))

    def source(self, index: int) -> str:
        return self.table["source"][index].as_py()

    def row_numbers(self) -> np.ndarray:
        """Returns, for each example, the number of the input row that it was made from."""
        return np.array(self.table["row"].to_pylist(), int)

    def lengths(self) -> np.ndarray:
        """Returns each example's length in tokens, in shape (rows, 1), or (rows, 2) for pairs."""
        columns = (self.table[ids].chunks for ids, _ in self._sides)
        parts = ([np.diff(ids.offsets.to_numpy()) for ids in chunks] for chunks in columns)
        return np.stack([np.concatenate([np.zeros(0, int), *each]) for each in parts], 1)
