"""What data says about itself: turns not to train, bad answers, pairs and media."""

from typing import Any

from runner.data.files.records import RowError
from runner.data.rows.values import is_null, unpacked

# As OpenAI, Axolotl, ms-swift and others spell them. For each, the value that means "train".
_SWITCHES = {
    **dict.fromkeys(["weight", "train", "training", "loss", "loss_scale"], True),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "loss_weight", "trainable"], True),
    "masked": False,
}
_DETAILS = ("train_detail", "training_detail")
TURN_FLAGS = frozenset([*_SWITCHES, *_DETAILS, "mask"])

VERDICTS = ("label", "kto_tag")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "response_rejected")
MEDIA = ("image", "images", "video", "videos", "audio", "audios", "image_url", "image_path")
ROW_MARKS = frozenset([*VERDICTS, *REJECTED, *MEDIA])


_WORDS = {"true": True, "false": False}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False}


def is_blank(value: Any) -> bool:
    return is_null(value) or value == [] or (type(value) is str and value.strip() in ("", "[]"))


def _truth(value: Any, spellings: dict[str, bool]) -> bool | None:
    return None if isinstance(value, list | dict) else spellings.get(str(value).strip().lower())


def verdict(name: str, value: Any) -> bool | None:
    """Whether the answer is good. A `label` of 0 or 1 may be a class, so it says nothing."""
    return _truth(value, _WORDS if name == "label" else _WORDS | _NUMBERS)


def _switches(holder: dict[str, Any]) -> set[bool]:
    if not is_blank(holder.get("mask")):
        raise RowError("`mask` may mean either; write `train: true` or `train: false`")
    found = set()
    for name in _SWITCHES.keys() & holder.keys():
        if not is_blank(value := holder[name]):
            if (truth := _truth(value, _WORDS | _NUMBERS)) is None:
                raise RowError(f"`{name}` is {str(value)[:20]}; only 0, 1, true and false work")
            found.add(truth == _SWITCHES[name])
    return found


def _by_ranges(ranges: Any, name: str, length: int) -> set[bool]:
    """Axolotl trains the characters of the ranges that say so, both ends included."""
    try:
        on = sorted((each["begin_offset"], each["end_offset"]) for each in ranges if each["train"])
        covered = 0
        for begin, end in on:
            covered = max(covered, end + 1) if begin <= covered else covered
    except (LookupError, TypeError):
        raise RowError(f"`{name}` is no list of begin_offset, end_offset and train") from None
    return {bool(on), covered >= length}


def is_trained(turn: dict[str, Any], parts: list[dict[str, Any]], length: int) -> bool | None:
    """What the flags on a turn and on its parts say; None if there are none."""
    found, of_parts = _switches(turn), [_switches(part) for part in parts]
    if any(of_parts):
        found = set().union(*(each or found or {True} for each in of_parts))
    for name in _DETAILS:
        if ranges := unpacked(turn.get(name), f"`{name}`"):
            found |= _by_ranges(ranges, name, length)
    if len(found) > 1:
        raise RowError("its flags train only a part of it; a turn is trained whole or not at all")
    return found.pop() if found else None
