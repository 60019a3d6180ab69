"""LoRA+ and `modules_to_save` train as in PEFT, and an option that cannot work is refused."""

import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from runner.data.batches import Batches
from runner.errors import UserError

from support import tiny


def plain_training(cli, basics, run, model, optimizer):
    rows = cli("preview", *basics, "--rows=all", "--json").json
    batches = Batches(run.recipe, [len(rows)])
    for step in range(batches.steps):
        batch = [(rows[n]["input_ids"], rows[n]["labels"]) for n in batches.rows(step)]
        (loss := model(**tiny.padded_batch(batch)).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


STEADY = ["train.schedule=constant", "train.max_grad_norm=0", "train.learning_rate=1e-3"]


def adapted(folder, **options):
    model = AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(42)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM", **options))


def test_lora_plus_trains_as_in_peft(train, cli, basics, models):
    run, model = train(*STEADY, "adapter.loraplus_lr_ratio=16"), adapted(models("llama"))
    optimizer = create_loraplus_optimizer(model, torch.optim.AdamW, lr=1e-3, loraplus_lr_ratio=16)
    expected = list(plain_training(cli, basics, run, model, optimizer))
    assert tiny.losses(run) == pytest.approx(expected, rel=1e-4)
    assert tiny.losses(train(*STEADY)) != pytest.approx(expected, rel=1e-3)
    assert set(tiny.losses(run, "learning_rate")) == {1e-3}


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("llama", "norm,input_layernorm", ["model.norm", "input_layernorm"]),
        ("untied", "lm_head,layers.1.self_attn.q_proj", ["lm_head", "layers.1.self_attn.q_proj"]),
        ("llama", "lm_head,layers.0.mlp", ["lm_head", "embed_tokens", "layers.0.mlp"]),
    ],
)
def test_modules_are_trained_whole_as_in_peft(train, cli, basics, models, kind, ours, theirs):
    basics[0] = f"model.source={models(kind)}"
    run = train(*STEADY, f"adapter.modules_to_save=[{ours}]")
    model = adapted(
        models(kind), modules_to_save=theirs, ensure_weight_tying="embed_tokens" in theirs
    )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-3, weight_decay=0)
    expected = list(plain_training(cli, basics, run, model, optimizer))
    assert tiny.losses(run) == pytest.approx(expected, rel=1e-4)
    assert run.summary.trainable_parameters == sum(map(torch.numel, weights))
    base, ids = AutoModelForCausalLM.from_pretrained(models(kind)), torch.arange(20, 40)[None]
    for saved in (
        PeftModel.from_pretrained(base, run.adapter_dir),
        AutoModelForCausalLM.from_pretrained(run.model_dir),
    ):
        torch.testing.assert_close(saved(ids).logits, model(ids).logits, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "more",
    [
        ["adapter=lokr", "vocab.tokens=[zorb]"],
        ["vocab.tokens=[zorb]", "trainer=sft"],
        ["hardware.precision=bf16", "hardware.gradient_checkpointing=true"],
        ["hardware.quantization=nf4", "adapter=dora"],
    ],
)
@pytest.mark.sampled(2)
def test_whole_modules_beside_other_settings(train, models, more):
    merged = load_file(train("adapter.modules_to_save=norm", *more).model_dir / "model.safetensors")
    base = load_file(models("llama") / "model.safetensors")
    changed = [n for n in base if "norm" in n and (merged[n] != base[n]).any()]
    assert changed == ["model.norm.weight"]
    assert (merged[changed[0]] != 1).float().mean() > 0.8


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["adapter.modules_to_save=lm_hed"], "Did you mean lm_head"),
        (["adapter.modules_to_save=mlp", "hardware.quantization=nf4"], "is in 4 bits"),
        (["adapter.modules_to_save=lm_head", "vocab.tokens=[zorb]"], "vocab.train=all"),
        (["adapter.loraplus_lr_ratio=4", "optimizer=prodigy"], "one rate for all"),
    ],
)
def test_what_cannot_be_done_is_refused(train, more, message):
    with pytest.raises(UserError, match=message):
        train(*more)


def test_dora_on_a_row_of_zeros_names_it(train, models):
    shutil.copytree(models("llama"), "base")
    weights = load_file("base/model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][3] = 0
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"layers\.1\.self_attn\.v_proj has a row of zeros"):
        train("model.source=base", "adapter=dora")
