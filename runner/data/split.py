"""Decides which rows are held out, and identifies rows by hashes of their content."""

import hashlib
from collections.abc import Iterator

import numpy as np

from runner.config.objective_settings import RowKind
from runner.config.schema import Data
from runner.data.rows.row import Row
from runner.errors import UserError

# The side of the split that a row is on. A scan stores the first two values, one byte for each row.
TRAINED, HELD_OUT, UNDECIDED = 0, 1, 2


def text_digest(text: str) -> int:
    """Returns a 64-bit hash of the text, which is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def row_content(row: Row) -> str:
    """Returns a row's text, or the roles, contents and tool calls of its turns as one string."""
    if row.messages is None:
        return row.text or ""
    messages = (message for side in row.sides for message in side.messages or [])
    turns = (f"{m['role']}\0{m['content']}\0{m.get('tool_calls', '')}" for m in messages)
    return "\0".join(turns)


def prompt_digest(row: Row) -> int:
    """Returns a hash of the row's prompt, or of its plain text, ignoring case and spacing."""
    end = row.prompt_turns if row.rejected else -1
    contents = [turn["content"] for turn in (row.messages or [])[:end]]
    prompt = " \0 ".join(contents or [row.text or ""])
    return text_digest(" ".join(prompt.casefold().split()))


def split_key(row: Row, kind: RowKind, content_hash: int, prompt_hash: int, seed: int) -> int:
    """Returns the seeded hash of a row that decides whether it is trained on or held out.

    Rows with equal hashes go to the same split. The hash follows from the row's content, so copies
    of a row stay together, and reordering the file moves no row to the other split.
    """
    if row.group is not None:
        return text_digest(f"{seed} {row.group}")
    # Several preference pairs often share a prompt, which must not be on both sides.
    return text_digest(f"{seed} {content_hash if kind == 'answers' else prompt_hash}")


def decide_sides(sides: np.ndarray, keys: np.ndarray, share: float) -> None:
    """Sets each `UNDECIDED` row in `sides` to `TRAINED` or `HELD_OUT`, in place.

    About the fraction `share` of those rows is held out. Rows with equal hashes in `keys` form a
    group. Whole groups are held out, from the lowest hash upwards, and at least one group is left
    for training.
    """
    undecided = sides == UNDECIDED
    keys = keys[undecided]
    groups, sizes = np.unique(keys, return_counts=True)
    if not share or len(groups) < 2:
        sides[undecided] = TRAINED
        return
    last_held_out = np.abs(sizes.cumsum()[:-1] - share * len(keys)).argmin()
    sides[undecided] = np.where(keys <= groups[last_held_out], HELD_OUT, TRAINED)


def untrained_source_warnings(
    data: Data, source_numbers: np.ndarray, sides: np.ndarray
) -> Iterator[str]:
    """Yields a warning for each training source whose rows were all held out.

    That can happen to a small source, as the split ignores which source a row is from. If the
    source has a sampling weight, `UserError` is raised instead.
    """
    for number in np.setdiff1d(source_numbers, source_numbers[sides == TRAINED]).tolist():
        if number < len(data.train) and not sides.all():
            text = (
                f"{data.train[number].path}: the held-out split took all its rows, so none is "
                "trained. Type another data.split_seed, data.holdout=0, or data.eval=FILE."
            )
            if data.train[number].weight:
                raise UserError(text)
            yield text
