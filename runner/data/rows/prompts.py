"""Reads the prompts for `generate --file`, and the tool definitions for `generate --tools`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from runner.config.data_folders import data_suffix
from runner.config.sources import Source
from runner.config.text import open_text, read_text
from runner.data.files.cells import is_null
from runner.data.files.readers import BINARY_SUFFIXES, is_arrow, read_files
from runner.data.files.records import (
    BadRow,
    Records,
    RowError,
    find_column,
    join_names,
    normalize_name,
)
from runner.data.rows.conversations import require_question
from runner.data.rows.formats import FIELD_ALIASES, FORMATS, KNOWN_FIELD_NAMES
from runner.data.rows.record_conversion import Layout, read_prompt
from runner.data.rows.row import Prompt, Row, Tools
from runner.data.rows.tools import read_tools
from runner.errors import UserError, prefix_errors
from runner.system.console import count, log

_FORMAT_BY_COLUMN = {
    **dict.fromkeys(["messages", *FIELD_ALIASES["messages"]], "messages"),
    "conversations": "sharegpt",
    **dict.fromkeys(["prompt", "question"], "prompt_completion"),
    "instruction": "alpaca",
    **dict.fromkeys(FIELD_ALIASES["prompt"], "prompt_completion"),
}
"""The column names that may hold a prompt, in order of preference, each with its data format."""
_FORMAT_BY_FIELD = {fields.required[0]: name for name, fields in FORMATS.items()}
"""The data format to read a prompt in, by the field of `data.columns` that names its column."""
_FORMAT_BY_FIELD["text"] = "prompt_completion"

PromptRow = tuple[dict[str, Any], Prompt | None]
"""A record's original fields, and the prompt that was read from them, or None if that is empty."""


def read_prompt_rows(
    path: Path, columns: Mapping[str, str], ignore: Sequence[str] = (), required: bool = False
) -> list[PromptRow]:
    """Returns the fields and the prompt of each row of a file. In plain text, each line is a row.

    A prompt is built as in training, without the row's final answer. `columns` are the run's
    `data.columns`, which are preferred where the file has them. With `required`, they come from the
    command line, and the file must have them.
    """
    run_formats = {
        normalize_name(columns[field]): format
        for field, format in _FORMAT_BY_FIELD.items()
        if field in columns
    }
    formats = dict(run_formats)
    if not required:
        for name, format in _FORMAT_BY_COLUMN.items():
            formats.setdefault(name, format)
    if required or _has_fields(path, formats, run_formats):
        source = Source(path=str(path.absolute()), format="prompt_completion")
        files = read_files(source, KNOWN_FIELD_NAMES.union(run_formats), every_field=True)
        records = (record for _, file_records in files for record in file_records)
        ignored = set(map(normalize_name, ignore))
        rows = _prompts_from_records(
            records, formats, columns, ignored, is_arrow(source, str(path))
        )
        if empty := sum(prompt is None for _, prompt in rows):
            log.warning(f"{path}: skipping {count(empty, 'row')} with an empty prompt.")
    else:
        rows = _prompts_from_lines(path)
    if not any(prompt for _, prompt in rows):
        raise UserError(f"{path} holds no prompt.")
    return rows


def read_tool_file(path: Path) -> Tools:
    """Returns the tool definitions in the JSON file that `--tools` names."""
    text = read_text(path)
    with prefix_errors(f"--tools {path}", RowError):
        return read_tools(text, "it", from_arrow=False)


def _has_fields(path: Path, prompt_columns: Collection[str], run_columns: Collection[str]) -> bool:
    """Returns whether a prompt file holds records with named fields, not one prompt per line.

    A CSV or TSV file must name one of `prompt_columns`. Any other text file is a table only if its
    first line names one of `run_columns`, the prompt columns that the run was configured with.
    """
    suffix = data_suffix(path)
    if suffix in (".jsonl", ".ndjson", ".json", *BINARY_SUFFIXES):
        return True
    is_table = suffix in (".csv", ".tsv")
    with open_text(path) as stream:
        head = stream.read(1 << 20) if is_table else stream.readline(1000)
    cells = re.split(r'[,;\t|"\n]', head)
    if not is_table:  # Spreadsheets also save tables as .txt.
        return any(normalize_name(cell) in run_columns for cell in cells)
    if any(normalize_name(cell[:200]) in prompt_columns for cell in cells[:1000]):
        return True
    expected = _expected_columns(prompt_columns)
    log.warning(f"{path} has no column {expected}, so each whole line is a prompt. See --column.")
    return False


def _expected_columns(prompt_columns: Collection[str]) -> str:
    """Returns the prompt columns worth naming in a message, as in "'prompt' or 'question'"."""
    custom = [name for name in prompt_columns if name not in _FORMAT_BY_COLUMN]
    common = [name for name in ("prompt", "question", "messages") if name in prompt_columns]
    return " or ".join(map(repr, [*custom, *common] or prompt_columns))


def _prompts_from_lines(path: Path) -> list[PromptRow]:
    rows: list[PromptRow] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            prompt = replace(Prompt.of(line), source=f"{path}:{number}")
            rows.append(({"prompt": line}, prompt))
    return rows


def _prompts_from_records(
    records: Records,
    formats: dict[str, str],
    columns: Mapping[str, str],
    ignored: set[str],
    from_arrow: bool,
) -> list[PromptRow]:
    """Returns each raw row's fields and prompt, and raises `UserError` at the first bad row."""
    rows: list[PromptRow] = []
    for record in records:
        if isinstance(record, BadRow):
            raise UserError(f"{record.source}: {record.reason}.")
        place, fields = record
        if isinstance(fields, str):
            fields = {"prompt": fields}
        elif not isinstance(fields, dict):
            fields = {}
        with prefix_errors(place, RowError):
            layout = _prompt_layout(fields, formats, columns, ignored, from_arrow)
            rows.append((fields, _read_prompt_only(place, fields, layout)))
    return rows


def _prompt_layout(
    fields: dict[str, Any],
    formats: dict[str, str],
    columns: Mapping[str, str],
    ignored: set[str],
    from_arrow: bool,
) -> Layout:
    """Finds the keys of a raw row that hold its prompt and optional fields, such as `system`.

    `formats` maps the column names that may hold the prompt, best first, to their data formats.
    """
    keys = [key for key in fields if normalize_name(key) not in ignored]
    prompt_key = _first_key(formats, keys)
    if prompt_key is None:
        raise RowError(
            f"there is no field {_expected_columns(formats)} among {join_names(fields)}; "
            "see --column"
        )
    keys.remove(prompt_key)
    format = formats[normalize_name(prompt_key)]
    matched = {FORMATS[format].required[0]: prompt_key}
    for field in FORMATS[format].optional:
        if key := _first_key([columns.get(field, field), *FIELD_ALIASES.get(field, ())], keys):
            matched[field] = key
    return Layout(format, matched, from_arrow=from_arrow)


def _first_key(names: Iterable[str], keys: list[str]) -> str | None:
    """Returns the key that matches the earliest of `names`, or None if no key matches any."""
    for name in names:
        if matches := find_column(name, keys):
            return matches[0]
    return None


def _read_prompt_only(place: str, fields: dict[str, Any], layout: Layout) -> Prompt | None:
    """Returns a record's conversation without its final answer, or None if the prompt is empty."""
    value, _ = layout.field(fields, FORMATS[layout.format].required[0])
    if is_null(value) or not str(value).strip():
        return None
    row = Row(place, layout.format)
    what = read_prompt(row, fields, layout)
    messages = row.messages or []
    require_question(messages, what)
    if messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    return Prompt(messages, row.tools, place)
