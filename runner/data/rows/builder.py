"""Builds the one row type from the records of any format."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from runner.config.data_folders import data_suffix
from runner.config.objective_settings import RowKind
from runner.config.sources import Source
from runner.data.files.readers import ARROW_SUFFIXES, read_files
from runner.data.files.records import (
    ROW_TOO_LONG,
    Note,
    Records,
    RowError,
    find_column,
    plain_name,
)
from runner.data.rows import row_flags
from runner.data.rows.conversations import history_turns, read_turns, require_answer
from runner.data.rows.formats import (
    ANSWER_FIELDS,
    Keys,
    choose_format,
    known_names,
    match_columns,
)
from runner.data.rows.pairs import read_pair
from runner.data.rows.row import NO_ANSWER, BadRow, Message, Row, exceeds_row_limit
from runner.data.rows.tools import read_tools
from runner.data.rows.values import kind_of, optional_text, required_text, unpacked
from runner.errors import UserError, did_you_mean
from runner.system.console import warn_once

SAMPLE_ROWS = 50


@dataclass(frozen=True)
class Layout:
    """Where our fields lie in the records that have one set of keys."""

    format: str
    columns: dict[str, str]
    unused: Keys = ()
    marks: Keys = ()
    """Keys that say something about the row, such as that its answer is bad."""
    from_arrow: bool = False

    def field(self, fields: dict[str, Any], name: str) -> tuple[Any, str]:
        """A field's value, None if there is none, and how a message spells it."""
        key = self.columns.get(name)
        return (None, name) if key is None else (fields[key], f"`{key}`")


def is_arrow(source: Source, path: str) -> bool:
    return source.on_hub or data_suffix(Path(path)) in ARROW_SUFFIXES


def read_rows(
    source: Source,
    group_by: str | None = None,
    ignore: Sequence[str] = (),
    every_field: bool = False,
    kind: RowKind = "answers",
    note: Note = warn_once,
) -> Iterator[Row | BadRow]:
    """Streams a source's rows. A problem with a whole file raises `UserError`."""
    named = [*(source.columns or {}).values(), *filter(None, [group_by])]
    names = known_names(kind) | set(map(plain_name, named))
    for path, records in read_files(source, names, every_field, note):
        yield from _file_rows(source, path, records, group_by, set(map(plain_name, ignore)), kind)


def _file_rows(
    source: Source,
    path: str,
    records: Records,
    group_by: str | None,
    ignored: set[str],
    kind: RowKind,
) -> Iterator[Row | BadRow]:
    named = None if source.format == "auto" else source.format
    columns = {str(field): name for field, name in (source.columns or {}).items()}
    if kind == "pairs":  # A recipe for the better side alone goes on to name it.
        columns = {"chosen" if field in ANSWER_FIELDS else field: x for field, x in columns.items()}
    build = {"answers": _row, "pairs": _pair, "prompts": _prompt_alone}[kind]
    head, format = list(islice(records, SAMPLE_ROWS)), ""

    def visible(keys: Any) -> Keys:
        return tuple(key for key in keys if plain_name(key) not in ignored)

    @lru_cache(maxsize=256)
    def layout_for(all_keys: Keys) -> Layout:
        matched = match_columns(format, keys := visible(all_keys), columns, kind)
        if group_by is not None:
            if not (found := find_column(group_by, keys)):
                hint = did_you_mean(group_by, keys)
                raise RowError(
                    f"there is no field {group_by!r} for data.group_by{hint and '.'}{hint}"
                )
            matched["group"] = found[0]
        unused = tuple(key for key in keys if key not in matched.values())
        looked_for = row_flags.ROW_MARKS - set(row_flags.REJECTED if columns else ())
        looked_for = looked_for if kind == "answers" else frozenset(row_flags.MEDIA)
        found_marks = tuple(key for key in unused if plain_name(key) in looked_for)
        return Layout(format, matched, unused, found_marks, is_arrow(source, path))

    for record in chain(head, records):
        if isinstance(record, BadRow):
            yield record
            continue
        place, fields = record
        try:
            if type(fields) is not dict:
                raise RowError(f"the row is {kind_of(fields)}, not an object with fields")
            if not format:
                samples = list(map(visible, _sample_keys(head) or [tuple(fields)]))
                format = _format_of(path, samples, named, columns, kind, bool(ignored))
            layout = layout_for(tuple(fields))
            row = build(_blank_row(place, fields, layout), fields, layout)
            if exceeds_row_limit(row.texts):
                raise RowError(ROW_TOO_LONG)
            yield row
        except RowError as error:
            yield BadRow(place, str(error))


def _format_of(
    path: str,
    samples: list[Keys],
    named: str | None,
    columns: dict[str, str],
    kind: RowKind,
    hides: bool,
) -> str:
    try:
        return choose_format(path, samples, named, columns, kind)
    except UserError as error:
        raise type(error)(f"{error}{' data.ignore hides other fields.' * hides}") from None


def _sample_keys(records: list[Any]) -> list[Keys]:
    values = [record[1] for record in records if not isinstance(record, BadRow)]
    return [tuple(value) for value in values if type(value) is dict]


def _blank_row(place: str, fields: dict[str, Any], layout: Layout) -> Row:
    row = Row(place, layout.format, unused_fields=layout.unused, fields=fields)
    if "group" in layout.columns:
        value, what = layout.field(fields, "group")
        row.group = required_text(value, f"{what}, which data.group_by names,")
    return row


def _row(row: Row, fields: dict[str, Any], layout: Layout) -> Row:
    if layout.format == "text":
        row.text = required_text(*layout.field(fields, "text"))
        return row
    what = read_prompt(row, fields, layout)
    if layout.format in ("alpaca", "prompt_completion"):
        what = _read_answer(row, fields, layout)
    require_answer(row.messages or [], what)
    for key in layout.marks:
        _apply_mark(row, key, fields[key])
    return row


