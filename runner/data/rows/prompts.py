"""Reads the prompts for `generate --file`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from runner.config.data_folders import data_suffix
from runner.config.sources import Source
from runner.config.text import open_text, read_text
from runner.data.files.readers import BINARY_SUFFIXES, read_files
from runner.data.files.records import Record, RowError, find_column, list_names, plain_name
from runner.data.rows.builder import Layout, is_arrow, read_prompt
from runner.data.rows.conversations import require_question
from runner.data.rows.formats import FORMATS, KNOWN_NAMES, OTHER_NAMES
from runner.data.rows.row import BadRow, Prompt, Row, Tools
from runner.data.rows.tools import read_tools
from runner.data.rows.values import is_null
from runner.errors import UserError, as_sentence
from runner.system.console import count, log

# The field that holds a prompt, and the format that it stands for.
_NAMES = {
    **dict.fromkeys(["messages", *OTHER_NAMES["messages"]], "messages"),
    "conversations": "sharegpt",
    **dict.fromkeys(["prompt", "question"], "prompt_completion"),
    "instruction": "alpaca",
    **dict.fromkeys(OTHER_NAMES["prompt"], "prompt_completion"),
}
_FORMAT_OF = {fields.required[0]: name for name, fields in FORMATS.items()}
_FORMAT_OF["text"] = "prompt_completion"
PromptRow = tuple[dict[str, Any], Prompt | None]
"""A row's own fields, and its prompt unless that is empty."""


def read_prompt_rows(
    path: Path, columns: Mapping[str, str], ignore: Sequence[str] = (), typed: bool = False
) -> list[PromptRow]:
    """Each row up to its last answer, as in training; in a file without fields, each line.

    `columns` are the run's, and count where the file has them. If they were `typed`, it must.
    """
    own = {
        plain_name(columns[field]): _FORMAT_OF[field] for field in _FORMAT_OF if field in columns
    }
    names = own if typed else {**own, **_NAMES, **own}  # The run's own are tried first.
    if typed or _has_fields(path, names, own):
        source = Source(path=str(path.absolute()), format="prompt_completion")
        ignored, from_arrow = set(map(plain_name, ignore)), is_arrow(source, str(path))
        prompt_in = partial(_prompt_in, names, columns, ignored, from_arrow)
        files = read_files(source, KNOWN_NAMES | {*own}, every_field=True)
        rows = [_row_at(record, prompt_in) for _, records in files for record in records]
        if empty := sum(prompt is None for _, prompt in rows):
            log.warning(f"{path}: skipping {count(empty, 'row')} with an empty prompt.")
    else:
        lines = enumerate(read_text(path).split("\n"), 1)
        rows = [
            ({"prompt": x}, replace(Prompt.of(x), source=f"{path}:{n}"))
            for n, x in lines
            if x.strip()
        ]
    if not any(prompt for _, prompt in rows):
        raise UserError(f"{path} holds no prompt.")
    return rows


def read_tool_file(path: Path) -> Tools:
    text = read_text(path)
    with as_sentence(f"--tools {path}", RowError):
        return read_tools(text, "it", from_arrow=False)


def _has_fields(path: Path, names: dict[str, str], own: dict[str, str]) -> bool:
    if (suffix := data_suffix(path)) in (".jsonl", ".ndjson", ".json", *BINARY_SUFFIXES):
        return True
    with open_text(path) as stream:
        is_table = suffix in (".csv", ".tsv")
        cells = re.split(r'[,;\t|"\n]', stream.read(1 << 20) if is_table else stream.readline(1000))
    if not is_table:  # Spreadsheets also save tables as .txt.
        return any(plain_name(cell) in own for cell in cells)
    if any(plain_name(cell[:200]) in names for cell in cells[:1000]):
        return True
    log.warning(
        f"{path} has no column {_wanted(names)}, so each whole line is a prompt. See --column."
    )
    return False


def _wanted(names: dict[str, str]) -> str:
    usual = [name for name in ("prompt", "question", "messages") if name in names]
    return " or ".join(
        map(repr, dict.fromkeys([*(name for name in names if name not in _NAMES), *usual] or names))
    )


def _row_at(record: Record | BadRow, prompt_in: Callable[[Any], Prompt | None]) -> PromptRow:
    if isinstance(record, BadRow):
        raise UserError(f"{record.source}: {record.reason}.")
    place, value = record
    fields = {"prompt": value} if isinstance(value, str) else value
    with as_sentence(place, RowError):
        prompt = prompt_in(fields if isinstance(fields, dict) else {})
    return fields, prompt and replace(prompt, source=place)


def _prompt_in(
    names: dict[str, str],
    mapped: Mapping[str, str],
    ignored: set[str],
    from_arrow: bool,
    fields: dict[str, Any],
) -> Prompt | None:
    keys = [key for key in fields if plain_name(key) not in ignored]

    def column(*wanted: str) -> str | None:
        return next((key for name in wanted for key in find_column(name, keys)), None)

    if (key := column(*names)) is None:
        raise RowError(
            f"there is no field {_wanted(names)} among {list_names(fields)}; see --column"
        )
    if is_null(fields[key]) or not str(fields[key]).strip():
        return None
    row = Row("", names[plain_name(key)])
    format, keys = FORMATS[row.format], [each for each in keys if each != key]
    found = {n: column(mapped.get(n, n), *OTHER_NAMES.get(n, ())) for n in format.optional}
    columns = {name: each for name, each in found.items() if each} | {format.required[0]: key}
    what = read_prompt(row, fields, Layout(row.format, columns, from_arrow=from_arrow))
    require_question(messages := row.messages or [], what)
    return Prompt(messages[:-1] if messages[-1]["role"] == "assistant" else messages, row.tools)
