"""What differs on a GPU. Without one, `make test` runs these on a simulated T4 and A100."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM

import runner
from runner import experiment
from runner.config.compose import compose
from runner.config.machine import gpus
from runner.config.schema import Hardware
from runner.engine.engine import Engine
from runner.export import streamed_merge
from runner.model import attention, base, packing, runtime
from runner.runs.folder import list_runs
from runner.runs.request import Request

from support import tiny, vision
from support.gradients import alone, gradients, some_rows
from support.interruptions import during_step, stopped
from support.paths import FIXTURES
from support.preference_rows import DPO, PAIRS
from support.reward_rows import CODE, PROMPTS, grpo

pytestmark = pytest.mark.gpu
CUDA = "hardware.device=cuda"
FP16 = [CUDA, "hardware.precision=fp16"]


def needs_two_gpus():
    if len(gpus()) < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_grouped_heads_need_no_quadratic_kernel(kind, precision, padded):
    hardware = Hardware(device="cuda", precision=precision)
    # Rows of one length need no mask, and transformers then leaves the heads grouped.
    model, rows = tiny.new_model(kind), some_rows()[2:4] if padded else some_rows()
    loss = model(**tiny.padded_batch([(row.input_ids, row.labels) for row in rows])).loss
    loss.backward()
    expected = gradients(model)
    linear = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    step = Engine(model.cuda(), hardware, 4096, padded)
    with sdpa_kernel(linear):
        result = step.gradients(alone(rows), 0, torch.Tensor.backward)
    step.release()
    tolerance = {"fp32": 1e-4, "fp16": 1e-2}[precision]
    assert result.loss == pytest.approx(loss.item(), abs=tolerance)
    found = {name: gradient.cpu() for name, gradient in gradients(model).items()}
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_flash_attention_is_used_where_the_card_has_it(train, monkeypatch):
    calls, real = [], attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: calls.append(1) or real(*a, **k))
    assert train(CUDA, "train.max_steps=1", "merge=false").summary.padded_because is None
    assert bool(calls) == gpus()[0].has_bf16


def test_an_adapters_input_is_not_copied_to_float32(train):
    seen = set()

    def watch(engine):
        for name, layer in engine.model.named_modules():
            if name.endswith("down_proj.lora_A.default"):
                layer.register_forward_pre_hook(
                    lambda own, inputs: seen.add((own.training, inputs[0].dtype))
                )

    with during_step(1, watch):
        train(*FP16, "adapter=all_linear", "vocab.tokens=[wolf]", "train.max_steps=1")
    assert {dtype for training, dtype in seen if training} == {torch.float16}


@pytest.mark.parametrize(
    ("optimizer", "peak"), [("adamw", 0.01), ("adamw_8bit", 0.01), ("prodigy", 1)]
)
def test_an_overflow_does_not_hold_the_schedule_back(train, optimizer, peak):
    def overflow_once(engine):
        weight = next(each for each in engine.model.parameters() if each.requires_grad)
        factors = [torch.inf]
        weight.register_hook(lambda gradient: gradient * (factors.pop() if factors else 1))

    with during_step(2, overflow_once):
        run = train(*FP16, f"optimizer={optimizer}", f"train.learning_rate={peak}", "merge=false")
    assert len(tiny.losses(run, "grad_norm")) < 6
    rates = tiny.losses(run, "learning_rate")
    assert rates == pytest.approx([peak * (1 - step / 6) for step in range(6)])


def test_dpo_in_16_bits_follows_float32(train):
    tiny.write_rows("pairs.jsonl", PAIRS)
    settings = [*DPO, CUDA, "train.learning_rate=2e-3", "merge=false"]
    expected = tiny.losses(train(*settings, "hardware.precision=fp32"))
    assert expected[-1] < 0.65
    assert tiny.losses(train(*settings)) == pytest.approx(expected, abs=0.03)


def test_grpo_in_16_bits_learns_and_survives_a_step_without_signal(train):
    Path("own.py").write_text(CODE)
    tiny.write_rows("prompts.jsonl", PROMPTS)
    run = train(*grpo("spaces"), CUDA, "adapter=none", "train.max_steps=25", "data.holdout=0")
    rewards = tiny.losses(run, "train_reward")
    assert rewards[-1] > rewards[0] + 2
    assert train(*grpo("flat"), CUDA, "train.max_steps=2").summary.train_loss == 0


@pytest.mark.slow
def test_fp16_with_a_rank_that_has_no_rows(train):
    needs_two_gpus()
    settings = [*FP16, "train.batch_size=1", "train.max_steps=3", "merge=false"]
    two = train(*settings, "hardware.devices=2", "output_dir=two")
    assert tiny.losses(two) == pytest.approx(tiny.losses(train(*settings)), abs=0.02)


def test_auto_avoids_fp16_for_a_family_that_overflows(cli, basics, models):
    def checked(kind, *more):
        return cli("check", *basics, CUDA, f"model.source={models(kind)}", *more, "--json")

    if gpus()[0].has_bf16:
        assert {checked(kind).json["precision"] for kind in ("llama", "gemma3")} == {"bf16"}
    else:
        assert checked("llama").json["id"] == checked("llama", *FP16).json["id"]
        trained = cli(*basics, CUDA, f"model.source={models('gemma3')}", "--json")
        assert "overflows in fp16" in trained.err
        assert trained.json["id"] == checked("gemma3", "hardware.precision=fp32").json["id"]
    assert "overflows in fp16. Type hardware.precision=auto" in checked("gemma3", *FP16).err


def test_an_overflowing_model_is_not_blamed_on_the_rate(cli, basics):
    model = tiny.new_model("llama")
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    model.save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    answer = cli(*basics, *FP16, "model.source=large")
    assert (answer.status, "hardware.precision=bf16 or fp32" in answer.err) == (1, True)
    assert "learning_rate" not in answer.err


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_a_run_is_loaded_straight_to_the_card_as_it_was_trained(
    train, cli, monkeypatch, quantization
):
    loads, real = [], AutoModelForCausalLM.from_pretrained

    def from_pretrained(source, **options):
        place = str(options["device_map"][""])
        loads.append((place, options["dtype"], "quantization_config" in options))
        return real(source, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", from_pretrained)
    run = train(*FP16, f"hardware.quantization={quantization}")
    assert cli("generate", run.id, "fox", "--compare", "--max-new-tokens=3", "--json").json[
        "base_text"
    ]
    scores = cli("eval", run.id, "--json").json[1]
    assert scores["eval_loss"] == pytest.approx(run.summary.eval_loss, abs=0.01)
    merging = ("disk", torch.float16, False)
    assert set(loads) == {("cuda:0", torch.float16, quantization == "nf4"), merging}


def test_a_model_that_does_not_load_gets_a_short_error(cli, basics, monkeypatch):
    def out_of_memory(*unused, **more):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", out_of_memory)
    answer = cli(*basics, CUDA)
    assert (answer.status, "hardware.quantization=nf4" in answer.err) == (1, True)


def test_a_resumed_run_goes_on_with_its_scaler_and_its_optimizer(train):
    settings = [*FP16, "optimizer=adamw_8bit", "train.save_every=2", "merge=false"]
    stopped(train, 3, *settings)
    resumed, unbroken = train(*settings), train(*settings, "output_dir=unbroken")
    assert resumed.summary.resumed_from == 3
    assert tiny.losses(resumed) == pytest.approx(tiny.losses(unbroken), abs=0.01)


@pytest.mark.slow
def test_lokr_phi2_trains_resumes_and_exports(here, models):
    overrides = [f"model.source={models('phi')}", f"hardware.devices={min(2, len(gpus()))}"]
    overrides += ["train.max_steps=4", "train.batch_size=4", "data.max_length=256"]
    overrides += ["data.train=rows.jsonl"]
    recipe = compose(["recipe=lokr_phi2", *overrides]).recipe
    if not importlib.util.find_spec("wandb"):
        recipe = recipe.replace("tracker", kind="none")
    assert experiment.run(recipe, Request(pause_at=0.5)).summary.status == "paused"
    summary = experiment.run(recipe, Request()).summary
    assert (summary.status, summary.resumed_from, summary.steps) == ("finished", 2, 4)
    assert summary.exports.keys() == {"adapter", "model"}


def test_a_16_bit_run_of_an_earlier_release_opens_under_its_id(here, cli):
    shutil.copytree(FIXTURES / "format_1", here, dirs_exist_ok=True, ignore=lambda *_: ["outputs"])
    shutil.copytree(FIXTURES / "before_corrections", here, dirs_exist_ok=True)
    (old,) = list_runs(Path("outputs"))
    stored = (old.path / "summary.json").read_bytes()
    assert cli(f"recipe={old.path}", "--json").json["eval_loss"] == json.loads(stored)["eval_loss"]
    assert list_runs(Path("outputs")) == [old]
    assert cli("merge", old.id, "--json").json["id"] == json.loads(stored)["id"]
    assert runner.load(old.id)[0].dtype == runtime.DTYPES["fp16"]


def test_answers_are_scored_in_16_bits_while_training_and_after(train, cli):
    settings = ["metrics=[exact_match,token_f1]", "data.choices=[the fox,the owl]"]
    run = train(CUDA, *settings, "train.best_by=token_f1", "train.keep_best=true")
    assert run.summary.scores["token_f1"] == pytest.approx(
        tiny.losses(run, "token_f1")[-1], abs=0.1
    )
    cli("eval", run.id, "--out=said.jsonl")
    said = {json.loads(line)["prediction"] for line in Path("said.jsonl").read_text().splitlines()}
    assert said <= {"the fox", "the owl"}


@pytest.mark.parametrize(("kind", "adapter"), [("mixtral", "all_linear"), ("gemma2", "dora")])
def test_recomputed_layers_give_the_losses_of_a_cpu(train, models, kind, adapter):
    settings = [f"model.source={models(kind)}", f"adapter={adapter}", "train.max_steps=2"]
    settings += ["hardware.precision=fp32", "merge=false", "data.holdout=0"]
    found = train(*settings, CUDA, "hardware.gradient_checkpointing=true", "output_dir=card")
    assert tiny.losses(found) == pytest.approx(tiny.losses(train(*settings)), abs=1e-3)


def test_rows_of_many_lengths_share_a_call_of_attention_without_flash(monkeypatch):
    calls, real = [], attention._sdpa
    monkeypatch.setattr(attention, "_sdpa", lambda *a, **k: calls.append(1) or real(*a, **k))
    model = tiny.new_model("llama").cuda()
    engine = Engine(model, Hardware(device="cuda", precision="fp32"), 4096)
    engine.gradients(alone(some_rows()), 0, torch.Tensor.backward)
    assert len(calls) == model.config.num_hidden_layers


@pytest.mark.parametrize(
    ("head_size", "is_flash"), [(192, True), (200, False), (224, False), (256, True)]
)
def test_flash_attention_gets_no_head_size_whose_backward_some_cards_refuse(
    head_size, is_flash, monkeypatch
):
    calls, real = [], attention.varlen_attn
    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: calls.append(1) or real(*a, **k))
    heads = torch.randn(1, 2, 8, head_size).half().cuda()
    layout = packing.layout_of([3, 5], Hardware(device="cuda", precision="fp16"), heads.device)
    found, _ = attention.packed_attention(None, heads, heads, heads, None, row_layout=layout)
    rows = heads.float().split([3, 5], dim=2)
    expected = [scaled_dot_product_attention(row, row, row, is_causal=True) for row in rows]
    assert (found - torch.cat(expected, 2).transpose(1, 2)).abs().max() < 0.01
    assert bool(calls) == (is_flash and gpus()[0].has_bf16)


def test_a_base_that_is_stored_in_4_bits_is_merged_on_the_host(train, models, cli, monkeypatch):
    packed = AutoModelForCausalLM.from_pretrained(
        models("llama"), quantization_config=base.four_bits(torch.float16)
    )
    packed.save_pretrained("packed")
    tiny.tokenizer().save_pretrained("packed")
    run = train(*FP16, "model.source=packed", "train.max_steps=1", "merge=false")
    with monkeypatch.context() as patch:
        patch.setattr(streamed_merge, "free_host_bytes", lambda: 2 * packed.num_parameters())
        refused = cli("merge", run.id)
    assert (refused.status, "more RAM" in refused.err, run.model_dir.exists()) == (1, True, False)
    devices, real = set(), streamed_merge.probe

    def probe(model, *others):
        devices.update(weight.device.type for weight in model.parameters())
        return real(model, *others)

    monkeypatch.setattr(streamed_merge, "probe", probe)
    assert cli("merge", run.id, "--json").json["exports"].keys() == {"adapter", "model"}
    assert devices == {"cpu"}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("idefics3", []),
        ("gemma3", ["adapter.vision=true"]),
        ("llava_next", ["hardware.precision=fp16"]),
        ("mistral3", ["hardware.quantization=nf4"]),
    ],
)
def test_images_train_and_are_answered_as_on_a_cpu(kind, settings, train):
    vision.mixed_chats()
    vision.save_model(kind, "base")
    job = ["model.source=base", "data.train=chats.jsonl", "data.eval=chats.jsonl", "metrics=[chrf]"]
    job += ["train.max_steps=3", "data.max_new_tokens=4", "merge=false"]
    reference, run = train(*job), train(*job, CUDA, *settings)
    tolerance = 0.2 if kind == "mistral3" else 0.03
    assert tiny.losses(run)[0] == pytest.approx(tiny.losses(reference)[0], abs=tolerance)
    assert run.summary.eval_loss < run.summary.initial_eval_loss
    assert len(run.read("predictions.json")) == 6
