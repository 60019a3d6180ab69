"""Picks the reader for each file of a source."""

from collections.abc import Iterator
from pathlib import Path

from runner.config.sources import DATA_SUFFIXES, Source, data_suffix
from runner.config.text import open_text
from runner.data.reading.arrow import hub_records, parquet_records
from runner.data.reading.delimited import table_records
from runner.data.reading.json_files import json_records
from runner.data.reading.plain_text import text_records
from runner.data.reading.records import Records, peek
from runner.data.rows import BadRow
from runner.errors import UserError

_PROSE_FORMATS = (None, "auto", "text")


def read_files(source: Source, names: frozenset[str]) -> Iterator[tuple[str, Records]]:
    """Each file's name and records. `names` are the plain names of the fields worth reading."""
    if source.on_hub:
        yield source.path, _never_empty(source.path, hub_records(source, names))
    else:
        for path in source.files():
            yield str(path), _never_empty(str(path), _file_records(path, source, names))


def _never_empty(name: str, records: Records) -> Records:
    """A failed export among many files must not pass unseen."""
    yield next(records, BadRow(f"{name}:1", "the file holds no rows"))
    yield from records


def _file_records(path: Path, source: Source, names: frozenset[str]) -> Records:
    suffix = data_suffix(path)
    if suffix == ".parquet":
        yield from parquet_records(path, names)
        return
    with open_text(path, source.encoding) as stream:
        starts_like_json = peek(stream, 4096).lstrip().startswith(("{", "["))
        # Spreadsheets also save tables as .txt; the source's settings tell those from prose.
        has_fields = source.delimiter or source.columns or source.format not in _PROSE_FORMATS
        if suffix in (".txt", ".md") and not has_fields:
            yield from text_records(path, stream)
        elif suffix in (".csv", ".tsv") or source.delimiter:
            yield from table_records(path, stream, source, names)
        elif suffix in (".jsonl", ".ndjson", ".json") or starts_like_json:
            yield from json_records(path, stream)
        elif has_fields:
            yield from table_records(path, stream, source, names)
        elif source.format == "text":
            yield from text_records(path, stream)
        else:
            raise UserError(
                f"The name of {path} does not tell its type. End it in one of "
                f"{', '.join(DATA_SUFFIXES)}, or set data.format=text for plain text."
            )
