"""Finds chat tokens that have rows in a base model's embeddings but were never trained."""

from collections.abc import Iterator
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from runner.data.chat_format import ChatFormat
from runner.model.plan import RunPlan
from runner.runs import hub

# The rows of untrained tokens are nearly zero or nearly equal to each other. A row counts as
# untrained if its distance to zero or to another row is below this fraction of a typical row's
# norm. For SmolLM2's chat tokens, the fraction is 0.02 in the base and 0.12 in the instruct model.
_TOLERANCE = 0.05
_ROWS_COMPARED = 1024
_HEAD_NAMES = {"lm_head", "embed_out", "output", "output_layer", "head"}


def _used_tokens(plan: RunPlan, added: list[int]) -> tuple[set[int], set[int]]:
    """Splits the `added` tokens in the training data into those in the labels and the others.

    The model learns to write the first kind, which includes the stop tokens, and only reads the
    second. Only a sample of the training rows is inspected. Tokens whose embeddings are trained are
    left out, and so is an image's placeholder, whose embedding is never used.
    """
    tokenizer = plan.vocabulary.tokenizer
    rows = plan.data.train
    frozen = set(added) - set(plan.vocabulary.trained_tokens)
    sample = [rows[index] for index in range(0, len(rows), max(1, len(rows) // 100))]
    used = frozen.intersection(token for row in sample for token in row.own_ids.tolist())
    written = {token for row in sample for token in row.labels.tolist()}
    # Rows that are only prompts have no labels, yet their answers must end in a stop token too.
    written.update(tokenizer.convert_tokens_to_ids(ChatFormat(tokenizer).stop_tokens))
    return used & written, used - written


def _stored_tables(plan: RunPlan, shape: list[int]) -> Iterator[tuple[bool, Any]]:
    """Yields `(is_head, table)` for each tensor of this shape in the base's safetensors files.

    Each table is a lazy slice, so only the rows that are indexed are read from disk.
    """
    model = plan.recipe.model
    assert model.source
    for file in hub.folder_of(model.source[0], model.revision).glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            for name in names:
                table = tensors.get_slice(name)
                if table.get_shape() == shape:
                    is_head = not _HEAD_NAMES.isdisjoint(name.split(".")[-2:])
                    yield is_head, table


def _untrained_rows(table: Any, size: int, used: list[int], added: list[int]) -> set[int]:
    """Returns the `used` token ids whose embedding in `table` looks untrained.

    Such an embedding is nearly zero, or nearly equal to that of another `used` token, of one of the
    tokenizer's `added` tokens, or of one of the last tokens in the vocabulary of `size` tokens.
    """

    def read(ids: list[int]) -> torch.Tensor:
        return torch.cat([table[token : token + 1] for token in ids]).float()

    rows = read(list(dict.fromkeys([*used, *added[:_ROWS_COMPARED], *range(size)[-16:]])))
    used_rows = rows[: len(used)]
    typical_norm = read(list(range(0, size, max(1, size // 64)))).norm(dim=1).median()
    distances = torch.cdist(used_rows.double(), rows.double()).fill_diagonal_(torch.inf)
    nearest = torch.minimum(distances.min(1).values, used_rows.norm(dim=1))
    threshold = _TOLERANCE * typical_norm
    return {token for token, distance in zip(used, nearest, strict=True) if distance < threshold}


def _freezes_existing_tokens(plan: RunPlan) -> bool:
    """Returns whether the run leaves the embedding rows of the base's own tokens frozen."""
    recipe = plan.recipe
    if recipe.adapter.kind == "none" or recipe.vocab.train != "new":
        return False
    if getattr(recipe.adapter, "modules_to_save", None):
        return not hasattr(plan.skeleton.get_output_embeddings(), "modules_to_save")
    return True


def untrained_tokens(plan: RunPlan) -> list[str]:
    """Returns the chat tokens in the data that the base never learnt and the adapter leaves frozen.

    The list is empty until the base's weights are downloaded. A token that the model writes is
    judged by its row in the head, and one that it only reads by its input embedding, because a
    trained model may well have an untouched row in the other table.
    """
    tokenizer = plan.vocabulary.tokenizer
    is_pretrained_chat = plan.recipe.model.source and plan.vocabulary.template
    if not (is_pretrained_chat and _freezes_existing_tokens(plan)):
        return []
    config = plan.config.get_text_config()
    size = config.vocab_size
    added = [token for token in tokenizer.added_tokens_decoder if token < size]
    written, only_read = _used_tokens(plan, added)
    used = sorted(written | only_read)
    if not used:
        return []
    in_embedding: set[int] = set()
    in_head: set[int] | None = None
    try:
        for is_head, table in _stored_tables(plan, [size, getattr(config, "hidden_size", 0)]):
            if is_head:
                in_head = _untrained_rows(table, size, used, added)
            else:
                in_embedding |= _untrained_rows(table, size, used, added)
    except SafetensorError:  # Loading the model will say what is wrong with the file.
        return []
    if in_head is None:  # A tied head is stored as the embedding.
        in_head = in_embedding
    untrained = in_embedding & only_read
    # A base that cannot write this format's tokens has not learnt the format's other tokens either.
    if in_head & written:
        untrained |= in_head
    return tokenizer.convert_ids_to_tokens(sorted(untrained))
