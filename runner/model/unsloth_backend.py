"""The model through Unsloth's own loader, PEFT wrapper and gradient checkpointing."""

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

# Unsloth cuts longer input silently, and sample prompts may be longer than the rows.
_LEAST_LENGTH = 512
_SMALL_FILES = (".json", ".py", ".model", ".txt")


def _checkpointing(hardware: Hardware) -> bool | str:
    return hardware.gradient_checkpointing and "unsloth"


def loader_arguments(recipe: Recipe, max_length: int) -> dict[str, Any]:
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


def _stand_in_for_base(recipe: Recipe, folder: Path) -> None:
    """Copies the base to `folder`, as Unsloth writes there, and loads a `-bf16` name in 16 bits."""
    settings = recipe.model
    assert settings.source
    hub.fetch_weights(settings)
    weights = (".safetensors", *[".bin"] * settings.allow_pickle)
    for file in hub.folder_of(settings.source[0], settings.revision).iterdir():
        if file.suffix in weights:
            (folder / file.name).symlink_to(file.resolve())
        elif file.suffix in _SMALL_FILES:
            shutil.copyfile(file, folder / file.name)
    if not any(file.is_symlink() for file in folder.iterdir()):
        raise UserError(f"model.source: {hub.NO_SAFETENSORS}.")
    # Its tokenizer goes unused, but it insists on a padding token other than EOS. It clears
    # that token's embedding, unless generation stops there.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    tokenizer.pad_token_id = int(tokenizer.eos_token_id == 0)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=tokenizer.pad_token_id).save_pretrained(folder)


def _own_generation_config(recipe: Recipe, config: PreTrainedConfig) -> Any:
    folder = hub.folder_of((recipe.model.source or [])[0], recipe.model.revision)
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config)


def _load_base(
    recipe: Recipe, config: PreTrainedConfig, max_length: int, folder: Path
) -> PreTrainedModel:
    from unsloth import FastLanguageModel

    length = max(max_length, _LEAST_LENGTH)
    # Told of more than the context, it would scale the positions, and no other loader would.
    arguments = loader_arguments(recipe, min(length, base.context_length(config) or length))
    if arguments["load_in_4bit"]:
        arguments["quantization_config"] = base.four_bits(arguments["dtype"])
    model, _ = FastLanguageModel.from_pretrained(str(folder), **arguments)
    if arguments["load_in_4bit"] and not getattr(model, "is_loaded_in_4bit", False):
        raise RunFailed("Unsloth did not load the model in 4 bits. Type hardware=4bit.")
    for module in model.modules():
        if hasattr(module, "max_seq_length"):
            module.max_seq_length = length
    # Undo what the stand-in's padding token has changed.
    padding = getattr(config.get_text_config(), "pad_token_id", None)
    model.config.pad_token_id = model.get_input_embeddings().padding_idx = padding
    model.generation_config = _own_generation_config(recipe, config)
    return model


def build_model(
    recipe: Recipe, config: PreTrainedConfig, max_length: int, prepare: Callable[[Any], None]
) -> CausalLM:
    """`prepare` gets the base before it is adapted."""
    from unsloth import FastLanguageModel

    cache = Path(recipe.output_dir, ".cache")
    with tempfile.TemporaryDirectory(dir=cache) as folder, base.as_config_error("Unsloth"):
        _stand_in_for_base(recipe, Path(folder))
        model = _load_base(recipe, config, max_length, Path(folder))
        prepare(model)
        arguments = adapter_arguments(recipe, find_targets(model, recipe).names)
        model = FastLanguageModel.get_peft_model(model, **arguments, temporary_location=folder)
    source, adapter = (recipe.model.source or [])[0], model.peft_config["default"]
    adapter.base_model_name_or_path, adapter.revision = source, recipe.model.revision
    model.config.name_or_path = source
    for parameter in model.parameters():
        if parameter.requires_grad:  # It leaves embeddings in bf16, where small steps are lost.
            parameter.data = parameter.data.float()
    return model


def back_to_training(model: CausalLM, hardware: Hardware) -> None:
    """Switches Unsloth's gradient checkpointing on again, as generating switches it off."""
    from unsloth import FastLanguageModel

    FastLanguageModel.for_training(model, use_gradient_checkpointing=_checkpointing(hardware))
