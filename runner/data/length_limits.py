"""Fits tokenized rows to the length limit by splitting, truncating, dropping or joining them."""

from collections.abc import Iterator
from dataclasses import dataclass

from runner.config.schema import Data
from runner.data.encoder import Encoded
from runner.errors import UserError
from runner.runs.summary import DataCounts


@dataclass(frozen=True)
class LengthLimits:
    """The most tokens that one training example may have, for plain text and for conversations."""

    text: int
    conversation: int
    """The most tokens in a conversation, or in a window of a numeric series."""


def _text_examples(source: str, ids: list[int]) -> list[Encoded]:
    """Returns one example that trains all of `ids`, or none if there is no token to predict."""
    return [Encoded(source, ids, [(0, len(ids))])] if len(ids) > 1 else []


def _truncated(row: Encoded, limit: int) -> Encoded:
    trained = [(start, min(end, limit)) for start, end in row.trained if start < limit]
    rejected = _truncated(row.rejected, limit) if row.rejected else None
    if row.images:  # No image's token is trained, so this cut goes through no image.
        limit = trained[-1][1] if trained else 0
    return Encoded(row.source, row.ids[:limit], trained, rejected=rejected, images=row.images)


class Fitter:
    """Fits examples to the length limit as `data.too_long` and `data.blocks` say.

    The rows that it splits, truncates or drops, and the tokens lost, are counted in `counts`.
    """

    def __init__(self, data: Data, limits: LengthLimits, counts: DataCounts) -> None:
        self._data = data
        self._limits = limits
        self._counts = counts
        self._open_block: list[int] = []
        self._block_source = ""

    def fit(self, row: Encoded) -> list[Encoded]:
        """Returns the examples within the length limit that `row` gives, which may be none."""
        if row.is_text and self._data.blocks:
            return list(self._add_to_block(row))
        is_prose = row.is_text and not row.is_window
        limit = self._limits.text if is_prose else self._limits.conversation
        longest = max(len(side.ids) for side in row.sides)
        room_for_answer = 0 if row.trained else 1
        if longest + room_for_answer <= limit:
            return self._drop_equal_pair(row)
        policy = self._policy_for(row)
        if policy == "stop":
            raise self._too_long_error(row, longest, limit)
        if policy == "split" and row.is_text:
            self._counts.rows_split += 1
            # Pieces overlap by one token, so that every token is predicted once.
            pieces = (row.ids[start : start + limit] for start in range(0, longest, limit - 1))
            return [part for piece in pieces for part in _text_examples(row.source, piece)]
        # Only the end is truncated, so the prompt stays intact. The answer gets no stop token.
        truncated = _truncated(row, limit)
        if policy == "drop" or not all(side.trained for side in truncated.sides):
            self._counts.rows_dropped_too_long += 1
            return []
        examples = self._drop_equal_pair(truncated)
        if examples:
            self._counts.rows_cut += 1
            sides = zip(row.sides, truncated.sides, strict=True)
            self._counts.tokens_lost += sum(len(side.ids) - len(cut.ids) for side, cut in sides)
        return examples

    def _policy_for(self, row: Encoded) -> str:
        """Returns what to do with a row that is too long: `stop`, `split`, `cut` or `drop`.

        With `data.too_long=auto`, tokens are lost only if the user has set `data.max_length`.
        """
        if self._data.too_long != "auto":
            return self._data.too_long
        # Truncating a series window would lose its horizon, and splitting it its history.
        if row.is_window:
            return "stop"
        if row.is_text:
            return "split"
        return "cut" if self._data.max_length else "stop"

    def _too_long_error(self, row: Encoded, length: int, limit: int) -> UserError:
        if row.is_window:
            return UserError(
                f"{row.source}: a window has {length:,} tokens, and the limit is {limit:,}. Lower "
                "data.series.history, raise data.max_length, or type data.too_long=cut or drop."
            )
        if row.is_text or self._data.max_length:
            return UserError(
                f"{row.source}: {length:,} tokens, and data.max_length is {limit:,}. "
                "Raise it, or type data.too_long=cut or drop."
            )
        return UserError(
            f"{row.source}: {length:,} tokens, and the model's context is {limit:,}. Shorten the "
            "row, take a model with a longer context, or type data.too_long=cut or drop."
        )

    def _drop_equal_pair(self, row: Encoded) -> list[Encoded]:
        """Returns `[row]`, or `[]` if its chosen and rejected examples have the same tokens."""
        if row.rejected and row.rejected.ids == row.ids:
            self._counts.pairs_equal += 1
            return []
        return [row]

    def _add_to_block(self, row: Encoded) -> Iterator[Encoded]:
        """Appends a text's tokens to those left over, and yields each full-length block."""
        source = self._block_source if self._open_block else row.source
        ids = self._open_block + row.ids
        limit = self._limits.text
        end_of_full_blocks = len(ids) - len(ids) % limit
        for start in range(0, end_of_full_blocks, limit):
            yield from _text_examples(source, ids[start : start + limit])
            source = row.source
        self._open_block = ids[end_of_full_blocks:]
        self._block_source = source

    def close_block(self) -> list[Encoded]:
        """Returns the tokens that are left over from `data.blocks` as a last, shorter example."""
        rest = self._open_block
        self._open_block = []
        return _text_examples(self._block_source, rest)
