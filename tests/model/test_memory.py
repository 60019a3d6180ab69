"""The overrides that `check` advises make a run fit into memory."""

import pytest
from transformers import AutoConfig

from runner.model import runtime

from support import tiny

LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}


@pytest.mark.parametrize(
    ("gigabytes", "settings", "advice"),
    [
        (80, ["adapter=all_linear"], []),
        (20, ["adapter=all_linear"], ["hardware.gradient_checkpointing=true"]),
        (20, ["adapter=none"], ["hardware.gradient_checkpointing=true", "adapter=all_linear"]),
        (
            9,
            ["adapter=lokr"],
            [
                "hardware.gradient_checkpointing=true",
                "adapter=all_linear",
                "hardware.quantization=nf4",
            ],
        ),
        (
            20,
            [
                "adapter=all_linear",
                "hardware.gradient_checkpointing=true",
                "hardware.tokens_per_pass=99999",
                "train.batch_size=20",
            ],
            ["hardware.tokens_per_pass=auto"],
        ),
        (
            6,
            [
                "adapter=all_linear",
                "hardware.quantization=nf4",
                "hardware.gradient_checkpointing=true",
                "optimizer=adamw_8bit",
            ],
            ["data.max_length=1024"],
        ),
    ],
)
@pytest.mark.sampled(2)
def test_the_advised_overrides_make_a_run_fit(cli, monkeypatch, gigabytes, settings, advice):
    AutoConfig.for_model("llama", **LLAMA_7B).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    tiny.write_rows("rows.jsonl", [{"text": f"{number}" + " fox" * 2000} for number in range(20)])
    monkeypatch.setattr(runtime, "memory_bytes", lambda device: gigabytes << 30)
    monkeypatch.setattr("runner.runs.storage.free_bytes", lambda path: 1 << 60)
    recipe = ["model.source=large", "data.train=rows.jsonl", "hardware.device=cpu", *settings]
    recipe += ["hardware.precision=bf16"]
    found = cli("check", *recipe, "--json").json
    assert (found["fits"], found["to_save_memory"]) == (not advice, advice)
    assert cli("check", *recipe, *advice, "--json").json["fits"]
