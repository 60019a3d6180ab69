"""A run whose model is sharded over CPU ranks gives what one process gives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import runner
from runner import api
from runner.errors import UserError
from runner.runs.folder import list_runs

from support import families, tiny
from support.family_checks import EVERY
from support.preference_rows import DPO, PAIRS
from support.ranks import STEADY, TWO, assert_matches, sharded
from support.reloading import assert_reloads
from support.reward_rows import CODE, PROMPTS, grpo

FULL, LORA = "adapter=none", "adapter=all_linear"
NEW_TOKENS = "vocab.tokens=[' the fox',' big']"


@pytest.fixture
def both(train):
    """Trains the settings sharded and in one process, checks that they agree, and returns both."""
    tiny.write_rows("pairs.jsonl", PAIRS)
    tiny.write_rows("prompts.jsonl", PROMPTS)
    Path("own.py").write_text(CODE)

    def call(*settings, ranks=2):
        runs = train(*STEADY, *settings, *sharded(ranks)), train(*STEADY, *settings)
        assert_matches(*runs)
        assert tiny.losses(runs[0]) == pytest.approx(tiny.losses(runs[1]), abs=1e-5)
        return runs

    return call


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("adapter", [LORA, FULL])
@pytest.mark.parametrize("kind", ["llama", "untied", "mixtral"])
@pytest.mark.sampled(3)
def test_each_step_equals_that_of_one_process(both, models, kind, adapter, ranks):
    # 20 rows in steps of 19 leave a step with fewer rows than ranks.
    settings = [f"model.source={models(kind)}", adapter, "train.batch_size=19", "train.max_steps=4"]
    run, _ = both(*settings, ranks=ranks)
    assert_reloads(run, models(kind))
    assert not list(Path("sharded/.cache/scratch").iterdir())


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("adapter", [LORA, FULL])
@pytest.mark.parametrize(
    "objective",
    [
        DPO,
        [*DPO, "objective=orpo"],
        [*DPO, "objective=simpo"],
        [*grpo("spaces"), "objective.beta=0.1"],
    ],
    ids=["dpo", "orpo", "simpo", "grpo"],
)
@pytest.mark.sampled(2)
def test_every_objective(both, objective, adapter, ranks):
    both(*objective, adapter, "train.max_steps=3", "train.learning_rate=3e-4", ranks=ranks)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", ["adapter=dora"]),
        ("llama", ["adapter=lokr", NEW_TOKENS]),
        ("llama", [LORA, NEW_TOKENS]),
        ("phi", [LORA, NEW_TOKENS]),
        ("gpt2", [LORA, NEW_TOKENS, "vocab.train=all"]),
        ("untied", [FULL, NEW_TOKENS]),
        ("llama", [LORA, "adapter.modules_to_save=[input_layernorm]"]),
        ("llama", [LORA, "optimizer=adamw_8bit"]),
        ("llama", [LORA, "trainer=sft", "hardware.gradient_checkpointing=true"]),
        ("llama", [FULL, "trainer=sft", "hardware.gradient_checkpointing=true"]),
        ("mixtral", [FULL, "hardware.gradient_checkpointing=true"]),
        ("llama", [FULL, "hardware.padded=true"]),
        ("mamba", [FULL]),
        ("llama", [FULL, "train.keep_best=true", "train.eval_every=2"]),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_other_ways_to_train(both, models, kind, settings):
    both(f"model.source={models(kind)}", *settings, "train.max_steps=4")


def test_a_model_from_scratch_starts_from_the_same_weights(basics):
    settings = [*basics[1:], *STEADY, "model=snip_llama", FULL, "train.max_steps=2"]
    settings += ["model.architecture.num_hidden_layers=2", "train.learning_rate=3e-4"]
    assert_matches(runner.run(None, [*settings, *sharded()]), runner.run(None, settings))


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [LORA, FULL])
@pytest.mark.parametrize("family", EVERY)
def test_every_family(both, family, adapter):
    families.save_family(family, "base")
    settings = ["train.max_steps=2", "train.learning_rate=3e-4", "data.max_length=128"]
    samples = ["samples.prompts=[the]", "samples.max_new_tokens=2"]
    both("model.source=base", adapter, *settings, *samples)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.sampled(1)
def test_the_loss_that_balances_experts_covers_the_rows_of_all_unsharded_ranks(train, family):
    families.save_family(family, "base", output_router_logits=True, router_aux_loss_coef=0.5)
    settings = [*STEADY, "model.source=base", FULL, "train.batch_size=19", "train.max_steps=3"]
    settings.append("train.learning_rate=3e-4")
    assert_matches(train(*settings, *TWO), train(*settings))


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("adapter", [LORA, FULL])
@pytest.mark.sampled(1)
def test_bf16_differs_only_by_rounding(train, models, kind, adapter):
    settings = [*STEADY, f"model.source={models(kind)}", adapter, "hardware.precision=bf16"]
    run, reference = train(*settings, *sharded()), train(*settings)
    assert tiny.losses(run) == pytest.approx(tiny.losses(reference), abs=0.02)
    assert {weight.dtype for weight in tiny.weights(run).values()} == {torch.float32}


@pytest.mark.parametrize("adapter", [LORA, FULL])
@pytest.mark.sampled(1)
def test_metrics_and_samples(both, adapter):
    settings = ["metrics=[chrf]", "train.best_by=chrf", "train.keep_best=true"]
    settings += ["data.max_new_tokens=5", "samples.prompts=[the]", "samples.max_new_tokens=4"]
    run, reference = both(adapter, *settings, "train.eval_every=3", ranks=3)
    assert tiny.losses(run, "samples") == tiny.losses(reference, "samples")
    assert run.summary.scores == pytest.approx(reference.summary.scores, abs=1e-5)
    assert run.summary.initial_scores == pytest.approx(reference.summary.initial_scores, abs=1e-5)
    answers = [(each.path / "predictions.json").read_text() for each in (run, reference)]
    assert answers[0] == answers[1]


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [LORA, FULL])
def test_dpo_from_earlier_weights_is_scored_against_them(train, both, cli, adapter):
    run, _ = both(*DPO, adapter, f"train.init_from={train(adapter).path}", "train.max_steps=2")
    again = cli("eval", run.path, "hardware=fsdp", "hardware.devices=2", "--json").json[1]
    assert again["eval_loss"] == pytest.approx(run.summary.eval_loss, abs=1e-5)


CALLBACKS = """
import json, pathlib, torch
from transformers import TrainerCallback

