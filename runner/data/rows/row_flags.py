"""Reads the flags with which data marks a turn as not to be trained, or a whole row as bad.

Also lists the fields that show a row to be a preference pair or to hold media.
"""

from typing import Any

from runner.data.files.cells import is_null
from runner.data.files.records import RowError
from runner.data.rows.values import parse_if_string

_VALUE_THAT_TRAINS = {
    **dict.fromkeys(["weight", "train", "training", "loss", "loss_scale"], True),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "loss_weight", "trainable"], True),
    "masked": False,
}
"""The on/off flags of a turn in OpenAI's, Axolotl's, ms-swift's and other data, each with the value
that means "train on this turn"."""
_RANGE_FLAGS = ("train_detail", "training_detail")
TURN_FLAGS = frozenset([*_VALUE_THAT_TRAINS, *_RANGE_FLAGS, "mask"])

VERDICT_FIELDS = ("label", "kto_tag")
"""The fields that say whether a row's answer is good or bad, as in data for KTO."""
REJECTED_FIELDS = (
    "rejected",
    "rejected_response",
    "rejected_messages",
    "response_rejected",
    "non_preferred_output",
)
IMAGE_FIELDS = ("images", "image", "image_path", "image_url")
"""The fields that hold a row's images. The first one that is not empty is read."""
MEDIA_FIELDS = (*IMAGE_FIELDS, "video", "videos", "audio", "audios")
ROW_FLAGS = frozenset([*VERDICT_FIELDS, *REJECTED_FIELDS, *MEDIA_FIELDS])
"""The fields that are checked even if the row's format does not use them, because training as if
they were absent would give a wrong result."""

_BOOLEAN_WORDS = {"true": True, "false": False}
_BOOLEAN_WORDS_AND_NUMBERS = _BOOLEAN_WORDS | {"1": True, "1.0": True, "0": False, "0.0": False}


def is_blank(value: Any) -> bool:
    """Returns whether a value is null, blank text or an empty list, even one written as "[]"."""
    return is_null(value) or value == [] or (type(value) is str and value.strip() in ("", "[]"))


def verdict(name: str, value: Any) -> bool | None:
    """Returns whether a `label` or `kto_tag` field calls the answer good, or None if it is unclear.

    A `label` of 0 or 1 gives None, because it may be the number of a class.
    """
    return _to_bool(value, _BOOLEAN_WORDS if name == "label" else _BOOLEAN_WORDS_AND_NUMBERS)


def is_trained(turn: dict[str, Any], parts: list[dict[str, Any]], length: int) -> bool | None:
    """Returns whether a chat turn's flags, such as `weight`, say to train on it, or None if unset.

    The flags of its content `parts` count too. `length` is the number of characters in its text.
    Flags that train only some of the text raise `RowError`.
    """
    votes = _switch_votes(turn)
    votes_by_part = [_switch_votes(part) for part in parts]
    if any(votes_by_part):
        # A part without flags follows the turn's flags, and is trained if the turn has none either.
        default = votes or {True}
        votes = set()
        for part_votes in votes_by_part:
            votes |= part_votes or default
    for name in _RANGE_FLAGS:
        if ranges := parse_if_string(turn.get(name), f"`{name}`"):
            votes |= _range_votes(ranges, name, length)
    if len(votes) > 1:
        raise RowError("its flags train only a part of it; a turn is trained whole or not at all")
    return votes.pop() if votes else None


def _to_bool(value: Any, spellings: dict[str, bool]) -> bool | None:
    return None if isinstance(value, list | dict) else spellings.get(str(value).strip().lower())


def _switch_votes(turn_or_part: dict[str, Any]) -> set[bool]:
    """Returns one vote for each on/off flag of a chat turn: True to train on it, False not to.

    The flags are keys such as `weight` and `train`. A content part may have them too.
    """
    if not is_blank(turn_or_part.get("mask")):
        raise RowError("`mask` may mean either; write `train: true` or `train: false`")
    votes = set()
    for name in _VALUE_THAT_TRAINS.keys() & turn_or_part.keys():
        value = turn_or_part[name]
        if is_blank(value):
            continue
        is_on = _to_bool(value, _BOOLEAN_WORDS_AND_NUMBERS)
        if is_on is None:
            raise RowError(f"`{name}` is {str(value)[:20]}; only 0, 1, true and false work")
        votes.add(is_on == _VALUE_THAT_TRAINS[name])
    return votes


def _range_votes(ranges: Any, name: str, length: int) -> set[bool]:
    """Returns {True} if Axolotl's character ranges train a turn's whole text, {False} if they train
    none of it, and both values if they train a part. A range includes both of its ends."""
    try:
        trained = [(span["begin_offset"], span["end_offset"]) for span in ranges if span["train"]]
        covered = 0
        for begin, end in sorted(trained):
            if begin <= covered:
                covered = max(covered, end + 1)
    except (LookupError, TypeError):
        raise RowError(f"`{name}` is no list of begin_offset, end_offset and train") from None
    trains_some = bool(trained)
    trains_all = covered >= length
    return {trains_some, trains_all}
