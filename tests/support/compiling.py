"""Steps of a tiny model with and without `torch.compile`, and the graphs that they make."""

from collections import Counter

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from runner.config.schema import Hardware
from runner.data.store import Example
from runner.engine.engine import Engine
from runner.model import compilation

from support import tiny
from support.gradients import alone, gradients


def count_graphs(monkeypatch, backend, change=lambda part, number, run: run):
    """Compiles with this backend, and returns a counter of each part's graphs.

    `change` may replace the function that was compiled for a part's graph with this number.
    """
    graphs, real = Counter(), torch.compile

    def compile_counting(function, options=None, **settings):
        if "backend" in settings:
            return real(function, **settings)

        def counting(graph, inputs):
            graphs[part := function.__name__] += 1
            more = {"config_patches": options} if backend == "inductor" else {}
            run = torch._dynamo.lookup_backend(backend)(graph, inputs, **more)
            return change(part, graphs[part], run)

        return real(function, backend=counting, **settings)

    monkeypatch.setattr(compilation.torch, "compile", compile_counting)
    return graphs


def with_lora(kind, **options):
    """Its B is not zero."""
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(tiny.new_model(kind), LoraConfig(**settings))


def engines(model, device="cpu", precision="fp32", **options):
    """A compiled engine and a plain one. Neither takes the fast paths of a CPU."""
    hardware = Hardware(device=device, precision=precision, compile=True)
    return [
        Engine(model, hardware, 96, not_compiled_because=reason, **options)
        for reason in (None, "it is the reference")
    ]


def step(engine, rows, number=0):
    try:
        result = engine.gradients(alone(rows), number, torch.Tensor.backward)
        return {"loss": torch.tensor(result.loss), **gradients(engine.model)} | {
            name: torch.tensor(value) for name, value in result.token_figures.items()
        }
    finally:
        engine.release()


def changing_steps(count):
    """Rows for each step. Some steps have one or two tokens, or as many as the model is wide."""
    rng = np.random.RandomState(0)
    special = [[65], [2], [3], [5], [17]]
    for number in range(count):
        lengths = special[number] if number < 5 else rng.randint(2, 70, rng.randint(1, 6))
        yield [Example(ids, ids) for ids in (rng.randint(9, 300, size) for size in lengths)]


def largest_differences(compiled, plain, steps):
    """Returns the largest difference in the loss, and in any other value, over changing steps."""
    in_loss = in_others = 0.0
    for number, rows in enumerate(changing_steps(steps)):
        found, expected = step(compiled, rows, number), step(plain, rows, number)
        assert compiled.compiler.off_because is None
        assert found.keys() == expected.keys()
        gaps = {name: (found[name] - expected[name]).abs().max().cpu() for name in expected}
        assert all(gap.isfinite() for gap in gaps.values())
        in_loss = max(in_loss, float(gaps.pop("loss")))
        in_others = max(in_others, float(max(gaps.values())))
    return in_loss, in_others
