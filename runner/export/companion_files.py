"""The files beside an export's weights, in a form that transformers 4 reads like transformers 5."""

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
# Of the families with two kinds of RoPE, those that transformers 4 has.
_ROPE_BY_LAYER = ("gemma3_text", "gemma3n_text", "olmo3")


def _read(file: Path) -> Json:
    return json.loads(file.read_bytes())


def _write(file: Path, content: Json) -> None:
    text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False)
    file.write_text(text + "\n", encoding="utf-8")


def save_weights(model: CausalLM, folder: Path, **options: Any) -> None:
    # Transformers loads decoding settings that it refuses to save, such as an unused temperature.
    with blank_generation_config(model):
        model.save_pretrained(folder, **options)
    model.generation_config.to_json_file(folder / "generation_config.json")


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, folder: Path, origin: Path | None) -> None:
    """`origin` is the folder of the model that it came with."""
    tokenizer.save_pretrained(folder)
    settings = _read(file := folder / "tokenizer_config.json")
    if "auto_map" not in settings:
        # This class takes tokenizer.json as it is. The others rebuild it, each release in its way.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    if isinstance(legacy := getattr(tokenizer, "legacy", None), bool):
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
    """PEFT notes where the base lies. An adapter is made to be shared, and loads without that."""
    if private and (file := folder / "adapter_config.json").exists():
        settings, key = _read(file), "base_model_name_or_path"
        _write(file, settings | {key: hide(private, settings.get(key))})


def origin_of(settings: Model) -> Path | None:
    source = settings.source[0] if settings.source else getattr(settings.tokenizer, "source", None)
    return hub.folder_of(source, settings.revision) if source else None


def _with_changes(stored: Json, before: Json, after: Json) -> Json:
    """`stored`, which transformers read as `before`, with what the run has changed."""
    merged = {key: value for key, value in stored.items() if key in after or key not in before}
    for key, value in after.items():
        if key.endswith("_config") and all(
            isinstance(e.get(key), dict) for e in (stored, before, after)
        ):
            merged[key] = _with_changes(stored[key], before[key], value)
        elif key not in before or value != before[key]:
            merged[key] = value
    return merged


def _with_older_keys(config: Json) -> Json:
    """Transformers 4 does not know `rope_parameters`, and would silently use its defaults."""
    config = {
        key: _with_older_keys(value) if key == "text_config" and value else value
        for key, value in config.items()
    }
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]
    rope, older = config.get("rope_parameters") or {}, {}
    if "full_attention" in rope:
        older["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = rope["full_attention"] if config.get("model_type") in _ROPE_BY_LAYER else {}
    if "rope_theta" not in rope:
        return config
    theta, share = ("rope_theta", "partial_rotary_factor")
    if config.get("model_type") == "gpt_neox":
        theta, share = "rotary_emb_base", "rotary_pct"
    older |= {theta: rope["rope_theta"], share: rope.get("partial_rotary_factor")}
    if rope.get("rope_type") == "longrope":  # Phi-3 takes exactly these keys, and the rest beside.
        factors = {key: rope[key] for key in ("short_factor", "long_factor")}
        older["rope_scaling"] = {"type": "longrope", **factors}
    elif rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        older["rope_scaling"] = rope
    return {key: value for key, value in older.items() if value is not None} | config


def save_config(model: PreTrainedModel, folder: Path, settings: Model) -> None:
    """The base's own `config.json` with the run's changes, so that all its readers read this."""
    model.config.use_cache = True
    model.config.save_pretrained(folder)
    config, stored = _read(folder / "config.json"), hub.config_of(settings)
    if settings.source and stored.get("model_type") == config["model_type"]:
        before = json.loads(base.load_config(settings, None).to_json_string())
        config = _with_changes(stored, before, config)
    if model.config.attribute_map.get("num_experts") in config:  # Its name in transformers 4.
        config["num_experts"] = model.config.num_experts
    _write(folder / "config.json", _with_older_keys(config))
