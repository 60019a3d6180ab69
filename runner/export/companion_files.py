"""Saves an export's config and tokenizer files so that transformers 4 and 5 read them alike."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from runner.config.private import hide
from runner.config.schema import Model
from runner.model import base
from runner.model.loader import blank_generation_config
from runner.model.traits import CausalLM
from runner.runs import hub

Json = dict[str, Any]
# The model types in transformers 4 whose sliding and full attention layers have different RoPE.
_ROPE_BY_LAYER = ("gemma3_text", "gemma3n_text", "olmo3")


def _read(file: Path) -> Json:
    return json.loads(file.read_bytes())


def _write(file: Path, content: Json) -> None:
    text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False)
    file.write_text(text + "\n", encoding="utf-8")


def save_weights(model: CausalLM, folder: Path, **options: Any) -> None:
    """Calls `save_pretrained` with `options`, but does not validate the generation config."""
    # Transformers loads decoding settings that it refuses to save, such as an unused temperature.
    with blank_generation_config(model):
        model.save_pretrained(folder, **options)
    model.generation_config.to_json_file(folder / "generation_config.json")


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, folder: Path, origin: Path | None) -> None:
    """Saves the tokenizer in a form that transformers 4 and 5 read alike.

    `origin` is the folder that the tokenizer was loaded from. Its `tokenizer.model` and its
    processor's files are copied too.
    """
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    settings = _read(file)
    if "auto_map" not in settings:
        # This class uses tokenizer.json as it is. Others rebuild it, differently in each release.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    legacy = getattr(tokenizer, "legacy", None)
    if isinstance(legacy, bool):
        settings["legacy"] = legacy
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if named := settings.pop("model_specific_special_tokens", None):
        settings["extra_special_tokens"] = named
    _write(file, settings)
    for name in ("tokenizer.model", *hub.PROCESSOR_FILES):
        if origin and (origin / name).is_file() and not (folder / name).exists():
            shutil.copyfile(origin / name, folder / name)


def hide_base_in_adapter(folder: Path, private: list[str]) -> None:
    """Masks the strings in `private` in the base model's path in `adapter_config.json`.

    They are the recipe's values that must not be shared, such as environment variables. An adapter
    is meant to be shared, and loads without that path.
    """
    file = folder / "adapter_config.json"
    if private and file.exists():
        settings = _read(file)
        key = "base_model_name_or_path"
        _write(file, settings | {key: hide(private, settings.get(key))})


def tokenizer_origin(settings: Model) -> Path | None:
    """Returns the local folder of the base model, or else of the recipe's named tokenizer."""
    source = settings.source[0] if settings.source else getattr(settings.tokenizer, "source", None)
    return hub.folder_of(source, settings.revision) if source else None


def _with_changes(stored: Json, before: Json, after: Json) -> Json:
    """Applies the differences between two configs, `before` and `after`, to the `stored` one.

    `stored` is the base's `config.json`, and `before` is that file as transformers loads it.
    """
    merged = {key: value for key, value in stored.items() if key in after or key not in before}
    for key, value in after.items():
        is_nested_config = key.endswith("_config") and all(
            isinstance(config.get(key), dict) for config in (stored, before, after)
        )
        if is_nested_config:
            merged[key] = _with_changes(stored[key], before[key], value)
        elif key not in before or value != before[key]:
            merged[key] = value
    return merged


def _older_rope_keys(config: Json) -> Json:
    """Returns the config's `rope_parameters` under the keys that transformers 4 reads.

    That release does not know `rope_parameters`, and would silently use its defaults.
    """
    rope = config.get("rope_parameters") or {}
    older = {}
    if "full_attention" in rope:
        older["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = rope["full_attention"] if config.get("model_type") in _ROPE_BY_LAYER else {}
    if "rope_theta" not in rope:
        return {}
    theta_key, share_key = "rope_theta", "partial_rotary_factor"
    if config.get("model_type") == "gpt_neox":
        theta_key, share_key = "rotary_emb_base", "rotary_pct"
    older |= {theta_key: rope["rope_theta"], share_key: rope.get("partial_rotary_factor")}
    if rope.get("rope_type") == "longrope":
        # Phi-3 accepts exactly these keys in `rope_scaling`, and reads the others at the top level.
        factors = {key: rope[key] for key in ("short_factor", "long_factor")}
        older["rope_scaling"] = {"type": "longrope", **factors}
    elif rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        older["rope_scaling"] = rope
    return {key: value for key, value in older.items() if value is not None}


def _with_older_keys(config: Json) -> Json:
    """Returns the config with its dtype and RoPE settings also under their transformers 4 keys."""
    config = dict(config)
    if config.get("text_config"):
        config["text_config"] = _with_older_keys(config["text_config"])
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]
    return _older_rope_keys(config) | config


def save_config(model: PreTrainedModel, folder: Path, settings: Model) -> None:
    """Writes `config.json` as the base model's own file with only the run's changes applied.

    Any program that reads the base's config can then read the export's too.
    """
    model.config.use_cache = True
    model.config.save_pretrained(folder)
    config = _read(folder / "config.json")
    stored = hub.config_of(settings)
    if settings.source and stored.get("model_type") == config["model_type"]:
        before = json.loads(base.load_config(settings, None).to_json_string())
        config = _with_changes(stored, before, config)
    # Transformers 5 may save `num_experts` under another name, which transformers 4 does not read.
    if model.config.attribute_map.get("num_experts") in config:
        config["num_experts"] = model.config.num_experts
    _write(folder / "config.json", _with_older_keys(config))
