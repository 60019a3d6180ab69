"""Streams the rows of a data source: detects each file's format and converts its records."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

from runner.config.objective_settings import RowKind
from runner.config.sources import Source
from runner.data.files.readers import is_arrow, read_files
from runner.data.files.records import (
    MAX_ROW_BYTES,
    BadRow,
    Note,
    Record,
    Records,
    RowError,
    Wanted,
    find_column,
    normalize_name,
)
from runner.data.rows.format_detection import choose_format, match_columns
from runner.data.rows.formats import ANSWER_FIELDS, Keys, known_names
from runner.data.rows.record_conversion import Layout, convert_record
from runner.data.rows.row import Row, exceeds_row_limit
from runner.data.rows.row_flags import MEDIA_FIELDS, REJECTED_FIELDS, ROW_FLAGS
from runner.data.rows.values import describe_type
from runner.errors import UserError, did_you_mean
from runner.system.console import warn_once

SAMPLE_ROWS = 50
"""How many records at the start of a file decide its data format."""
_ROW_TOO_LONG = (
    f"the row has more than {MAX_ROW_BYTES // 10**6} MB of text, which is the limit; cut it into "
    "several rows, or save plain text as a .txt file, which may have any length"
)


def read_rows(
    source: Source,
    group_by: str | None = None,
    ignore: Sequence[str] = (),
    every_field: bool = False,
    kind: RowKind = "answers",
    note: Note = warn_once,
    wanted: Wanted | None = None,
) -> Iterator[Row | BadRow]:
    """Yields a `Row` for each usable record of a data source, and a `BadRow` for each other one.

    A problem with a whole file raises `UserError`. The fields in `ignore` are treated as absent.
    With `every_field`, `Row.fields` also has the Parquet and Arrow columns that no format uses.
    Records that are not `wanted` are skipped, and are not checked.
    """
    user_columns = list((source.columns or {}).values())
    if group_by:
        user_columns.append(group_by)
    names = known_names(kind) | set(map(normalize_name, user_columns))
    ignored = set(map(normalize_name, ignore))
    for path, records in read_files(source, names, every_field, note, extra_columns=ROW_FLAGS):
        yield from _file_rows(source, path, records, group_by, ignored, kind, wanted)


def _file_rows(
    source: Source,
    path: str,
    records: Records,
    group_by: str | None,
    ignored: set[str],
    kind: RowKind,
    wanted: Wanted | None,
) -> Iterator[Row | BadRow]:
    """Yields one file's rows, detecting its data format at the first row that has named fields."""
    columns = _user_columns(source, kind)
    head = list(islice(records, SAMPLE_ROWS))
    format = ""

    @lru_cache(maxsize=256)
    def layout_for(keys: Keys) -> Layout:
        visible_keys = _without_ignored(keys, ignored)
        return _layout(format, visible_keys, columns, group_by, kind, is_arrow(source, path))

    for record in chain(head, records):
        if wanted and not wanted():
            continue
        if isinstance(record, BadRow):
            yield record
            continue
        place, fields = record
        try:
            if type(fields) is not dict:
                raise RowError(f"the row is {describe_type(fields)}, not an object with fields")
            if not format:
                samples = _sample_keys(head) or [tuple(fields)]
                format = _detect_format(source, path, samples, ignored, kind)
            row = convert_record(place, fields, layout_for(tuple(fields)), kind)
            if exceeds_row_limit(row.texts):
                raise RowError(_ROW_TOO_LONG)
            yield row
        except RowError as error:
            yield BadRow(place, str(error))


def _user_columns(source: Source, kind: RowKind) -> dict[str, str]:
    """Returns the column that the user named for each field in `data.columns`.

    For preference pairs, a column that is named as the answer counts as `chosen`. A recipe that
    trained on the chosen answers alone can then go on to DPO with the same columns.
    """
    columns: dict[str, str] = {}
    for field, name in (source.columns or {}).items():
        if kind == "pairs" and field in ANSWER_FIELDS:
            columns["chosen"] = name
        else:
            columns[field] = name
    return columns


def _without_ignored(keys: Keys, ignored: set[str]) -> Keys:
    return tuple(key for key in keys if normalize_name(key) not in ignored)


def _sample_keys(records: Iterable[Record | BadRow]) -> list[Keys]:
    """Returns the field names of each raw row that is a dict, for detecting the data format."""
    values = [record[1] for record in records if not isinstance(record, BadRow)]
    return [tuple(value) for value in values if type(value) is dict]


def _detect_format(
    source: Source, path: str, samples: list[Keys], ignored: set[str], kind: RowKind
) -> str:
    """Returns a file's data format, judging by its first rows' field names, except ignored ones."""
    requested = None if source.format == "auto" else source.format
    visible_samples = [_without_ignored(keys, ignored) for keys in samples]
    try:
        return choose_format(path, visible_samples, requested, _user_columns(source, kind), kind)
    except UserError as error:
        if ignored:
            raise type(error)(f"{error} data.ignore hides other fields.") from None
        raise


def _layout(
    format: str,
    keys: Keys,
    user_columns: dict[str, str],
    group_by: str | None,
    kind: RowKind,
    from_arrow: bool,
) -> Layout:
    """Sorts a raw row's keys into the data format's fields, unused keys, and flags to check.

    A flag is an unused key that still affects the row, such as `label` or `image`.
    """
    columns = match_columns(format, keys, user_columns, kind)
    if group_by is not None:
        columns["group"] = _group_key(group_by, keys)
    unused = tuple(key for key in keys if key not in columns.values())
    if kind != "answers":
        flag_names = frozenset(MEDIA_FIELDS)
    elif user_columns:  # The user has chosen what to train on, so a rejected answer is no error.
        flag_names = ROW_FLAGS.difference(REJECTED_FIELDS)
    else:
        flag_names = ROW_FLAGS
    flags = tuple(key for key in unused if normalize_name(key) in flag_names)
    return Layout(format, columns, unused, flags, from_arrow)


def _group_key(group_by: str, keys: Keys) -> str:
    if matches := find_column(group_by, keys):
        return matches[0]
    reason = f"there is no field {group_by!r} for data.group_by"
    if hint := did_you_mean(group_by, keys):
        reason += f".{hint}"
    raise RowError(reason)
