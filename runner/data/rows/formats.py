"""Lists the data formats: the fields that each one has, and the aliases of those fields."""

from dataclasses import dataclass
from typing import Any

from runner.config.objective_settings import RowKind
from runner.data.files.records import normalize_name
from runner.data.rows.row_flags import REJECTED_FIELDS
from runner.errors import UserError

Keys = tuple[str, ...]
PREDICTION = "prediction"
"""The field in which `--out` writes a model's answer."""


class WrongRowKind(UserError):
    """Raised if the data does not suit the objective, such as rows without `rejected` for DPO."""


@dataclass(frozen=True)
class FormatFields:
    """The names of a data format's fields. The first required field holds the prompt or text."""

    required: Keys
    optional: Keys = ()

    @property
    def all(self) -> Keys:
        return self.required + self.optional


FORMATS = {
    "text": FormatFields(("text",)),
    "prompt_completion": FormatFields(
        ("prompt", "completion"), ("system", "tools", "context", "history")
    ),
    "alpaca": FormatFields(("instruction", "output"), ("input", "system", "tools", "history")),
    "messages": FormatFields(("messages",), ("system", "tools")),
    "sharegpt": FormatFields(("conversations",), ("system", "tools")),
}
"""The data formats for supervised training, by the name that `data.format` gives them."""
CHAT_FORMATS = ("messages", "sharegpt")
"""The formats that hold a whole conversation, answers included, in one field."""
ANSWER_FIELDS = ("completion", "output")
ALL_ANSWER_FIELDS = (*ANSWER_FIELDS, "chosen", "rejected")
FIELD_ALIASES = {
    "prompt": ("question", "query", "problem", "input", "user"),
    "completion": ("answer", "response", "output", "solution", "target", "reply", "assistant"),
    "input": ("context",),
    "output": ("response", "completion", "answer"),
    "system": ("system_prompt", "system_message"),
    "messages": ("conversation", "chat"),
    "tools": ("functions",),
    "chosen": (
        "chosen_response",
        "response_chosen",
        "chosen_messages",
        "preferred_output",
        "response",
        *ANSWER_FIELDS,
    ),
    "rejected": REJECTED_FIELDS,
}
"""The other column names that are accepted for a field, if no column has the field's own name."""


def _with_pair(fields: FormatFields) -> FormatFields:
    """Returns a format's fields for preference data, with `chosen` and `rejected` as its answers.

    `chosen` is optional, because a conversation may already end with the chosen answer.
    """
    return FormatFields((fields.required[0], "rejected"), ("chosen", *fields.optional))


def _with_optional_answer(fields: FormatFields) -> FormatFields:
    return FormatFields(fields.all[:1], fields.all[1:])


_FORMATS_WITH_PROMPT = {name: fields for name, fields in FORMATS.items() if name != "text"}
FORMATS_BY_KIND: dict[RowKind, dict[str, FormatFields]] = {
    "answers": FORMATS,
    "pairs": {
        **{name: _with_pair(fields) for name, fields in _FORMATS_WITH_PROMPT.items()},
        # This format has no field for the prompt, because both sides of the pair contain it.
        "pairs": FormatFields(("chosen", "rejected"), ("system", "tools")),
    },
    "prompts": {
        name: _with_optional_answer(fields) for name, fields in _FORMATS_WITH_PROMPT.items()
    },
}
"""The formats that are accepted for each kind of row that an objective may train on."""


_OPENAI_PAIR_COLUMNS = {
    "messages": "input.messages",
    "tools": "input.tools",
    "chosen": "preferred_output",
    "rejected": "non_preferred_output",
}


def nested_columns(fields: dict[str, Any]) -> dict[str, str]:
    """Returns the `data.columns` for a record in OpenAI's preference format, and otherwise none."""
    is_openai_pair = fields.keys() >= {"input", "preferred_output", "non_preferred_output"}
    return _OPENAI_PAIR_COLUMNS if is_openai_pair and "messages" in str(fields["input"]) else {}


def labelled_columns(fields: dict[str, Any]) -> dict[str, str]:
    """Returns the `data.columns` for a prompt that `generate --out` has answered, or else none.

    A record with any other field is left to the user, as that field may hold the true answer. So
    is a `text` with a free `prediction`, which may be a continuation of plain text.
    """
    key_by_name = {normalize_name(key): key for key in fields}
    if PREDICTION not in key_by_name:
        return {}
    answer = key_by_name[PREDICTION]
    # A column without a name is pandas' index, or comes from a separator at the end of each line.
    others = {PREDICTION, "confidence", "id", "system", "tools", "context", "", "unnamed:_0"}
    names = key_by_name.keys() - others
    if names == {"text"}:
        is_restricted = "confidence" in key_by_name or str(fields[answer]).startswith(("{", "["))
        return {"prompt": key_by_name["text"], "completion": answer} if is_restricted else {}
    if names - {"input"} == {"instruction"}:
        return {"output": answer}
    is_prompt = len(names) == 1 and names <= {"prompt", *FIELD_ALIASES["prompt"]}
    return {"completion": answer} if is_prompt else {}


def known_names(kind: RowKind) -> frozenset[str]:
    """Returns all field names and aliases of the data formats for answers, pairs or prompts."""
    names: set[str] = set()
    for fields in FORMATS_BY_KIND[kind].values():
        for field in fields.all:
            names.update([field, *FIELD_ALIASES.get(field, ())])
    return frozenset(names)


KNOWN_FIELD_NAMES = known_names("answers")
