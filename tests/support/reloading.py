"""Checks that a run's exports load in plain transformers and PEFT."""

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

IDS = torch.arange(20, 40)[None]


def assert_reloads(run, base_folder, tolerance=1e-4):
    """In plain transformers and PEFT."""
    model = AutoModelForCausalLM.from_pretrained(run.model_dir, dtype=torch.float32)
    base = AutoModelForCausalLM.from_pretrained(base_folder)
    logits = model(IDS).logits
    assert not torch.allclose(logits[..., :300], base(IDS).logits[..., :300], atol=0.01)
    if run.adapter_dir.exists():
        size = len(AutoTokenizer.from_pretrained(run.adapter_dir))
        base.resize_token_embeddings(max(size, base.config.vocab_size))
        adapted = PeftModel.from_pretrained(base, run.adapter_dir, torch_device="cpu")
        torch.testing.assert_close(logits, adapted(IDS).logits, atol=tolerance, rtol=0)
    return model
