"""Reads the files of a data source as records, choosing the reader by each file's type."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from runner.config.data_folders import DATA_SUFFIXES, Part, data_suffix
from runner.config.sources import Source
from runner.config.text import open_text
from runner.data.files.arrow import (
    Decoding,
    SelectColumns,
    arrow_records,
    hub_records,
    parquet_records,
)
from runner.data.files.delimited import table_records
from runner.data.files.json_files import json_records
from runner.data.files.plain_text import text_records
from runner.data.files.records import BadRow, Note, Record, Records, normalize_name, peek
from runner.data.files.transforms import Transformer
from runner.data.files.workbooks import workbook_records
from runner.errors import UserError
from runner.system.console import warn_once

_PROSE_FORMATS = (None, "auto", "text")
_ARROW_SUFFIXES = (".parquet", ".arrow")
BINARY_SUFFIXES = (*_ARROW_SUFFIXES, ".xlsx")


def read_files(
    source: Source,
    names: frozenset[str],
    every_field: bool = False,
    note: Note = warn_once,
    extra_columns: frozenset[str] = frozenset(),
    class_names: bool = False,
) -> Iterator[tuple[str, Records]]:
    """Yields the name and the records of each file of a data source.

    `names` are the normalized names of the expected fields, which help to find a table's header.
    Of Parquet, Arrow and Hub data, only those columns and `extra_columns` are decoded, unless
    `every_field` is set. With `class_names`, their class numbers are replaced by the names.

    The records are those that the source's `transform` returns, if it has one.
    """
    select: SelectColumns = partial(_known_columns, names, extra_columns)
    decoding = Decoding(list if every_field or source.transform else select, class_names)
    files = _files_of(source, names, decoding, note)
    if not source.transform:
        return files
    transformer = Transformer(source.transform, note)
    return ((path, transformer.apply(path, records)) for path, records in files)


def _files_of(
    source: Source, names: frozenset[str], decoding: Decoding, note: Note
) -> Iterator[tuple[str, Records]]:
    if source.on_hub:
        yield source.path, _never_empty(source.path, hub_records(source, decoding))
        return

    def read(path: Path) -> Records:
        return _never_empty(str(path), _records_by_type(path, source, names, decoding, note))

    listing = source.listing()
    if listing.images:
        yield str(source.local_path), _image_records(source.local_path, listing.images)
    for part, files in listing.parts:
        if part.start or part.stop:
            yield from _read_slice(part, files, read)
        else:
            for path in files:
                yield str(path), read(path)


def _image_records(folder: Path, images: list[tuple[str, str | None]]) -> Records:
    """Yields a record for each image of a folder, with the name of its subfolder as the label."""
    for name, label in images:
        yield str(folder / name), {"image": name, "label": label}


def folder_of_images(source: Source, path: str) -> Path:
    """Returns the folder that image paths are relative to, in one of a source's files."""
    if source.on_hub:
        return Path()
    return Path(path) if Path(path).is_dir() else Path(path).parent


def is_arrow(source: Source, path: str) -> bool:
    """Returns whether a data file is read through Arrow: a Parquet or Arrow file, or Hub data."""
    return source.on_hub or data_suffix(Path(path)) in _ARROW_SUFFIXES


def _records_by_type(
    path: Path, source: Source, names: frozenset[str], decoding: Decoding, note: Note
) -> Records:
    """Returns one file's records, from the reader for the file's type."""
    suffix = data_suffix(path)
    if suffix == ".parquet":
        return parquet_records(path, decoding)
    if suffix == ".arrow":
        return arrow_records(path, decoding)
    if suffix == ".xlsx":
        return workbook_records(path, source, names, note)
    return _text_file_records(path, source, names, note)


def _text_file_records(path: Path, source: Source, names: frozenset[str], note: Note) -> Records:
    """Decodes a text file, and yields its records as those of prose, a table or JSON."""
    suffix = data_suffix(path)
    with open_text(path, source.encoding) as stream:
        starts_like_json = peek(stream, 4096).lstrip().startswith(("{", "["))
        # Spreadsheets also save tables as .txt. Only the source's settings tell those from prose.
        has_layout = source.delimiter or source.columns or source.names
        has_fields = has_layout or source.format not in _PROSE_FORMATS
        if suffix in (".txt", ".md") and not has_fields:
            yield from text_records(path, stream)
        elif suffix in (".csv", ".tsv") or source.delimiter:
            yield from table_records(path, stream, source, names, note)
        elif suffix in (".jsonl", ".ndjson", ".json") or starts_like_json:
            yield from _with_names(json_records(path, stream, source, names, note), source.names)
        elif has_fields:
            yield from table_records(path, stream, source, names, note)
        elif source.format == "text":
            yield from text_records(path, stream)
        else:
            raise UserError(
                f"The name of {path} does not tell its type. End it in one of "
                f"{', '.join(DATA_SUFFIXES)}, or set data.format=text for plain text."
            )


def _with_names(records: Records, names: list[str] | None) -> Records:
    """Turns each JSON record that is a list of cells into one with the source's column `names`."""
    if not names:
        return records

    def named(record: Record | BadRow) -> Record | BadRow:
        if isinstance(record, BadRow) or type(record[1]) is not list:
            return record
        place, cells = record
        if len(cells) != len(names):
            return BadRow(place, f"the row has {len(cells)} cells, and `names` has {len(names)}")
        return place, dict(zip(names, cells, strict=True))

    return map(named, records)


def _known_columns(names: frozenset[str], extra: frozenset[str], columns: list[str]) -> list[str]:
    """Returns the Parquet or Arrow columns to decode: those in `names` or in `extra`.

    `names` are the expected fields. If the file has none of them, all its columns are decoded.
    """
    if not any(normalize_name(column) in names for column in columns):
        return columns
    wanted = names | extra
    return [column for column in columns if normalize_name(column) in wanted]


def _read_slice(
    part: Part, files: list[Path], read: Callable[[Path], Records]
) -> Iterator[tuple[str, Records]]:
    """Yields each file's name and those of its records that lie in a slice such as `train[:100]`.

    The slice runs over the rows of all files together.
    """
    sizes = _count_rows(part, files, read)
    wanted = part.rows(sum(sizes))
    rows_before = 0
    for path, size in zip(files, sizes, strict=True):
        start = max(wanted.start - rows_before, 0)
        stop = min(wanted.stop - rows_before, size)
        if start < stop:
            yield str(path), islice(read(path), start, stop)
        rows_before += size


def _count_rows(part: Part, files: list[Path], read: Callable[[Path], Records]) -> list[int]:
    """Returns the number of rows in each file, counting only as far as the slice `part` needs.

    A slice with a negative or a percentage bound needs the full count.
    """
    rows_left = None
    if part.stop and part.stop.isdigit() and (part.start or "0").isdigit():
        rows_left = int(part.stop)
    sizes = []
    for path in files:
        size = sum(1 for _ in islice(read(path), rows_left))
        sizes.append(size)
        if rows_left is not None:
            rows_left -= size
    return sizes


def _never_empty(name: str, records: Records) -> Records:
    """Yields the records, or one `BadRow` if there are none, so that an empty file is noticed."""
    yield next(records, BadRow(f"{name}:1", "the file holds no rows"))
    yield from records
