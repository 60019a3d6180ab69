"""Turns rows into token ids, and marks which of the tokens are trained."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice

from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Data
from runner.data.chat import Rendered, Span, render_chat
from runner.data.chat_format import ChatFormat
from runner.data.files.images import Image
from runner.data.files.records import BadRow
from runner.data.images.processor import ImageProcessor
from runner.data.images.tokens import ImageTokens
from runner.data.renderer import Unrenderable
from runner.data.rows.row import Row, images_of
from runner.data.templates import text_start_ids

# No tokenizer merges this private-use character with the text after it.
_SEPARATOR = "\ue000"
TAKES_ONLY_TEXT = "this model takes only text; model=smolvlm is one that takes images"


@dataclass(slots=True)
class Encoded:
    """One tokenized training example, before it is stored."""

    source: str
    ids: list[int]
    trained: list[Span]
    """The (start, end) ranges of the tokens that the loss is taken on."""
    is_text: bool = True
    """Whether the example is plain text rather than a conversation."""
    number: int = 0
    """The index of the example's row among the training rows, or among the held-out rows."""
    rejected: "Encoded | None" = None
    """The rejected side of a preference pair, if this example is the chosen side of one."""
    is_window: bool = False
    """Whether the example is a window of a numeric series, written as text."""
    images: Sequence[ImageTokens] = ()
    """The images of the example's conversation, of which `ids` may hold only the first."""

    @property
    def sides(self) -> "list[Encoded]":
        """This example, followed by its rejected counterpart if it is in a preference pair."""
        return [self, self.rejected] if self.rejected else [self]


@dataclass(slots=True)
class EncodedRow:
    """The tokenized examples of one data row, with what to warn of, such as skipped answers."""

    examples: list[Encoded]
    has_special_token: bool
    """Whether the row's own text holds a special token, such as a literal `</s>`."""
    left_out: Counter[str] = field(default_factory=Counter)
    """How often the chat template left out each kind of content, such as reasoning."""
    too_long: int = 0
    """The number of answers that were skipped because an earlier prompt hit the length limit."""


