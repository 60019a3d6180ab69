"""Gradients from the engine and from plain transformers, to compare with each other."""

import numpy as np
import torch

from runner.config.schema import Hardware
from runner.data.store import Example, Group
from runner.engine.engine import Engine

from support import tiny

CPU = Hardware(device="cpu", precision="fp32")


def some_rows(seed=0):
    """A shared prefix, answers of 1 to 20 tokens, and an untrained tail."""
    rng, rows = np.random.RandomState(seed), []
    prefix = rng.randint(9, 300, 10)
    for prompt, answer, tail in [(3, 1, 0), (1, 20, 2), (12, 5, 0), (12, 5, 0), (0, 7, 1)]:
        ids = np.concatenate([prefix, rng.randint(9, 300, prompt + answer + tail)])
        labels = np.full_like(ids, -100)
        labels[10 + prompt :][:answer] = ids[10 + prompt :][:answer]
        rows.append(Example(ids, labels))
    return rows


def alone(rows):
    return [Group((row,)) for row in rows]


def gradients(model):
    found = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


def by_transformers(model, rows):
    loss = model.train()(**tiny.padded_batch([(row.input_ids, row.labels) for row in rows])).loss
    loss.backward()
    return loss.item(), gradients(model)


def ours(model, rows, tokens_per_pass, padded=False, step=0):
    engine = Engine(model, CPU, tokens_per_pass, padded)
    try:
        return engine.gradients(alone(rows), step, torch.Tensor.backward).loss, gradients(model)
    finally:
        engine.release()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