class Shares(TrainerCallback):
    def on_step_end(self, args, state, control, model, optimizer, **more):
        def share(tensors):
            own = sum(getattr(each, "to_local", each.detach)().numel() for each in tensors)
            return own / sum(each.numel() for each in tensors)
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        frozen = [each for each in model.parameters() if not each.requires_grad]
        shares = [share(frozen or list(model.parameters())), share(moments)]
        pathlib.Path(f"shares-{args.process_index}").write_text(json.dumps(shares))

class Skipper(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **more):
        if args.process_index == 1:
            model.model.layers[0].mlp.forward = torch.zeros_like

class Backward(TrainerCallback):
    def on_step_end(self, args, state, control, model, **more):
        model(input_ids=torch.tensor([[20, 21]])).logits.sum().backward()

class Meddler(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **more):
        model.get_decoder().requires_grad_(False)

    def on_pre_optimizer_step(self, args, state, control, model, **more):
        if state.is_world_process_zero:
            ids = model.eval().generate(input_ids=torch.tensor([[20, 21]]), max_new_tokens=3)
            with open(f"said-{args.world_size}", "a") as file:
                print(ids.tolist(), file=file)

    def on_step_end(self, args, state, control, model, **more):
        model.requires_grad_(True).to(torch.float64).to(torch.float32)
        model(input_ids=torch.tensor([[20, 21]]))
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(0.9)
        norm = model.get_input_embeddings().weight.norm()
        with open(f"norms-{args.process_index}-of-{args.world_size}", "a") as file:
            print(getattr(norm, "full_tensor", norm.detach)().item(), file=file)

    def on_train_end(self, args, state, control, model, **more):
        with torch.no_grad():
            model.get_output_embeddings().weight.mul_(0.5)
