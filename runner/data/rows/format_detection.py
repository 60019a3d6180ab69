"""Detects a file's data format from its field names, and matches its columns to that format.

Each `columns` argument is the user's `data.columns`: the column that they named for a field.
"""

from collections import Counter
from collections.abc import Mapping

from runner.config.objective_settings import RowKind
from runner.data.files.records import (
    RowError,
    find_column,
    join_names,
    no_such_column,
    normalize_name,
)
from runner.data.rows.formats import (
    ANSWER_FIELDS,
    CHAT_FORMATS,
    FIELD_ALIASES,
    FORMATS_BY_KIND,
    FormatFields,
    Keys,
    WrongRowKind,
)
from runner.errors import UserError


def choose_format(
    path: str, samples: list[Keys], requested: str | None, columns: Mapping[str, str], kind: RowKind
) -> str:
    """Returns a file's data format: the one that fits the field names of most of its first rows.

    A whole file has one format, so that a row which lacks a field is reported instead of being read
    as another format. If a format is `requested`, only that one is considered.
    """
    all_keys = list(dict.fromkeys(key for keys in samples for key in keys))
    _require_kind(path, all_keys, columns, kind)
    for field, name in columns.items():
        if not find_column(name, all_keys):
            raise no_such_column(path, field, name, all_keys)
    allowed = _allowed_formats(path, requested, columns, kind)
    fits_by_keys = {keys: _fitting_formats(allowed, keys, columns) for keys in set(samples)}
    votes = Counter(fits_by_keys[keys] for keys in samples if fits_by_keys[keys])
    if not votes:
        raise _no_format_fits(path, all_keys, allowed, requested, columns, kind)
    fits, _ = votes.most_common(1)[0]
    # Data for DPO or GRPO often has a conversation, and repeats its question in a text field.
    if kind != "answers" and fits[-1] in CHAT_FORMATS:
        fits = fits[-1:]
    if len(fits) > 1:
        raise UserError(
            f"{path} has the fields of several formats: {', '.join(fits)}. "
            "Set data.format to the one to train on."
        )
    format = fits[0]
    if all(_matching_error(format, keys, columns, kind) for keys in fits_by_keys):
        raise UserError(f"{path}: {_matching_error(format, samples[0], columns, kind)}.")
    return format


def match_columns(
    format: str, keys: Keys, columns: Mapping[str, str], kind: RowKind
) -> dict[str, str]:
    """Maps each field of a data format, such as Alpaca's `output`, to the row's key that holds it.

    Raises `RowError` if a required field is missing, or if several keys could hold one field.
    """
    fields = FORMATS_BY_KIND[kind][format]
    matched = {}
    for field in fields.all:
        candidates = _candidate_keys(field, keys, columns)
        if len(candidates) > 1:
            if kind == "prompts" and field in ANSWER_FIELDS:
                continue  # The answer is optional, and a user's reward can read any field itself.
            raise RowError(
                f"the {field} could be any of {join_names(candidates)}; set data.columns.{field}"
            )
        if candidates:
            matched[field] = candidates[0]
        elif field in fields.required:
            raise RowError(
                f"there is no field {columns.get(field, field)!r}, which the {format} format "
                f"needs, among {join_names(keys)}"
            )
    return matched


def _require_kind(path: str, keys: list[str], columns: Mapping[str, str], kind: RowKind) -> None:
    """Refuses data without preference pairs if the objective needs them, and pairs if it is SFT.

    Pairs pass for SFT if `data.columns` names the column to train on.
    """
    rejected = _candidate_keys("rejected", tuple(keys), columns)
    if kind == "pairs" and not rejected and "rejected" not in columns:
        raise WrongRowKind(
            f"{path} has the fields {join_names(keys)}, and this objective needs pairs: `chosen` "
            "and `rejected`. Name yours with data.columns.chosen=NAME data.columns.rejected=NAME, "
            "or to train on plain rows, type objective=sft."
        )
    user_chose_a_side = columns.keys() & {"text", "messages", "conversations", *ANSWER_FIELDS}
    if kind == "answers" and rejected and not user_chose_a_side:
        chosen = next(iter(_candidate_keys("chosen", tuple(keys), columns)), "NAME")
        raise WrongRowKind(
            f"{path} holds pairs of a better and a worse answer ({join_names(rejected)}). To "
            "train on them, type objective=dpo. To train on the better side alone, type "
            f"data.columns.completion={chosen}, or for whole chats data.columns.messages={chosen}."
        )


