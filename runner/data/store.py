"""Tokenized examples, and the memory-mapped Arrow file that stores them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from runner.config.objective_settings import RowKind
from runner.data.encoder import Encoded
from runner.data.images.image_store import ImageReader, ImageWriter
from runner.data.images.tokens import ImageTokens, images_within, with_own_ids

IGNORED = -100
_TOKENS_PER_BATCH = 1 << 20
_SIDES = (("input_ids", "trained"), ("rejected_ids", "rejected_trained"))
"""The columns of a row's tokens and trained ranges. Only pairs have the second, rejected side."""
_IMAGES_OF = {"input_ids": "shown_images", "rejected_ids": "rejected_shown_images"}
"""The column of each side's images, which only data with images has."""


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
    images: Sequence[ImageTokens] = ()
    """The images that the placeholders in `input_ids` stand for, in order."""

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def own_ids(self) -> np.ndarray:
        """`input_ids` with each image's own ids, so that only equal inputs have equal ids."""
        if not self.images:
            return self.input_ids
        return np.array(with_own_ids(self.input_ids.tolist(), self.images))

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

    def __init__(self, path: Path, kind: RowKind, has_images: bool = False) -> None:
        self._sides = _SIDES if kind == "pairs" else _SIDES[:1]
        lists = {name: pa.list_(pa.int32()) for side in self._sides for name in side}
        images = {_IMAGES_OF[ids]: pa.string() for ids, _ in self._sides if has_images}
        self._schema = pa.schema({"source": pa.string(), **lists, "row": pa.int64(), **images})
        self._images = ImageWriter(path) if has_images else None
        self._waiting_images: list[list[str]] = []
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
            if self._images:
                shown = (images_within(side.ids, side.images) for side in row.sides)
                self._waiting_images.append(list(map(self._images.add, shown)))
                for side in row.sides:  # Their bytes need not wait in memory.
                    side.images = ()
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
                if self._images:
                    columns[_IMAGES_OF[ids]] = [each[number] for each in self._waiting_images]
            self._file.write_batch(pa.record_batch(columns, schema=self._schema))
        self._waiting, self._waiting_images, self._waiting_tokens = [], [], 0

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
        has_images = _IMAGES_OF["input_ids"] in self.table.column_names
        self._images = ImageReader(path) if has_images else None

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
        if not self._images:
            return Example(input_ids, labels)
        images = self._images.read(self.table[_IMAGES_OF[side[0]]][index].as_py())
        return Example(input_ids, labels, images=images)

    @cached_property
    def repeats_images(self) -> bool:
        """Whether two rows have an image in common."""
        seen: set[int] = set()
        for index in range(len(self)) if self._images else ():
            images = set(map(int, self[index].images))
            if seen & images:
                return True
            seen |= images
        return False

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
