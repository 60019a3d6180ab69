"""`check --on CARD`: a plan for a GPU that this machine lacks."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import runner
from runner.config import cards, machine
from runner.config.schema import Hardware
from runner.errors import UserError
from runner.model.attention import has_flash_kernel

from support import tiny
from support.preference_rows import DPO, PAIRS
from support.shapes import recipe_for

LORA = ["adapter=all_linear", "adapter.rank=16"]
CHECKPOINTING = "hardware.gradient_checkpointing=true"


@pytest.fixture
def small(basics):
    return [each for each in basics if not each.startswith(("hardware.", "train.learning_rate"))]


def plan(overrides, on, **options):
    return runner.check(None, overrides, on=on, **options)


def test_the_card_decides_the_precision_and_so_the_id(cli, small):
    t4, h100 = (cli("check", *small, "--on", card, "--json").json for card in ("T4", "h100"))
    assert (t4["device"], t4["precision"], t4["attention"]) == ("cuda", "fp16", "row by row")
    assert (h100["precision"], h100["attention"], h100["on"]["card"]) == ("bf16", "flash", "h100")
    on_cpu = runner.check(None, [*small, "hardware=bf16", "hardware.device=cpu"])
    assert t4["id"] != h100["id"] == on_cpu.id
    assert on_cpu.on is None
    low, high = h100["on"]["seconds"]
    assert 0 < low < high
    assert sum(h100["memory_mb"].values()) == pytest.approx(h100["estimated_peak_memory_mb"], abs=5)
    assert "never measured" in cli("check", *small, "--on", "l4").out
    assert not Path("outputs/run").exists()


@pytest.mark.parametrize("profile", ["bf16", "4bit", "unsloth"])
def test_a_gpu_profile_can_be_planned(small, profile):
    assert plan([*small, f"hardware={profile}"], "l4").precision == "bf16"


@pytest.mark.parametrize(
    ("settings", "card", "message"),
    [
        (["hardware=bf16"], "t4", "T4 has no bf16"),
        (["hardware=cpu"], "t4", "--on plans for a GPU"),
        (["hardware.devices=4"], "2xt4", "only 2 GPUs"),
        (["sweep.over.seed=[1,2,3]", "sweep.workers=3"], "2xt4", "would share cards"),
    ],
)
def test_what_the_card_cannot_run_is_refused(small, settings, card, message):
    with pytest.raises(UserError, match=message):
        plan([*small, *settings], card)
    assert machine.planned_rental() is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_machine_without_a_gpu_points_to_on(cli, small):
    assert "--on CARD" in cli("check", *small, "hardware=bf16").err


def test_this_machines_disk_does_not_count(small, monkeypatch):
    monkeypatch.setattr("runner.runs.storage.free_bytes", lambda path: 0)
    assert plan(small, "t4").fits


@pytest.mark.slow
def test_a_base_that_is_an_unmerged_run_is_merged_on_this_machine(train, small):
    base = train("merge=false", "train.max_steps=1")
    assert plan([*small, f"model.source={base.path}"], "h100").precision == "bf16"


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["llama-1b", "gemma3-1b"])
def test_the_plan_for_a_card_agrees_with_a_check_on_it(here, monkeypatch, shape):
    gpu = machine.gpus()[0]
    try:
        card = cards.read_rental(gpu.name.removeprefix("Simulated ")).card
    except UserError:
        pytest.skip(f"there are no figures for {gpu.name}")
    # The memory that a card reports differs a little between drivers.
    monkeypatch.setitem(cards.CARDS, card.key, replace(card, gibibytes=gpu.memory / 2**30))
    monkeypatch.setattr("runner.runs.storage.free_bytes", lambda path: 1 << 60)
    recipe = [*recipe_for(shape), "adapter=none", "train.max_steps=9000"]
    real = runner.check(None, recipe)
    hardware = Hardware(device="cuda", precision=real.precision)
    assert (real.attention == "flash") == has_flash_kernel(hardware)
    monkeypatch.setattr(machine, "gpus", list)
    assert replace(plan(recipe, card.key), on=None) == real


@pytest.mark.parametrize(
    ("shape", "card", "row_tokens", "settings", "published"),
    [
        ("llama-8b", "h100", 4096, [], 12_473),
        ("qwen2-7b", "h100", 4096, [], 14_110),
        ("llama-8b", "rtx4090", 2048, ["hardware=4bit", CHECKPOINTING, "train.batch_size=2"], 2413),
    ],
)
@pytest.mark.sampled(2)
def test_the_speed_brackets_published_figures(here, shape, card, row_tokens, settings, published):
    """The first two are NeMo AutoModel's, and the last is torchtune's."""
    recipe = [*recipe_for(shape, row_tokens), *LORA, "train.max_steps=2000", *settings]
    found = plan(recipe, card)
    slow, fast = found.on.tokens_per_second
    assert found.fits
    assert slow < published < fast < 2.5 * slow
    tokens = found.epochs * found.train_tokens
    assert found.on.seconds_by_part["training"] == pytest.approx(
        (tokens / fast, tokens / slow), 0.01
    )


def test_full_tuning_counts_autocasts_copies_and_names_a_larger_card(here):
    found = plan([*recipe_for("qwen3-4b"), "adapter=none", CHECKPOINTING], "a100")
    # A parameter takes 4 bytes, its gradient 4, AdamW's state 8, and its 16-bit copy 2.
    assert 18 < found.estimated_peak_memory_mb * 2**20 / found.base_parameters < 21
    assert found.on.fits_on == {"a100-80gb": [], "h100": [], "h200": []}


@pytest.mark.parametrize(
    ("shape", "card", "settings", "advice"),
    [
        (
            "llama-1b",
            "t4",
            [*LORA, "hardware.tokens_per_pass=99999"],
            ["hardware.tokens_per_pass=auto"],
        ),
        ("llama-8b", "t4", LORA, [CHECKPOINTING, "hardware.quantization=nf4"]),
        ("llama-8b", "l4", ["adapter=none"], [CHECKPOINTING, "adapter=all_linear"]),
        ("llama-1b", "t4", [*LORA, "hardware.padded=true"], ["hardware.padded=false"]),
        (
            "llama-8b",
            "l4",
            [*LORA, CHECKPOINTING, "hardware.precision=fp32"],
            ["hardware.precision=auto"],
        ),
    ],
)
@pytest.mark.sampled(1)
def test_the_advice_fits_when_pasted_and_all_of_it_is_needed(here, shape, card, settings, advice):
    recipe = [*recipe_for(shape, 4096), *settings]
    found = plan(recipe, card)
    assert (found.fits, found.can_fit, found.to_save_memory) == (False, True, advice)
    assert plan([*recipe, *advice], card).fits
    for left_out in advice if len(advice) > 1 else []:
        assert not plan([*recipe, *(each for each in advice if each != left_out)], card).fits


@pytest.mark.slow
def test_where_nothing_helps_a_card_is_named(cli):
    recipe = [*recipe_for("llama-70b", 2048), *LORA]
    found = plan(recipe, "l4")
    assert (found.can_fit, found.to_save_memory[-1]) == (False, "a smaller model")
    card, overrides = next(iter(found.on.fits_on.items()))
    assert card == "a100-80gb"
    assert plan([*recipe, *overrides], card).fits


SHARDING = "hardware.sharding=fsdp"
EIGHT = "hardware.devices=8"


@pytest.mark.parametrize(
    ("shape", "card", "settings", "advice"),
    [
        ("llama-8b", "h100", ["adapter=none", EIGHT], [SHARDING]),
        ("llama-8b", "h100", [*LORA, EIGHT, "train.batch_size=64"], []),
        ("llama-70b", "h100", [*LORA, EIGHT], [CHECKPOINTING, SHARDING]),
        (
            "llama-70b",
            "a100",
            [*LORA, EIGHT, CHECKPOINTING, "hardware=4bit"],
            ["hardware.quantization=none", SHARDING],
        ),
        ("llama-70b", "a100", [*LORA, CHECKPOINTING], [SHARDING, EIGHT]),
    ],
)
@pytest.mark.sampled(2)
def test_sharding_is_advised_where_it_is_needed(here, shape, card, settings, advice):
    recipe = [*recipe_for(shape, 2048), *settings]
    found = plan(recipe, card)
    assert (found.can_fit, found.to_save_memory) == (True, advice)
    assert plan([*recipe, *advice], card).fits


def test_sharding_divides_what_is_trained_and_costs_time(here):
    recipe = [*recipe_for("llama-1b"), "adapter=none", EIGHT, "hardware.compile=false"]
    whole, sharded = plan(recipe, "l4"), plan([*recipe, "hardware=fsdp"], "l4")
    assert sharded.id == whole.id
    for part in ("trained_weights", "gradients", "optimizer"):
        assert sharded.memory_mb[part] == pytest.approx(whole.memory_mb[part] / 8, abs=1)
    assert "gathered_weights" in sharded.memory_mb.keys() - whole.memory_mb.keys()
    lora = [*recipe_for("llama-1b"), *LORA, EIGHT]
    assert (
        plan([*lora, SHARDING], "l4").on.tokens_per_second < plan(lora, "l4").on.tokens_per_second
    )


def test_each_objective_has_its_own_parts(small):
    tiny.write_rows("pairs.jsonl", PAIRS)
    large = [*small, "train.max_steps=2000"]
    dpo = plan([*large, *DPO, "data.train=pairs.jsonl"], "t4").on.seconds_by_part
    assert "reference" in dpo
    assert "sampling" not in dpo
    grpo = [*large, "objective=grpo", "objective.rewards=[exact_match]"]
    short, long = (
        plan([*grpo, f"objective.max_new_tokens={tokens}"], "t4").on.seconds_by_part
        for tokens in (16, 64)
    )
    assert "reference" not in short
    assert long["sampling"][1] == pytest.approx(4 * short["sampling"][1], rel=0.1)
    assert "scoring" in plan([*small, "metrics=[exact_match]"], "t4").on.seconds_by_part


@pytest.mark.slow
def test_several_cards_share_a_step(here):
    recipe = [*recipe_for("llama-1b", 2048), *LORA, "train.max_steps=100"]
    one, four = (plan([*recipe, f"hardware.devices={count}"], "a100").on for count in (1, 4))
    assert four.cards == 4
    assert 3 < four.tokens_per_second[0] / one.tokens_per_second[0] < 4


@pytest.mark.slow
def test_a_stage_adds_its_time(here):
    found = plan(["recipe=snip_lora", "hardware=auto"], "t4")
    assert (found.id, found.on.stages_that_do_not_fit) == (None, [])
    assert found.on.seconds_by_part["stage snip_pretrain"][0] > 0


RATES = "train.learning_rate=1e-4,2e-4,3e-4,4e-4"


@pytest.mark.parametrize(
    ("settings", "card", "fewest_runs", "most_runs"),
    [
        ([RATES], "t4", 4, 4),
        ([RATES], "3xt4", 2, 2),
        ([RATES, "sweep.workers=4"], "t4", 1, 1),
        ([RATES, "sweep.confirm=2"], "2xt4", 5, 5),
        # All four reach 0.1, one goes on to the end, and at most one other is finished too.
        ([RATES, "sweep=halving"], "t4", 1.3, 2.2),
        ([RATES, "sweep=tpe", "sweep.trials=5"], "t4", 1.6, 5),
        (["sweep=auto", "sweep.budget=3"], "t4", 1, 3),
    ],
)
@pytest.mark.sampled(2)
def test_a_sweeps_trials_are_spread_over_the_cards(small, settings, card, fewest_runs, most_runs):
    recipe = [*small, "train.max_steps=9000"]
    low, high = plan(recipe, "t4").on.seconds_by_part["training"]
    found = plan([*recipe, *settings], card, multirun=True).on.seconds_by_part["training"]
    assert found == pytest.approx((fewest_runs * low, most_runs * high), rel=0.01)


@pytest.mark.slow
def test_a_sweeps_largest_trial_decides_and_its_advice_keeps_the_sweep(here):
    recipe = [*recipe_for("llama-1b", 2048), "adapter=all_linear,none"]
    found = plan(recipe, "l4", multirun=True)
    assert (found.fits, found.to_save_memory) == (False, [CHECKPOINTING, "optimizer=adamw_8bit"])
    assert plan([*recipe, *found.to_save_memory], "l4", multirun=True).fits


def test_an_automatic_sweep_is_sized_by_its_highest_rank(small):
    highest = plan([*small, "adapter.rank=4096"], "t4")
    found = plan([*small, "sweep=auto", "sweep.max_rank=4096"], "t4")
    assert found.memory_mb == highest.memory_mb