def _pair(row: Row, fields: dict[str, Any], layout: Layout) -> Row:
    what, row.format = read_prompt(row, fields, layout), "pairs"
    for key in layout.marks:
        _apply_mark(row, key, fields[key])
    sides = layout.field(fields, "chosen"), layout.field(fields, "rejected")
    return read_pair(row, what, *sides, layout.from_arrow)


def _prompt_alone(row: Row, fields: dict[str, Any], layout: Layout) -> Row:
    """An answer is kept where the row has one, as built-in rewards compare with it."""
    what, row.format = read_prompt(row, fields, layout), "prompts"
    for key in layout.marks:
        _apply_mark(row, key, fields[key])
    if row.prompt_turns and (row.messages or [])[-1]["role"] == "assistant":
        raise RowError(f"{what} ends with an assistant's turn, and a sample cannot continue one")
    if layout.columns.keys() & ANSWER_FIELDS:
        with suppress(RowError):  # It may be anything that a user's reward understands.
            _read_answer(row, fields, layout)
    if (messages := row.messages or []) and messages[-1]["role"] != "assistant":
        messages.append(NO_ANSWER)
    require_answer(messages, what)
    row.prompt_turns, row.masked_turns = len(messages) - 1, ()
    return row


def read_prompt(row: Row, fields: dict[str, Any], layout: Layout) -> str:
    """Gives `row` its tools, and all turns that no answer field holds. Returns the field's name."""
    if "tools" in layout.columns:
        row.tools = read_tools(*layout.field(fields, "tools"), layout.from_arrow)
    if (key := layout.columns.get("history")) is not None:
        if earlier := history_turns(fields[key]):
            read_turns(row, earlier, f"`{key}`", layout.from_arrow)
        elif earlier is None:
            row.unused_fields += (key,)
    main = {"alpaca": "instruction", "prompt_completion": "prompt", "sharegpt": "conversations"}
    value, what = layout.field(fields, main.get(layout.format, "messages"))
    if layout.format == "pairs":  # Each side holds the prompt.
        row.messages = messages = []
    elif layout.format in ("messages", "sharegpt"):
        messages = read_turns(row, value, what, layout.from_arrow)
    elif layout.format == "prompt_completion" and (turns := _as_turns(value)) is not None:
        messages = read_turns(row, turns, what, layout.from_arrow and turns is value)
        row.prompt_turns = len(messages)
        if (key := layout.columns.get("context")) is not None:
            row.unused_fields += (key,)
    else:
        parts = [required_text(value, what), _context(row, fields, layout)]
        asked = {"role": "user", "content": "\n\n".join(filter(str.strip, parts))}
        row.messages = messages = [*(row.messages or []), asked]
    if "system" in layout.columns:
        _add_system(row, messages, *layout.field(fields, "system"))
    return what


def _as_turns(value: Any) -> list[Any] | None:
    """TRL's conversational form, which in a table's cell is JSON."""
    if type(value) is str and value.startswith("[{"):
        with suppress(RowError):
            turns = unpacked(value, "")
            if all(type(turn) is dict and "role" in turn for turn in turns):
                return turns
    return value if type(value) is list else None


def _context(row: Row, fields: dict[str, Any], layout: Layout) -> str:
    if layout.format == "alpaca":
        return optional_text(*layout.field(fields, "input"))
    value, what = layout.field(fields, "context")
    passages = value if type(value) is list else [value]
    if any(isinstance(passage, list | dict) for passage in passages):
        row.unused_fields += (layout.columns["context"],)
        return ""
    return "\n\n".join(optional_text(passage, what) for passage in passages)


def _add_system(row: Row, messages: list[Message], value: Any, what: str) -> None:
    if messages and messages[0]["role"] == "system":
        if type(value) is str and value.strip() not in ("", messages[0]["content"].strip()):
            row.unused_fields += (what.strip("`"),)
    elif (system := optional_text(value, what)).strip():
        messages.insert(0, {"role": "system", "content": system})
        row.prompt_turns += bool(row.prompt_turns)
        row.masked_turns = tuple(turn + 1 for turn in row.masked_turns)


def _read_answer(row: Row, fields: dict[str, Any], layout: Layout) -> str:
    value, what = layout.field(fields, "output" if layout.format == "alpaca" else "completion")
    messages = row.messages or []
    turns = _as_turns(value) if row.prompt_turns else None
    if (
        not row.prompt_turns
        and value
        and type(value) is list
        and all(type(t) is dict for t in value)
    ):
        turns = value
        # Data with pairs repeats the prompt inside each side.
        if messages[-1] in read_turns(Row("", ""), turns, what):
            messages.pop()
    if turns is None and messages[-1:] and messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": required_text(value, what)})
    else:
        answer = [{"role": "assistant", "content": value}] if turns is None else turns
        read_turns(row, answer, what, layout.from_arrow and turns is value)
        # A call that was joined to the prompt's last answer is trained with it.
        row.prompt_turns = min(row.prompt_turns, len(row.messages or []) - 1)
    return what


def _apply_mark(row: Row, key: str, value: Any) -> None:
    if (name := plain_name(key)) in row_flags.VERDICTS:
        if (good := row_flags.verdict(name, value)) is not None:
            row.unused_fields = tuple(each for each in row.unused_fields if each != key)
            row.masked_turns += () if good else tuple(row.answers)
    elif not row_flags.is_blank(value):
        cause = "only text is trained" if name in row_flags.MEDIA else "pairs need objective=dpo"
        raise RowError(f"it has `{key}`, and {cause}; data.ignore={key} leaves that out")
