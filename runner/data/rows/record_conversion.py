"""Converts a file's raw row into a `Row`, given which key holds each field of its data format."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runner.config.objective_settings import RowKind
from runner.data.files.images import Image
from runner.data.files.records import RowError, normalize_name
from runner.data.images.finder import ImageFinder
from runner.data.rows import row_flags
from runner.data.rows.conversations import (
    ONLY_TEXT_AND_IMAGES,
    as_turns,
    history_turns,
    read_turns,
    require_answer,
)
from runner.data.rows.derived_columns import derived_value
from runner.data.rows.formats import ALL_ANSWER_FIELDS, ANSWER_FIELDS, CHAT_FORMATS, FORMATS, Keys
from runner.data.rows.pairs import read_pair
from runner.data.rows.row import NO_ANSWER, Message, Row
from runner.data.rows.row_images import MARK, with_images
from runner.data.rows.stored_answers import Repairs
from runner.data.rows.tools import read_tools
from runner.data.rows.values import (
    NoLabel,
    answer_text,
    describe_type,
    optional_text,
    required_text,
)

_DEFAULT_FINDER = ImageFinder()
_OPTIONAL_FIELDS = frozenset(name for fields in FORMATS.values() for name in fields.optional)


@dataclass(frozen=True)
class Layout:
    """Says which key of a raw row holds each field of a data format, such as Alpaca's `output`."""

    format: str
    columns: dict[str, str]
    """The record key for each of the format's fields that is present."""
    unused: Keys = ()
    """The record keys that hold none of the format's fields."""
    flags: Keys = ()
    """The unused keys that still affect the row, such as a label that calls its answer bad."""
    from_arrow: bool = False
    """Whether the records were read through Arrow, which adds null keys to nested objects."""
    derived: frozenset[str] = frozenset()
    """Those of `columns` that are no keys of the record, but dotted names or formats."""
    repairs: Repairs | None = None
    """How to restore the fields that answers are made from, if saving them changed their type."""
    images: Keys = ()
    """The keys or dotted names that may hold the row's images. The first that has any is read."""
    finder: ImageFinder = _DEFAULT_FINDER

    def image_column(self, fields: dict[str, Any]) -> tuple[list[Image] | None, dict[str, Any]]:
        """Returns the images in a raw row's field for them, or None if it has no such field.

        The second result is the row with marks in that field, which a format can thus place.
        """
        if not self.images:
            return None, fields
        images: list[Image] = []
        for key in self.images:
            value = fields[key] if key in fields else derived_value(key, fields, False, True)
            images = images or self.finder.in_column(value, f"`{key}`")
        return images, fields | dict.fromkeys(self.images, MARK * len(images))

    def field(self, fields: dict[str, Any], name: str) -> tuple[Any, str]:
        """Returns a raw row's value for the field `name`, or None, and its key for messages."""
        key = self.columns.get(name)
        if key is None:
            return None, name
        if self.repairs and name in ALL_ANSWER_FIELDS:
            fields = fields | {each: repair(fields[each]) for each, repair in self.repairs.items()}
        if key not in self.derived:
            return fields[key], f"`{key}`"
        try:
            value = derived_value(key, fields, self.from_arrow, name in _OPTIONAL_FIELDS)
        except RowError as error:
            recipe_key = "data.group_by" if name == "group" else f"data.columns.{name}"
            raise type(error)(f"{recipe_key}: {error}") from None
        return value, f"the {name}" if "{" in key else f"`{key}`"


def convert_record(place: str, fields: dict[str, Any], layout: Layout, kind: RowKind) -> Row:
    """Converts a raw row to the `Row` that the objective needs, or raises `RowError`.

    `kind` is "answers" for supervised training, "pairs" for preference data, or "prompts".
    """
    row = Row(place, layout.format, unused_fields=layout.unused, fields=fields)
    if "group" in layout.columns:
        value, what = layout.field(fields, "group")
        row.group = required_text(value, f"{what}, which data.group_by names,")
    column, fields = layout.image_column(fields)
    try:
        row = _CONVERSIONS[kind](row, fields, layout)
    except NoLabel:
        note = "The rows whose class is -1 have no label, and are left out."
        return Row(place, layout.format, messages=[NO_ANSWER], masked_turns=(0,), notes=(note,))
    for side in row.sides:
        if side.messages:
            side.messages = with_images(side.messages, column, layout.finder)
    return row


