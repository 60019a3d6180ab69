"""The overrides that `check` advises make a run fit into memory."""

import pytest
from transformers import AutoConfig

from runner import api
from runner.model import runtime

from support import tiny
from support.shapes import recipe_for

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


@pytest.mark.slow
def test_a_length_that_the_data_refuses_is_not_advised(here, monkeypatch):
    recipe = [*recipe_for("llama-1b", 4096), "hardware=cpu", "merge=false"]
    recipe += ["hardware.gradient_checkpointing=true", "hardware.quantization=nf4"]
    memory = api.check(None, [*recipe, "data.max_length=1024"]).estimated_peak_memory_mb
    monkeypatch.setattr(runtime, "memory_bytes", lambda device: memory << 20)
    assert api.check(None, recipe).to_save_memory[-1].startswith("data.max_length=")
    assert not api.check(None, [*recipe, "data.too_long=stop"]).can_fit


@pytest.mark.parametrize(
    ("settings", "free_mb", "advice"),
    [
        (["adapter=lora"], 1000, "merge=false"),
        (["adapter=none"], 40_000, "train.keep_checkpoints=1"),
        (["adapter=none"], 20_000, "train.save_every=500"),
        (["adapter=none"], 1000, None),
    ],
)
@pytest.mark.sampled(2)
def test_the_advice_for_a_full_disk_frees_enough(cli, monkeypatch, settings, free_mb, advice):
    monkeypatch.setattr("runner.runs.storage.free_bytes", lambda path: free_mb << 20)
    recipe = [*recipe_for("llama-1b"), "hardware=cpu", "train.max_steps=500", *settings]
    ending = f"type {advice}." if advice else "choose an output_dir on a larger disk."
    assert f"Make room, or {ending}" in " ".join(cli("check", *recipe).err.split())
    assert not advice or cli("check", *recipe, advice).status == 0
