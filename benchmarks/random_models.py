"""Llamas with random weights, for measuring speed and memory without a download."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
           "num_key_value_heads", "vocab_size", "tie_word_embeddings")  # fmt: skip
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 1024, True),
    "300m": (1024, 2816, 22, 16, 8, 49152, True),
    "600m": (1536, 4096, 20, 12, 4, 32000, False),
    "600m-wide": (1024, 3584, 32, 16, 8, 151936, True),  # A quarter is the embedding, as in Qwen3.
    "1b": (2048, 8192, 16, 32, 8, 128256, True),  # Llama 3.2 1B
    "8b": (4096, 14336, 32, 32, 8, 128256, False),  # Llama 3.1 8B
}
_SHARD_BYTES = 1 << 30
# Speed does not depend on which tokens occur, so the smallest tokenizer does.
_TOKENIZER = Path(__file__).parents[1] / "tests/fixtures/format_1/base"


def write_llama(folder: Path, shape: str, layers: int | None = None) -> int:
    """Writes a random Llama in bf16, a shard at a time, and returns its number of parameters."""
    tokens = AutoTokenizer.from_pretrained(_TOKENIZER)
    config = LlamaConfig(
        **dict(zip(_FIELDS, SHAPES[shape], strict=True)),
        max_position_embeddings=8192,
        bos_token_id=tokens.bos_token_id,
        eos_token_id=tokens.eos_token_id,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    config.num_hidden_layers = layers or config.num_hidden_layers
    with torch.device("meta"):
        shapes = dict(AutoModelForCausalLM.from_config(config).named_parameters())
    config.save_pretrained(folder)
    tokens.save_pretrained(folder)
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    files, shard = {}, {}
    for name, like in shapes.items():
        weight = torch.ones(like.shape, dtype=torch.bfloat16, device=device)
        shard[name] = (weight.normal_(0, 0.02) if weight.ndim > 1 else weight).cpu()
        full = sum(each.nbytes for each in shard.values()) >= _SHARD_BYTES
        if full or len(files) + len(shard) == len(shapes):
            file = f"model-{len(files):05}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            files |= dict.fromkeys(shard, file)
            shard = {}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    del weight
    torch.cuda.empty_cache()
    return sum(like.numel() for like in shapes.values())
