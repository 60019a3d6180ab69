"""The runner's own pass through Llama-shaped layers, against plain transformers with plain PEFT."""

import random

import pytest
import torch
from peft import LoKrConfig, LoraConfig, get_peft_model

from runner.config.schema import Hardware
from runner.model.cpu import fused_layers
from runner.model.cpu.fast_paths import fast_paths
from runner.model.cpu.fused_lora import use_fused_layers
from runner.model.padding import padding_reason

from support import tiny
from support.gradients import CPU, assert_close, by_transformers, ours, some_rows

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


pytestmark = pytest.mark.filterwarnings("ignore:.*_pattern keys", "ignore:.*tie_word_embeddings")


@pytest.fixture
def passes(monkeypatch):
    """It grows with each pass that takes the fused layers."""
    real, taken = fused_layers.hidden_states, []
    monkeypatch.setattr(fused_layers, "hidden_states", lambda *x: taken.append(1) or real(*x))
    return taken


def new_model(kind, config=None):
    """Norms, biases and B start as ones or zeros, which would hide a fault in their use."""
    model = tiny.new_model(kind)
    model = get_peft_model(model, config) if config else model
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.2 if weight.ndim == 1 else 0.02)
    return model


def pair(kind, **options):
    """With our LoRA layers, and with PEFT's."""
    fused, plain = (
        LoraConfig(**{"r": 4, "target_modules": PROJECTIONS, **options}) for _ in range(2)
    )
    use_fused_layers(fused)
    return new_model(kind, fused), new_model(kind, plain)


@pytest.mark.parametrize("seed", range(24))
def test_any_shape_gives_the_plain_loss_and_gradients(seed, passes, monkeypatch):
    rng, family = random.Random(seed), FAMILIES[seed % 4]
    key_heads, layers = rng.choice([1, 2]), rng.choice([1, 3])
    fields = {
        **{"hidden_size": 48, "intermediate_size": 100, "num_hidden_layers": layers},
        **{"num_key_value_heads": key_heads, "num_attention_heads": key_heads * rng.choice([1, 3])},
        **{"head_dim": rng.choice([6, 32]), "rms_norm_eps": rng.choice([1e-6, 1e-2])},
        **{"attention_bias": rng.random() < 0.5, "mlp_bias": rng.random() < 0.5},
        "rope_parameters": {"rope_theta": 100.0, **rng.choice([YARN, {"rope_type": "default"}])},
    }
    if family != "llama" and rng.random() < 0.7:
        fields |= {
            "sliding_window": 5,
            "use_sliding_window": True,
            "max_window_layers": layers // 2,
        }
    monkeypatch.setitem(tiny.KINDS, "drawn", (family, fields))
    targets = rng.sample(PROJECTIONS, rng.choice([1, 3, 7, 7]))
    model, plain = pair(
        "drawn", target_modules=targets, rank_pattern={"k_proj": 1}, alpha_pattern={"up_proj": 3}
    )
    assert_close(
        ours(model, some_rows(seed), rng.choice([1, 4096])), by_transformers(plain, some_rows(seed))
    )
    assert passes
    assert padding_reason(model, CPU, max_length=64) is None


@pytest.mark.parametrize("kind", FAMILIES)
@pytest.mark.parametrize(
    "config",
    [
        lambda: None,
        lambda: LoKrConfig(target_modules=PROJECTIONS),
        lambda: LoraConfig(target_modules=PROJECTIONS, use_dora=True),
        lambda: LoraConfig(target_modules=["q_proj"], modules_to_save=["norm", "gate_proj"]),
        lambda: LoraConfig(target_modules=["embed_tokens", "up_proj"]),
    ],
    ids=["full", "lokr", "dora", "whole modules", "embedding"],
)
def test_other_adapters_and_trained_norms_get_their_gradients(kind, config, passes):
    model = new_model(kind, config())
    assert_close(ours(model, some_rows(), 60), by_transformers(model, some_rows()))
    assert passes


def test_a_disabled_or_merged_adapter_is_not_added():
    model, plain = pair("llama")
    model.get_input_embeddings().requires_grad_()
    plain.get_input_embeddings().requires_grad_()
    with model.disable_adapter(), plain.disable_adapter():
        assert_close(ours(model, some_rows(), 60), by_transformers(plain, some_rows()))
    model.merge_adapter()
    assert ours(model, some_rows(), 60)[0] == pytest.approx(
        by_transformers(plain, some_rows())[0], abs=1e-5
    )


def doubled(values):
    return tuple(each if each is None else 2 * each for each in values)


CHANGES = {
    "layer": lambda layer: layer.register_forward_hook(lambda _, x, y: y + 1),
    "projection": lambda layer: layer.self_attn.k_proj.register_forward_hook(lambda _, x, y: 2 * y),
    "input": lambda layer: layer.input_layernorm.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "gradient": lambda layer: layer.mlp.register_full_backward_hook(lambda _, x, y: doubled(x)),
    "before": lambda layer: layer.mlp.register_full_backward_pre_hook(lambda _, y: doubled(y)),
    "forward": lambda layer: setattr(layer.mlp.act_fn, "forward", torch.tanh),
    "activation": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()),
    "block": lambda layer: setattr(layer, "mlp", torch.nn.Sequential(layer.mlp, torch.nn.Tanh())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_callback_does_to_a_layer_takes_effect(change):
    models = pair("llama")
    before = ours(models[0], some_rows(), 60)
    for model in models:
        CHANGES[change](model.get_decoder().layers[1])
    after = ours(models[0], some_rows(), 60)
    assert_close(after, by_transformers(models[1], some_rows()))
    with pytest.raises(AssertionError):
        assert_close(list(after[1].values()), list(before[1].values()))


def test_the_plain_layers_run_under_dropout_checkpointing_and_16_bits(passes):
    ours(pair("llama", lora_dropout=0.1)[0], some_rows(), 60)
    model = new_model("llama")
    assert fused_layers.supports(model)
    assert fast_paths(CPU).decoder
    assert not fast_paths(Hardware(device="cpu", precision="bf16")).decoder
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ours(model, some_rows(), 60)
    assert not passes


def test_a_family_whose_layers_have_changed_is_caught_before_training(monkeypatch):
    model = new_model("llama")
    stock_mlp = type(model.model.layers[0].mlp).forward
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda *x: 1.1 * stock_mlp(*x))
    assert "other logits" in padding_reason(model, CPU, max_length=64)
