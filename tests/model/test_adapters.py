"""Each adapter on each hardware profile and trainer, and the layers that an adapter targets."""

import json
from pathlib import Path

import pytest
import torch

from runner.config.compose import compose
from runner.config.machine import gpus
from runner.errors import UserError
from runner.model.plan import plan_run
from runner.resolve import resolve

from support import tiny
from support.interruptions import during_step
from support.reloading import assert_reloads

ADAPTERS = {
    "none": ["adapter=none", "train.learning_rate=3e-3"],
    "lora": ["adapter=lora"],
    "all_linear": ["adapter=all_linear"],
    "dora": ["adapter=dora"],
    "rslora": ["adapter.rslora=true", "train.learning_rate=3e-3"],
    "lokr": ["adapter=lokr", "adapter.factor=4"],
    "vocab_extension": ["adapter=vocab_extension", "vocab.tokens=[wolf]"],
}
GPU = ["hardware.device=cuda"]
PROFILES = {
    "cpu": ["hardware=cpu"],
    "bf16 on a CPU": ["hardware=bf16"],
    "4bit": ["hardware=4bit"],
    "fp16": ["hardware=fp16", *GPU],
    "bf16": ["hardware=bf16", *GPU],
    "4bit on a GPU": ["hardware=4bit", *GPU],
}
ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in list(PROFILES)[3:]]


@pytest.mark.parametrize("profile", [*list(PROFILES)[:3], *ON_GPU])
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.sampled(7)
def test_the_loss_falls_the_result_reloads_and_the_trainers_agree(train, models, adapter, profile):
    settings = [*ADAPTERS[adapter], *PROFILES[profile], "train.max_steps=4"]
    if adapter in ("none", "lokr") and "4bit" in profile:
        with pytest.raises(UserError, match=r"4-bit weights.*adapter=all_linear"):
            train(*settings)
        return
    if profile == "bf16" and not gpus()[0].has_bf16:
        with pytest.raises(UserError, match=r"has no bf16.*hardware=fp16"):
            train(*settings)
        return
    hf, sft = train(*settings, "trainer=hf"), train(*settings, "trainer=sft")
    on_gpu = hf.recipe.hardware.device == "cuda"
    assert hf.summary.eval_loss < hf.summary.initial_eval_loss
    assert hf.summary.padded_because is None
    if adapter != "none":
        config = json.loads((hf.adapter_dir / "adapter_config.json").read_text())
        assert bool(config.get("use_rslora")) == (adapter == "rslora")
        assert any("magnitude" in name for name in tiny.weights(hf)) == (adapter == "dora")
    assert tiny.losses(hf) == pytest.approx(tiny.losses(sft), abs=0.02 if on_gpu else 0)
    assert {weight.dtype for name, weight in tiny.weights(hf).items()} == {torch.float32}
    assert (hf.summary.peak_memory_percent is not None) == on_gpu
    merged = assert_reloads(
        sft, models("llama"), 1e-4 if sft.recipe.hardware.precision == "fp32" else 0.2
    )
    assert not hasattr(merged.config, "quantization_config")


@pytest.mark.parametrize(
    "setting", ["padded=true", "gradient_checkpointing=true", "tokens_per_pass=1"]
)
@pytest.mark.sampled(1)
def test_hardware_settings_leave_the_losses_alone(train, setting):
    seen = {}

    def note(step):
        seen["gradient_checkpointing=true"] = step.model.is_gradient_checkpointing
        seen["tokens_per_pass=1"], seen["padded=true"] = step.tokens_per_pass == 1, step.padded

    with during_step(1, note):
        changed = train(f"hardware.{setting}", "output_dir=other")
    assert [name for name, holds in seen.items() if holds] == [setting]
    assert tiny.losses(changed) == pytest.approx(tiny.losses(train()), abs=1e-4)


def test_all_linear_takes_conv1d_and_leaves_the_head(train, models):
    run = train(f"model.source={models('gpt2')}", "adapter.targets=all-linear")
    assert {name.split(".")[-3] for name in tiny.weights(run)} == {"c_attn", "c_proj", "c_fc"}
    assert train(f"model.source={models('gpt2')}", "adapter.targets=[all-linear]") == run
    assert_reloads(run, models("gpt2"))


def test_lokr_is_one_kronecker_product(train):
    weights = tiny.weights(train("adapter=lokr", "adapter.targets=[up_proj]", "adapter.factor=4"))
    assert {tuple(weight.shape) for weight in weights.values()} == {(4, 4), (32, 16)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["adapter.targets=[q_proj,v_porj]"],
            "v_porj. Did you mean v_proj. This model has: down_proj",
        ),
        (["adapter.targets=[lm_head]", "trainer=sft"], "trainer=hf"),
        (["train.args.log_levl=info"], "Did you mean log_level"),
        (["hardware=fp16"], "fp16 needs a GPU"),
        (["hardware=unsloth"], "Unsloth needs a CUDA GPU"),
        (["hardware=unsloth", "hardware.devices=2"], "one device only"),
        (["adapter=lokr", "model.source=GPT2"], "LoKr takes no Conv1D"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(train, models, overrides, message):
    with pytest.raises(UserError, match=message):
        train(*(each.replace("GPT2", str(models("gpt2"))) for each in overrides))
    assert not Path("outputs/run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_stops_before_any_download(cli):
    answer = cli("model=phi2", "hardware=bf16")
    assert (answer.status, "hardware.device=cpu" in answer.err) == (2, True)


def test_in_fp16_the_trained_weights_stay_float32(basics):
    recipe = compose([*basics, "hardware.precision=fp16", *ADAPTERS["vocab_extension"]]).recipe
    model = plan_run(resolve(recipe, on_this_machine=False)).build_model()
    found = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert found == {(True, torch.float32), (False, torch.float16)}


def test_lora_on_a_tied_head_unties_the_merged_model(train, models):
    merged = assert_reloads(train("adapter.targets=[lm_head,q_proj]"), models("llama"))
    assert not merged.config.tie_word_embeddings
