"""The training step against plain transformers on a padded batch."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from runner.data.store import Example
from runner.engine.engine import Engine
from runner.engine.forward import ForwardPass
from runner.errors import RunFailed
from runner.model import packing
from runner.model.cpu import blocked_attention, onednn
from runner.model.cpu.fused_lora import FusedLora, use_fused_layers
from runner.model.memory import LOGITS_PER_CHUNK
from runner.model.padding import padding_reason

from support import tiny
from support.gradients import CPU, alone, assert_close, by_transformers, ours, some_rows

PADDED = {
    "bloom": "attention cannot be replaced",
    "mixtral": "balances its experts",
    "lfm2": "other than plain attention",
    "mamba": "other than plain attention",
}


@pytest.mark.parametrize("kind", [kind for kind in tiny.KINDS if kind != "spare_rows"])
def test_loss_and_gradients_are_the_plain_models_for_any_micro_batches(kind):
    model, rows = tiny.new_model(kind), some_rows()
    reason = padding_reason(model, CPU, max_length=64)
    assert PADDED[kind] in reason if kind in PADDED else reason is None
    expected = by_transformers(model, rows)
    for tokens_per_pass in (1, 50, 4096):
        assert_close(ours(model, rows, tokens_per_pass, padded=bool(reason)), expected)


@pytest.mark.parametrize("kind", [x for x in tiny.KINDS if x not in (*PADDED, "spare_rows")])
@pytest.mark.parametrize("in_blocks", [False, True])
def test_several_prefixes_are_each_computed_once(kind, in_blocks, monkeypatch):
    model, sizes = tiny.new_model(kind), []
    rows = [row for pair in zip(some_rows(1), some_rows(2), strict=True) for row in pair]
    expected = by_transformers(model, rows)
    monkeypatch.setattr(blocked_attention.BlockedKernel, "is_faster", lambda *_: in_blocks)
    monkeypatch.setattr(blocked_attention, "QUERIES_PER_BLOCK", 12)
    monkeypatch.setattr(blocked_attention, "MOST_KEYS_KEPT", 20)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
    assert_close(ours(model, rows, 4096), expected)
    assert sizes == [2 * (10 + 3 + 20 + 16 + 16 + 6)]


@pytest.mark.parametrize(
    ("length", "shares", "heads", "suits"),
    [
        (200, False, 9, True),
        (200, False, 2, False),
        (200, True, 2, True),
        (1500, False, 9, False),
        (1500, True, 9, True),
        (4000, True, 9, False),
    ],
)
def test_blocks_are_for_short_rows_in_a_wide_model_or_with_a_shared_prefix(
    length, shares, heads, suits
):
    kernel = blocked_attention.BlockedKernel(
        [length] * 2, torch.arange(2 * length) if shares else None
    )
    assert kernel.is_faster(torch.empty(1, heads, 64)) == suits


def test_whole_blocks_give_the_plain_loss():
    model = tiny.new_model("gpt2")
    rows = [Example(ids, ids) for ids in np.random.RandomState(0).randint(9, 300, (3, 256))]
    assert_close(ours(model, rows, 4096), by_transformers(model, rows))


def with_lora(kind, fused, dropout=0.0):
    config = LoraConfig(r=4, lora_alpha=12, lora_dropout=dropout, target_modules="all-linear")
    config.fan_in_fan_out = kind == "gpt2"
    if fused:
        use_fused_layers(config)
    model = get_peft_model(tiny.new_model(kind), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


@pytest.mark.parametrize("kind", ["gpt2", "llama", "phi"])
def test_fused_lora_is_pefts_lora(kind):
    model = with_lora(kind, fused=True)
    assert any(isinstance(layer, FusedLora) for layer in model.modules())
    assert_close(
        ours(model, some_rows(), 60), by_transformers(with_lora(kind, fused=False), some_rows())
    )


@pytest.fixture
def on_onednn(monkeypatch):
    """Every product goes there, on any CPU. It gives the list of their weights' shapes."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    product, shapes = onednn.product, []
    for name in ("ENABLED", "LEAST_ROWS", "LEAST_WEIGHTS"):
        monkeypatch.setattr(onednn, name, 1)
    monkeypatch.setattr(onednn, "product", lambda x, w: shapes.append(w.shape) or product(x, w))
    return shapes


@pytest.mark.parametrize("kind", ["gpt2", "llama", "phi"])
@pytest.mark.parametrize("lora", [None, "fused", "plain"])
def test_onednn_gives_the_plain_gradients_and_leaves_the_plain_layers(on_onednn, kind, lora):
    def new(fused=False):
        return with_lora(kind, fused) if lora else tiny.new_model(kind)

    expected, model = by_transformers(new(), some_rows()), new(lora == "fused")
    kinds = list(map(type, model.modules()))
    assert not on_onednn
    for tokens_per_pass in (1, 4096):
        assert_close(ours(model, some_rows(), tokens_per_pass), expected)
    assert model.get_output_embeddings().weight.shape in on_onednn
    assert list(map(type, model.modules())) == kinds


