"""Finds chat tokens that a base model has rows for, but never learnt."""

from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from runner.data.chat_format import ChatFormat
from runner.model.plan import RunPlan
from runner.runs import hub

# Rows that no text reached are zero, or all but equal, beside the size of a usual row. SmolLM2's
# chat tokens are 0.02 of that from others in its base, and 0.12 after instruction tuning.
_TOLERANCE = 0.05
_ROWS_COMPARED = 1024
_HEAD_NAMES = {"lm_head", "embed_out", "output", "output_layer", "head"}


def _used_tokens(plan: RunPlan, size: int) -> tuple[set[int], set[int]]:
    """Of the base's added tokens, those that the model is to write and those that it only reads."""
    tokenizer, rows = plan.vocabulary.tokenizer, plan.data.train
    added = {each for each in tokenizer.added_tokens_decoder if each < size}
    added -= set(plan.vocabulary.trained_tokens)
    sample = [rows[n] for n in range(0, len(rows), max(1, len(rows) // 100))]
    used = added.intersection(token for row in sample for token in row.input_ids.tolist())
    written = {token for row in sample for token in row.labels.tolist()}
    # Rows that are only prompts have no labels, yet their answers must end too.
    written.update(tokenizer.convert_tokens_to_ids(ChatFormat(tokenizer).stop_tokens))
    return used & written, used - written


def _token_tables(plan: RunPlan, shape: list[int]) -> Iterator[tuple[bool, Any]]:
    """Each stored tensor with a row for every token, after whether it is the head."""
    model = plan.recipe.model
    assert model.source
    for file in hub.folder_of(model.source[0], model.revision).glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            for name in names:
                if (table := tensors.get_slice(name)).get_shape() == shape:
                    yield not _HEAD_NAMES.isdisjoint(name.split(".")[-2:]), table


def _unlearnt(table: Any, size: int, used: list[int], added: list[int]) -> set[int]:
    def read(ids: list[int]) -> torch.Tensor:
        return torch.cat([table[each : each + 1] for each in ids]).float()

    ids = list(dict.fromkeys([*used, *added[:_ROWS_COMPARED], *range(size)[-16:]]))
    rows, usual = read(ids), read(list(range(0, size, max(1, size // 64)))).norm(dim=1).median()
    distances = torch.cdist(rows[: len(used)].double(), rows.double()).fill_diagonal_(torch.inf)
    nearest = torch.minimum(distances.min(1).values, rows[: len(used)].norm(dim=1))
    return {token for token, gap in zip(used, nearest, strict=True) if gap < _TOLERANCE * usual}


def untrained_tokens(plan: RunPlan) -> list[str]:
    """Those that the rows use and the adapter leaves frozen. None before the download.

    A token that the model writes is judged by its row in the head, and one that it only reads by
    its input embedding. A trained model may well have an untouched row in the other table.
    """
    recipe, tokenizer = plan.recipe, plan.vocabulary.tokenizer
    frozen = recipe.adapter.kind != "none" and recipe.vocab.train == "new"
    if frozen and getattr(recipe.adapter, "modules_to_save", None):
        frozen = not hasattr(plan.skeleton.get_output_embeddings(), "modules_to_save")
    if not (frozen and recipe.model.source and plan.vocabulary.template):
        return []
    config = plan.config.get_text_config()
    size = config.vocab_size
    added = [each for each in tokenizer.added_tokens_decoder if each < size]
    written, only_read = _used_tokens(plan, size)
    if not (used := sorted(written | only_read)):
        return []
    in_embedding: set[int] = set()
    in_head: set[int] | None = None
    try:
        for is_head, table in _token_tables(plan, [size, getattr(config, "hidden_size", 0)]):
            if is_head:
                in_head = _unlearnt(table, size, used, added)
            else:
                in_embedding |= _unlearnt(table, size, used, added)
    except SafetensorError:  # Loading the model will say what is wrong with the file.
        return []
    if in_head is None:  # A tied head is stored as the embedding.
        in_head = in_embedding
    found = in_embedding & only_read
    # A base that cannot write this format's tokens has not learnt the format's other tokens either.
    if in_head & written:
        found |= in_head
    return tokenizer.convert_ids_to_tokens(sorted(found))