def _as_supervised_row(row: Row, fields: dict[str, Any], layout: Layout) -> Row:
    """Fills `row` with the record's plain text, or with its prompt and answer, and returns it."""
    if layout.format == "text":
        row.text = required_text(*layout.field(fields, "text"))
        return row
    what = read_prompt(row, fields, layout)
    if layout.format not in CHAT_FORMATS:
        what = _read_answer(row, fields, layout)
    require_answer(row.messages or [], what)
    _apply_flags(row, fields, layout)
    return row


def _as_pair(row: Row, fields: dict[str, Any], layout: Layout) -> Row:
    """Returns a raw row as a preference pair: the chosen `Row`, which holds the rejected one."""
    what = read_prompt(row, fields, layout)
    row.format = "pairs"
    _apply_flags(row, fields, layout)
    chosen = layout.field(fields, "chosen")
    rejected = layout.field(fields, "rejected")
    return read_pair(row, what, chosen, rejected, layout.from_arrow)


def _as_prompt(row: Row, fields: dict[str, Any], layout: Layout) -> Row:
    """Fills `row` with a prompt to sample answers for, and returns it.

    The record's answer is kept if it has one, because the built-in rewards compare samples with it.
    """
    what = read_prompt(row, fields, layout)
    row.format = "prompts"
    _apply_flags(row, fields, layout)
    if row.prompt_turns and (row.messages or [])[-1]["role"] == "assistant":
        raise RowError(f"{what} ends with an assistant's turn, and a sample cannot continue one")
    if layout.columns.keys() & ANSWER_FIELDS:
        with suppress(RowError):  # The answer may be any value that a user's reward understands.
            _read_answer(row, fields, layout)
    messages = row.messages or []
    if messages and messages[-1]["role"] != "assistant":
        messages.append(NO_ANSWER)
    require_answer(messages, what)
    row.prompt_turns = len(messages) - 1
    row.masked_turns = ()
    return row


_CONVERSIONS = {"answers": _as_supervised_row, "pairs": _as_pair, "prompts": _as_prompt}


def read_prompt(row: Row, fields: dict[str, Any], layout: Layout) -> str:
    """Fills `row` with a record's tools and messages, except an answer that has its own field.

    Returns the name of the field that holds the prompt, for use in error messages.
    """
    if "tools" in layout.columns:
        row.tools = read_tools(*layout.field(fields, "tools"), layout.from_arrow)
    if "history" in layout.columns:
        _read_history(row, fields, layout)
    if layout.format == "pairs":  # Both sides contain the prompt, so it has no field of its own.
        what = "messages"
        row.messages = messages = []
    else:
        value, what = layout.field(fields, FORMATS[layout.format].required[0])
        messages = _read_prompt_field(row, value, what, fields, layout)
    if "system" in layout.columns:
        _add_system(row, messages, *layout.field(fields, "system"))
    return what


def _read_history(row: Row, fields: dict[str, Any], layout: Layout) -> None:
    """Adds the turns in a raw row's `history` field to `row`, or lists the field as unused."""
    key = layout.columns["history"]
    turns = history_turns(layout.field(fields, "history")[0])
    if turns is None:
        row.unused_fields += (key,)
    elif turns:
        read_turns(row, turns, f"`{key}`", layout.from_arrow)


