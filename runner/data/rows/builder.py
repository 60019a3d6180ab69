"""Streams the rows of a data source: detects each file's format and converts its records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from runner.config.data_folders import data_suffix
from runner.config.data_settings import TABLE_SUFFIXES
from runner.config.objective_settings import RowKind
from runner.config.sources import Source
from runner.data.files.readers import folder_of_images, is_arrow, read_files
from runner.data.files.records import (
    MAX_ROW_BYTES,
    BadRow,
    Note,
    Record,
    Records,
    RowError,
    Wanted,
    find_column,
    no_such_column,
    normalize_name,
)
from runner.data.images.finder import ImageFinder
from runner.data.rows.derived_columns import (
    blank_names,
    fields_read,
    is_derived,
    missing_field,
    names_in,
    possible_fields,
    visible_keys,
    without_ignored,
)
from runner.data.rows.format_detection import choose_format, match_columns
from runner.data.rows.formats import (
    ALL_ANSWER_FIELDS,
    ANSWER_FIELDS,
    PREDICTION,
    Keys,
    known_names,
    labelled_columns,
    nested_columns,
)
from runner.data.rows.record_conversion import Layout, convert_record
from runner.data.rows.row import Row, exceeds_row_limit
from runner.data.rows.row_flags import IMAGE_FIELDS, MEDIA_FIELDS, REJECTED_FIELDS, ROW_FLAGS
from runner.data.rows.row_images import (
    CAPTION_FIELDS,
    FILE_NAME,
    caption_columns,
    image_keys,
    metadata_columns,
)
from runner.data.rows.stored_answers import Repairs, repairs_for
from runner.data.rows.values import describe_type
from runner.errors import UserError, did_you_mean, with_full_stop
from runner.system.console import count, warn_once

SAMPLE_ROWS = 50
"""How many records at the start of a file decide its data format."""
_ROW_TOO_LONG = (
    f"the row has more than {MAX_ROW_BYTES // 10**6} MB of text, which is the limit; cut it into "
    "several rows, or save plain text as a .txt file, which may have any length"
)


@dataclass(frozen=True)
class _Reading:
    """The settings with which the records of one data source become rows."""

    source: Source
    group_by: str | None
    ignored: set[str]
    kind: RowKind
    respells_labels: bool
    note: Note
    finder: ImageFinder


def read_rows(
    source: Source,
    group_by: str | None = None,
    ignore: Sequence[str] = (),
    every_field: bool = False,
    kind: RowKind = "answers",
    note: Note = warn_once,
    wanted: Wanted | None = None,
    labels: str = "auto",
    finder: ImageFinder | None = None,
) -> Iterator[Row | BadRow]:
    """Yields a `Row` for each usable record of a data source, and a `BadRow` for each other one.

    A problem with a whole file raises `UserError`. The fields in `ignore` are treated as absent.
    With `every_field`, `Row.fields` also has the Parquet and Arrow columns that no format uses.
    Records that are not `wanted` are skipped, and are not checked. `labels` is `data.labels`.
    """
    names = known_names(kind) | {PREDICTION}
    for setting in filter(None, [*(source.columns or {}).values(), group_by]):
        names |= possible_fields(setting)
    ignored = set(map(normalize_name, ignore))
    reading = _Reading(
        source, group_by, ignored, kind, labels == "auto", note, finder or ImageFinder()
    )
    extra = ROW_FLAGS.union(CAPTION_FIELDS, [FILE_NAME])
    files = read_files(source, names, every_field, note, extra, reading.respells_labels)
    for path, records in files:
        finder = replace(reading.finder, folder=folder_of_images(source, path))
        yield from _file_rows(replace(reading, finder=finder), path, records, wanted)


def _file_rows(
    reading: _Reading, path: str, records: Records, wanted: Wanted | None
) -> Iterator[Row | BadRow]:
    """Yields one file's rows, detecting its data format at the first row that has named fields."""
    head = list(islice(records, SAMPLE_ROWS))
    samples = [each for each in head if not isinstance(each, BadRow) and isinstance(each[1], dict)]
    columns = _with_image_columns(reading, path, samples, _columns_of(reading, samples))
    from_arrow = is_arrow(reading.source, path)
    format = ""

    @lru_cache(maxsize=256)
    def layout_for(keys: Keys) -> Layout:
        layout = _layout(reading, format, keys, columns)
        return replace(
            layout, from_arrow=from_arrow, repairs=_repairs(reading, path, samples, layout, keys)
        )

    for record in chain(head, records):
        if wanted and not wanted():
            continue
        if isinstance(record, BadRow):
            yield record
            continue
        place, fields = record
        try:
            if not isinstance(fields, dict):
                raise RowError(f"the row is {describe_type(fields)}, not an object with fields")
            if not format:
                format = _detect_format(reading, path, samples or [record], columns)
            row = convert_record(place, fields, layout_for(tuple(fields)), reading.kind)
            if exceeds_row_limit(row.texts):
                raise RowError(_ROW_TOO_LONG)
            yield row
        except RowError as error:
            yield BadRow(place, str(error))


