"""Finds chat tokens that a base model has rows for, but never learnt."""

import json

import torch
from safetensors import SafetensorError, safe_open

from runner.model.plan import RunPlan
from runner.runs import hub

# Rows that no text reached are zero, or all but equal, beside the size of a usual row. SmolLM2's
# chat tokens are 0.02 of that from others in its base, and 0.12 after instruction tuning.
_TOLERANCE = 0.05
_ROWS_COMPARED = 1024


def _used_tokens(plan: RunPlan) -> list[int]:
    added = set(plan.vocabulary.tokenizer.added_tokens_decoder) - {*plan.vocabulary.trained_tokens}
    rows = plan.data.train
    sample = range(0, len(rows), max(1, len(rows) // 100))
    return sorted(added.intersection(token for n in sample for token in rows[n].input_ids.tolist()))


def _unlearnt(table: object, size: int, used: list[int], added: list[int]) -> set[int]:
    def read(ids: list[int]) -> torch.Tensor:
        return torch.cat([table[each : each + 1] for each in ids]).float()  # type: ignore[index]

    ids = list(dict.fromkeys([*used, *added[:_ROWS_COMPARED], *range(size)[-16:]]))
    rows, usual = read(ids), read(list(range(0, size, max(1, size // 64)))).norm(dim=1).median()
    distances = torch.cdist(rows[: len(used)].double(), rows.double()).fill_diagonal_(torch.inf)
    nearest = torch.minimum(distances.min(1).values, rows[: len(used)].norm(dim=1))
    return {token for token, gap in zip(used, nearest, strict=True) if gap < _TOLERANCE * usual}


def untrained_tokens(plan: RunPlan) -> list[str]:
    """Those that the rows use and the adapter leaves frozen. None before the download."""
    recipe, tokenizer = plan.recipe, plan.vocabulary.tokenizer
    frozen = recipe.adapter.kind != "none" and recipe.vocab.train == "new"
    if frozen and getattr(recipe.adapter, "modules_to_save", None):
        frozen = not hasattr(plan.skeleton.get_output_embeddings(), "modules_to_save")
    if not (frozen and recipe.model.source and plan.vocabulary.template):
        return []
    config, found = plan.config.get_text_config(), set[int]()
    shape = [config.vocab_size, getattr(config, "hidden_size", 0)]
    added = [each for each in tokenizer.added_tokens_decoder if each < shape[0]]
    used = [each for each in _used_tokens(plan) if each < shape[0]]
    folder = hub.folder_of(recipe.model.source[0], recipe.model.revision)
    for file in folder.glob("model*.safetensors") if used else []:
        try:
            with safe_open(file, "pt") as tensors:
                for table in map(tensors.get_slice, tensors.keys()):
                    if table.get_shape() == shape:
                        found |= _unlearnt(table, shape[0], used, added)
        except SafetensorError:  # Loading the model will say what is wrong with the file.
            continue
    return tokenizer.convert_ids_to_tokens(sorted(found))


def untrained_tokens_notice(tokens: list[str]) -> str:
    return (
        f"The base never learnt {', '.join(tokens)}: their rows are zero or like others, so an "
        "adapter cannot learn to write them or stop at them. To train those rows, type "
        f"'vocab.tokens={json.dumps(tokens, ensure_ascii=False, separators=(',', ':'))}'."
    )
