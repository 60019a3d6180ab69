"""A model's losses on a held-out set, row by row, with the labels and the passes of training."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from runner.config.schema import Recipe
from runner.data.store import Group, StoredRows
from runner.data.templates import set_template
from runner.data.tokenization import TokenizedData, tokenize_data, warn_about_rows
from runner.engine.core import Step
from runner.engine.objectives import CrossEntropy, objective_of
from runner.model.base import length_limits
from runner.model.loader import LoadedModel
from runner.runs.cache import cache_of
from runner.runs.summary import Rows
from runner.scoring.reference import Sums, with_references
from runner.scoring.sets import HeldOutSet


def tokenized(
    loaded: LoadedModel, recipe: Recipe, held_out: HeldOutSet, warn: bool = False
) -> tuple[LoadedModel, TokenizedData]:
    """The set's tokens, and the model with the template that they were made with."""
    scan, limits = held_out.scan, length_limits(recipe, loaded.model.config)
    if scan.has_conversations and not loaded.chat:  # The model's own tokenizer is to stay as it is.
        loaded = replace(loaded, tokenizer=copy.deepcopy(loaded.tokenizer), chat=True)
        set_template(loaded.tokenizer, recipe.data)
    data = tokenize_data(scan, loaded.tokenizer, None, limits, cache_of(recipe))
    if warn:
        warn_about_rows(data, scan, loaded.tokenizer)
    return loaded, data


def _byte_counter(tokenizer: PreTrainedTokenizerFast) -> Callable[[np.ndarray], int]:
    """Counts the bytes of text that tokens stand for. A special token has none."""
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

    return lambda ids: sum(map(length, ids.tolist()))


def examples_of(held_out: HeldOutSet, data: TokenizedData) -> StoredRows:
    return data.eval if held_out.is_split_off else data.train


def loss_rows(
    measured: Iterable[tuple[Group, Sequence[Tensor]]],
    recipe: Recipe,
    held_out: HeldOutSet,
    examples: StoredRows,
    tokenizer: PreTrainedTokenizerFast,
) -> Rows:
    """From the examples' log-probabilities. Those that one row was split into count together."""
    objective = objective_of(recipe) if held_out.scan.kind == "pairs" else CrossEntropy()
    columns, size_of = [], _byte_counter(tokenizer)
    for group, log_probs in measured:
        sums = objective.for_step([group]).loss([group], log_probs)
        loss = [float(sums["loss"]), objective.weight(group)]
        # Of a pair, only the chosen answer is text that the model should write.
        bits = [-float(log_probs[0].sum()) / math.log(2), size_of(group.rows[0].targets)]
        columns.append([*loss, *bits, float(sums.get("train_accuracy", 0)), 1])
    numbers, order = examples.row_numbers(), held_out.order
    rows = [
        np.bincount(numbers, each, len(order))[order] for each in np.reshape(columns, (-1, 6)).T
    ]
    return {
        name: np.stack(rows[2 * n : 2 * n + 2], 1).tolist()
        for n, name in enumerate(held_out.loss_names)
    }


def measure(
    step: Step, examples: StoredRows, reference: Sums | None = None, is_reference: bool = False
) -> Iterator[tuple[Group, Sequence[Tensor]]]:
    """With `is_reference`, the model is DPO's reference still, and each pair is an exact tie."""
    groups = examples.groups()
    if reference is None:
        return step.log_probs(groups)
    groups = map(with_references, groups, reference.values())
    if not is_reference:
        return step.log_probs(groups)
    return ((each, [torch.tensor(row.reference) for row in each.rows]) for each in groups)
