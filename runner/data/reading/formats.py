"""The formats, and which of them a file has, told from its field names."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from runner.data.reading.marks import REJECTED
from runner.data.reading.records import (
    RowError,
    find_column,
    list_names,
    no_such_column,
    plain_name,
)
from runner.errors import UserError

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
    "prompt_completion": Fields(
        ("prompt", "completion"), ("system", "tools", "context", "history")
    ),
    "alpaca": Fields(("instruction", "output"), ("input", "system", "tools", "history")),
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
    "tools": ("functions",),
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
    _refuse_pairs(path, seen, columns)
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


def _refuse_pairs(path: str, seen: list[str], columns: Mapping[str, str]) -> None:
    """Unless the user has said which side to train on."""
    rejected = [key for key in seen if plain_name(key) in REJECTED]
    if rejected and not columns.keys() & {
        "text",
        "completion",
        "output",
        "messages",
        "conversations",
    }:
        better = next(iter(find_column("chosen", seen)), "NAME")
        raise UserError(
            f"{path} holds pairs of a better and a worse answer ({list_names(rejected)}), and "
            "training on pairs is not supported. To train on the better side alone, type "
            f"data.columns.completion={better}, or for whole chats data.columns.messages={better}."
        )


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
