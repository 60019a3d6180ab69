"""The formats: told from a file's field names, and each turned into the one row type."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from runner.config.sources import Source
from runner.data.reading.conversations import read_conversation, read_tools
from runner.data.reading.files import read_files
from runner.data.reading.records import (
    Records,
    RowError,
    find_column,
    list_names,
    no_such_column,
    plain_name,
)
from runner.data.reading.values import kind_of, optional_text, required_text
from runner.data.rows import BadRow, Message, Row
from runner.errors import UserError, did_you_mean

Keys = tuple[str, ...]


@dataclass(frozen=True)
class Fields:
    required: Keys
    optional: Keys = ()

    @property
    def all(self) -> Keys:
        return self.required + self.optional


FORMATS = {
    "text": Fields(("text",)),
    "prompt_completion": Fields(("prompt", "completion"), ("system", "tools")),
    "alpaca": Fields(("instruction", "output"), ("input", "system")),
    "messages": Fields(("messages",), ("system", "tools")),
    "sharegpt": Fields(("conversations",), ("system", "tools")),
}
OTHER_NAMES = {
    "prompt": ("question", "query", "problem", "input", "user"),
    "completion": ("answer", "response", "output", "solution", "target", "reply", "assistant"),
    "input": ("context",),
    "output": ("response", "completion", "answer"),
    "system": ("system_prompt", "system_message"),
    "messages": ("conversation", "chat"),
}
KNOWN_NAMES = frozenset(
    name
    for fields in FORMATS.values()
    for field in fields.all
    for name in (field, *OTHER_NAMES.get(field, ()))
)


def match_columns(format: str, keys: Keys, columns: Mapping[str, str]) -> dict[str, str]:
    """The column for each field of a format that a record with these keys has."""
    matched = {}
    for field in FORMATS[format].all:
        found = _candidates(field, keys, columns)
        if len(found) > 1:
            raise RowError(
                f"the {field} could be any of {list_names(found)}; set data.columns.{field}"
            )
        if found:
            matched[field] = found[0]
        elif field in FORMATS[format].required:
            raise RowError(
                f"there is no field {columns.get(field, field)!r}, which the {format} format "
                f"needs, among {list_names(keys)}"
            )
    return matched


def choose_format(
    path: str, samples: list[Keys], named: str | None, columns: Mapping[str, str]
) -> str:
    """One format for a whole file, so that a row which lacks a field is reported, not reread."""
    seen = list(dict.fromkeys(key for keys in samples for key in keys))
    for field, name in columns.items():
        if not find_column(name, seen):
            raise no_such_column(path, field, name, seen)
    options = [
        format
        for format, fields in FORMATS.items()
        if named in (None, format) and columns.keys() <= set(fields.all)
    ]
    if not options:
        takes = f"{named} has {list_names(FORMATS[named].all)}" if named else "no format has those"
        raise UserError(f"{path}: data.columns sets the fields {list_names(columns)}, but {takes}.")
    votes = Counter(fits for keys in samples if (fits := _fitting(options, keys, columns)))
    if not votes:
        needs = "; ".join(" and ".join(FORMATS[format].required) for format in options)
        # Told only of `text`, a user with questions and answers would train on the questions.
        usual = [each for each in ("prompt_completion", "text") if each in options] or options[:1]
        example = ", or for plain text ".join(
            " ".join(f"data.columns.{field}=NAME" for field in FORMATS[each].required)
            for each in usual
        )
        raise UserError(
            f"{path} has the fields {list_names(seen)}, not those of "
            f"{f'the {named}' if named else 'a known'} format ({needs}). "
            f"Name yours, as in {example}."
        )
    [((format, *others), _)] = votes.most_common(1)
    if others:
        raise UserError(
            f"{path} has the fields of several formats: {', '.join([format, *others])}. "
            "Set data.format to the one to train on."
        )
    problems = [problem for keys in samples if (problem := _problem(format, keys, columns))]
    if len(problems) == len(samples):
        raise UserError(f"{path}: {problems[0]}.")
    return format


def _problem(format: str, keys: Keys, columns: Mapping[str, str]) -> RowError | None:
    try:
        match_columns(format, keys, columns)
    except RowError as error:
        return error
    return None


def _fitting(options: Iterable[str], keys: Keys, columns: Mapping[str, str]) -> Keys:
    fits = [
        format
        for format in options
        if all(_candidates(field, keys, columns) for field in FORMATS[format].required)
    ]
    if {"alpaca", "prompt_completion"} <= set(fits):
        prompts = _candidates("prompt", keys, columns)
        if list(map(plain_name, prompts)) == ["input"]:
            fits.remove("prompt_completion")
    # Beside these, `text` is a rendered copy. Beside a question it could be the real content.
    if "text" in fits and {"alpaca", "messages", "sharegpt"} & set(fits):
        fits.remove("text")
    return tuple(fits)


def _candidates(field: str, keys: Keys, columns: Mapping[str, str]) -> list[str]:
    if field in columns:
        return find_column(columns[field], keys)
    taken = {plain_name(name) for name in columns.values()}
    free = [key for key in keys if plain_name(key) not in taken]
    others = OTHER_NAMES.get(field, ())
    return find_column(field, free) or [key for key in free if plain_name(key) in others]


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
