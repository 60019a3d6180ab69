"""Reads the prompts for `generate --file`."""

import re
from pathlib import Path
from typing import Any

from runner.config.sources import Source, data_suffix
from runner.config.text import read_text
from runner.console import count, log
from runner.data.reading.files import read_files
from runner.data.reading.formats import KNOWN_NAMES, OTHER_NAMES
from runner.data.reading.records import Record, RowError, find_column, plain_name
from runner.data.reading.values import optional_text
from runner.data.rows import BadRow
from runner.errors import UserError

_NAMES = ("prompt", "question", "instruction", *OTHER_NAMES["prompt"])


def read_prompts(path: Path) -> list[str]:
    """The prompt field of each row, or in a file without fields each line."""
    if _has_fields(path):
        files = read_files(Source(path=str(path.absolute())), KNOWN_NAMES)
        prompts = [_prompt_at(record) for _, records in files for record in records]
        if empty := sum(not prompt for prompt in prompts):
            log.warning(f"{path}: skipping {count(empty, 'row')} with an empty prompt.")
    else:
        prompts = read_text(path).split("\n")
    if not (prompts := list(filter(str.strip, prompts))):
        raise UserError(f"{path} holds no prompt.")
    return prompts


def _has_fields(path: Path) -> bool:
    if (suffix := data_suffix(path)) not in (".csv", ".tsv"):
        return suffix in (".jsonl", ".ndjson", ".json", ".parquet")
    cells = re.split(r'[,;\t|"\n]', read_text(path))
    if any(plain_name(cell[:200]) in _NAMES for cell in cells[:1000]):
        return True
    log.warning(f"{path} has no column 'prompt' or 'question', so each whole line is a prompt.")
    return False


def _prompt_at(record: Record | BadRow) -> str:
    if isinstance(record, BadRow):
        raise UserError(f"{record.source}: {record.reason}.")
    place, value = record
    try:
        return _prompt_in({"prompt": value} if isinstance(value, str) else value)
    except RowError as error:
        raise UserError(f"{place}: {error}.") from None


def _prompt_in(fields: Any) -> str:
    for name in _NAMES if isinstance(fields, dict) else ():
        if keys := find_column(name, fields)[:1]:
            if name == "instruction":  # As in training, Alpaca's input follows it.
                keys += find_column("input", fields) or find_column("context", fields)
            parts = [optional_text(fields[key], f"`{key}`") for key in keys]
            return "\n\n".join(filter(str.strip, parts))
    raise RowError("there is no field 'prompt' or 'question'")
