"""The estimated size of a KV cache, against the tensors that a model really caches."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runner.config.schema import Hardware
from runner.model import packing
from runner.model.key_value_cache import cached_values_per_token

from support import families

CPU = Hardware(device="cpu", precision="fp32")


def model_of(family, **changes):
    config = AutoConfig.for_model(family, **copy.deepcopy(families.FAMILIES[family]) | changes)
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"head_dim": 24}),
        ("gpt_neox", {}),
        ("deepseek_v3", {"v_head_dim": 4}),
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    ],
)
def test_the_size_is_that_of_the_cache_for_packed_rows(family, changes):
    model = model_of(family, **changes)
    cache = packing.empty_cache(CPU, model.device)
    with torch.no_grad(), packing.prepare(model, CPU, padded=False):
        packing.next_token_logits(model, torch.tensor([5]), cache.begin_forward([1]), cache, [0])
    cached = sum(tensor[0, :, 0].numel() for layer in cache._layers for tensor in layer)
    assert cached_values_per_token(model.config) == cached


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bloom", {}),
        ("falcon", {"multi_query": True}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ],
)
def test_the_size_is_that_of_transformers_cache_for_padded_rows(family, changes):
    model = model_of(family, **changes)
    layers = model(torch.tensor([[5]]), use_cache=True).past_key_values.layers
    cached = sum(layer.keys.numel() + layer.values.numel() for layer in layers)
    assert cached_values_per_token(model.config) == cached
