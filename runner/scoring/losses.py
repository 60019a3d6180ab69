"""Tokenizes a held-out set as training would, and turns its log-probabilities into row losses."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Recipe
from runner.data.store import Group, StoredRows
from runner.data.templates import set_template
from runner.data.tokenization import TokenizedData, tokenize_data
from runner.engine.objectives import Objective
from runner.model.base import length_limits
from runner.model.loader import LoadedModel
from runner.model.vision import vision_of
from runner.runs.cache import cache_of
from runner.runs.summary import Rows
from runner.scoring.held_out_set import HeldOutSet


def with_chat_template(loaded: LoadedModel, recipe: Recipe, held_out: HeldOutSet) -> LoadedModel:
    """Returns the model with a chat template, if it has none and the set has conversations.

    The template is put on a copy of the tokenizer.
    """
    if loaded.chat or not held_out.scan.has_conversations:
        return loaded
    tokenizer = copy.deepcopy(loaded.tokenizer)
    set_template(tokenizer, recipe.data)
    return replace(loaded, tokenizer=tokenizer, chat=True)


def tokenized(loaded: LoadedModel, recipe: Recipe, held_out: HeldOutSet) -> TokenizedData:
    """Returns the set's tokens and labels for this model, from the cache if they are there."""
    tokenizer = with_chat_template(loaded, recipe, held_out).tokenizer
    limits = length_limits(recipe, loaded.model.config)
    vision = vision_of(loaded.model) if held_out.scan.images else None
    processor = vision.processor if vision else None
    return tokenize_data(held_out.scan, tokenizer, None, limits, cache_of(recipe), processor)


def _byte_counter(tokenizer: PreTrainedTokenizerFast) -> Callable[[np.ndarray], int]:
    """Returns a function that counts the bytes of text in token ids. Special tokens have none."""
    added = tokenizer.added_tokens_decoder
    byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)

    @cache
    def length(token_id: int) -> int:
        spelling = tokenizer.convert_ids_to_tokens(token_id)
        if token_id in added:
            return 0 if added[token_id].special else len(spelling.encode())
        if byte_level:
            return len(spelling)
        if re.fullmatch("<0x..>", spelling):
            return 1
        return len(spelling.replace("▁", " ").encode())

    return lambda ids: sum(map(length, ids.tolist()))


def loss_rows(
    scored: Iterable[tuple[Group, Sequence[Tensor]]],
    objective: Objective,
    held_out: HeldOutSet,
    examples: StoredRows,
    tokenizer: PreTrainedTokenizerFast,
) -> Rows:
    """Returns each held-out row's loss, bits per byte and, for preference pairs, accuracy.

    Each is a sum and its weight, such as a row's total loss and its number of tokens. `scored` has
    the log-probabilities of `examples`. If a row was split into several examples, they are added
    up.
    """
    count_bytes = _byte_counter(tokenizer)
    by_example = []
    for group, log_probs in scored:
        sums = objective.for_step([group]).loss([group], log_probs)
        loss = [float(sums["loss"]), objective.weight(group)]
        # Of a pair, only the chosen answer is text that the model should write.
        bits = [-float(log_probs[0].sum()) / math.log(2), count_bytes(group.rows[0].targets)]
        accuracy = [float(sums.get("train_accuracy", 0)), 1]
        by_example.append([loss, bits, accuracy])
    by_row = np.zeros((len(held_out.order), 3, 2))
    np.add.at(by_row, examples.row_numbers(), np.reshape(by_example, (-1, 3, 2)))
    in_order = by_row[held_out.order]
    return {name: in_order[:, index].tolist() for index, name in enumerate(held_out.loss_names)}
