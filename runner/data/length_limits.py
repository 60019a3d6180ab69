"""Fits tokenized rows to their length limit: whole, split, cut, dropped or joined into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

from runner.config.schema import Data
from runner.data.encoder import Encoded
from runner.errors import UserError
from runner.runs.summary import DataCounts


@dataclass(frozen=True)
class LengthLimits:
    """The most tokens in one row."""

    text: int
    conversation: int


def _text(source: str, ids: list[int]) -> list[Encoded]:
    # A single token has nothing after it to predict.
    return [Encoded(source, ids, [(0, len(ids))])] if len(ids) > 1 else []


def _cut(row: Encoded, limit: int) -> Encoded:
    trained = [(start, min(end, limit)) for start, end in row.trained if start < limit]
    rejected = row.rejected and _cut(row.rejected, limit)
    return Encoded(row.source, row.ids[:limit], trained, rejected=rejected)


class Fitter:
    def __init__(self, data: Data, limits: LengthLimits, counts: DataCounts) -> None:
        self._data, self._limits, self._counts = data, limits, counts
        self._open_block: list[int] = []
        self._block_source = ""

    def fit(self, row: Encoded) -> list[Encoded]:
        if row.is_text and self._data.blocks:
            return list(self._join(row))
        is_prose = row.is_text and not row.is_window
        limit = self._limits.text if is_prose else self._limits.conversation
        longest = max(len(side.ids) for side in row.sides)
        room_for_answer = 0 if row.trained else 1
        if longest + room_for_answer <= limit:
            return self._unless_equal(row)
        policy = self._policy_for(row)
        if policy == "stop":
            raise self._too_long(row, longest, limit)
        if policy == "split" and row.is_text:
            self._counts.rows_split += 1
            # Pieces overlap by one token, so that every token is predicted once.
            pieces = (row.ids[start : start + limit] for start in range(0, longest, limit - 1))
            return [part for piece in pieces for part in _text(row.source, piece)]
        # Only the end is cut: the template stays intact, and a cut answer gets no stop token.
        cut = _cut(row, limit)
        if policy == "drop" or not all(side.trained for side in cut.sides):
            self._counts.rows_dropped_too_long += 1
            return []
        if kept := self._unless_equal(cut):
            self._counts.rows_cut += 1
            self._counts.tokens_lost += sum(len(side.ids[limit:]) for side in row.sides)
        return kept

    def _policy_for(self, row: Encoded) -> str:
        """By default, no token is lost unless the user has set a limit that cuts it."""
        if self._data.too_long != "auto":
            return self._data.too_long
        if row.is_window:  # Cut, it would lose its horizon, and split, its history.
            return "stop"
        if row.is_text:
            return "split"
        return "cut" if self._data.max_length else "stop"

    def _too_long(self, row: Encoded, length: int, limit: int) -> UserError:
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

    def _unless_equal(self, row: Encoded) -> list[Encoded]:
        if row.rejected and row.rejected.ids == row.ids:
            self._counts.pairs_equal += 1
            return []
        return [row]

    def _join(self, row: Encoded) -> Iterator[Encoded]:
        source = self._block_source if self._open_block else row.source
        ids, limit = self._open_block + row.ids, self._limits.text
        whole = len(ids) - len(ids) % limit
        for start in range(0, whole, limit):
            yield from _text(source, ids[start : start + limit])
            source = row.source
        self._open_block, self._block_source = ids[whole:], source

    def close_block(self) -> list[Encoded]:
        rest, self._open_block = self._open_block, []
        return _text(self._block_source, rest)
