"""Where rows become token ids, and which of these are trained."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Data
from runner.data.chat import Rendered, Span, render_chat
from runner.data.chat_format import ChatFormat
from runner.data.renderer import Unrenderable
from runner.data.rows.row import BadRow, Row
from runner.data.templates import first_ids

# No token joins this character to the text after it.
_SEPARATOR = "\ue000"


@dataclass(slots=True)
class Encoded:
    source: str
    ids: list[int]
    trained: list[Span]
    """Ranges of tokens."""
    is_text: bool = True
    number: int = 0
    """Its row's, among those on its side of the split."""
    rejected: "Encoded | None" = None
    """The other side of a pair."""
    is_window: bool = False
    """Whether it is a text that spells a window of a series."""

    @property
    def sides(self) -> "list[Encoded]":
        return [self, self.rejected] if self.rejected else [self]


@dataclass(slots=True)
class EncodedRow:
    examples: list[Encoded]
    spells_special_token: bool
    left_out: Counter[str] = field(default_factory=Counter)
    too_long: int = 0


class Encoder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, data: Data, limit: int, has_conversations: bool
    ) -> None:
        # A bare copy: nothing is added, cut or padded, and offsets keep their spaces.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.post_processor = None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._bos, self._series_bos = first_ids(tokenizer), first_ids(tokenizer, data.series.bos)
        self._eos = [tokenizer.eos_token_id]
        self._format = ChatFormat(tokenizer, data.reasoning) if has_conversations else None
        self._loss_on, self._limit = data.loss_on, limit
        self._keeps_reasoning = data.reasoning != "drop"
        added = tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(t.content) for t in added if t.special))
        self._keeps_tokens = lru_cache(maxsize=4096)(self._compare_tokens)

    def encode(self, rows: list[Row]) -> list[EncodedRow | BadRow]:
        sides = iter(self._encode([side for row in rows for side in row.sides]))
        return [_paired(row, *islice(sides, 2)) if row.rejected else next(sides) for row in rows]

    def _encode(self, rows: list[Row]) -> list[EncodedRow | BadRow]:
        rendered = [self._render(row) for row in rows]
        good = [text for each in rendered if isinstance(each, Rendered) for text in each.texts]
        needs_offsets = any(spans for _, spans in good)
        tokenize = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        encodings = iter(tokenize([text for text, _ in good], add_special_tokens=False))
        return [
            self._label(row, each, encodings) if isinstance(each, Rendered) else each
            for row, each in zip(rows, rendered, strict=True)
        ]

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _fits(self, prompt: str) -> bool:
        return len(prompt) < self._limit or len(self._ids(prompt)) < self._limit

    def _render(self, row: Row) -> Rendered | BadRow:
        if row.messages is None or self._format is None:
            return Rendered([(row.text or "", [])])
        if self._loss_on == "all" and row.masked_turns:
            return BadRow(row.source, "it has a turn not to train, but data.loss_on is all")
        turns = row.answers if self._loss_on == "responses" else row.answers[-1:]
        try:
            if row.format == "prompts":
                rendered = Rendered([(self._format.prompt(row.messages[:-1], row.tools), [])])
            else:
                rendered = render_chat(self._format, row, turns, self._fits)
        except Unrenderable as error:
            return BadRow(row.source, str(error))
        if row.tools and not self._format.template.shows_tools:
            rendered.left_out["tools"] += 1
        if self._loss_on == "all":
            ((text, _),) = rendered.texts
            rendered.texts = [(text, [])]
            earlier = (self._format.split_reasoning(turn)[0].strip() for turn in row.messages[:-1])
            if self._keeps_reasoning:
                rendered.left_out["reasoning"] += sum(thought not in text for thought in earlier)
        return rendered

    def _label(self, row: Row, rendered: Rendered, encodings: Iterator[Encoding]) -> EncodedRow:
        texts = [message["content"] for message in row.messages or []] or [row.text]
        spelt = bool(self._special.pattern) and any(map(self._special.search, texts))
        result = EncodedRow([], spelt, rendered.left_out, rendered.too_long)
        for (text, spans), encoding in zip(rendered.texts, encodings, strict=False):
            if spans:
                self._add_answers(result, row.source, text, spans, encoding)
                continue
            ids = encoding.ids
            if row.messages is None:
                # Text that spells out its own BOS or EOS does not get a second one.
                bos = self._series_bos if row.format == "series" else self._bos
                ids = bos * (ids[:1] != bos) + ids + (self._eos if ids[-1:] != self._eos else [])
            trained = [] if row.format == "prompts" else [(0, len(ids))]
            is_text, is_window = row.messages is None, row.format == "series"
            result.examples.append(Encoded(row.source, ids, trained, is_text, is_window=is_window))
        return result

    def _add_answers(
        self, result: EncodedRow, source: str, text: str, spans: list[Span], encoding: Encoding
    ) -> None:
        """A served prompt is tokenized alone. An answer that changes its tokens goes apart."""
        together, apart, has_room = [], [], True
        for start, end in spans:
            first, last = _tokens_touching(encoding, (start, end))
            begins, _ = encoding.token_to_chars(first)
            if begins >= start and not self._joins_white_space(text, start):
                together.append((first, last))
                continue
            if not has_room:
                result.too_long += 1
                continue
            prompt = self._ids(text[:start])
            ids = prompt + self._continuing(text[start:end])
            apart.append(Encoded(source, ids, [(len(prompt), len(ids))], is_text=False))
            has_room = len(prompt) < self._limit
        if together:
            ids = encoding.ids if together[-1][1] == last else encoding.ids[: together[-1][1]]
            result.examples.append(Encoded(source, ids, together, is_text=False))
        result.examples += apart

    def _joins_white_space(self, text: str, start: int) -> bool:
        """Many tokenizers split a run of white space by what comes after it."""
        if not text[max(start - 2, 0) : start].isspace():
            return False
        return not self._keeps_tokens(text[max(start - 8, 0) : start], text[start : start + 1])

    def _compare_tokens(self, end_of_prompt: str, following: str) -> bool:
        alone = self._ids(end_of_prompt)
        return self._ids(end_of_prompt + following)[: len(alone)] == alone

    def _continuing(self, text: str) -> list[int]:
        """Tokens for text that follows other text, without the space that SentencePiece adds."""
        separator, ids = self._ids(_SEPARATOR), self._ids(_SEPARATOR + text)
        return ids[len(separator) :] if ids[: len(separator)] == separator else self._ids(text)


def _paired(row: Row, *sides: EncodedRow | BadRow) -> EncodedRow | BadRow:
    good = []
    for side in sides:
        if isinstance(side, BadRow):
            return side
        if len(side.examples) > 1:
            reason = "the template cannot show a side's answers in one text; see data.loss_on=last"
            return BadRow(row.source, reason)
        good.append(side)
    chosen, rejected = good
    chosen.examples[0].rejected = rejected.examples[0]
    chosen.spells_special_token |= rejected.spells_special_token
    chosen.left_out += rejected.left_out
    return chosen


def _tokens_touching(encoding: Encoding, span: Span) -> Span:
    tokens, characters = range(len(encoding)), encoding.token_to_chars
    first = bisect_right(tokens, span[0], key=lambda token: characters(token)[1])
    return first, bisect_left(tokens, span[1], first, key=lambda token: characters(token)[0])