def _read_prompt_field(
    row: Row, value: Any, what: str, fields: dict[str, Any], layout: Layout
) -> list[Message]:
    """Adds the prompt `value`, a conversation or a text, to the row's messages and returns them."""
    if layout.format in CHAT_FORMATS:
        return read_turns(row, value, what, layout.from_arrow)
    turns = None
    if layout.format == "prompt_completion":
        turns = value if type(value) is list else as_turns(value, what)
        if (turns and not isinstance(turns[0], dict)) or (not turns and isinstance(value, dict)):
            name = layout.columns["prompt"]
            raise RowError(
                f"{what} is {describe_type(value)}, and neither text nor turns; name a part of it, "
                f"or use its JSON with 'data.columns.prompt={{{name}}}'"
            )
    if turns is not None:
        messages = read_turns(row, turns, what, layout.from_arrow and turns is value)
        row.prompt_turns = len(messages)
        if "context" in layout.columns:
            row.unused_fields += (layout.columns["context"],)
        return messages
    question = required_text(value, what)
    context = _context(row, fields, layout)
    if context.strip():
        question += f"\n\n{context}"
    row.messages = [*(row.messages or []), {"role": "user", "content": question}]
    return row.messages


def _context(row: Row, fields: dict[str, Any], layout: Layout) -> str:
    """Returns the text to append to the question: Alpaca's `input`, or the `context` passages.

    A context that is neither text nor a list of texts is left unused.
    """
    if layout.format == "alpaca":
        return optional_text(*layout.field(fields, "input"))
    if "context" not in layout.columns:
        return ""
    value, what = layout.field(fields, "context")
    passages = value if type(value) is list else [value]
    if any(isinstance(passage, list | dict) for passage in passages):
        row.unused_fields += (layout.columns["context"],)
        return ""
    return "\n\n".join(optional_text(passage, what) for passage in passages)


def _add_system(row: Row, messages: list[Message], value: Any, what: str) -> None:
    """Inserts the `system` field's value as the first message, unless there is a system message."""
    if messages and messages[0]["role"] == "system":
        if type(value) is str and value.strip() not in ("", messages[0]["content"].strip()):
            row.unused_fields += (what.strip("`"),)
        return
    system = optional_text(value, what)
    if system.strip():
        messages.insert(0, {"role": "system", "content": system})
        if row.prompt_turns:
            row.prompt_turns += 1
        row.masked_turns = tuple(turn + 1 for turn in row.masked_turns)


def _read_answer(row: Row, fields: dict[str, Any], layout: Layout) -> str:
    """Appends the record's answer, which is text, turns or other data, to the row's messages.

    Returns the name of that field, for use in error messages.
    """
    value, what = layout.field(fields, "output" if layout.format == "alpaca" else "completion")
    messages = row.messages or []
    turns = as_turns(value, what)
    if turns is None:
        turns = [{"role": "assistant", "content": answer_text(value, what, layout.from_arrow)}]
        if layout.from_arrow and isinstance(value, dict | list):
            row.answer_with_nulls = answer_text(value, what)
        if messages and messages[-1]["role"] != "assistant":
            messages += turns
            return what
    elif messages and not row.prompt_turns and messages[-1] in read_turns(Row("", ""), turns, what):
        # Preference data often repeats the question inside each side, so the copy is dropped.
        messages.pop()
    read_turns(row, turns, what, layout.from_arrow and type(value) is not str)
    # If a tool call was merged into the prompt's last assistant turn, that turn is trained.
    row.prompt_turns = min(row.prompt_turns, len(row.messages or []) - 1)
    return what


def _apply_flags(row: Row, fields: dict[str, Any], layout: Layout) -> None:
    """Acts on a raw row's fields that its data format does not use but that cannot be ignored.

    A false `label` or `kto_tag` excludes the row's answers from the loss. A field with unused
    media or with a rejected answer raises `RowError`.
    """
    for key in layout.flags:
        name = normalize_name(key)
        if name in row_flags.VERDICT_FIELDS:
            is_good = row_flags.verdict(name, fields[key])
            if is_good is None:
                continue
            row.unused_fields = tuple(unused for unused in row.unused_fields if unused != key)
            if not is_good:
                row.masked_turns += tuple(row.answers)
        elif not row_flags.is_blank(fields[key]):
            cause = "pairs need objective=dpo"
            if name in row_flags.IMAGE_FIELDS and layout.finder.allows == "refuse":
                cause = "data.images is `refuse`"
            elif name in row_flags.MEDIA_FIELDS:
                cause = ONLY_TEXT_AND_IMAGES
            raise RowError(f"it has `{key}`, and {cause}; data.ignore={key} leaves that out")
