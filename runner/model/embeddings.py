"""Rows for new tokens, in the input embedding and in the head."""

import torch
from transformers import PreTrainedModel

_LATER_PIECE_WEIGHT = 0.7
_NOISE = 0.1
_WAVES, _FALL_OFF = 64, 0.7
# Of the old rows' spread. At the whole of it, the head starts sure of itself, and wrong.
_CURVE_SPREAD = 0.5


def is_tied(model: PreTrainedModel) -> bool:
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def name_of(model: PreTrainedModel, layer: torch.nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is layer)


def side_tables(model: PreTrainedModel) -> dict[str, torch.nn.Embedding]:
    """Embeddings beside the main one, such as those that Gemma 4 has for each layer."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and module is not model.get_input_embeddings()
    }


def grow(model: PreTrainedModel, size: int) -> None:
    """Gives the embedding at least `size` rows. It never shrinks, as many have spare rows."""
    if size <= model.get_input_embeddings().weight.shape[0]:
        return
    before = {name: table.num_embeddings for name, table in side_tables(model).items()}
    model.resize_token_embeddings(size, mean_resizing=False)
    # No adapter holds these rows, so they must be the same each time that the model is loaded.
    for name, table in side_tables(model).items():
        table.weight.data[before[name] :] = 0


def _tables(model: PreTrainedModel) -> list[torch.Tensor]:
    """All that have a row for each token."""
    head = model.get_output_embeddings()
    tables = [model.get_input_embeddings().weight, *([] if is_tied(model) else [head.weight])]
    return tables + ([] if getattr(head, "bias", None) is None else [head.bias[:, None]])


@torch.no_grad()
def start_new_rows(model: PreTrainedModel, new_tokens: dict[int, list[int]]) -> None:
    """Each row starts near the tokens that spelt it, and noise sets anagrams apart.

    Earlier pieces weigh more, so numbers that share their leading digits start close together.
    """
    if not new_tokens:
        return
    pieces = torch.tensor([piece for old in new_tokens.values() for piece in old], dtype=torch.long)
    lengths = torch.tensor([len(old) for old in new_tokens.values()])
    decays = [_LATER_PIECE_WEIGHT ** torch.arange(length) for length in lengths.tolist()]
    weights = torch.cat([decay / decay.sum() for decay in decays])
    for table in _tables(model):
        old = table.float().cpu()
        rows = torch.nn.functional.embedding_bag(
            pieces, old, lengths.cumsum(0) - lengths, mode="sum", per_sample_weights=weights
        )
        rows += _NOISE * old[: min(new_tokens)].std() * torch.randn_like(rows)
        table[list(new_tokens)] = rows.to(table)


@torch.no_grad()
def start_value_rows(model: PreTrainedModel, ids: list[int]) -> None:
    """Lays the bins, in order, on a curve through the embedding: cosines in random directions.

    What is learnt of one bin then holds for its neighbours. Slow waves weigh most, and tell far
    values apart; fast ones let the head be exact. The last id is the gap's, and lies off the curve.
    """
    bins, waves = len(ids) - 1, torch.arange(1, _WAVES + 1, dtype=torch.float32)
    curve = torch.cos(torch.pi * ((torch.arange(bins) + 0.5) / bins)[:, None] * waves)
    curve *= waves**-_FALL_OFF
    curve = torch.block_diag(curve / curve.square().sum(1).mean().sqrt(), torch.ones(1, 1))
    # The head gets the embedding's directions, so that a value at first predicts its neighbours.
    directions = torch.randn(_WAVES + 1, max(table.shape[1] for table in _tables(model)))
    for table in _tables(model):
        old, width = table[: min(ids)].float().cpu(), table.shape[1]
        spread = _CURVE_SPREAD * old.std(0).mean() * (width > 1)  # A bias would favour some bins.
        table[ids] = (old.mean(0) + spread * curve @ directions[:, :width]).to(table)
