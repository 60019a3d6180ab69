"""The scores of a model on held-out rows. Logs, summaries, cards and sweeps all read `METRICS`."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from runner.data.store import Group


@dataclass(frozen=True)
class HeldOut:
    """What the held-out rows gave, for the metrics to score."""

    loss: float
    """The objective's mean loss."""
    log_prob: float
    """The summed log-probability of the trained tokens."""
    text_bytes: int
    """The UTF-8 bytes that those tokens spell."""


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    score: Callable[[HeldOut], float]
    lower_is_better: bool = True

    def cost(self, score: float) -> float:
        """Sorts the best score first, whatever the direction."""
        return score if self.lower_is_better else -score


LOSS = Metric("eval_loss", "held-out loss", lambda held_out: held_out.loss)
# Unlike a loss per token, it can be compared between tokenizers.
BITS_PER_BYTE = Metric(
    "eval_bits_per_byte",
    "bits per byte",
    lambda held_out: -held_out.log_prob / math.log(2) / max(held_out.text_bytes, 1),
)
METRICS = {metric.name: metric for metric in (LOSS, BITS_PER_BYTE)}


def scores_of(held_out: HeldOut) -> dict[str, float]:
    return {name: metric.score(held_out) for name, metric in METRICS.items()}


def target_bytes(groups: Iterable["Group"], tokenizer: "PreTrainedTokenizerFast") -> int:
    """The bytes of text that the rows' trained tokens stand for. A special token has none."""
    added = tokenizer.added_tokens_decoder
    byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)

    def length(token_id: int) -> int:
        spelling = tokenizer.convert_ids_to_tokens(token_id)
        if token_id in added:
            return 0 if added[token_id].special else len(spelling.encode())
        if byte_level:
            return len(spelling)
        return 1 if re.fullmatch("<0x..>", spelling) else len(spelling.replace("▁", " ").encode())

    rows = (row for group in groups for row in group.rows)
    counts = Counter(token_id for row in rows for token_id in row.targets.tolist())
    return sum(length(token_id) * times for token_id, times in counts.items())
