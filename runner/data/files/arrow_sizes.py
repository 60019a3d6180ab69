"""Measures Parquet and Arrow data before it is decoded, so that memory stays bounded."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.data.rows.row import MAX_ROW_BYTES
from runner.errors import UserError

STREAMED = {"buffer_size": 1 << 20, "pre_buffer": False}
BATCH_ROWS, _BATCH_BYTES = 512, 64 << 20
# A repeated cell is stored once, so a file of a few bytes can stand for any amount of text.
MAX_EXPANSION, _ALWAYS_ALLOWED_BYTES = 1000, 100_000_000


class SizeBudget:
    """How much a file may still unpack to."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._left = max(MAX_EXPANSION * path.stat().st_size, _ALWAYS_ALLOWED_BYTES)

    def require(self, size: int) -> None:
        if size > self._left:
            raise UserError(
                f"{self._path} unpacks to more than {MAX_EXPANSION:,} times its size, which is the "
                "limit. It may repeat a very long cell. If that is meant, save it as JSONL."
            )

    def spend_on(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            self.require(size := sum(map(_decoded_bytes, _leaves(batch.columns))))
            self._left -= size
            yield batch


def _leaves(arrays: Iterable[Any]) -> Iterator[Any]:
    """The plain columns inside lists and objects."""
    import pyarrow

    for array in arrays:
        if pyarrow.types.is_struct(array.type):
            yield from _leaves(array.flatten())
        elif hasattr(array, "value_lengths") and not pyarrow.types.is_map(array.type):
            yield from _leaves([array.flatten()])
        else:
            yield array


def _decoded_bytes(leaf: Any) -> int:
    import pyarrow.compute as pc

    kind = str(leaf.type.value_type) if hasattr(leaf, "dictionary") else ""
    if not kind.endswith(("string", "binary")):
        return leaf.nbytes
    return pc.sum(pc.binary_length(leaf.dictionary).take(leaf.indices)).as_py() or 0


def _repeated_bytes(path: Path, metadata: Any, group: int, column: str) -> Iterator[int]:
    """For each batch of rows, the size of the cells that a column takes from its dictionary."""
    import pyarrow.parquet

    options = {"metadata": metadata, "read_dictionary": [column], **STREAMED}
    with pyarrow.parquet.ParquetFile(path, **options) as file:
        entries = 0
        for batch in file.iter_batches(BATCH_ROWS, [group], [column], use_threads=False):
            leaves = [leaf for leaf in _leaves(batch.columns) if hasattr(leaf, "dictionary")]
            yield sum(map(_decoded_bytes, leaves))
            # A writer whose dictionary is full stores all further cells in full.
            before, entries = entries, sum(len(leaf.dictionary) for leaf in leaves)
            if 0 < before < entries:
                return


def _rows_per_batch(
    path: Path, metadata: Any, group: int, used: list[str], budget: SizeBudget
) -> int:
    """Measures a row group before it is decoded, so that a batch fits in memory."""
    stored, row_bytes, total = metadata.row_group(group), 1, 0
    for chunk in map(stored.column, range(stored.num_columns)):
        if not any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in used):
            continue
        budget.require(total := total + chunk.total_uncompressed_size)
        row_bytes += chunk.total_uncompressed_size // max(stored.num_rows, 1)
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each cell may repeat the one before.
            row_bytes += min(chunk.total_uncompressed_size, MAX_ROW_BYTES)
        elif chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
            sizes = list(_repeated_bytes(path, metadata, group, chunk.path_in_schema))
            budget.require(total := total + sum(sizes))
            row_bytes += max(sizes, default=0) // min(max(stored.num_rows, 1), BATCH_ROWS)
    return min(max(_BATCH_BYTES // row_bytes, 1), BATCH_ROWS)


def parquet_batches(path: Path, file: Any, used: list[str]) -> Iterator[Any]:
    budget = SizeBudget(path)
    for group in range(file.num_row_groups):
        rows = _rows_per_batch(path, file.metadata, group, used, budget)
        yield from budget.spend_on(file.iter_batches(rows, [group], used))
