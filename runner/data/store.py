"""Tokenized rows in a memory-mapped Arrow file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from runner.data.encoding import Encoded

IGNORED = -100
_TOKENS_PER_BATCH = 1 << 20
_SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "input_ids": pa.list_(pa.int32()),
        "trained": pa.list_(pa.int32()),
        "row": pa.int64(),
    }
)


@dataclass(frozen=True, slots=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted: the token itself where it is trained, and -100 elsewhere."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def targets(self) -> np.ndarray:
        """The tokens that the loss is taken on. Nothing predicts a row's first token."""
        return self.labels[1:][self.labels[1:] != IGNORED]


@dataclass(frozen=True, slots=True)
class Group:
    """Rows that an objective needs together, such as a pair. No pass or rank splits them."""

    rows: tuple[Example, ...]

    def __len__(self) -> int:
        return sum(map(len, self.rows))


class RowWriter:
    def __init__(self, path: Path) -> None:
        self._file = pa.ipc.new_file(str(path), _SCHEMA)
        self._waiting: list[Encoded] = []
        self._waiting_tokens = 0
        self.rows = self.trained_tokens = 0
        self.rows_read = 0
        """A row that was read may give several examples, or none."""

    def add(self, rows: list[Encoded]) -> None:
        for row in rows:
            row.number = self.rows_read - 1
            self._waiting.append(row)
            self._waiting_tokens += len(row.ids)
            self.rows += 1
            self.trained_tokens += sum(end - max(start, 1) for start, end in row.trained)
        if self._waiting_tokens >= _TOKENS_PER_BATCH:
            self._flush()

    def _flush(self) -> None:
        if rows := self._waiting:
            columns = {
                "source": [row.source for row in rows],
                "input_ids": [row.ids for row in rows],
                "trained": [[edge for span in row.trained for edge in span] for row in rows],
                "row": [row.number for row in rows],
            }
            self._file.write_batch(pa.record_batch(columns, schema=_SCHEMA))
        self._waiting, self._waiting_tokens = [], 0

    def close(self) -> None:
        self._flush()
        self._file.close()


class StoredRows:
    def __init__(self, path: Path) -> None:
        self.table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Example:
        ids, edges = (self.table[name][index].values for name in ("input_ids", "trained"))
        input_ids = np.frombuffer(ids.buffers()[1], np.int32, len(ids), 4 * ids.offset).astype(int)
        labels, bounds = np.full_like(input_ids, IGNORED), edges.to_pylist()
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            labels[start:end] = input_ids[start:end]
        return Example(input_ids, labels)

    def groups(self, indices: Iterable[int] | None = None) -> Iterator[Group]:
        """All, by default. Every format that we read has one row in a group."""
        return (
            Group((self[index],)) for index in (range(len(self)) if indices is None else indices)
        )

    def source(self, index: int) -> str:
        return self.table["source"][index].as_py()

    def row_numbers(self) -> np.ndarray:
        """Which of the rows that were read each example comes from."""
        return np.array(self.table["row"].to_pylist(), int)

    def lengths(self) -> np.ndarray:
        parts = [np.diff(ids.offsets.to_numpy()) for ids in self.table["input_ids"].chunks]
        return np.concatenate([np.zeros(0, int), *parts])