def _columns_of(reading: _Reading, samples: list[Record]) -> dict[str, str]:
    """Returns the column for each field that `data.columns`, or a known nested format, names.

    For preference pairs, a column that is named as the answer counts as `chosen`. A recipe that
    trained on the chosen answers alone can then go on to DPO with the same columns.
    """
    columns: dict[str, str] = {}
    for field, name in (reading.source.columns or {}).items():
        if reading.kind == "pairs" and field in ANSWER_FIELDS:
            columns["chosen"] = name
        else:
            columns[field] = name
    if samples and not columns and reading.kind == "pairs":
        return nested_columns(samples[0][1])
    is_undeclared = not columns and reading.source.format in (None, "auto")
    if samples and is_undeclared and reading.kind == "answers":
        fields = samples[0][1].items()
        left_out = reading.ignored.union(IMAGE_FIELDS)
        return labelled_columns(
            {key: value for key, value in fields if normalize_name(key) not in left_out}
        )
    return columns


def _with_image_columns(
    reading: _Reading, path: str, samples: list[Record], columns: dict[str, str]
) -> dict[str, str]:
    """Adds the columns of a `metadata` file's images, and of rows whose prompt is only an image."""
    if not samples or reading.finder.allows == "refuse":
        return columns
    all_keys = tuple(dict.fromkeys(key for _, fields in samples for key in fields))
    keys = without_ignored(all_keys, reading.ignored)
    if FILE_NAME in keys:
        columns = metadata_columns(path, samples[0][1]) | columns
    if "images" in columns and not image_keys(keys, columns):
        raise no_such_column(path, "images", columns["images"], list(keys))
    if reading.kind == "pairs" or reading.source.format not in (None, "auto", "prompt_completion"):
        return columns
    return columns | caption_columns(keys, columns, needs_answer=reading.kind == "answers")


def _without_images(columns: dict[str, str]) -> dict[str, str]:
    """Returns the columns that are a data format's fields. Images go with any format."""
    return {field: name for field, name in columns.items() if field != "images"}


def _repairs(
    reading: _Reading, path: str, samples: list[Record], layout: Layout, keys: Keys
) -> Repairs:
    """Returns how to restore the fields that answers are made from, unless `data.labels=stored`."""
    if not reading.respells_labels:
        return {}
    columns = [layout.columns[name] for name in layout.columns.keys() & ALL_ANSWER_FIELDS]
    answer_keys = [key for column in columns for key in fields_read(column, keys)]
    is_table = data_suffix(Path(path)) in TABLE_SUFFIXES
    return repairs_for([fields for _, fields in samples], answer_keys, is_table)


def _detect_format(
    reading: _Reading, path: str, samples: list[Record], columns: dict[str, str]
) -> str:
    """Returns a file's data format, judging by its first rows' field names, except ignored ones."""
    all_keys = tuple(dict.fromkeys(key for _, fields in samples for key in fields))
    for field, setting in columns.items():
        if is_derived(setting, all_keys) and not fields_read(setting, all_keys):
            reason = missing_field(names_in(setting)[0], all_keys)
            raise UserError(with_full_stop(f"{samples[0][0]}: data.columns.{field}: {reason}"))
        for name in blank_names(setting, [fields for _, fields in samples]):
            reading.note(f"{path}: `{name}` is empty in the first {count(len(samples), 'row')}.")
    requested = None if reading.source.format == "auto" else reading.source.format
    keys = [visible_keys(tuple(fields), columns, reading.ignored) for _, fields in samples]
    try:
        return choose_format(path, keys, requested, _without_images(columns), reading.kind)
    except UserError as error:
        if reading.ignored:
            raise type(error)(f"{error} data.ignore hides other fields.") from None
        raise


def _layout(reading: _Reading, format: str, keys: Keys, user_columns: dict[str, str]) -> Layout:
    """Sorts a raw row's keys into the data format's fields, unused keys, and flags to check.

    A flag is an unused key that still affects the row, such as `label` or `video`.
    """
    visible = visible_keys(keys, user_columns, reading.ignored)
    columns = match_columns(format, visible, _without_images(user_columns), reading.kind)
    images: Keys = ()
    if "images" in user_columns or (format != "text" and reading.finder.allows != "refuse"):
        images = image_keys(without_ignored(keys, reading.ignored), user_columns)
    if images and format == "text":
        raise RowError("plain text cannot have images; name data.columns.completion")
    if reading.group_by is not None:
        columns["group"] = _group_key(reading.group_by, without_ignored(keys, reading.ignored))
    derived = frozenset(column for column in columns.values() if column not in keys)
    unused = tuple(key for key in visible if key not in (*columns.values(), *images))
    if reading.kind != "answers":
        flag_names = frozenset(MEDIA_FIELDS)
    elif _without_images(
        user_columns
    ):  # The user has chosen what to train on, so a rejected answer is no error.
        flag_names = ROW_FLAGS.difference(REJECTED_FIELDS)
    else:
        flag_names = ROW_FLAGS
    if "images" in user_columns:
        flag_names = flag_names.difference(IMAGE_FIELDS)
    flags = tuple(key for key in unused if normalize_name(key) in flag_names)
    return Layout(
        format, columns, unused, flags, derived=derived, images=images, finder=reading.finder
    )


def _group_key(group_by: str, keys: Keys) -> str:
    if matches := find_column(group_by, keys):
        return matches[0]
    if is_derived(group_by, keys):
        return group_by
    reason = f"there is no field {group_by!r} for data.group_by"
    if hint := did_you_mean(group_by, keys):
        reason += f".{hint}"
    raise RowError(reason)
