"""Tiny random models of today's families, and tokenizers for the chat templates that TRL ships."""

import copy
import importlib.util
import json
import re
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, pre_tokenizers, trainers
from tokenizers.models import BPE
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)

from support import tiny

_TRL = Path(importlib.util.find_spec("trl").origin).parent
TEMPLATES = {file.stem: file for file in sorted(_TRL.glob("chat_templates/*.jinja"))}
ROWS = 352


def text_model(**changes):
    shape = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
    tokens = {"vocab_size": ROWS, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    usual = shape | heads | tokens | {"max_position_embeddings": 512, "initializer_range": 0.1}
    return {key: value for key, value in (usual | changes).items() if value is not ...}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e5, **fields}}


def windowed(layers=2, **changes):
    kinds = ["sliding_attention", "full_attention"] * (layers // 2)
    return text_model(sliding_window=6, layer_types=kinds, num_hidden_layers=layers, **changes)


def tower(**changes):
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    return shape | {"num_attention_heads": 2} | changes


_OLDER = {"num_key_value_heads": ..., "head_dim": ...}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_SHARED["first_k_dense_replace"] = 1
_DELTA = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA["layer_types"] = ["linear_attention", "full_attention"]
_QWEN35 = text_model(**_DELTA, **rope("default", partial_rotary_factor=0.5, mrope_section=[1] * 3))
_PER_LAYER = {"vocab_size_per_layer_input": ROWS, "hidden_size_per_layer_input": 8}
_PER_LAYER["num_kv_shared_layers"] = 2
_GEMMA4 = windowed(4, **_PER_LAYER, global_head_dim=16, final_logit_softcapping=4.0)
_PATCHES = {"image_size": 16, "patch_size": 8}
_LATENT = {"kv_lora_rank": 12, "q_lora_rank": 12, "num_key_value_heads": 4, "head_dim": ...}
_LATENT |= dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 8)
_BEYOND_32 = {"original_max_position_embeddings": 32}
_MAMBA = {"d_ssm": 48, "n_heads": 4, "d_head": 12, "d_state": 4, "chunk_size": 8}

# A family's name is its model type, unless it gives one. Those ending in _mm have a vision tower.
FAMILIES = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "olmo2", "glm4", "ministral3"], text_model()),
    "llama3_rope": text_model(
        model_type="llama",
        **rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_BEYOND_32),
    ),
    "llama_dynamic": text_model(
        model_type="llama", max_position_embeddings=32, **rope("dynamic", factor=4.0)
    ),
    "qwen3_yarn": text_model(model_type="qwen3", **rope("yarn", factor=16.0, **_BEYOND_32)),
    "qwen3_moe": text_model(num_experts=4, **_ROUTED),
    "qwen3_next": text_model(
        num_experts=4, shared_expert_intermediate_size=24, head_dim=16, **_ROUTED, **_DELTA
    ),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_mm": {
        "text_config": _QWEN35,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
        | {"out_hidden_size": 48, "num_position_embeddings": 4},
    },
    # Caps this low change a tiny model's small scores and logits.
    "gemma2": windowed(
        attn_logit_softcapping=0.5, final_logit_softcapping=2.0, query_pre_attn_scalar=4
    ),
    "gemma3_text": windowed(),
    "gemma3_mm": {
        "text_config": windowed(),
        "vision_config": tower(**_PATCHES),
        "mm_tokens_per_image": 4,
        "image_token_index": ROWS - 1,
    },
    "gemma3n_text": windowed(4, **_PER_LAYER, laurel_rank=4, activation_sparsity_pattern=[0.0] * 4),
    "gemma4_text": _GEMMA4,
    "gemma4_mm": {
        "text_config": _GEMMA4,
        "vision_config": tower(num_key_value_heads=2, head_dim=8, position_embedding_size=8),
        "audio_config": None,
    },
    "llama4_text": text_model(
        intermediate_size_mlp=80, num_local_experts=4, attention_chunk_size=6, no_rope_layers=[1, 0]
    ),
    "mistral": text_model(sliding_window=6),
    "mistral3_mm": {
        "text_config": text_model(model_type="mistral"),
        "vision_config": tower(model_type="pixtral", head_dim=8, **_PATCHES),
        "image_token_index": ROWS - 1,
    },
    "mixtral": text_model(num_local_experts=4),
    "gpt_oss": windowed(num_local_experts=4, num_experts_per_tok=2),
    "phi3": text_model(head_dim=...),
    "phi3_longrope": text_model(
        model_type="phi3",
        head_dim=...,
        **_BEYOND_32,
        **rope("longrope", short_factor=[1.0] * 6, long_factor=[5.0] * 6, **_BEYOND_32),
    ),
    "granite": text_model(logits_scaling=3.0, head_dim=...),
    "cohere": text_model(logit_scale=0.5, head_dim=...),
    "smollm3": text_model(no_rope_layers=[1, 0]),
    "lfm2": text_model(layer_types=["conv", "full_attention"], head_dim=...),
    "deepseek_v3": text_model(**_SHARED, **_LATENT),
    "glm4_moe": text_model(**_SHARED),
    "falcon_h1": text_model(**{f"mamba_{key}": value for key, value in _MAMBA.items()}),
    "gpt_neox": text_model(**_OLDER, hidden_size=64),
    "opt": text_model(**_OLDER, ffn_dim=80, word_embed_proj_dim=48, dropout=0.0),
    "bloom": text_model(**_OLDER),
    "falcon": text_model(**_OLDER),
}


def auto_class(family):
    return AutoModelForImageTextToText if family.endswith("_mm") else AutoModelForCausalLM


def save_family(family, folder, tokenizer=None, **changes):
    fields = copy.deepcopy(FAMILIES[family]) | changes
    config = AutoConfig.for_model(fields.pop("model_type", family.removesuffix("_mm")), **fields)
    torch.manual_seed(1)
    auto_class(family).from_config(config).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    if family.endswith("_mm"):
        Path(folder, "preprocessor_config.json").write_text('{"size": 16}')
    return Path(folder)


def tokenizer_for(template):
    """The template's tags are tokens. Line breaks merge, as they do in real tokenizers."""
    tags = sorted(set(re.findall(r"<[|｜]?/?[A-Za-z][\w▁]*[|｜]?>", template)) - {"<s>", "</s>"})
    backend = Tokenizer(BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(tiny.WORDS * 2), *["\n\n"] * 9], trainer)
    backend.add_special_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=template,
    )


def save_chat_model(template, folder):
    tokenizer = tokenizer_for(template)
    changes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    save_family("llama", folder, tokenizer, **changes)
    return tokenizer


def save_sentencepiece_tokenizer(folder, legacy):
    """Of Llama 2's kind. A legacy one puts a space after each special or added token."""
    pieces = ["<s>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz"]
    merges = {("▁" + word[:n], word[n]): None for word in tiny.WORDS for n in range(len(word))}
    vocab = {piece: n for n, piece in enumerate([*pieces, *map("".join, merges)])}
    LlamaTokenizer(vocab=vocab, merges=list(merges), add_bos_token=True).save_pretrained(folder)
    file = Path(folder, "tokenizer_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"legacy": legacy}))


def plain_loss(model, rows):
    """The mean over all trained tokens, with each previewed row alone in plain transformers."""
    total = tokens = 0
    for row in sorted(rows, key=lambda each: len(each["labels"])):
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
        with torch.no_grad():
            logits = model.eval()(input_ids=ids, use_cache=False).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        tokens += int((labels >= 0).sum())
    return total / tokens
