"""Reads the prompts for `generate --file`, and the tool definitions for `generate --tools`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.column_formats import parse_format
from runner.config.data_folders import data_suffix
from runner.config.data_settings import TABLE_SUFFIXES
from runner.config.sources import Source, Transform
from runner.config.text import open_text, read_text
from runner.data.files.cells import is_null
from runner.data.files.readers import BINARY_SUFFIXES, folder_of_images, is_arrow, read_files
from runner.data.files.records import (
    BadRow,
    Record,
    RowError,
    find_column,
    join_names,
    normalize_name,
)
from runner.data.files.table_headers import WrongWidth
from runner.data.files.transforms import as_in_file
from runner.data.images.finder import ImageFinder
from runner.data.rows.conversations import require_question
from runner.data.rows.derived_columns import (
    fields_read,
    names_in,
    possible_fields,
    visible_keys,
    without_ignored,
)
from runner.data.rows.formats import (
    ALL_ANSWER_FIELDS,
    FIELD_ALIASES,
    FORMATS,
    KNOWN_FIELD_NAMES,
    Keys,
)
from runner.data.rows.record_conversion import Layout, read_prompt
from runner.data.rows.row import Prompt, Row, Tools
from runner.data.rows.row_flags import IMAGE_FIELDS
from runner.data.rows.row_images import FILE_NAME, image_keys, metadata_columns, with_images
from runner.data.rows.tools import read_tools
from runner.errors import UserError, prefix_errors
from runner.system.console import count, log, warn_once

_FORMAT_BY_COLUMN = {
    **dict.fromkeys(["messages", *FIELD_ALIASES["messages"]], "messages"),
    "conversations": "sharegpt",
    **dict.fromkeys(["prompt", "question"], "prompt_completion"),
    "instruction": "alpaca",
    **dict.fromkeys([*FIELD_ALIASES["prompt"], "text"], "prompt_completion"),
}
"""The column names that may hold a prompt, in order of preference, each with its data format."""
_FORMAT_BY_FIELD = {fields.required[0]: name for name, fields in FORMATS.items()}
"""The data format to read a prompt in, by the field of `data.columns` that names its column."""
_FORMAT_BY_FIELD["text"] = "prompt_completion"
_ANSWER_NAMES = (*ALL_ANSWER_FIELDS, *FIELD_ALIASES["completion"])

PromptRow = tuple[dict[str, Any], Prompt | None]
"""A record's original fields, and the prompt that was read from them, or None if that is empty."""


@dataclass(frozen=True)
class _Reading:
    """The settings with which the records of one file become prompts."""

    formats: dict[str, str]
    """The column names that may hold the prompt, best first, each with its data format."""
    columns: Mapping[str, str]
    ignored: set[str]
    required: bool
    """Whether the user has named the prompt's column, so that nothing else will do."""
    from_arrow: bool
    finder: ImageFinder


def read_prompt_rows(
    path: Path,
    columns: Mapping[str, str],
    ignore: Sequence[str] = (),
    required: bool = False,
    names: list[str] | None = None,
    transform: Transform | None = None,
    labels: str = "auto",
    finder: ImageFinder | None = None,
) -> list[PromptRow]:
    """Returns the fields and the prompt of each row of a file. In plain text, each line is a row.

    A prompt is built as in training, without the row's final answer. `columns` are the run's
    `data.columns`, which are preferred where the file has them. With `required`, they come from the
    command line, and the file must have them. `names`, `transform` and `labels` are the run's too.
    """
    run_formats = {
        columns[field]: format for field, format in _FORMAT_BY_FIELD.items() if field in columns
    }
    formats = dict(run_formats)
    if not required:
        for name, format in _FORMAT_BY_COLUMN.items():
            formats.setdefault(name, format)
    ignored = set(map(normalize_name, ignore))
    image_names = without_ignored((columns.get("images", "image"), *IMAGE_FIELDS), ignored)
    if path.name.startswith("metadata."):
        image_names += (FILE_NAME,)
    is_table = names or (transform and data_suffix(path) in TABLE_SUFFIXES)
    if (
        required
        or is_table
        or path.is_dir()
        or _has_fields(path, formats, run_formats, image_names)
    ):
        source = Source(
            path=str(path.absolute()), format="prompt_completion", names=names, transform=transform
        )
        rows = []
        for file, records in _read_files(source, columns, labels == "auto"):
            if names and not transform and _has_these_names(records[0], names):
                log.info(f"{path}: its columns are read as {join_names(names)}, as in training.")
            first = records[0][1] if records and isinstance(records[0], tuple) else None
            own_columns = {**metadata_columns(file, first), **columns}
            own_finder = replace(finder or ImageFinder(), folder=folder_of_images(source, file))
            reading = _Reading(
                formats, own_columns, ignored, required, is_arrow(source, file), own_finder
            )
            rows += [_prompt_row(record, reading) for record in records]
        if empty := sum(prompt is None for _, prompt in rows):
            log.warning(f"{path}: skipping {count(empty, 'row')} with an empty prompt.")
    else:
        warn_of_bare_prompts(columns, transform)
        rows = _prompts_from_lines(path)
    if not any(prompt for _, prompt in rows):
        raise UserError(f"{path} holds no prompt.")
    return rows


