"""Reads the prompts for `generate --file`."""

import re
from pathlib import Path
from typing import Any

from runner.config.sources import Source, data_suffix
from runner.config.text import read_text
from runner.console import count, log
from runner.data.reading.building import Layout, is_arrow, read_prompt
from runner.data.reading.conversations import require_question
from runner.data.reading.files import read_files
from runner.data.reading.formats import FORMATS, KNOWN_NAMES, OTHER_NAMES
from runner.data.reading.records import Record, RowError, find_column, plain_name
from runner.data.reading.tools import read_tools
from runner.data.reading.values import is_null
from runner.data.rows import BadRow, Prompt, Row, Tools
from runner.errors import UserError

# The field that holds a prompt, and the format that it stands for.
_NAMES = {
    **dict.fromkeys(["messages", *OTHER_NAMES["messages"]], "messages"),
    "conversations": "sharegpt",
    **dict.fromkeys(["prompt", "question"], "prompt_completion"),
    "instruction": "alpaca",
    **dict.fromkeys(OTHER_NAMES["prompt"], "prompt_completion"),
}


def read_prompts(path: Path) -> list[Prompt]:
    """Each row up to its last answer, as in training; in a file without fields, each line."""
    if _has_fields(path):
        source = Source(path=str(path.absolute()))
        found = [
            _prompt_at(record, is_arrow(source, name))
            for name, records in read_files(source, KNOWN_NAMES)
            for record in records
        ]
        if empty := found.count(None):
            log.warning(f"{path}: skipping {count(empty, 'row')} with an empty prompt.")
    else:
        found = [Prompt.of(line) for line in read_text(path).split("\n") if line.strip()]
    if not (prompts := list(filter(None, found))):
        raise UserError(f"{path} holds no prompt.")
    return prompts


def read_tool_file(path: Path) -> Tools:
    try:
        return read_tools(Row(str(path), "tools"), read_text(path), "it", from_arrow=False)
    except RowError as error:
        raise UserError(f"--tools {path}: {error}.") from None


def _has_fields(path: Path) -> bool:
    if (suffix := data_suffix(path)) not in (".csv", ".tsv"):
        return suffix in (".jsonl", ".ndjson", ".json", ".parquet")
    cells = re.split(r'[,;\t|"\n]', read_text(path))
    if any(plain_name(cell[:200]) in _NAMES for cell in cells[:1000]):
        return True
    log.warning(f"{path} has no column 'prompt' or 'question', so each whole line is a prompt.")
    return False


def _prompt_at(record: Record | BadRow, from_arrow: bool) -> Prompt | None:
    if isinstance(record, BadRow):
        raise UserError(f"{record.source}: {record.reason}.")
    place, value = record
    try:
        return _prompt_in({"prompt": value} if isinstance(value, str) else value, from_arrow)
    except RowError as error:
        raise UserError(f"{place}: {error}.") from None


def _prompt_in(fields: Any, from_arrow: bool) -> Prompt | None:
    def column(*names: str) -> str | None:
        return next((key for name in names for key in find_column(name, fields)), None)

    if not isinstance(fields, dict) or (key := column(*_NAMES)) is None:
        raise RowError("there is no field 'prompt', 'question' or 'messages'")
    if is_null(fields[key]) or not str(fields[key]).strip():
        return None
    row = Row("", _NAMES[plain_name(key)])
    format = FORMATS[row.format]
    found = {name: column(name, *OTHER_NAMES.get(name, ())) for name in format.optional}
    columns = {name: each for name, each in found.items() if each} | {format.required[0]: key}
    what = read_prompt(row, fields, Layout(row.format, columns, from_arrow=from_arrow))
    require_question(messages := row.messages or [], what)
    return Prompt(messages[:-1] if messages[-1]["role"] == "assistant" else messages, row.tools)
