"""Adds and initializes the rows of new tokens in the input embedding and the output head."""

import torch
from transformers import PreTrainedModel

from runner.config.schema import Hardware

# In a new token's initial row, each subword piece weighs this much relative to the piece before it.
_LATER_PIECE_WEIGHT = 0.7
# The noise in a new token's initial row, relative to the standard deviation of the existing rows.
_NOISE = 0.1
# The rows of series bins are sums of this many cosines. Cosine k has the amplitude k ** -_FALL_OFF.
_WAVES = 64
_FALL_OFF = 0.7
# The spread of the bins' rows relative to the existing rows. At 1, the head starts out confidently
# wrong.
_CURVE_SPREAD = 0.5


def is_tied(model: PreTrainedModel) -> bool:
    """Returns whether the input embedding and the output head share one weight."""
    return model.get_input_embeddings().weight is model.get_output_embeddings().weight


def name_of(model: PreTrainedModel, layer: torch.nn.Module) -> str:
    """Returns the layer's dotted module name within the model."""
    return next(name for name, module in model.named_modules() if module is layer)


def extra_embeddings(model: PreTrainedModel) -> dict[str, torch.nn.Embedding]:
    """Returns by name all embeddings except the main input one, such as Gemma 4's per-layer one."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and module is not model.get_input_embeddings()
    }


def grow(model: PreTrainedModel, size: int) -> None:
    """Resizes the model's token embeddings to `size` rows if they have fewer.

    Embeddings are never shrunk, because many models have more rows than their tokenizer has tokens.
    """
    if size <= model.get_input_embeddings().weight.shape[0]:
        return
    old_sizes = {name: table.num_embeddings for name, table in extra_embeddings(model).items()}
    model.resize_token_embeddings(size, mean_resizing=False)
    # No adapter stores the side tables' new rows, so they are zeroed to be equal on every load.
    for name, table in extra_embeddings(model).items():
        table.weight.data[old_sizes[name] :] = 0


def cast_inputs_of_norms(model: torch.nn.Module, hardware: Hardware) -> None:
    """Makes each `LayerNorm` cast its input to its own type, if the run computes in 16 bits.

    An embedding that is trained whole is kept in float32, and so are the states that it starts.
    CUDA's autocast lets a 16-bit `LayerNorm` take those, but the CPU's does not.
    """
    if hardware.device == "cuda" or hardware.precision == "fp32":
        return
    for layer in model.modules():
        if isinstance(layer, torch.nn.LayerNorm) and layer.weight is not None:
            layer.register_forward_pre_hook(_cast_to_own_type)


def _cast_to_own_type(norm: torch.nn.LayerNorm, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    dtype = norm.weight.dtype
    return inputs[0] if dtype == torch.float32 else inputs[0].to(dtype)


def _token_tables(model: PreTrainedModel) -> list[torch.Tensor]:
    """Returns the tensors with one row per token: the input embedding, an untied head and its bias.

    The bias is returned as a view with one column.
    """
    head = model.get_output_embeddings()
    tables = [model.get_input_embeddings().weight]
    if not is_tied(model):
        tables.append(head.weight)
    if getattr(head, "bias", None) is not None:
        tables.append(head.bias[:, None])
    return tables


@torch.no_grad()
def init_new_rows(model: PreTrainedModel, new_tokens: dict[int, list[int]]) -> None:
    """Initializes each new token's embedding and head rows to a weighted mean of its pieces' rows.

    `new_tokens` maps each new id to the ids that its text is split into without it. Earlier pieces
    weigh more, so numbers with the same leading digits start close together. A little noise is
    added to keep anagrams apart.
    """
    if not new_tokens:
        return
    spellings = list(new_tokens.values())
    pieces = torch.tensor([piece for spelling in spellings for piece in spelling], dtype=torch.long)
    lengths = torch.tensor([len(spelling) for spelling in spellings])
    decays = [_LATER_PIECE_WEIGHT ** torch.arange(length) for length in lengths.tolist()]
    weights = torch.cat([decay / decay.sum() for decay in decays])
    for table in _token_tables(model):
        old_rows = table.float().cpu()
        rows = torch.nn.functional.embedding_bag(
            pieces, old_rows, lengths.cumsum(0) - lengths, mode="sum", per_sample_weights=weights
        )
        rows += _NOISE * old_rows[: min(new_tokens)].std() * torch.randn_like(rows)
        table[list(new_tokens)] = rows.to(table)


@torch.no_grad()
def init_value_rows(model: PreTrainedModel, ids: list[int]) -> None:
    """Initializes a numeric series' value tokens so that nearby values get similar embeddings.

    Each token stands for one bin of values. Their embedding rows lie in order on a smooth curve, a
    sum of cosines in random directions, so what is learnt about one bin carries over to its
    neighbours. Low frequencies weigh most and separate distant values; high ones let the head pick
    an exact bin. The last of `ids` is the token for a missing value, and lies off the curve.
    """
    bins = len(ids) - 1
    waves = torch.arange(1, _WAVES + 1, dtype=torch.float32)
    curve = torch.cos(torch.pi * ((torch.arange(bins) + 0.5) / bins)[:, None] * waves)
    curve *= waves**-_FALL_OFF
    curve = torch.block_diag(curve / curve.square().sum(1).mean().sqrt(), torch.ones(1, 1))
    # The head gets the embedding's directions, so that a value at first predicts its neighbours.
    tables = _token_tables(model)
    directions = torch.randn(_WAVES + 1, max(table.shape[1] for table in tables))
    for table in tables:
        old_rows = table[: min(ids)].float().cpu()
        width = table.shape[1]
        # The head's bias, which has one column, gets no spread, as that would favour some bins.
        spread = _CURVE_SPREAD * old_rows.std(0).mean() if width > 1 else 0.0
        table[ids] = (old_rows.mean(0) + spread * curve @ directions[:, :width]).to(table)