def warn_of_bare_prompts(columns: Mapping[str, str], transform: Transform | None) -> None:
    """Warns that a bare text gets none of the wording that a run has put around its rows."""
    advice = "To have it built alike, pass rows with the same fields, as in --file."
    for field in _FORMAT_BY_FIELD.keys() & columns.keys():
        if parse_format(columns[field]):
            built = f"The run built its prompts as {columns[field]!r:.200}"
            warn_once(f"{built}, and a bare text is sent as it stands. {advice}")
    if transform:
        warn_once(f"A bare text is sent as it stands, without the run's data.transform. {advice}")


def _has_these_names(record: Record | BadRow, names: list[str]) -> bool:
    return not isinstance(record, BadRow) and isinstance(record[1], dict) and [*record[1]] == names


def _read_files(
    source: Source, columns: Mapping[str, str], class_names: bool
) -> list[tuple[str, list[Record | BadRow]]]:
    """Reads each file of prompts. A table without a header may lack the column of answers."""
    expected = KNOWN_FIELD_NAMES.union(*map(possible_fields, columns.values()))

    def read(source: Source) -> list[tuple[str, list[Record | BadRow]]]:
        files = read_files(source, expected, every_field=True, class_names=class_names)
        return [(file, list(records)) for file, records in files]

    try:
        return read(source)
    except WrongWidth:
        named = [columns[field] for field in ALL_ANSWER_FIELDS if field in columns]
        answers = set(map(normalize_name, named or _ANSWER_NAMES))
        names = [name for name in source.names or [] if normalize_name(name) not in answers]
        if not names:
            raise
        return read(source.model_copy(update={"names": names}))


def read_tool_file(path: Path) -> Tools:
    """Returns the tool definitions in the JSON file that `--tools` names."""
    text = read_text(path)
    with prefix_errors(f"--tools {path}", RowError):
        return read_tools(text, "it", from_arrow=False)


def _has_fields(
    path: Path, prompt_columns: Collection[str], run_columns: Collection[str], image_columns: Keys
) -> bool:
    """Returns whether a prompt file holds records with named fields, not one prompt per line.

    A CSV or TSV file must name one of `prompt_columns` or `image_columns`. Any other text file is a
    table only if its first line names one of `run_columns`, which the run was configured with.
    """
    suffix = data_suffix(path)
    if suffix in (".jsonl", ".ndjson", ".json", *BINARY_SUFFIXES):
        return True
    is_table = suffix in (".csv", ".tsv")
    with open_text(path) as stream:
        head = stream.read(1 << 20) if is_table else stream.readline(1000)
    cells = re.split(r'[,;\t|"\n]', head)
    if not is_table:  # Spreadsheets also save tables as .txt.
        return _names_any(cells, run_columns)
    if _names_any(cells[:1000], [*prompt_columns, *image_columns]):
        return True
    expected = _expected_columns(prompt_columns)
    log.warning(f"{path} has no column {expected}, so each whole line is a prompt. See --column.")
    return False


def _names_any(cells: list[str], columns: Collection[str]) -> bool:
    """Returns whether one of the cells is the name of a field that one of the columns reads."""
    names = {name for column in columns for name in possible_fields(column)}
    return any(normalize_name(cell[:200]) in names for cell in cells)


