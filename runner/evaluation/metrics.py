"""Turns a summed loss into scores: per token, and per byte, which any tokenizer can be held to."""

import math
import re
from typing import Any

import numpy as np

from runner.data.store import StoredRows

Scores = dict[str, float]


def _byte_lengths(tokenizer: Any, ids: list[int]) -> list[int]:
    added = tokenizer.added_tokens_decoder
    byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)

    def length(token_id: int, spelling: str) -> int:
        if token_id in added:
            return 0 if added[token_id].special else len(spelling.encode())
        if byte_level:
            return len(spelling)
        return 1 if re.fullmatch("<0x..>", spelling) else len(spelling.replace("▁", " ").encode())

    return list(map(length, ids, tokenizer.convert_ids_to_tokens(ids)))


class Scorer:
    """Counts the tokens that are predicted, and the bytes of text that they stand for."""

    def __init__(self, rows: StoredRows, tokenizer: Any) -> None:
        counts = np.zeros(len(tokenizer), int)
        for index in range(len(rows)):
            np.add.at(counts, rows[index].targets, 1)
        used = counts.nonzero()[0]
        self.tokens = int(counts.sum())
        self.bytes = int(np.dot(counts[used], _byte_lengths(tokenizer, used.tolist())))

    def scores(self, loss_sum: float) -> Scores:
        return {
            "eval_loss": loss_sum / self.tokens,
            "eval_bits_per_byte": loss_sum / math.log(2) / max(self.bytes, 1),
        }
