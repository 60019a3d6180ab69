"""The model through Unsloth's own loader, PEFT wrapper and gradient checkpointing."""

from typing import Any

from runner.config.groups import Lora
from runner.config.schema import Recipe
from runner.model.runtime import DTYPES


def loader_arguments(recipe: Recipe, max_length: int) -> dict[str, Any]:
    return {
        "model_name": (recipe.model.source or [])[0],
        "revision": recipe.model.revision,
        "trust_remote_code": recipe.model.trust_remote_code,
        "max_seq_length": max_length,
        "dtype": DTYPES[recipe.hardware.precision],
        "load_in_4bit": recipe.hardware.quantization == "nf4",
        "use_gradient_checkpointing": recipe.hardware.gradient_checkpointing and "unsloth",
        # Unsloth would otherwise swap in its own upload of the model.
        "use_exact_model_name": True,
    }


def adapter_arguments(recipe: Recipe, targets: list[str]) -> dict[str, Any]:
    adapter = recipe.adapter
    assert isinstance(adapter, Lora)
    return {
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "use_dora": adapter.dora,
        "use_rslora": adapter.rslora,
        "target_modules": targets,
        "modules_to_save": ["embed_tokens", "lm_head"] if recipe.vocab.train == "all" else None,
        "use_gradient_checkpointing": recipe.hardware.gradient_checkpointing and "unsloth",
        "random_state": recipe.seed,
    }


def load_base(recipe: Recipe, max_length: int) -> Any:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(**loader_arguments(recipe, max_length))
    return model


def add_adapter(model: Any, recipe: Recipe, targets: list[str]) -> Any:
    from unsloth import FastLanguageModel

    return FastLanguageModel.get_peft_model(model, **adapter_arguments(recipe, targets))
