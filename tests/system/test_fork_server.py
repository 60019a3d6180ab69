"""What a process gets from the server that forks it."""

import os
import sys
from functools import partial

import pytest
import torch

import runner
from runner.runs.folder import open_run
from runner.system.processes import Child

from support import tiny


def libraries_imported_by(overrides):
    before = set(sys.modules)
    runner.run(None, overrides)
    return {name for name in sys.modules.keys() - before if "." not in name}


def test_a_trial_finds_the_large_libraries_imported(basics):
    job = partial(libraries_imported_by, [*basics, "trainer=sft"])
    late = Child(job, share_imports=True).result()
    assert not late & {"torch", "transformers", "peft", "bitsandbytes", "trl", "datasets"}


def compiler_state():
    is_loaded, graphs = "torch._inductor.compile_fx" in sys.modules, []
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(1) or graph)
    double(torch.ones(2))
    return is_loaded, len(graphs)


@pytest.mark.skipif("TORCHDYNAMO_DISABLE" in os.environ, reason="The compiler is switched off.")
def test_the_compiler_is_not_loaded_ahead_and_still_works():
    assert Child(compiler_state, share_imports=True).result() == (False, 1)


@pytest.mark.slow
def test_a_trial_in_4_and_8_bits_is_as_if_alone(sweep, train, models, monkeypatch):
    # Alone, bitsandbytes compiles a kernel for layers of an odd size.
    fields = tiny.KINDS["llama"][1] | {"intermediate_size": 129}
    monkeypatch.setitem(tiny.KINDS, "odd", ("llama", fields))
    overrides = [
        f"model.source={models('odd')}",
        "hardware.quantization=nf4",
        "optimizer=adamw_8bit",
    ]
    overrides += ["adapter=all_linear", "adapter.rank=64", "merge=false"]
    trial = open_run(sweep(*overrides, "seed=1,2").json[0]["id"])
    tiny.assert_same_weights(
        trial, train(*overrides, f"seed={trial.recipe.seed}", "output_dir=alone")
    )
