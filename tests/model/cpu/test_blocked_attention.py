"""Attention in blocks, against torch's own in float64 and against plain transformers."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from runner.config.schema import Hardware
from runner.data.batches import share_prefixes
from runner.engine.engine import Engine
from runner.model import attention
from runner.model.cpu import blocked_attention

from support import tiny
from support.gradients import alone, assert_close, by_transformers, ours, some_rows


def row_by_row(q, k, v, rows, window):
    computed, places = share_prefixes(rows)
    outputs = []
    for own in torch.from_numpy(places).split([len(row) for row in rows]):
        seen = torch.ones(len(own), len(own)).tril().triu(1 - (window or len(own))).bool()
        heads = (each[own].double().transpose(0, 1) for each in (q, k, v))
        outputs.append(scaled_dot_product_attention(*heads, seen, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)[computed].float()


def in_blocks(q, k, v, rows, window):
    blocks = blocked_attention.blocks_of(list(map(len, rows)), share_prefixes(rows)[1], window)
    return blocked_attention.attend(q, k, v, blocks, None)


def with_gradients(attend, inputs, *more):
    output = attend(*inputs, *more)
    return output, torch.autograd.grad(output.square().sum(), inputs)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_give_each_row_its_own_attention(seed, monkeypatch):
    rng = np.random.RandomState(seed)
    monkeypatch.setattr(blocked_attention, "QUERIES_PER_BLOCK", rng.randint(1, 30))
    monkeypatch.setattr(blocked_attention, "MOST_KEYS_KEPT", rng.randint(30))
    rows = [rng.randint(2, size=rng.randint(1, 40))]
    for _ in range(rng.randint(8)):  # Some rows repeat another, or end inside it.
        prefix = rows[rng.randint(len(rows))][: rng.randint(1, 40)]
        rows.append(np.append(prefix, rng.randint(2, size=rng.choice([0, 3, 30]))))
    tokens, groups = share_prefixes(rows)[0].sum(), rng.choice([1, 3])
    torch.manual_seed(seed)
    shapes = (2 * groups, 8), (2, 8), (2, rng.choice([4, 8]))
    inputs = [torch.randn(tokens, *shape, requires_grad=True) for shape in shapes]
    more = rows, [None, 1, 7][seed % 3]
    assert_close(*(with_gradients(each, inputs, *more) for each in (in_blocks, row_by_row)))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_wide_model_takes_blocks_for_rows_that_share_nothing(checkpointing, monkeypatch):
    monkeypatch.setitem(tiny.KINDS, "wide", ("llama", tiny.KINDS["llama"][1] | {"head_dim": 128}))
    model, rows = tiny.new_model("wide"), [some_rows(seed)[seed] for seed in range(4)]
    expected = by_transformers(model, rows)
    if checkpointing:
        model.gradient_checkpointing_enable()
    monkeypatch.delattr(attention, "_row_by_row")
    assert_close(ours(model, rows, 4096), expected)


def test_blocks_in_bf16_give_the_loss_of_float32():
    model, rows = tiny.new_model("llama"), some_rows()
    expected, _ = by_transformers(model, rows)
    step = Engine(model, Hardware(device="cpu", precision="bf16"), 4096)
    loss = step.gradients(alone(rows), 0, torch.Tensor.backward).loss
    assert loss == pytest.approx(expected, rel=1e-2)
