"""Real models small enough for tests, rows to train them on, and plain references."""

import json
import random
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors, trainers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["red", "green", "blue", "fox", "owl", "cat", "runs", "sees", "the", "big", "old", "and"]
MARKS = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
MARKS += ["<start_of_turn>", "<end_of_turn>"]

_SHAPE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2}
_GEMMA = {**_GROUPED, "head_dim": 16}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
KINDS = {
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, **_NO_DROPOUT}),
    "llama": ("llama", {**_GROUPED, "tie_word_embeddings": True}),
    "untied": ("llama", {**_GROUPED, "tie_word_embeddings": False}),
    "spare_rows": ("llama", {**_GROUPED, "tie_word_embeddings": False}),
    "phi": ("phi", _SHAPE),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GEMMA),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 8}),
    "gemma": ("gemma", _GEMMA),
    "gemma2": ("gemma2", {**_GEMMA, "sliding_window": 8}),
    "gemma3": ("gemma3_text", {**_GEMMA, "sliding_window": 8}),
    "granite": ("granite", {**_GROUPED, "logits_scaling": 4.0}),
    "bloom": ("bloom", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 4, "output_router_logits": True}),
    "lfm2": ("lfm2", {**_GROUPED, "layer_types": ["conv", "full_attention"]}),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
}


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


_rng = random.Random(0)
CONVERSATIONS = [
    {"prompt": sentence(_rng, _rng.choice([1, 3, 12])), "completion": "the " + sentence(_rng, size)}
    for size in [1, 2, 20, 3, 40] * 5
]
TEXTS = [{"text": sentence(_rng, _rng.randint(3, 30))} for _ in range(25)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def tokenizer(adds_bos=False):
    """Byte-level BPE as in GPT-2, where a word's token holds the space before it."""
    backend = Tokenizer(BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<s>", "</s>", *MARKS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(WORDS * 2), "Instruction", " Response"], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def new_model(kind):
    model_type, fields = KINDS[kind]
    size = len(tokenizer()) + (8 if kind == "spare_rows" else 0)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = AutoConfig.for_model(
        model_type, vocab_size=size, initializer_range=0.08, **ids, **fields
    )
    torch.manual_seed(0)
    # Gemma 2 caps its attention scores, which the default attention leaves out.
    attention = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    return AutoModelForCausalLM.from_config(config, **attention)


def model_folder(root, kind):
    folder = root / kind
    if not folder.exists():
        new_model(kind).save_pretrained(folder)
        tokenizer(adds_bos=kind != "gpt2").save_pretrained(folder)
    return folder


def padded_batch(rows):
    """From pairs of ids and labels."""

    def pad(lists, value):
        tensors = [torch.tensor(list(each)) for each in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    ids, labels = zip(*rows, strict=True)
    mask = pad([[1] * len(each) for each in ids], 0)
    return {"input_ids": pad(ids, 1), "labels": pad(labels, -100), "attention_mask": mask}


def weights(run):
    folder = run.adapter_dir if run.adapter_dir.exists() else run.model_dir
    return load_file(next(folder.glob("*.safetensors")))


def assert_same_weights(left, right, tolerance=0.0):
    torch.testing.assert_close(weights(left), weights(right), atol=tolerance, rtol=0)


def losses(run, name="loss"):
    return [row[name] for row in run.metrics if name in row]


def with_long_context(folder):
    """Returns a copy of a tiny Llama's folder, whose context has room for tools and rubrics."""
    copy = folder.with_name(f"{folder.name}_long")
    if not copy.exists():
        config = shutil.copytree(folder, copy) / "config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8192})
        )
    return copy