def _allowed_formats(
    path: str, requested: str | None, columns: Mapping[str, str], kind: RowKind
) -> dict[str, FormatFields]:
    """Returns the formats that agree with the user's `data.format` and `data.columns`."""
    formats = FORMATS_BY_KIND[kind]
    if requested and requested not in formats:
        raise WrongRowKind(f"{path}: data.format={requested} has no {kind}. Type data.format=auto.")
    allowed = {
        format: fields
        for format, fields in formats.items()
        if requested in (None, format) and columns.keys() <= set(fields.all)
    }
    if allowed:
        return allowed
    if requested:
        conflict = f"{requested} has {join_names(formats[requested].all)}"
    else:
        conflict = "no format has those"
    raise UserError(f"{path}: data.columns sets the fields {join_names(columns)}, but {conflict}.")


def _no_format_fits(
    path: str,
    keys: list[str],
    allowed: Mapping[str, FormatFields],
    requested: str | None,
    columns: Mapping[str, str],
    kind: RowKind,
) -> UserError:
    """Returns the error for a file whose fields fit no format, with advice on `data.columns`."""
    # If the advice named only `text`, a user with questions and answers would train on questions.
    examples = [format for format in ("prompt_completion", "text") if format in allowed]
    overrides = []
    for format in examples or [next(iter(allowed))]:
        required = allowed[format].required
        overrides.append(" ".join(f"data.columns.{field}=NAME" for field in required))
    expected = f"the {requested}" if requested else "a known"
    needs = "; ".join(" and ".join(fields.required) for fields in allowed.values())
    message = (
        f"{path} has the fields {join_names(keys)}, not those of {expected} format ({needs}). "
        f"Name yours, as in {', or for plain text '.join(overrides)}."
    )
    if kind != "answers":
        return WrongRowKind(message)
    if _fitting_formats(FORMATS_BY_KIND["prompts"], tuple(keys), columns):
        message += " Rows with only a prompt are for objective=grpo."
    return UserError(message)


def _matching_error(
    format: str, keys: Keys, columns: Mapping[str, str], kind: RowKind
) -> RowError | None:
    """Returns the error that `match_columns` raises for these keys, or None if they match."""
    try:
        match_columns(format, keys, columns, kind)
    except RowError as error:
        return error
    return None


def _fitting_formats(
    formats: Mapping[str, FormatFields], keys: Keys, columns: Mapping[str, str]
) -> tuple[str, ...]:
    """Returns the data formats whose required fields are all among a row's `keys`.

    A format is left out if a more specific one fits too, such as `text` when `alpaca` fits.
    """
    fits = [
        format
        for format, fields in formats.items()
        if all(_candidate_keys(field, keys, columns) for field in fields.required)
    ]
    # Alpaca's `input` is also an alias of `prompt`, but next to an instruction it is not one.
    if "alpaca" in fits and "prompt_completion" in fits:
        prompt_keys = _candidate_keys("prompt", keys, columns)
        if list(map(normalize_name, prompt_keys)) == ["input"]:
            fits.remove("prompt_completion")
    # Next to an instruction or a conversation, `text` is a rendered copy of it. Next to a question,
    # `text` could be the real content, so both formats stay.
    if "text" in fits and {"alpaca", *CHAT_FORMATS} & set(fits):
        fits.remove("text")
    # The "pairs" format is only for preference data that has no field for its prompt.
    if "pairs" in fits and len(fits) > 1:
        fits.remove("pairs")
    return tuple(fits)


def _candidate_keys(field: str, keys: Keys, columns: Mapping[str, str]) -> list[str]:
    """Returns those of a row's `keys` that could hold `field`, a data format's field.

    A column that the user named for the field is taken. Otherwise the field's own name is looked
    for, and then its aliases, among the keys that the user has not assigned to another field.
    """
    if field in columns:
        return find_column(columns[field], keys)
    assigned = {normalize_name(name) for name in columns.values()}
    free = [key for key in keys if normalize_name(key) not in assigned]
    aliases = FIELD_ALIASES.get(field, ())
    return find_column(field, free) or [key for key in free if normalize_name(key) in aliases]
