"""Reads the sources that arrive as Arrow batches: Parquet, Arrow files and Hub data sets."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from runner.config.sources import Source
from runner.data.files.arrow_sizes import BATCH_ROWS, STREAMED, SizeBudget, parquet_batches
from runner.data.files.records import Records, plain_name
from runner.data.rows.row_flags import ROW_MARKS
from runner.errors import UserError, first_line


def parquet_records(path: Path, names: frozenset[str]) -> Records:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, **STREAMED) as file:
            columns = file.schema_arrow.names
            batches = parquet_batches(path, file, _used(columns, names))
            yield from _batch_records(str(path), columns, batches)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from None


def _cut(stored: Iterable[Any], columns: list[str]) -> Iterable[Any]:
    for batch in stored:
        used = batch.select(columns)
        used.validate(full=True)  # Reading takes its offsets on trust.
        yield from (used.slice(start, BATCH_ROWS) for start in range(0, len(used), BATCH_ROWS))


def arrow_records(path: Path, names: frozenset[str]) -> Records:
    """A stream, as `save_to_disk` writes it, or a file with a footer."""
    import pyarrow

    try:
        with pyarrow.memory_map(str(path)) as file:
            if file.read_at(6, 0) == b"ARROW1":
                reader = pyarrow.ipc.open_file(file)
                stored = map(reader.get_batch, range(reader.num_record_batches))
            else:
                stored = reader = pyarrow.ipc.open_stream(file)
            columns = reader.schema.names
            batches = SizeBudget(path).spend_on(_cut(stored, _used(columns, names)))
            yield from _batch_records(str(path), columns, batches)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as Arrow: {first_line(error)}") from None


def hub_records(source: Source, names: frozenset[str]) -> Records:
    import datasets

    from runner.runs.downloads import explain

    try:
        # Since version 4, `datasets` refuses loading scripts, so no remote code can run.
        data = datasets.load_dataset(
            source.path, name=source.subset, split=source.split, revision=source.revision
        )
    except Exception as error:  # the Hub, the network and each file type raise their own kinds
        if cause := explain(source.path, error):
            raise type(cause)(f"data: {cause}.") from error
        raise UserError(
            f"{source.path} is no local file, and loading it as a Hub data set failed: "
            f"{' '.join(str(error).split())[:400].rstrip('.') or first_line(error)}. "
            "Check the source's `path`, `subset`, `split` and `revision`."
        ) from None
    used = data.select_columns(_used(data.column_names, names)).with_format("arrow")
    yield from _batch_records(source.path, data.column_names, used.iter(BATCH_ROWS))


def _used(columns: list[str], names: frozenset[str]) -> list[str]:
    """Other columns are never decoded, so they cost no time and cannot fail the file.

    With no `names`, all are read.
    """
    is_known = any(plain_name(column) in names for column in columns)
    return [each for each in columns if plain_name(each) in names | ROW_MARKS or not is_known]


def _batch_records(name: str, columns: list[str], batches: Iterable[Any]) -> Records:
    unread = dict.fromkeys(columns)  # messages about a wrong name still list every column
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows, 1):
        yield f"{name}:{number}", unread | row
