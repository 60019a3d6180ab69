"""Folders with the configs of large models and no weights, for planning."""

from transformers import AutoConfig

from support import tiny


def _shape(hidden, inner, layers, heads, key_heads, vocabulary, **others):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
        "pad_token_id": None,
        **others,
    }


SHAPES = {
    "llama-1b": ("llama", _shape(2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True)),
    "llama-8b": ("llama", _shape(4096, 14336, 32, 32, 8, 128256)),
    "llama-70b": ("llama", _shape(8192, 28672, 80, 64, 8, 128256)),
    "qwen2-7b": ("qwen2", _shape(3584, 18944, 28, 28, 4, 152064)),
    "qwen3-4b": (
        "qwen3",
        _shape(2560, 9728, 36, 32, 8, 151936, head_dim=128, tie_word_embeddings=True),
    ),
    "gemma3-1b": ("gemma3_text", _shape(1152, 6912, 26, 4, 1, 262144, head_dim=256)),
    "phi3-4b": ("phi3", _shape(3072, 8192, 32, 32, 32, 32064)),
    "qwen3-experts": ("qwen3_moe", _shape(2048, 6144, 4, 32, 4, 151936)),
}


def recipe_for(shape, row_tokens=512, rows=16):
    """Writes a model's folder and rows of about that length here, and returns their overrides."""
    model_type, fields = SHAPES[shape]
    AutoConfig.for_model(model_type, **fields).save_pretrained(shape)
    tiny.tokenizer().save_pretrained(shape)
    texts = [f"{number:03}"[::-1] + " fox" * (row_tokens - 5) for number in range(rows)]
    tiny.write_rows("long.jsonl", [{"text": text} for text in texts])
    data = ["data.train=long.jsonl", "data.holdout=0", f"data.max_length={row_tokens}"]
    return [f"model.source={shape}", *data, "tracker=none"]