class Encoder:
    """Renders and tokenizes rows. `limit` is the most tokens that a conversation may have.

    Without a `processor`, a row with an image is a bad row.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        data: Data,
        limit: int,
        has_conversations: bool,
        processor: ImageProcessor | None = None,
    ) -> None:
        self._processor = processor
        # This copy adds no tokens, never truncates or pads, and keeps spaces in its offsets.
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.post_processor = None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._bos = text_start_ids(tokenizer)
        self._series_bos = text_start_ids(tokenizer, data.series.bos)
        self._eos = [tokenizer.eos_token_id]
        self._format = ChatFormat(tokenizer, data.reasoning) if has_conversations else None
        self._loss_on = data.loss_on
        self._limit = limit
        self._keeps_reasoning = data.reasoning != "drop"
        added = tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(t.content) for t in added if t.special))
        self._keeps_tokens_cached = lru_cache(maxsize=4096)(self._keeps_tokens)

    def encode(self, rows: list[Row]) -> list[EncodedRow | BadRow]:
        """Returns each row's tokenized examples, or a `BadRow` if the row cannot be rendered."""
        sides = iter(self._encode([side for row in rows for side in row.sides]))
        return [_paired(row, *islice(sides, 2)) if row.rejected else next(sides) for row in rows]

    def _encode(self, rows: list[Row]) -> list[EncodedRow | BadRow]:
        results = [self._render(row) for row in rows]
        texts = [
            text for result in results if isinstance(result, Rendered) for text in result.texts
        ]
        needs_offsets = bool(self._processor) or any(spans for _, spans in texts)
        tokenize = self._backend.encode_batch if needs_offsets else self._backend.encode_batch_fast
        encodings = iter(tokenize([text for text, _ in texts], add_special_tokens=False))
        return [
            self._label(row, result, encodings) if isinstance(result, Rendered) else result
            for row, result in zip(rows, results, strict=True)
        ]

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _fits(self, prompt: str) -> bool:
        return len(prompt) < self._limit or len(self._ids(prompt)) < self._limit

    def _render(self, row: Row) -> Rendered | BadRow:
        """Returns a data row's training texts, each with the character ranges of its answers.

        A text has no ranges if all or none of it is trained. An unusable row gives a `BadRow`.
        """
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
            if images := images_of(row.messages[: turns[-1]]):
                self._add_images(rendered, images)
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

    def _add_images(self, rendered: Rendered, images: list[Image]) -> None:
        """Replaces the marks that the chat template has written by the images' tokens."""
        if not self._processor:
            raise Unrenderable(f"it has an image, and {TAKES_ONLY_TEXT}")
        last = len(rendered.texts) - 1
        for number, (text, spans) in enumerate(rendered.texts):
            needs_all = number == last and not rendered.too_long
            expanded = self._processor.expand(text, images, needs_all)
            moved = [(expanded.moved(start), expanded.moved(end)) for start, end in spans]
            rendered.texts[number] = expanded.text, moved
            rendered.images, rendered.image_spans = expanded.images, expanded.spans

    def _label(self, row: Row, rendered: Rendered, encodings: Iterator[Encoding]) -> EncodedRow:
        """Builds a row's examples, and marks the ranges of tokens that the loss is taken on.

        It consumes one item of `encodings` for each text in `rendered`.
        """
        contents = [message["content"] for message in row.messages or []] or [row.text]
        has_special_token = bool(self._special.pattern) and any(map(self._special.search, contents))
        result = EncodedRow([], has_special_token, rendered.left_out, rendered.too_long)
        is_text = row.messages is None
        is_window = row.format == "series"
        for (text, spans), encoding in zip(rendered.texts, encodings, strict=False):
            if spans:
                self._add_answers(result, row.source, text, spans, encoding)
                continue
            ids = encoding.ids
            if is_text:
                ids = self._with_bos_and_eos(ids, self._series_bos if is_window else self._bos)
            trained = []
            if row.format != "prompts":
                images = [_tokens_touching(encoding, span) for span in rendered.image_spans]
                trained = _between(images, len(ids))
            result.examples.append(Encoded(row.source, ids, trained, is_text, is_window=is_window))
        for example in result.examples:
            example.images = rendered.images
        return result

    def _with_bos_and_eos(self, ids: list[int], bos: list[int]) -> list[int]:
        """Puts `bos` before a plain text's ids and EOS after them, unless the text has its own."""
        start = [] if ids[:1] == bos else bos
        end = [] if ids[-1:] == self._eos else self._eos
        return start + ids + end

    def _add_answers(
        self, result: EncodedRow, source: str, text: str, spans: list[Span], encoding: Encoding
    ) -> None:
        """Adds to `result` the examples that train the answers at `spans` in a rendered text.

        A server tokenizes the prompt alone. So an answer that would change its prompt's last tokens
        becomes a separate example, in which the prompt and the answer are tokenized separately.
        """
        token_ranges = []
        separate_examples = []
        has_room = True
        for start, end in spans:
            first, last = _tokens_touching(encoding, (start, end))
            first_token_start, _ = encoding.token_to_chars(first)
            if first_token_start >= start and not self._retokenizes_white_space(text, start):
                token_ranges.append((first, last))
                continue
            if not has_room:
                result.too_long += 1
                continue
            prompt = self._ids(text[:start])
            ids = prompt + self._continuation_ids(text[start:end])
            separate_examples.append(Encoded(source, ids, [(len(prompt), len(ids))], is_text=False))
            has_room = len(prompt) < self._limit
        if token_ranges:
            ids = encoding.ids
            trained_end = token_ranges[-1][1]
            if trained_end != last:  # The text's last answer is not trained in this example.
                ids = ids[:trained_end]
            result.examples.append(Encoded(source, ids, token_ranges, is_text=False))
        result.examples += separate_examples

    def _retokenizes_white_space(self, text: str, start: int) -> bool:
        """Returns whether the answer at `start` changes the tokens of the white space before it.

        Many tokenizers split a run of white space differently depending on what follows it.
        """
        if not text[max(start - 2, 0) : start].isspace():
            return False
        end_of_prompt = text[max(start - 8, 0) : start]
        return not self._keeps_tokens_cached(end_of_prompt, text[start : start + 1])

    def _keeps_tokens(self, end_of_prompt: str, following: str) -> bool:
        alone = self._ids(end_of_prompt)
        return self._ids(end_of_prompt + following)[: len(alone)] == alone

    def _continuation_ids(self, text: str) -> list[int]:
        """Tokenizes text that follows other text, without the leading space of SentencePiece."""
        separator = self._ids(_SEPARATOR)
        ids = self._ids(_SEPARATOR + text)
        return ids[len(separator) :] if ids[: len(separator)] == separator else self._ids(text)


def _paired(row: Row, *sides: EncodedRow | BadRow) -> EncodedRow | BadRow:
    """Joins a preference pair's chosen and rejected examples into one row, unless either is bad."""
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
    chosen.has_special_token |= rejected.has_special_token
    chosen.left_out += rejected.left_out
    return chosen


def _between(spans: list[Span], length: int) -> list[Span]:
    """Returns the ranges up to `length` that lie outside the sorted `spans`."""
    edges = [0, *chain(*spans), length]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]


def _tokens_touching(encoding: Encoding, span: Span) -> Span:
    """Returns the range of the tokens that overlap a range of characters."""
    tokens = range(len(encoding))
    characters = encoding.token_to_chars
    first = bisect_right(tokens, span[0], key=lambda token: characters(token)[1])
    return first, bisect_left(tokens, span[1], first, key=lambda token: characters(token)[0])
