"""Builds the one row type from the records of every format."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from runner.config.sources import Source
from runner.data.reading.conversations import read_conversation, read_tools
from runner.data.reading.fields import KNOWN_NAMES, Keys, choose_format, match_columns
from runner.data.reading.files import read_files
from runner.data.reading.records import Records, RowError, find_column, plain_name
from runner.data.reading.values import kind_of, optional_text, required_text
from runner.data.rows import BadRow, Message, Row
from runner.errors import did_you_mean

SAMPLE_ROWS = 50

_Columns = Mapping[str, tuple[str, str]]
"""For each of our fields, the record's key and how a message spells that key."""


def read_rows(source: Source, group_by: str | None = None) -> Iterator[Row | BadRow]:
    """Streams a source's rows. A problem with a whole file raises `UserError`."""
    if source.format == "series":
        raise ValueError("series are read by series_rows")
    named = None if source.format == "auto" else source.format
    columns = {str(field): name for field, name in (source.columns or {}).items()}
    names = KNOWN_NAMES | {plain_name(name) for name in (*columns.values(), group_by) if name}
    for path, records in read_files(source, names):
        yield from _file_rows(path, records, named, columns, group_by)


def _file_rows(
    path: str, records: Records, named: str | None, columns: dict[str, str], group_by: str | None
) -> Iterator[Row | BadRow]:
    head = list(islice(records, SAMPLE_ROWS))
    format = ""

    @lru_cache(maxsize=256)
    def columns_for(keys: Keys) -> _Columns:
        matched = match_columns(format, keys, columns)
        if group_by is not None:
            if not (found := find_column(group_by, keys)):
                hint = did_you_mean(group_by, keys)
                raise RowError(
                    f"there is no field {group_by!r} for data.group_by{hint and '.'}{hint}"
                )
            matched["group"] = found[0]
        return {field: (key, f"`{key}`") for field, key in matched.items()}

    for record in chain(head, records):
        if isinstance(record, BadRow):
            yield record
            continue
        place, fields = record
        try:
            if type(fields) is not dict:
                raise RowError(f"the row is {kind_of(fields)}, not an object with fields")
            if not format:
                format = choose_format(path, _sample_keys(head) or [tuple(fields)], named, columns)
            yield _row(place, format, fields, columns_for(tuple(fields)))
        except RowError as error:
            yield BadRow(place, str(error))


def _sample_keys(records: list[Any]) -> list[Keys]:
    values = [record[1] for record in records if not isinstance(record, BadRow)]
    return [tuple(value) for value in values if type(value) is dict]


def _row(place: str, format: str, fields: dict[str, Any], columns: _Columns) -> Row:
    row = Row(place, format)
    if "group" in columns:
        key, what = columns["group"]
        row.group = required_text(fields[key], f"{what}, which data.group_by names,")
    if format == "text":
        key, what = columns["text"]
        row.text = required_text(fields[key], what)
        return row
    row.messages = messages = _turns(format, fields, columns)
    if "system" in columns and messages[0]["role"] != "system":
        key, what = columns["system"]
        if (system := optional_text(fields[key], what)).strip():
            messages.insert(0, {"role": "system", "content": system})
    if "tools" in columns:
        key, what = columns["tools"]
        row.tools = read_tools(fields[key], what)
    return row


def _turns(format: str, fields: dict[str, Any], columns: _Columns) -> list[Message]:
    if format in ("messages", "sharegpt"):
        key, what = columns["messages" if format == "messages" else "conversations"]
        return read_conversation(fields[key], what)
    ask_key, ask = columns["instruction" if format == "alpaca" else "prompt"]
    answer_key, answer = columns["output" if format == "alpaca" else "completion"]
    prompt, completion = fields[ask_key], fields[answer_key]
    if type(prompt) is list and format == "prompt_completion":  # TRL's conversational form
        if type(completion) is not list:
            completion = [{"role": "assistant", "content": completion}]
        return read_conversation(prompt + completion, f"{ask} with {answer}")
    prompt = required_text(prompt, ask)
    if "input" in columns:
        key, what = columns["input"]
        if (extra := optional_text(fields[key], what)).strip():
            prompt = f"{prompt}\n\n{extra}"
    return [
        {"role": "user", "content": prompt},
        {"role": "assistant", "content": required_text(completion, answer)},
    ]