"""


@pytest.mark.parametrize(("adapter", "of_moments"), [(LORA, 1), (FULL, 0.5)])
@pytest.mark.sampled(1)
def test_each_rank_holds_its_share(train, adapter, of_moments):
    Path("mine.py").write_text(CALLBACKS)
    train(adapter, "train.callbacks={_target_:mine.Shares}", "train.max_steps=1", *sharded())
    for rank in (0, 1):
        assert json.loads(Path(f"shares-{rank}").read_text()) == [0.5, of_moments]


def test_a_callback_may_freeze_move_and_change_the_model_and_call_it_on_one_rank(both, models):
    Path("mine.py").write_text(CALLBACKS)
    both(f"model.source={models('untied')}", FULL, "train.callbacks={_target_:mine.Meddler}")
    assert Path("said-2").read_text() == Path("said-1").read_text() != ""
    norms = [np.loadtxt(f"norms-{name}") for name in ("0-of-1", "0-of-2", "1-of-2")]
    assert norms[1:] == [pytest.approx(norms[0], rel=1e-5)] * 2


@pytest.mark.slow
def test_a_callbacks_backward_pass_is_refused(train):
    Path("mine.py").write_text(CALLBACKS)
    with pytest.raises(UserError, match="cannot run a backward pass"):
        train(FULL, "train.callbacks={_target_:mine.Backward}", *sharded())


@pytest.mark.parametrize(("optimizer", "devices"), [("adamw", 2), ("adamw_8bit", 1)])
@pytest.mark.sampled(1)
def test_a_stage_is_sharded_too_if_it_can_be(train, models, optimizer, devices):
    Path("recipes").mkdir()
    Path("recipes/first.yaml").write_text(
        f"defaults: [{{override /adapter: none}}, {{override /optimizer: {optimizer}}}]\n"
        f"model: {{source: {models('llama')}}}\ndata: {{train: rows.jsonl}}\n"
        "train: {max_steps: 1}\ntracker: {kind: none}\n"
    )
    run = train("model.source=recipe:first", "train.max_steps=1", *sharded())
    (stage,) = (each for each in list_runs(Path("sharded")) if each.id != run.id)
    assert stage.recipe.hardware.devices == devices
    assert (stage.path / "checkpoints/checkpoint-1/optimizer.safetensors").exists() == (devices > 1)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP needs equal gradients before 2.13")
def test_ranks_may_use_different_weights_of_a_block(train):
    Path("mine.py").write_text(CALLBACKS)
    run = train(FULL, "train.callbacks={_target_:mine.Skipper}", *sharded())
    assert run.summary.eval_loss < run.summary.initial_eval_loss


@pytest.mark.parametrize("adapter", [LORA, FULL])
@pytest.mark.sampled(1)
def test_a_lost_export_is_rebuilt_without_ranks(train, adapter):
    run = train(adapter, NEW_TOKENS, "merge=false", *sharded())
    before = tiny.weights(run)
    shutil.rmtree(run.trained_dir)
    assert api.merge(run).path.is_dir()
    torch.testing.assert_close(tiny.weights(run), before, atol=0, rtol=0)
    saved = load_file(run.path / "checkpoints/checkpoint-6/weights.safetensors")
    assert len(saved) == len(before)


@pytest.mark.slow
def test_a_sweep_pauses_and_continues_sharded_trials(sweep):
    settings = [FULL, "train.learning_rate=1e-4,1e-3", "sweep=halving", "sweep.rungs=[0.5]"]
    settings += ["sweep.try_higher_rate=false", "optimizer.epsilon=1e-5"]
    trials, expected = sweep(*settings, *sharded()).json, sweep(*settings).json
    assert [each["status"] for each in trials] == ["finished", "paused"]
    for trial, other in zip(trials, expected, strict=True):
        assert (trial["id"], trial["steps"]) == (other["id"], other["steps"])
        assert trial["eval_loss"] == pytest.approx(other["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (["hardware.quantization=nf4"], "4-bit weights cannot be sharded.*hardware=4bit"),
        ([FULL, "optimizer=adamw_8bit"], "adamw_8bit cannot be sharded; use optimizer=adamw"),
        ([FULL, "optimizer=prodigy"], "prodigy cannot be sharded; use optimizer=adamw"),
        (["hardware.backend=unsloth"], "Unsloth runs on one device only"),
    ],
)
def test_what_cannot_be_sharded_is_refused_with_an_alternative(train, settings, advice):
    with pytest.raises(UserError, match=advice):
        train(*settings, *sharded())
    assert not Path("sharded").exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "16-bit original"),
        ({"layerdrop": 0.1}, "layerdrop at 0"),
    ],
)
def test_a_base_that_cannot_be_sharded_is_refused(basics, models, fields, message):
    shutil.copytree(models("llama"), "base")
    file = Path("base/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    with pytest.raises(UserError, match=message):
        runner.check(None, [*basics, "model.source=base", *sharded()])


def test_one_device_says_that_it_shards_nothing(cli, basics, train):
    answer = cli(*basics, "hardware=fsdp", "--json")
    assert "One device holds the whole model" in answer.err
    assert answer.json["id"] == train().id
