"""Reads the sources that arrive as Arrow batches: Parquet files, Arrow files and Hub data sets."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from runner.config.sources import Source
from runner.data.files.arrow_sizes import (
    BATCH_ROWS,
    STREAMING_OPTIONS,
    SizeBudget,
    parquet_batches,
)
from runner.data.files.class_names import with_class_names
from runner.data.files.records import Records
from runner.errors import UserError, first_line

_BYTES_AT_A_TIME = 16 << 20
SelectColumns = Callable[[list[str]], list[str]]
"""A function that takes the names of a table's columns and returns those to decode. The other
columns cost no time, and a value in them that Python cannot hold does not fail the file."""


class Decoding(NamedTuple):
    """Which columns of a table are decoded, and whether class numbers become their names."""

    select: SelectColumns
    class_names: bool


def parquet_records(path: Path, decoding: Decoding) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, **STREAMING_OPTIONS) as file:
            schema = file.schema_arrow
            batches = parquet_batches(path, file, decoding.select(schema.names))
            yield from _batch_records(str(path), schema, batches, decoding)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def arrow_records(path: Path, decoding: Decoding) -> Records:
    """Yields the records of an Arrow IPC file, or of an IPC stream as `save_to_disk` writes it."""
    import pyarrow

    try:
        with pyarrow.memory_map(str(path)) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                stored_batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                stored_batches = reader = pyarrow.ipc.open_stream(file)
            columns = decoding.select(reader.schema.names)
            batches = SizeBudget(path).spend_on(_small_batches(stored_batches, columns))
            yield from _batch_records(str(path), reader.schema, batches, decoding)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as Arrow: {first_line(error)}") from None


def hub_records(source: Source, decoding: Decoding) -> Records:
    """Loads a data set from the Hugging Face Hub with `datasets`, and yields its records."""
    import datasets

    from runner.runs.downloads import explain

    try:
        # Since version 4, `datasets` refuses loading scripts, so no remote code can run.
        data = datasets.load_dataset(
            source.path, name=source.subset, split=source.split, revision=source.revision
        )
    except Exception as error:  # The Hub, the network and each file type raise their own errors.
        if cause := explain(source.path, error):
            raise type(cause)(f"data: {cause}.") from error
        detail = " ".join(str(error).split())[:400].rstrip(".") or first_line(error)
        raise UserError(
            f"{source.path} is no local file, and loading it as a Hub data set failed: {detail}. "
            "Check the source's `path`, `subset`, `split` and `revision`."
        ) from None
    selected = data.select_columns(decoding.select(data.column_names)).with_format("arrow")
    batches = selected.iter(BATCH_ROWS)
    yield from _batch_records(source.path, data.features.arrow_schema, batches, decoding)


def _small_batches(stored_batches: Iterable[Any], columns: list[str]) -> Iterator[Any]:
    """Validates the given columns of each batch, and yields them `BATCH_ROWS` rows at a time."""
    for batch in stored_batches:
        selected = batch.select(columns)
        selected.validate(full=True)  # Arrow does not check a file's offsets when it reads them.
        for start in range(0, len(selected), BATCH_ROWS):
            yield selected.slice(start, BATCH_ROWS)


def _rows_of(batch: Any) -> Iterator[dict[str, Any]]:
    """Yields a batch's rows, and converts few at a time if they are large, as images are."""
    step = max(1, len(batch) * _BYTES_AT_A_TIME // max(batch.nbytes, 1))
    for start in range(0, len(batch), step):
        yield from batch.slice(start, step).to_pylist()


def _batch_records(name: str, schema: Any, batches: Iterable[Any], decoding: Decoding) -> Records:
    """Yields a record for each row of the Arrow batches.

    Columns that were skipped when reading hold None, so that error messages can still list every
    column.
    """
    all_null = dict.fromkeys(schema.names)
    rows: Iterable[dict[str, Any]] = (row for batch in batches for row in _rows_of(batch))
    if decoding.class_names:
        rows = with_class_names(rows, schema)
    for number, row in enumerate(rows, 1):
        yield f"{name}:{number}", all_null | row
