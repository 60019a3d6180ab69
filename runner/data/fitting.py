"""Fits encoded rows to `max_length`, and counts what that costs."""

from collections.abc import Iterator

from runner.config.schema import Data
from runner.data.encoding import Encoded
from runner.errors import UserError
from runner.runs.summary import DataCounts


def _text(source: str, ids: list[int]) -> list[Encoded]:
    # A single token has nothing after it to predict.
    return [Encoded(source, ids, [(0, len(ids))])] if len(ids) > 1 else []


class Fitter:
    def __init__(self, data: Data, counts: DataCounts) -> None:
        self._data, self._counts, self._limit = data, counts, counts.max_length
        self._open_block: list[int] = []
        self._block_source = ""

    def fit(self, row: Encoded) -> list[Encoded]:
        ids, limit, policy = row.ids, self._limit, self._data.too_long
        if row.is_text and self._data.blocks:
            return list(self._join(row))
        if len(ids) <= limit:
            return [row]
        if policy == "stop":
            raise UserError(
                f"{row.source}: {len(ids):,} tokens, and data.max_length is {limit:,}. "
                "Raise it, or type data.too_long=cut or drop."
            )
        if policy == "split" and row.is_text:
            self._counts.rows_split += 1
            # Pieces overlap by one token, so that every token is predicted once.
            pieces = (ids[start : start + limit] for start in range(0, len(ids), limit - 1))
            return [part for piece in pieces for part in _text(row.source, piece)]
        # Only the end is cut: the template stays intact, and a cut answer gets no end mark.
        trained = [(start, min(end, limit)) for start, end in row.trained if start < limit]
        if policy == "drop" or not trained:
            self._counts.rows_dropped_too_long += 1
            return []
        self._counts.rows_cut += 1
        return [Encoded(row.source, ids[:limit], trained)]

    def _join(self, row: Encoded) -> Iterator[Encoded]:
        source = self._block_source if self._open_block else row.source
        ids = self._open_block + row.ids
        whole = len(ids) - len(ids) % self._limit
        for start in range(0, whole, self._limit):
            yield from _text(source, ids[start : start + self._limit])
            source = row.source
        self._open_block, self._block_source = ids[whole:], source

    def close_block(self) -> list[Encoded]:
        rest, self._open_block = self._open_block, []
        return _text(self._block_source, rest)
