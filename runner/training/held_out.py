"""A model's losses on a held-out set, row by row, with the labels and the passes of training."""

import copy
import math
import re
from dataclasses import replace
from functools import cache

import numpy as np
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Recipe
from runner.data.prepare import TokenizedData, tokenize_data, warn_about_rows
from runner.data.store import StoredRows
from runner.data.templates import set_template
from runner.evaluation.metrics import BITS_PER_BYTE, LOSS
from runner.evaluation.sets import HeldOutSet
from runner.model.base import max_length_for
from runner.model.loading import LoadedModel
from runner.runs.cache import cache_of
from runner.runs.summary import Rows
from runner.training.step import Step


def tokenized(
    loaded: LoadedModel, recipe: Recipe, held_out: HeldOutSet, warn: bool = False
) -> tuple[LoadedModel, TokenizedData]:
    """The set's tokens, and the model with the template that they were made with."""
    scan, limit = held_out.scan, max_length_for(recipe, loaded.model.config)
    if scan.has_conversations and not loaded.chat:  # The model's own tokenizer is to stay as it is.
        loaded = replace(loaded, tokenizer=copy.deepcopy(loaded.tokenizer), chat=True)
        set_template(loaded.tokenizer, recipe.data)
    data = tokenize_data(scan, loaded.tokenizer, None, limit, cache_of(recipe))
    if warn:
        warn_about_rows(data, scan, loaded.tokenizer)
    return loaded, data


def _target_bytes(examples: StoredRows, tokenizer: PreTrainedTokenizerFast) -> list[int]:
    """The bytes of text that each example's trained tokens stand for. A special token has none."""
    added = tokenizer.added_tokens_decoder
    byte_level = "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder)

    @cache
    def length(token_id: int) -> int:
        spelling = tokenizer.convert_ids_to_tokens(token_id)
        if token_id in added:
            return 0 if added[token_id].special else len(spelling.encode())
        if byte_level:
            return len(spelling)
        return 1 if re.fullmatch("<0x..>", spelling) else len(spelling.replace("▁", " ").encode())

    targets = (np.concatenate([row.targets for row in group.rows]) for group in examples.groups())
    return [sum(map(length, each.tolist())) for each in targets]


def loss_rows(
    step: Step, held_out: HeldOutSet, data: TokenizedData, tokenizer: PreTrainedTokenizerFast
) -> Rows:
    """The examples that one row was split into count together."""
    examples = data.eval if held_out.is_split_off else data.train
    loss, weight, log_prob = step.held_out(examples.groups()).T
    columns = (loss, weight, -log_prob / math.log(2), _target_bytes(examples, tokenizer))
    numbers, order = examples.row_numbers(), held_out.order
    rows = np.stack([np.bincount(numbers, each, len(order))[order] for each in columns], 1)
    return {
        held_out.prefix + LOSS.name: rows[:, :2].tolist(),
        held_out.prefix + BITS_PER_BYTE.name: rows[:, 2:].tolist(),
    }