def _expected_columns(prompt_columns: Collection[str]) -> str:
    """Returns the prompt columns worth naming in a message, as in "'prompt' or 'question'"."""
    custom = [names_in(name)[0] for name in prompt_columns if name not in _FORMAT_BY_COLUMN]
    common = [name for name in ("prompt", "question", "messages") if name in prompt_columns]
    return " or ".join(map(repr, [*custom, *common] or prompt_columns))


def _prompts_from_lines(path: Path) -> list[PromptRow]:
    rows: list[PromptRow] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            prompt = replace(Prompt.of(line), source=f"{path}:{number}")
            rows.append(({"prompt": line}, prompt))
    return rows


def _prompt_row(record: Record | BadRow, reading: _Reading) -> PromptRow:
    """Returns a raw row's fields and prompt, and raises `UserError` if it is a bad row."""
    if isinstance(record, BadRow):
        message = f"{record.source}: {record.reason}."
        if "raised KeyError" in message:
            message += " If that field holds the answer, have the transform read it with `get`."
        raise UserError(message)
    place, fields = record
    if isinstance(fields, str):
        warn_of_bare_prompts(reading.columns, None)
        fields = {"prompt": fields}
        reading = replace(reading, formats=_FORMAT_BY_COLUMN, columns={})
    elif not isinstance(fields, dict):
        fields = {}
    with prefix_errors(place, RowError):
        layout = _prompt_layout(tuple(fields), reading)
        return as_in_file(fields), _read_prompt_only(place, fields, layout)


def _prompt_layout(record_keys: Keys, reading: _Reading) -> Layout:
    """Finds the keys of a raw row that hold its prompt and optional fields, such as `system`.

    A row that has none of the fields of the run's prompt may have a finished prompt instead, or
    only an image.
    """
    formats, columns, ignored = reading.formats, reading.columns, reading.ignored
    keys = list(visible_keys(record_keys, columns, ignored))
    absent = [key for key in keys if key not in record_keys and not fields_read(key, record_keys)]
    prompt_name = next(
        (name for name in formats if name not in absent and find_column(name, keys)), None
    )
    unignored = without_ignored(record_keys, ignored)
    images = image_keys(unignored, columns) or image_keys(unignored, {"": prompt_name or ""})
    layout = partial(Layout, from_arrow=reading.from_arrow, images=images, finder=reading.finder)
    if prompt_name is None and images and not reading.required:
        alone = f"{{{images[0]}}}"
        warn_once(f"With no prompt, each image is sent alone. --column '{alone}TEXT' adds one.")
        return layout("prompt_completion", {"prompt": alone}, derived=frozenset([alone]))
    if prompt_name is None:
        raise RowError(
            f"there is no field {_expected_columns(formats)} among {join_names(record_keys)}; "
            "see --column"
        )
    if prompt_name not in columns.values():
        keys = [key for key in keys if key not in absent]
    prompt_key = find_column(prompt_name, keys)[0]
    keys.remove(prompt_key)
    format = formats[prompt_name]
    matched = {FORMATS[format].required[0]: prompt_key}
    for field in FORMATS[format].optional:
        if key := _first_key([columns.get(field, field), *FIELD_ALIASES.get(field, ())], keys):
            matched[field] = key
    derived = frozenset(matched.values()).difference(record_keys)
    return layout(format, matched, derived=derived)


def _first_key(names: Iterable[str], keys: list[str]) -> str | None:
    """Returns the key that matches the earliest of `names`, or None if no key matches any."""
    for name in names:
        if matches := find_column(name, keys):
            return matches[0]
    return None


def _read_prompt_only(place: str, fields: dict[str, Any], layout: Layout) -> Prompt | None:
    """Returns a record's conversation without its final answer, or None if the prompt is empty."""
    column, fields = layout.image_column(fields)
    value, _ = layout.field(fields, FORMATS[layout.format].required[0])
    if is_null(value) or not str(value).strip():
        return None
    row = Row(place, layout.format)
    what = read_prompt(row, fields, layout)
    messages = row.messages or []
    require_question(messages, what)
    if messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return Prompt(with_images(messages, column, layout.finder), row.tools, place)
