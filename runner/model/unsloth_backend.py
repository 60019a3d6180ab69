"""Builds the model to train with Unsloth's loader, PEFT wrapper and gradient checkpointing."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel

from runner.config.groups import Lora
from runner.config.schema import Hardware, Recipe
from runner.errors import RunFailed, UserError
from runner.model import base
from runner.model.runtime import DTYPES
from runner.model.targets import find_targets
from runner.model.traits import CausalLM
from runner.runs import hub

# The lowest `max_seq_length` given to Unsloth. It silently truncates longer input, and sample
# prompts may be longer than the training rows.
_MIN_SEQUENCE_LENGTH = 512
_SMALL_FILES = (".json", ".py", ".model", ".txt")


def _checkpointing(hardware: Hardware) -> bool | str:
    """Returns the value of Unsloth's `use_gradient_checkpointing` argument."""
    return "unsloth" if hardware.gradient_checkpointing else False


def loader_arguments(recipe: Recipe, max_length: int) -> dict[str, Any]:
    """Returns the keyword arguments for Unsloth's `FastLanguageModel.from_pretrained`."""
    return {
        "trust_remote_code": recipe.model.trust_remote_code,
        "max_seq_length": max_length,
        "dtype": DTYPES[recipe.hardware.precision],
        "load_in_4bit": recipe.hardware.quantization == "nf4",
        "use_gradient_checkpointing": _checkpointing(recipe.hardware),
        "fix_tokenizer": False,
        # Unsloth would otherwise swap in its own upload of the model.
        "use_exact_model_name": True,
    }


def adapter_arguments(recipe: Recipe, targets: list[str]) -> dict[str, Any]:
    """Returns the keyword arguments for Unsloth's `FastLanguageModel.get_peft_model`."""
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
        "use_gradient_checkpointing": _checkpointing(recipe.hardware),
        "random_state": recipe.seed,
    }


def _stage_base(recipe: Recipe, folder: Path) -> None:
    """Fills `folder` with a copy of the base model for Unsloth to load, symlinking the weights.

    Unsloth is not given the original folder, because it writes into the folder that it loads, and
    because it loads any model whose name ends in `-bf16` in 16 bits.
    """
    settings = recipe.model
    assert settings.source
    hub.fetch_weights(settings)
    weight_suffixes = (".safetensors", ".bin") if settings.allow_pickle else (".safetensors",)
    for file in hub.folder_of(settings.source[0], settings.revision).iterdir():
        if file.suffix in weight_suffixes:
            (folder / file.name).symlink_to(file.resolve())
        elif file.suffix in _SMALL_FILES:
            shutil.copyfile(file, folder / file.name)
    if not any(file.is_symlink() for file in folder.iterdir()):
        raise UserError(f"model.source: {hub.NO_SAFETENSORS}.")
    # The tokenizer that Unsloth loads is never used, but must have a padding token other than EOS.
    # Unsloth zeroes that token's embedding, unless the generation config lists it as a stop token.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    tokenizer.pad_token_id = 1 if tokenizer.eos_token_id == 0 else 0
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=tokenizer.pad_token_id).save_pretrained(folder)


def _original_generation_config(recipe: Recipe, config: PreTrainedConfig) -> Any:
    """Returns the generation config that plain transformers would load with the base model."""
    folder = hub.folder_of((recipe.model.source or [])[0], recipe.model.revision)
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config)


def _load_base(
    recipe: Recipe, config: PreTrainedConfig, max_length: int, folder: Path
) -> PreTrainedModel:
    """Loads the base model with Unsloth from its temporary copy in `folder`."""
    from unsloth import FastLanguageModel

    length = max(max_length, _MIN_SEQUENCE_LENGTH)
    # Given a length beyond the model's context, Unsloth would scale RoPE, as no other loader does.
    arguments = loader_arguments(recipe, min(length, base.context_length(config) or length))
    if arguments["load_in_4bit"]:
        arguments["quantization_config"] = base.four_bits(arguments["dtype"])
    model, _ = FastLanguageModel.from_pretrained(str(folder), **arguments)
    if arguments["load_in_4bit"] and not getattr(model, "is_loaded_in_4bit", False):
        raise RunFailed("Unsloth did not load the model in 4 bits. Type hardware=4bit.")
    for module in model.modules():
        if hasattr(module, "max_seq_length"):
            module.max_seq_length = length
    # Undo the effects of the padding token that `_stage_base` gave the copy.
    padding = getattr(config.get_text_config(), "pad_token_id", None)
    model.config.pad_token_id = model.get_input_embeddings().padding_idx = padding
    model.generation_config = _original_generation_config(recipe, config)
    return model


def build_model(
    recipe: Recipe, config: PreTrainedConfig, max_length: int, prepare: Callable[[Any], None]
) -> CausalLM:
    """Loads the base model with Unsloth, and returns it with a new LoRA adapter.

    `prepare` is called with the base model before the adapter is added.
    """
    from unsloth import FastLanguageModel

    cache = Path(recipe.output_dir, ".cache")
    with tempfile.TemporaryDirectory(dir=cache) as folder, base.as_config_error("Unsloth"):
        _stage_base(recipe, Path(folder))
        model = _load_base(recipe, config, max_length, Path(folder))
        prepare(model)
        arguments = adapter_arguments(recipe, find_targets(model, recipe).names)
        model = FastLanguageModel.get_peft_model(model, **arguments, temporary_location=folder)
    # The saved configs must name the real base model, and not its temporary copy.
    source = (recipe.model.source or [])[0]
    adapter_config = model.peft_config["default"]
    adapter_config.base_model_name_or_path = source
    adapter_config.revision = recipe.model.revision
    model.config.name_or_path = source
    # Unsloth leaves trained embeddings in bf16, where small updates would be rounded away.
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model


def back_to_training(model: CausalLM, hardware: Hardware) -> None:
    """Switches Unsloth's gradient checkpointing on again, as generating switches it off."""
    from unsloth import FastLanguageModel

    FastLanguageModel.for_training(model, use_gradient_checkpointing=_checkpointing(hardware))
