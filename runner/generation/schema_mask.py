"""Masks the logits of all tokens with which an answer could no longer follow `data.schema`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from runner.data.schemas.json_schema import AnswerSchema, grammar_error
from runner.errors import UserError
from runner.generation.sampling import SequenceState
from runner.generation.token_bytes import token_bytes
from runner.generation.turn_grammars import turn_grammars
from runner.model.runtime import to_device


class _Vocabulary:
    """A tokenizer as llguidance's `TokenizerWrapper` takes it.

    `llguidance.hf` refuses some tokenizers, and would forbid every added token such as `<NAME>`.
    Here only the stop tokens are special, and those that no text can hold.
    """

    bos_token_id = None

    def __init__(self, tokenizer: PreTrainedTokenizerFast, stops: Sequence[int]) -> None:
        self._backend = tokenizer.backend_tokenizer
        self.eos_token_id = stops[0]
        self.tokens = list(token_bytes(tokenizer))
        self.special_token_ids = list(stops)
        for token, spelt in enumerate(self.tokens):
            if not spelt or b"\xff" in spelt:  # llguidance marks special tokens with this byte.
                self.tokens[token] = b"<unused>"
                self.special_token_ids.append(token)

    def __call__(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids


@lru_cache(maxsize=2)  # A server meets many schemas with one tokenizer.
def _vocabulary_of(
    tokenizer: PreTrainedTokenizerFast, stops: tuple[int, ...]
) -> tuple[LLTokenizer, list[bytes]]:
    """Returns llguidance's form of the tokenizer, and each token's bytes."""
    vocabulary = _Vocabulary(tokenizer, stops)
    # A model's config may name a stop token that its tokenizer lacks.
    known_stops = [token for token in stops if token < len(vocabulary.tokens)]
    return LLTokenizer(TokenizerWrapper(vocabulary), eos_token=known_stops), vocabulary.tokens


@lru_cache(maxsize=2)  # Training makes a new `Generator` for each evaluation.
def _first_matchers(
    schema: AnswerSchema, tokenizer: PreTrainedTokenizerFast, stops: tuple[int, ...], template: str
) -> tuple[list[LLMatcher], int]:
    """Returns an unused matcher for each form that a turn may take, and the vocabulary's size.

    `template` is only a part of the cache's key, because a tokenizer's template can be replaced.
    """
    of_library, bytes_of = _vocabulary_of(tokenizer, stops)
    grammars = turn_grammars(schema, tokenizer, bytes_of)
    matchers = [LLMatcher(of_library, grammar, log_level=0) for grammar in grammars]
    return matchers, of_library.vocab_size


@dataclass
class _Progress:
    """The matchers of the forms that a sequence can still take, and the tokens they have seen."""

    matchers: list[LLMatcher]
    consumed: int = 0

    def catch_up(self, written: list[int]) -> None:
        new_tokens = written[self.consumed :]
        self.consumed = len(written)
        fitting = [matcher for matcher in self.matchers if matcher.consume_tokens(new_tokens)]
        self.matchers = fitting or self.matchers

    def require_way_on(self) -> None:
        """Raises if no form is left, as llguidance would then end an invalid answer."""
        if all(matcher.is_error() for matcher in self.matchers):
            reason = grammar_error(self.matchers[0])
            raise UserError(f"data.schema: llguidance cannot continue an answer: {reason}.")


class SchemaMask:
    """Restricts a batch's next tokens to a schema.

    It keeps the matchers itself, and they follow from a sequence's tokens. So a `SequenceState` can
    still be sent to another process, or go on in another batch after memory ran out.
    """

    def __init__(
        self, schema: AnswerSchema, tokenizer: PreTrainedTokenizerFast, stops: Sequence[int]
    ) -> None:
        self._first, self._vocabulary_size = _first_matchers(
            schema, tokenizer, tuple(stops), str(tokenizer.chat_template)
        )
        self._executor = LLExecutor(torch.get_num_threads())
        self._progress: dict[SequenceState, _Progress] = {}

    def _progress_of(self, sequence: SequenceState) -> _Progress:
        progress = self._progress.get(sequence)
        progress = progress or _Progress([matcher.deep_copy() for matcher in self._first])
        progress.catch_up(sequence.written)
        return progress

    def _allowed_bits(self, sequences: list[SequenceState]) -> np.ndarray:
        """Returns a row of bytes for each sequence, in which each allowed token's bit is set."""
        current = {sequence: self._progress_of(sequence) for sequence in sequences}
        # A server samples a batch in several calls, so other sequences may be unfinished too.
        others = {each: progress for each, progress in self._progress.items() if not each.done}
        self._progress = others | current
        by_sequence = [progress.matchers for progress in current.values()]
        matchers = [matcher for each in by_sequence for matcher in each]
        bits = allocate_token_bitmask(len(matchers), self._vocabulary_size)
        rows = [(matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, rows, bits)
        for progress in current.values():
            progress.require_way_on()
        if len(matchers) > len(sequences):
            bits[[matcher.is_error() for matcher in matchers]] = 0
            starts = [0, *accumulate(map(len, by_sequence[:-1]))]
            bits = np.bitwise_or.reduceat(bits, starts)
        return bits.view(np.uint8)

    def __call__(self, sequences: list[SequenceState], logits: Tensor) -> None:
        """Sets the logits of forbidden tokens to minus infinity, in place.

        Nothing is read from the device, so the masks are computed while a GPU is still busy.
        """
        forbidden = _unpacked(~self._allowed_bits(sequences), logits.device)
        # Many models have more logits than tokens, and a few have fewer.
        width = min(logits.shape[1], self._vocabulary_size)
        logits.nan_to_num_(0)
        logits[:, :width].masked_fill_(forbidden[:, :width], -torch.inf)
        logits[:, width:] = -torch.inf


def _unpacked(packed: np.ndarray, device: torch.device) -> Tensor:
    """Returns a boolean on the device for each bit. A GPU is sent the bits, to unpack them."""
    if device.type == "cpu":
        return torch.from_numpy(np.unpackbits(packed, axis=1, bitorder="little").view(bool))
    bit_values = to_device(1 << np.arange(8, dtype=np.uint8), device)
    return (to_device(packed, device)[:, :, None] & bit_values).flatten(1).bool()
