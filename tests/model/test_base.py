"""Loading a base model: its dtype, its 4-bit layers and a library's errors."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support import tiny


def test_a_bf16_checkpoint_is_trained_in_float32_on_a_cpu(train):
    tiny.new_model("llama").bfloat16().save_pretrained("half")
    tiny.tokenizer().save_pretrained("half")
    run = train("model.source=half")
    assert AutoModelForCausalLM.from_pretrained(run.model_dir).dtype == torch.float32
    assert run.summary.exports["model"].max_difference < 1e-4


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


def test_a_librarys_own_failure_is_not_wrong_input(cli, basics, monkeypatch):
    def fail(*unused, **more):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", fail)
    answer = cli(*basics)
    assert (answer.status, "no kernel image" in answer.err) == (1, True)
