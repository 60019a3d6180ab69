"""Where rows become token ids: which are trained, and how a row is fitted to `max_length`."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Data
from runner.data.chat import ChatRenderer, Span, Unrenderable
from runner.data.rows import BadRow, Row
from runner.data.templates import adds_bos
from runner.errors import UserError
from runner.runs.summary import DataCounts


@dataclass(slots=True)
class Encoded:
    source: str
    ids: list[int]
    trained: list[Span]
    """Ranges of tokens."""
    is_text: bool = True
    spells_special_token: bool = False


class Encoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, loss_on: str, has_conversations: bool
    ) -> None:
        # A bare copy: nothing is added, cut or padded, and offsets keep their spaces.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.post_processor = None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._bos = [tokenizer.bos_token_id] if adds_bos(tokenizer) else []
        self._eos = [tokenizer.eos_token_id]
        self._chat = ChatRenderer(tokenizer) if has_conversations else None
        self._train_all = loss_on == "all"
        added = tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(t.content) for t in added if t.special))

    def encode(self, rows: list[Row]) -> list[Encoded | BadRow]:
        rendered = [self._render(row) for row in rows]
        good = [each for each in rendered if isinstance(each, tuple)]
        needs_offsets = any(spans for _, spans in good)
        tokenize = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        encodings = iter(tokenize([text for text, _ in good], add_special_tokens=False))
        return [
            self._label(row, next(encodings), each[1]) if isinstance(each, tuple) else each
            for row, each in zip(rows, rendered, strict=True)
        ]

    def _render(self, row: Row) -> tuple[str, list[Span]] | BadRow:
        if row.messages is None or self._chat is None:
            return row.text or "", []
        try:
            text, spans = self._chat.render(row.messages, row.tools)
        except Unrenderable as error:
            return BadRow(row.source, str(error))
        return text, [] if self._train_all else spans

    def _label(self, row: Row, encoding: Any, spans: list[Span]) -> Encoded:
        ids = encoding.ids
        if row.messages is None:
            # Text that spells out its own BOS or EOS does not get a second one.
            start = self._bos if ids[:1] != self._bos else []
            ids = start + ids + (self._eos if ids[-1:] != self._eos else [])
        texts = [message["content"] for message in row.messages or []] or [row.text]
        trained = [_tokens_touching(encoding, span) for span in spans] or [(0, len(ids))]
        spelt = bool(self._special.pattern) and any(map(self._special.search, texts))
        return Encoded(row.source, ids, trained, row.messages is None, spelt)


def _tokens_touching(encoding: Any, span: Span) -> Span:
    """A token that lies across the start of an answer holds a part of it, so it is trained."""
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, span[0], key=lambda token: characters(token)[1])
    return first, bisect_left(tokens, span[1], first, key=lambda token: characters(token)[0])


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
