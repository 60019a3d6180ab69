"""What a new machine is told before anything is lost: memory, libraries and keys."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from runner.config.schema import Hardware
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
def test_the_advised_keys_make_a_run_fit(cli, monkeypatch, gigabytes, settings, advice):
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
def test_a_broken_torchvision_is_explained(basics):
    Path("site/torchvision-0.1.dist-info").mkdir(parents=True)
    Path("site/torchvision-0.1.dist-info/METADATA").write_text("Name: torchvision\nVersion: 0.1\n")
    Path("site/torchvision.py").write_text("raise RuntimeError('operator nms does not exist')")
    done = subprocess.run(
        [sys.executable, "-m", "runner", *basics],
        env=os.environ | {"PYTHONPATH": str(Path("site").absolute())},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "torchvision 0.1 does not work with torch 2." in done.stderr


def test_a_librarys_own_failure_is_not_wrong_input(cli, basics, monkeypatch):
    def fail(*unused, **more):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fail)
    answer = cli(*basics)
    assert (answer.status, "no kernel image" in answer.err) == (1, True)


@pytest.mark.slow
def test_wandb_without_a_key_stops_before_the_weights_are_read(basics, here):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB")}
    without_key = {"HOME": str(here), "NETRC": "none", "WANDB_BASE_URL": "http://127.0.0.1:9"}
    tiny.new_model("llama").config.save_pretrained("weightless")
    tiny.tokenizer().save_pretrained("weightless")
    done = subprocess.run(
        [sys.executable, "-m", "runner", *basics, "tracker=wandb", "model.source=weightless"],
        env=kept | without_key,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "WANDB_MODE=offline" in done.stderr) == (2, True)


@pytest.mark.slow
def test_trackio_keeps_no_write_ahead_log(basics):
    subprocess.run([sys.executable, "-m", "runner", *basics, "tracker=trackio"], check=True)
    with closing(sqlite3.connect("outputs/.trackio/recipe-runner.db")) as database:
        assert database.execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_mac_has_the_memory_that_its_gpu_may_use_and_drops_its_caches(monkeypatch):
    emptied, mac = [], Hardware(device="mps")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 123)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: emptied.append(True))
    for hardware in (mac, Hardware(device="cpu")):
        runtime.drop_shape_caches(hardware)
    assert (runtime.device_memory(mac), emptied) == (123, [True])
    assert runtime.is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"))


def test_4_bit_layers_pass_gradients_back_on_a_cpu_with_bf16(
    train, cli, basics, models, monkeypatch
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    run = train("hardware=4bit", "adapter=all_linear", "train.batch_size=99", "train.max_steps=1")
    rows = cli("preview", *basics, "--rows=all", "--json").json
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(
        models("llama"), quantization_config=nf4, device_map="cpu"
    )
    torch.manual_seed(42)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    batch = tiny.padded_batch([(row["input_ids"], row["labels"]) for row in rows])
    model.train()(**batch).loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.requires_grad])
    assert tiny.losses(run, "grad_norm") == pytest.approx([norm.item()], rel=1e-4)
