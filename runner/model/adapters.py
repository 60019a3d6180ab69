"""Turns the recipe's adapter into a PEFT model."""

from typing import Any

import torch
from peft import LoKrConfig, LoraConfig, get_peft_model
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL_TARGETS
from transformers.pytorch_utils import Conv1D

from runner.config.groups import Lokr, Lora
from runner.config.schema import Recipe
from runner.errors import UserError, did_you_mean
from runner.model.base import blaming
from runner.model.embeddings import is_tied, name_of
from runner.model.fused_lora import use_fused_layers
from runner.model.traits import CausalLM

# With a rank this high, PEFT keeps both of LoKr's factors full.
_FULL_RANK = 1_000_000


def _matches(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def resolve_targets(model: CausalLM, recipe: Recipe) -> list[str]:
    """PEFT only complains when no target at all matches; here each one must."""
    adapter = recipe.adapter
    assert isinstance(adapter, Lora | Lokr)
    kinds = (torch.nn.Linear, Conv1D, torch.nn.Embedding)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    inner = [name for name, layer in layers.items() if not isinstance(layer, torch.nn.Embedding)]
    all_linear = sorted({name.split(".")[-1] for name in inner if layers[name] not in ends})
    targets = adapter.targets
    if targets == ["auto"]:
        targets = USUAL_TARGETS.get(model.config.model_type, all_linear)
    elif targets == ["all-linear"]:
        targets = all_linear
    existing = sorted({name.split(".")[-1] for name in layers})
    if missing := [t for t in targets if not any(_matches(name, t) for name in layers)]:
        raise UserError(
            f"adapter.targets: no layer is called {' or '.join(missing)}."
            f"{did_you_mean(missing[0], existing)} This model has: {', '.join(existing)}."
        )
    chosen = [layer for name, layer in layers.items() if any(_matches(name, t) for t in targets)]
    if adapter.kind == "lokr" and not all(isinstance(each, torch.nn.Linear) for each in chosen):
        raise UserError("adapter: PEFT's LoKr takes no Conv1D layers, as GPT-2 has, and no "
                        "embeddings. Type adapter=all_linear.")  # fmt: skip
    if any(end in chosen for end in ends) and (recipe.adds_tokens or recipe.vocab.train == "all"):
        raise UserError("adapter.targets: vocab trains the embeddings and head; leave them out.")
    if ends[1] in chosen and recipe.trainer.kind == "sft":
        raise UserError("adapter.targets: SFTTrainer refuses to adapt the head. Type trainer=hf.")
    return sorted(targets)


def _vocabulary_options(model: CausalLM, recipe: Recipe, new_ids: list[int]) -> dict[str, Any]:
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    names = [name_of(model, layer) for layer in ends]
    if recipe.vocab.train == "new" and not new_ids:
        return {}
    if recipe.adapter.kind == "lokr":
        return {"modules_to_save": names}
    if recipe.vocab.train == "all":
        return {"modules_to_save": names, "ensure_weight_tying": is_tied(model)}
    # A plain list of ids would leave an untied head untrained.
    return {"trainable_token_indices": dict.fromkeys(names[: 1 if is_tied(model) else 2], new_ids)}


def _peft_config(model: CausalLM, recipe: Recipe, new_ids: list[int]) -> Any:
    adapter = recipe.adapter
    shared = {
        "task_type": "CAUSAL_LM",
        "target_modules": resolve_targets(model, recipe),
        "revision": recipe.model.revision,
        **_vocabulary_options(model, recipe, new_ids),
    }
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
        lora_alpha=int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        lora_dropout=adapter.dropout,
        use_dora=adapter.dora,
        use_rslora=adapter.rslora,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        **shared,
    )
    hardware = recipe.hardware
    on_plain_cpu = (hardware.device, hardware.precision, hardware.quantization) == (
        "cpu",
        "fp32",
        "none",
    )
    if on_plain_cpu and not adapter.dora and not hardware.padded:
        use_fused_layers(config)
    return config


def _train_only_rows(parameter: torch.nn.Parameter, rows: list[int]) -> None:
    frozen = torch.ones(len(parameter), dtype=torch.bool, device="cpu")
    frozen[rows] = False

    def clear_frozen(owner: torch.nn.Parameter) -> None:
        owner.grad[frozen] = 0

    parameter.register_post_accumulate_grad_hook(clear_frozen)
    parameter.trained_rows = len(rows)


def trained_count(parameter: torch.nn.Parameter) -> int:
    rows = getattr(parameter, "trained_rows", None)
    return parameter.numel() if rows is None else rows * parameter[0].numel()


def add_adapter(model: CausalLM, recipe: Recipe, new_ids: list[int]) -> CausalLM:
    if recipe.adapter.kind == "none":
        return model
    config = _peft_config(model, recipe, new_ids)
    with blaming("adapter"):
        model = get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
            # PEFT trains single rows only beside LoRA. Beside LoKr, whole layers are masked.
            if recipe.vocab.train == "new" and ".modules_to_save." in name:
                _train_only_rows(parameter, new_ids)
    return model
