"""A sweep's trial has fewer threads than its recipe run alone, and must get the same bits."""

import numpy as np
import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from test_step import ours, some_rows, with_lora

from runner.model.fused_lora import use_fused_layers


def assert_same_on_threads(counts, compute):
    before, found = torch.get_num_threads(), []
    try:
        for threads in counts:
            torch.set_num_threads(threads)
            found.append(compute())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(found[1:], found[:1] * (len(found) - 1), atol=0, rtol=0)


@pytest.mark.parametrize("rank", [1, 2, 4, 16, 64])
def test_a_lora_layer_on_few_tokens(rank):
    config = LoraConfig(r=rank, target_modules=["0"], init_lora_weights=False)
    use_fused_layers(config)
    torch.manual_seed(rank)
    model = get_peft_model(torch.nn.Sequential(torch.nn.Linear(576, 576)), config)
    factors = [each for each in model.parameters() if each.requires_grad]
    for tokens in np.random.RandomState(rank).randint(1, 80, 12):
        x = torch.randn(tokens, 576, requires_grad=True)

        def compute(x=x):
            output = model(x)
            return output, torch.autograd.grad(output, [x, *factors], x)

        assert_same_on_threads((1, 2, 3, 4), compute)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("count", [1, 2, 7, 15])
def test_an_adapters_gradients_do_not_depend_on_the_number_of_threads(monkeypatch, family, count):
    """With SmolLM2's shapes, as the libraries give small products only one thread."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    monkeypatch.setitem(
        tiny.KINDS, "wide", (family, {**sizes, "num_key_value_heads": 3, "num_hidden_layers": 2})
    )
    model, rows = with_lora("wide", fused=True), [*some_rows(1), *some_rows(2), *some_rows(3)]
    assert_same_on_threads((1, 2, 4), lambda: ours(model, rows[:count], 4096))
