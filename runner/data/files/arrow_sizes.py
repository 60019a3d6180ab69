"""Measures Parquet and Arrow data before it is decoded, so that memory use stays bounded.

These file types store a repeated cell only once, so a tiny file can decode to any amount of text.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from runner.data.files.records import MAX_ROW_BYTES
from runner.errors import UserError

STREAMING_OPTIONS = {"buffer_size": 1 << 20, "pre_buffer": False}
"""The arguments that make `ParquetFile` read a column piece by piece instead of all at once."""
BATCH_ROWS = 512
_BATCH_BYTES = 64 << 20
MAX_EXPANSION = 1000
"""How many times its size on disk a file may decode to, once it is past `_ALWAYS_ALLOWED_BYTES`."""
_ALWAYS_ALLOWED_BYTES = 100_000_000


class SizeBudget:
    """Counts the bytes that a file decodes to, and refuses a file that expands too much."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._bytes_left = max(MAX_EXPANSION * path.stat().st_size, _ALWAYS_ALLOWED_BYTES)

    def require(self, size: int) -> None:
        """Raises `UserError` if decoding `size` more bytes would exceed the file's allowed size."""
        if size > self._bytes_left:
            raise UserError(
                f"{self._path} unpacks to more than {MAX_EXPANSION:,} times its size, which is the "
                "limit. It may repeat a very long cell. If that is meant, save it as JSONL."
            )

    def spend_on(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yields each Arrow batch after counting its decoded bytes against the file's limit."""
        for batch in batches:
            size = sum(map(_decoded_bytes, _leaf_arrays(batch.columns)))
            self.require(size)
            self._bytes_left -= size
            yield batch


def parquet_batches(path: Path, file: Any, columns: list[str]) -> Iterator[Any]:
    """Yields the given columns of an open Parquet file, in batches that fit in memory."""
    budget = SizeBudget(path)
    for row_group in range(file.num_row_groups):
        batch_rows = _rows_per_batch(path, file.metadata, row_group, columns, budget)
        yield from budget.spend_on(file.iter_batches(batch_rows, [row_group], columns))


def _rows_per_batch(
    path: Path, metadata: Any, row_group: int, columns: list[str], budget: SizeBudget
) -> int:
    """Returns how many rows of a Parquet row group can be decoded at once within `_BATCH_BYTES`.

    Raises `UserError` if the whole row group would exceed the limit on the file's decoded size.
    """
    group_metadata = metadata.row_group(row_group)
    row_count = max(group_metadata.num_rows, 1)
    row_bytes = 1
    group_bytes = 0
    for chunk in map(group_metadata.column, range(group_metadata.num_columns)):
        if not any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
            continue
        group_bytes += chunk.total_uncompressed_size
        budget.require(group_bytes)
        row_bytes += chunk.total_uncompressed_size // row_count
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # Each cell may repeat the one before it.
            row_bytes += min(chunk.total_uncompressed_size, MAX_ROW_BYTES)
        elif chunk.has_dictionary_page and chunk.physical_type == "BYTE_ARRAY":
            batch_sizes = list(_dictionary_bytes(path, metadata, row_group, chunk.path_in_schema))
            group_bytes += sum(batch_sizes)
            budget.require(group_bytes)
            row_bytes += max(batch_sizes, default=0) // min(row_count, BATCH_ROWS)
    return min(max(_BATCH_BYTES // row_bytes, 1), BATCH_ROWS)


def _dictionary_bytes(path: Path, metadata: Any, row_group: int, column: str) -> Iterator[int]:
    """Yields the size that a dictionary-encoded Parquet column decodes to, batch by batch."""
    import pyarrow.parquet

    options = {"metadata": metadata, "read_dictionary": [column], **STREAMING_OPTIONS}
    with pyarrow.parquet.ParquetFile(path, **options) as file:
        previous_entries = 0
        for batch in file.iter_batches(BATCH_ROWS, [row_group], [column], use_threads=False):
            leaves = [leaf for leaf in _leaf_arrays(batch.columns) if hasattr(leaf, "dictionary")]
            yield sum(map(_decoded_bytes, leaves))
            # A growing dictionary shows that the writer's own was full. From there on the writer
            # stored every cell whole, and the column's uncompressed size already counts those.
            entries = sum(len(leaf.dictionary) for leaf in leaves)
            if 0 < previous_entries < entries:
                return
            previous_entries = entries


def _leaf_arrays(arrays: Iterable[Any]) -> Iterator[Any]:
    """Yields the Arrow arrays, with each list or struct array replaced by the arrays inside it."""
    import pyarrow

    for array in arrays:
        if pyarrow.types.is_struct(array.type):
            yield from _leaf_arrays(array.flatten())
        elif hasattr(array, "value_lengths") and not pyarrow.types.is_map(array.type):
            yield from _leaf_arrays([array.flatten()])
        else:
            yield array


def _decoded_bytes(leaf: Any) -> int:
    """Returns an Arrow array's size, counting a dictionary's string once for each use of it."""
    import pyarrow.compute as pc

    value_type = str(leaf.type.value_type) if hasattr(leaf, "dictionary") else ""
    if not value_type.endswith(("string", "binary")):
        return leaf.nbytes
    return pc.sum(pc.binary_length(leaf.dictionary).take(leaf.indices)).as_py() or 0
