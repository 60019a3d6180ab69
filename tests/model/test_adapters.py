"""Adapters, hardware profiles, trainers and optimizers, together."""

import ast
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from runner.config.compose import compose
from runner.config.machine import gpus
from runner.errors import UserError
from runner.model import unsloth_backend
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
    assert tiny.losses(hf) == pytest.approx(tiny.losses(sft), abs=0.02 * on_gpu)
    assert {weight.dtype for name, weight in tiny.weights(hf).items()} == {torch.float32}
    assert (hf.summary.peak_memory_percent is not None) == on_gpu
    merged = assert_reloads(
        sft, models("llama"), 1e-4 if sft.recipe.hardware.precision == "fp32" else 0.2
    )
    assert not hasattr(merged.config, "quantization_config")


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw_8bit", 0.01), ("prodigy", 1)])
def test_other_optimizers_train(train, optimizer, rate):
    extra = ["optimizer.initial_step=1e-3"] * (optimizer == "prodigy")
    run = train(f"optimizer={optimizer}", f"train.learning_rate={rate}", "adapter=none", *extra)
    assert run.summary.eval_loss < run.summary.initial_eval_loss - 0.1
    assert tiny.losses(run, "effective_learning_rate")[:1] == [1e-3] * len(extra)
    saved = torch.load(run.path / "checkpoints/checkpoint-6/optimizer.pt", weights_only=True)
    assert ("torch.uint8" in str(saved["optimizer"]["state"])) == (optimizer == "adamw_8bit")


def test_schedules_and_their_floor(train):
    assert set(tiny.losses(train("train.schedule=constant"), "learning_rate")) == {0.01}
    run = train("train.schedule=cosine", "train.floor_ratio=0.2")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.01)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6, eta_min=0.002)
    for rate in tiny.losses(run, "learning_rate"):
        assert rate == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


@pytest.mark.parametrize(
    "setting", ["padded=true", "gradient_checkpointing=true", "tokens_per_pass=1"]
)
@pytest.mark.sampled(1)
def test_hardware_settings_leave_the_losses_alone(train, setting):
    seen = {}

    def note(step):
        seen["gradient_checkpointing=true"] = step.model.is_gradient_checkpointing
        seen["tokens_per_pass=1"], seen["padded=true"] = step.tokens_per_pass == 1, step._padded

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


def test_a_bf16_checkpoint_is_trained_in_float32_on_a_cpu(train):
    tiny.new_model("llama").bfloat16().save_pretrained("half")
    tiny.tokenizer().save_pretrained("half")
    run = train("model.source=half")
    assert AutoModelForCausalLM.from_pretrained(run.model_dir).dtype == torch.float32
    assert run.summary.exports["model"].max_difference < 1e-4


@pytest.mark.parametrize("rows", ["new", "all"])
@pytest.mark.parametrize(
    ("kind", "adapter"),
    [("llama", "lora"), ("untied", "dora"), ("phi", "lora"), ("gpt2", "lora"), ("llama", "lokr")],
)
@pytest.mark.sampled(3)
def test_a_new_token_is_trained_at_both_ends_and_can_be_generated(
    train, models, kind, adapter, rows
):
    tiny.write_rows(
        "rows.jsonl",
        [{"prompt": f"{word} <wolf>", "completion": "<wolf> <wolf>"} for word in tiny.WORDS],
    )
    settings = [
        f"model.source={models(kind)}",
        f"adapter={adapter}",
        "vocab.tokens=['<wolf>']",
        f"vocab.train={rows}",
    ]
    run = train(*settings, "train.max_steps=16", "train.learning_rate=0.02")
    start = train(*settings, "train.max_steps=1", "train.warmup_ratio=1")
    model, before = (
        assert_reloads(run, models(kind)),
        AutoModelForCausalLM.from_pretrained(start.model_dir),
    )
    for end in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(model, end)().weight != getattr(before, end)().weight).any(1)
        assert moved[-1]
        assert moved[:-1].any() == (rows == "all")
    same = torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    assert (
        model.config.tie_word_embeddings
        == same
        == (kind in ("llama", "gpt2") and adapter != "lokr")
    )
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    asked = [{"role": "user", "content": "fox <wolf>"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=1)[0, -1]) == "<wolf>"


@pytest.mark.parametrize("added", [0, 2, 10])
def test_spare_rows_are_used_and_never_cut_off(train, models, added):
    tokens = [f"<{number:02}>" for number in range(1, 11)][:added]
    Path("tokens.txt").write_text("\r\n".join(tokens), encoding="utf-8-sig")
    run = train(f"model.source={models('spare_rows')}", "vocab.tokens=tokens.txt")
    old = AutoModelForCausalLM.from_pretrained(models("spare_rows")).lm_head.weight
    new, known = assert_reloads(run, models("spare_rows")).lm_head.weight, len(old) - 8
    assert len(new) == known + max(8, added)
    assert (new[: len(old)] != old).any(1).nonzero().flatten().tolist() == list(
        range(known, known + min(8, added))
    )


def test_new_rows_start_distinct_and_near_their_spelling(train):
    run = train("vocab.tokens=['12','21',' fox fox']", "train.max_steps=1", "train.warmup_ratio=1")
    rows = AutoModelForCausalLM.from_pretrained(run.model_dir).lm_head.weight
    assert torch.pdist(rows[-3:]).min() > 0.2 * rows[:-3].norm(dim=1).mean()
    (fox,) = tiny.tokenizer()(" fox").input_ids
    assert torch.cosine_similarity(rows[-1], rows[fox], dim=0) > 0.9


def test_lora_on_a_tied_head_unties_the_merged_model(train, models):
    merged = assert_reloads(train("adapter.targets=[lm_head,q_proj]"), models("llama"))
    assert not merged.config.tie_word_embeddings


def test_wandb_offline(train):
    run = train("tracker=wandb")
    (record,) = run.path.glob(f"wandb/offline-run-*/run-{run.id}.wandb")
    assert b"eval_bits_per_byte" in record.read_bytes()


def unsloth_parameters(file, class_name, function):
    installed = importlib.util.find_spec("unsloth")
    root = (
        Path(installed.origin).parent if installed else Path(sys.prefix, "unsloth-source/unsloth")
    )
    if not root.is_dir():
        pytest.skip("`make test` fetches Unsloth's source")
    source = (root / "models" / file).read_text(encoding="utf-8")
    (owner,) = (
        node for node in ast.parse(source).body if getattr(node, "name", None) == class_name
    )
    (found,) = (node for node in owner.body if getattr(node, "name", None) == function)
    return {argument.arg for argument in found.args.args}, ast.unparse(found)


def test_our_calls_fit_the_real_unsloth_release(here):
    recipe = compose(["recipe=timeseries_llama2_7b", "hardware.precision=bf16"]).recipe
    named, _ = unsloth_parameters("loader.py", "FastLanguageModel", "from_pretrained")
    assert unsloth_backend.loader_arguments(recipe, 2048).keys() <= named
    named, body = unsloth_parameters("llama.py", "FastLlamaModel", "get_peft_model")
    assert unsloth_backend.adapter_arguments(recipe, ["q_proj"]).keys() - named == {"use_dora"}
    assert "kwargs.get('use_dora'" in body
