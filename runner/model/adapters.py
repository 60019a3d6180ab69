"""Adds the recipe's adapter to a base model, with PEFT."""

from typing import Any

import torch
from peft import LoKrConfig, LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from runner.config.groups import Lokr, Lora
from runner.config.schema import Recipe
from runner.errors import UserError
from runner.model.base import as_config_error
from runner.model.cpu.fast_paths import fast_paths
from runner.model.embeddings import cast_inputs_of_norms, is_tied, name_of
from runner.model.targets import find_targets, fully_trained_modules
from runner.model.traits import CausalLM, embedding_and_head, language_modules, tower_modules

# With a rank this high, PEFT keeps both of LoKr's factors full.
_FULL_RANK = 1_000_000


def _vocabulary_options(model: CausalLM, recipe: Recipe, token_ids: list[int]) -> dict[str, Any]:
    """Returns the PEFT options that train the embedding and head, whole or for `token_ids` only."""
    names = [name_of(model, layer) for layer in embedding_and_head(model)]
    if recipe.vocab.train == "new" and not token_ids:
        return {}
    if recipe.adapter.kind == "lokr":
        return {"modules_to_save": names}
    if recipe.vocab.train == "all":
        return {"modules_to_save": names, "ensure_weight_tying": is_tied(model)}
    # A plain list of ids would leave an untied head untrained.
    return {
        "trainable_token_indices": dict.fromkeys(names[: 1 if is_tied(model) else 2], token_ids)
    }


def _peft_config(model: CausalLM, recipe: Recipe, token_ids: list[int]) -> Any:
    adapter = recipe.adapter
    targets = find_targets(model, recipe)
    shared: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "target_modules": targets.names,
        "exclude_modules": targets.excluded,
        "revision": recipe.model.revision,
        **_vocabulary_options(model, recipe, token_ids),
    }
    if whole := fully_trained_modules(model, recipe):
        shared["modules_to_save"] = sorted({*whole, *shared.get("modules_to_save", [])})
        if isinstance(adapter, Lora) and name_of(model, model.get_output_embeddings()) in whole:
            shared["ensure_weight_tying"] = is_tied(model)
    if isinstance(adapter, Lokr):
        return LoKrConfig(
            r=_FULL_RANK,
            alpha=round(_FULL_RANK * adapter.scale),
            decompose_factor=adapter.factor,
            init_weights="lycoris",
            **shared,
        )
    assert isinstance(adapter, Lora)
    config = LoraConfig(
        r=adapter.rank,
        target_parameters=targets.experts or None,
        lora_alpha=int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        lora_dropout=adapter.dropout,
        use_dora=adapter.dora,
        use_rslora=adapter.rslora,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        **shared,
    )
    configure_lora = fast_paths(recipe.hardware).configure_lora
    if configure_lora and not adapter.dora:
        configure_lora(config)
    return config


def _train_only_rows(parameter: torch.nn.Parameter, rows: list[int]) -> None:
    """Makes each backward pass zero the parameter's gradient in every row that is not in `rows`."""
    frozen = torch.ones(len(parameter), dtype=torch.bool, device="cpu")
    frozen[rows] = False
    frozen = frozen.to(parameter.device)

    def clear_frozen(owner: torch.nn.Parameter) -> None:
        owner.grad[frozen] = 0

    parameter.register_post_accumulate_grad_hook(clear_frozen)
    parameter.trained_rows = len(rows)


def trained_count(parameter: torch.nn.Parameter) -> int:
    """Returns how many of the parameter's values are trained, which excludes its frozen rows."""
    rows = getattr(parameter, "trained_rows", None)
    return parameter.numel() if rows is None else rows * parameter[0].numel()


def add_adapter(model: CausalLM, recipe: Recipe, token_ids: list[int]) -> CausalLM:
    """Adds the recipe's adapter, if it has one, and returns the model ready to train.

    `token_ids` are the tokens whose embedding rows are trained along with the adapter.
    """
    if recipe.adapter.kind == "none":
        trained = {module for _, module in language_modules(model)}
        if recipe.adapter.vision:  # LLaVA-NeXT keeps a weight for images beside its two parts.
            trained |= {model.base_model, *(module for _, module in tower_modules(model))}
        for frozen in set(model.modules()) - trained:
            for parameter in frozen.parameters(recurse=False):
                parameter.requires_grad = False
        return model
    config = _peft_config(model, recipe, token_ids)
    with as_config_error("adapter"):
        model = get_peft_model(model, config)
    # PEFT trains single rows only with LoRA. With LoKr, whole layers are trained under a mask.
    masked = set()
    if recipe.adapter.kind == "lokr" and recipe.vocab.train == "new" and token_ids:
        masked = {
            parameter for layer in embedding_and_head(model) for parameter in layer.parameters()
        }
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
            if parameter in masked and ".modules_to_save." in name:
                _train_only_rows(parameter, token_ids)
    cast_inputs_of_norms(model, recipe.hardware)
    return model


def require_magnitudes(model: CausalLM) -> None:
    """Refuses a DoRA layer whose weight has a row of zeros, as DoRA divides rows by their norms."""
    for name, magnitudes in model.named_parameters():
        if ".lora_magnitude_vector." in name and not magnitudes.all():
            layer = name.partition(".lora_magnitude_vector.")[0].removeprefix("base_model.model.")
            raise UserError(
                f"adapter.dora: the weight of {layer} has a row of zeros, whose direction DoRA "
                "cannot take. Leave that layer out of adapter.targets, or type adapter.dora=false."
            )
