"""The formats, and which of them a file has, told from its field names."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from runner.config.objective_settings import RowKind
from runner.data.files.records import (
    RowError,
    find_column,
    list_names,
    no_such_column,
    plain_name,
)
from runner.data.rows.row_flags import REJECTED
from runner.errors import UserError

Keys = tuple[str, ...]


class OtherKind(UserError):
    """The rows may be sound, but are not of the kind that the objective takes."""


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
_ASKING = {name: fields for name, fields in FORMATS.items() if name != "text"}
_FORMATS_OF: dict[RowKind, dict[str, Fields]] = {
    "answers": FORMATS,
    "pairs": {
        name: Fields((fields.required[0], "rejected"), ("chosen", *fields.optional))
        for name, fields in _ASKING.items()
    }
    | {"pairs": Fields(("chosen", "rejected"), ("system", "tools"))},
    "prompts": {name: Fields(fields.all[:1], fields.all[1:]) for name, fields in _ASKING.items()},
}
ANSWER_FIELDS = ("completion", "output")
OTHER_NAMES = {
    "prompt": ("question", "query", "problem", "input", "user"),
    "completion": ("answer", "response", "output", "solution", "target", "reply", "assistant"),
    "input": ("context",),
    "output": ("response", "completion", "answer"),
    "system": ("system_prompt", "system_message"),
    "messages": ("conversation", "chat"),
    "tools": ("functions",),
    "chosen": ("chosen_response", "response_chosen", "chosen_messages", "response", *ANSWER_FIELDS),
    "rejected": REJECTED,
}


def known_names(kind: RowKind) -> frozenset[str]:
    fields = {field for each in _FORMATS_OF[kind].values() for field in each.all}
    return frozenset(name for field in fields for name in (field, *OTHER_NAMES.get(field, ())))


KNOWN_NAMES = known_names("answers")


def match_columns(
    format: str, keys: Keys, columns: Mapping[str, str], kind: RowKind
) -> dict[str, str]:
    """The column for each field of a format that a record with these keys has."""
    matched, fields = {}, _FORMATS_OF[kind][format]
    for field in fields.all:
        found = _candidates(field, keys, columns)
        if len(found) > 1 and kind == "prompts" and field in ANSWER_FIELDS:
            continue  # A user's reward reads the fields itself.
        if len(found) > 1:
            raise RowError(
                f"the {field} could be any of {list_names(found)}; set data.columns.{field}"
            )
        if found:
            matched[field] = found[0]
        elif field in fields.required:
            raise RowError(
                f"there is no field {columns.get(field, field)!r}, which the {format} format "
                f"needs, among {list_names(keys)}"
            )
    return matched


def choose_format(
    path: str, samples: list[Keys], named: str | None, columns: Mapping[str, str], kind: RowKind
) -> str:
    """One format for a whole file, so that a row which lacks a field is reported, not reread."""
    seen = list(dict.fromkeys(key for keys in samples for key in keys))
    _require_kind(path, seen, columns, kind)
    formats = _FORMATS_OF[kind]
    for field, name in columns.items():
        if not find_column(name, seen):
            raise no_such_column(path, field, name, seen)
    if named and named not in formats:
        raise OtherKind(f"{path}: data.format={named} has no {kind}. Type data.format=auto.")
    options = {
        format: fields
        for format, fields in formats.items()
        if named in (None, format) and columns.keys() <= set(fields.all)
    }
    if not options:
        takes = f"{named} has {list_names(formats[named].all)}" if named else "no format has those"
        raise UserError(f"{path}: data.columns sets the fields {list_names(columns)}, but {takes}.")
    fitting = {keys: _fitting(options, keys, columns) for keys in set(samples)}
    votes = Counter(filter(None, map(fitting.get, samples)))
    if not votes:
        needs = "; ".join(" and ".join(fields.required) for fields in options.values())
        # Told only of `text`, a user with questions and answers would train on the questions.
        usual = [each for each in ("prompt_completion", "text") if each in options] or [*options][
            :1
        ]
        example = ", or for plain text ".join(
            " ".join(f"data.columns.{field}=NAME" for field in options[each].required)
            for each in usual
        )
        raise (UserError if kind == "answers" else OtherKind)(
            f"{path} has the fields {list_names(seen)}, not those of "
            f"{f'the {named}' if named else 'a known'} format ({needs}). "
            f"Name yours, as in {example}."
            + " Rows with only a prompt are for objective=grpo."
            * (kind == "answers" and bool(_fitting(_FORMATS_OF["prompts"], tuple(seen), columns)))
        )
    [((format, *others), _)] = votes.most_common(1)
    # Data with pairs or prompts often has a chat, and its question once more as text.
    if kind != "answers" and others and others[-1] in ("messages", "sharegpt"):
        format, others = others[-1], []
    if others:
        raise UserError(
            f"{path} has the fields of several formats: {', '.join([format, *others])}. "
            "Set data.format to the one to train on."
        )
    if all(_problem(format, keys, columns, kind) for keys in fitting):
        raise UserError(f"{path}: {_problem(format, samples[0], columns, kind)}.")
    return format


def _require_kind(path: str, seen: list[str], columns: Mapping[str, str], kind: RowKind) -> None:
    rejected = _candidates("rejected", tuple(seen), columns)
    if kind == "pairs" and not rejected and "rejected" not in columns:
        raise OtherKind(
            f"{path} has the fields {list_names(seen)}, and this objective needs pairs: `chosen` "
            "and `rejected`. Name yours with data.columns.chosen=NAME data.columns.rejected=NAME, "
            "or to train on plain rows, type objective=sft."
        )
    has_side = columns.keys() & {"text", "messages", "conversations", *ANSWER_FIELDS}
    if kind == "answers" and rejected and not has_side:
        better = next(iter(_candidates("chosen", tuple(seen), columns)), "NAME")
        raise OtherKind(
            f"{path} holds pairs of a better and a worse answer ({list_names(rejected)}). To "
            "train on them, type objective=dpo. To train on the better side alone, type "
            f"data.columns.completion={better}, or for whole chats data.columns.messages={better}."
        )


def _problem(format: str, keys: Keys, columns: Mapping[str, str], kind: RowKind) -> RowError | None:
    try:
        match_columns(format, keys, columns, kind)
    except RowError as error:
        return error
    return None


def _fitting(options: Mapping[str, Fields], keys: Keys, columns: Mapping[str, str]) -> Keys:
    fits = [
        format
        for format, fields in options.items()
        if all(_candidates(field, keys, columns) for field in fields.required)
    ]
    if {"alpaca", "prompt_completion"} <= set(fits):
        prompts = _candidates("prompt", keys, columns)
        if list(map(plain_name, prompts)) == ["input"]:
            fits.remove("prompt_completion")
    # Beside these, `text` is a rendered copy. Beside a question it could be the real content.
    if "text" in fits and {"alpaca", "messages", "sharegpt"} & set(fits):
        fits.remove("text")
    if fits[1:] and "pairs" in fits:  # That format is for pairs with no field for their prompt.
        fits.remove("pairs")
    return tuple(fits)


def _candidates(field: str, keys: Keys, columns: Mapping[str, str]) -> list[str]:
    if field in columns:
        return find_column(columns[field], keys)
    taken = {plain_name(name) for name in columns.values()}
    free = [key for key in keys if plain_name(key) not in taken]
    others = OTHER_NAMES.get(field, ())
    return find_column(field, free) or [key for key in free if plain_name(key) in others]