def test_onednn_keeps_dropout_also_when_recomputed(on_onednn, monkeypatch):
    model = with_lora("llama", fused=True, dropout=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    found = ours(model, some_rows(), 60)
    monkeypatch.setattr(onednn, "ENABLED", False)
    assert on_onednn
    assert_close(found, ours(model, some_rows(), 60))


def test_fused_dropout_has_the_right_rate_and_gradient():
    model = with_lora("llama", fused=True, dropout=0.25).double().train()
    layer = next(each for each in model.modules() if isinstance(each, FusedLora))

    def seeded(x, *weights):
        torch.manual_seed(0)
        return layer(x)

    x = torch.randn(3, 64, dtype=torch.float64, requires_grad=True)
    weights = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    assert torch.autograd.gradcheck(seeded, (x, *weights), fast_mode=True)
    many = x[:1].expand(20_000, -1)
    noisy, plain = layer(many), layer.eval()(many)
    assert noisy.std(0).min() > 0.01
    torch.testing.assert_close(noisy.mean(0), plain[0], atol=0.01, rtol=0)


def test_dropout_depends_on_the_step_alone_also_when_recomputed():
    model, rows = with_lora("llama", fused=True, dropout=0.3), some_rows()
    first = ours(model, rows, 60, step=3)
    assert ours(model, rows, 60, step=4)[0] != first[0]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(ours(model, rows, 60, step=3), first)


def test_a_row_cannot_see_its_neighbour():
    model, second = tiny.new_model("llama"), np.arange(20, 30)
    with packing.prepare(model, CPU, padded=False), torch.no_grad():
        forward = ForwardPass(model, CPU, padded=False)
        neighbours = [Example(np.full(7, token), np.full(7, token)) for token in (40, 41)]
        a, b = (forward.states([first, Example(second, second)])[6:] for first in neighbours)
    assert len(a) == 9
    assert torch.equal(a, b)


def test_logits_are_taken_in_chunks_and_only_for_labels(monkeypatch):
    model, rows, sizes = tiny.new_model("untied"), some_rows(), []
    expected = by_transformers(model, rows)
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 2000)
    model.lm_head.register_forward_hook(lambda layer, given, logits: sizes.append(logits.numel()))
    assert_close(ours(model, rows, 4096), expected)
    assert max(sizes) <= 2000
    assert sum(sizes) == 38 * model.config.vocab_size


@pytest.mark.parametrize("padded", [False, True])
def test_neftune_scales_noise_by_each_rows_own_length(padded):
    model, seen = tiny.new_model("llama").train(), []
    clean = copy.deepcopy(model.get_input_embeddings())
    rows = [Example(*[np.full(length + 1, 50)] * 2) for length in (100, 25)]
    model.model.layers[0].register_forward_pre_hook(lambda layer, given: seen.append(given[0]))
    Engine(model, CPU, 999, padded, neftune_alpha=8).gradients(
        alone(rows), 0, torch.Tensor.backward
    )
    noise = (seen[0] - clean.weight[50]).abs()
    long, short = (noise[0, :100], noise[0, 100:]) if not padded else (noise[0], noise[1, :26])
    assert long.max().item() == pytest.approx(8 / (101 * 64) ** 0.5, rel=0.004)
    assert short.max().item() == pytest.approx(8 / (26 * 64) ** 0.5, rel=0.004)


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_result():
    model, rows, room = tiny.new_model("llama"), some_rows(), [45]
    expected = by_transformers(model, rows)

    def overflow(layer, given):
        if given[0].shape[1] > room[0]:
            raise torch.OutOfMemoryError

    model.model.layers[1].register_forward_pre_hook(overflow)
    assert_close(ours(model, rows, 4096), expected)
    room[0] = 5
    with pytest.raises(RunFailed, match="gradient_checkpointing"):
        ours(model, rows, 4096)


def test_a_large_vocabulary_rounds_as_in_the_plain_loss():
    """Torch's softmax drops its smallest terms, so an exact sum would be over 1e-5 away."""
    model, rows = tiny.new_model("untied"), some_rows()
    model.resize_token_embeddings(150_000, mean_resizing=False)
    torch.nn.init.normal_(model.lm_head.weight, std=0.5)
    model.lm_head.requires_grad_(False)
    assert ours(model, rows, 4096)[0] == pytest.approx(by_transformers(model, rows)[0], abs=1e-5)


def test_the_models_own_forward_is_called_for_each_micro_batch():
    model, rows, calls = tiny.new_model("llama"), some_rows(), []
    expected = by_transformers(model, rows)
    model.register_forward_hook(lambda module, given, output: calls.append(output.logits.shape[1]))
    assert_close(ours(model, rows, 1), expected)
    assert calls == [1] * len(rows)


def test_dropout_on_the_head_samples_masks_only_for_trained_tokens():
    config = LoraConfig(r=4, lora_dropout=0.5, target_modules=["lm_head"])
    model, sizes = get_peft_model(tiny.new_model("untied"), config), []
    model.get_output_embeddings().lora_dropout["default"].register_forward_hook(
        lambda dropout, given, output: sizes.append(output.shape[-2] if dropout.training else 0)
    )
    ours(model, some_rows(), 4096)
    assert sum(sizes) == 38
