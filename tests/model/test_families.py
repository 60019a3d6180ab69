"""Each model family, from training to a loaded export, against plain transformers and PEFT."""

from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from support import families, tiny
from support.family_checks import EVERY, IDS, assert_transformers_4_reads_alike, plain

WITH_EXPERTS = ("qwen3_moe", "qwen3_next", "llama4_text", "mixtral", "gpt_oss", "deepseek_v3")
WITH_EXPERTS += ("glm4_moe",)
ONE_BATCH = ["data.holdout=0", "train.batch_size=25", "train.max_steps=2", "data.max_length=128"]


def tensors(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize(
    "adapter", ["all_linear", pytest.param("lora", marks=pytest.mark.families)]
)
@pytest.mark.parametrize("family", EVERY)
def test_it_trains_as_plain_transformers_does_and_exports_whole(
    family, adapter, cli, basics, train
):
    base = families.save_family(family, "base")
    settings = ["model.source=base", f"adapter={adapter}", *ONE_BATCH]
    rows = cli("preview", *basics, *settings, "--rows=all", "--json").json
    checked, run = cli("check", *basics, *settings, "--json").json, train(*settings)
    first, second = tiny.losses(run)
    assert first == pytest.approx(families.plain_loss(plain(family, base), rows), abs=2e-5)
    assert second < first
    assert checked["padded_because"] == run.summary.padded_because

    merged, adapted = plain(family, run.model_dir), plain(family, base)
    assert merged.config.architectures == adapted.config.architectures
    adapted = PeftModel.from_pretrained(adapted, run.adapter_dir)
    logits = merged(input_ids=IDS).logits
    torch.testing.assert_close(logits, adapted(input_ids=IDS).logits, atol=2e-4, rtol=1e-4)
    before, after = tensors(base), tensors(run.model_dir)
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert not any(part in name for name in changed for part in ("vis", ".router.", ".gate."))
    if adapter == "all_linear":
        assert any(".experts." in name for name in changed) == (family in WITH_EXPERTS)
        assert ("experts.down_proj" in checked["adapted"]) == (family in WITH_EXPERTS)
    assert cli("generate", run.id, "fox", "--max-new-tokens=3").status == 0
    if family.endswith("_mm"):
        assert (run.model_dir / "preprocessor_config.json").read_text() == '{"size": 16}'
        assert any("vis" in name for name in checked["not_adapted"])


@pytest.mark.families
@pytest.mark.parametrize("family", families.FAMILIES)
def test_transformers_4_reads_the_export_alike(family, train):
    families.save_family(family, "base")
    run = train("model.source=base", "adapter=all_linear", "data.system=Be brief.", *ONE_BATCH)
    assert_transformers_4_reads_alike(family, run.model_dir)


@pytest.mark.parametrize("family", ["phi3_longrope", "llama_dynamic"])
@pytest.mark.sampled(1)
def test_scaled_positions_do_not_depend_on_the_micro_batches(family, train):
    families.save_family(family, "base")
    splits = [
        ["hardware.tokens_per_pass=8"],
        ["hardware.tokens_per_pass=999"],
        ["hardware.padded=true"],
    ]
    runs = (train("model.source=base", *ONE_BATCH, *split, fresh=True) for split in splits)
    first, *others = [tiny.losses(run) for run in runs]
    assert others == [pytest.approx(first, abs=1e-5)] * 2


@pytest.mark.parametrize("family", ["gemma2", "granite", "cohere"])
def test_caps_and_scales_hold_packed_and_padded(family, train):
    families.save_family(family, "base")
    packed = train("model.source=base", *ONE_BATCH)
    assert packed.summary.padded_because is None
    losses = tiny.losses(packed)
    padded = train("model.source=base", *ONE_BATCH, "hardware.padded=true", fresh=True)
    assert tiny.losses(padded) == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
@pytest.mark.sampled(1)
def test_experts_follow_the_mlp_unless_the_key_says_otherwise(family, cli, basics, train):
    families.save_family(family, "base")

    def check(*settings):
        return cli("check", *basics, "model.source=base", *settings, "--json")

    def adapts_experts(*settings):
        found = check(*settings).json
        assert ("experts.down_proj" in found["adapted"]) == (
            "experts" in found["trainable_by_target"]
        )
        assert ("experts.down_proj" in found["adapted"]) != (
            "experts.down_proj" in found["not_adapted"]
        )
        return "experts.down_proj" in found["adapted"]

    assert adapts_experts("adapter=all_linear")
    assert adapts_experts("adapter.targets=[o_proj,down_proj]")
    assert adapts_experts("adapter.targets=o_proj", "adapter.experts=true")
    assert not adapts_experts("adapter.targets=o_proj")
    assert not adapts_experts("adapter=all_linear", "adapter.experts=false")
    dora = ["adapter=dora", "adapter.targets=all-linear"]
    assert "The experts stay frozen, as PEFT has no DoRA" in check(*dora).err
    assert check(*dora, "adapter.experts=true").status == 2
    run = train("model.source=base", "adapter=all_linear", "adapter.experts=false")
    assert not any(".experts." in name for name in tiny.weights(run))


@pytest.mark.parametrize(
    "settings", [["adapter=none"], ["adapter=all_linear", "vocab.tokens=[wolf]", "trainer=sft"]]
)
def test_a_tower_is_never_trained(settings, train):
    base = families.save_family("gemma3_mm", "base")
    run = train("model.source=base", "optimizer.weight_decay=0.5", *settings)
    before, after = tensors(base), tensors(run.model_dir)
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert {name for name in before if "language_model" not in name} <= same < before.keys()


@pytest.mark.parametrize(
    "family", ["gemma4_mm", pytest.param("gemma3n_text", marks=pytest.mark.families)]
)
@pytest.mark.parametrize("hardware", ["cpu", "4bit"])
def test_new_tokens_beside_embeddings_for_each_layer(family, hardware, train, cli):
    families.save_family(family, "base")
    tokens = f"vocab.tokens=[{','.join(f'w{n}x' for n in range(60))}]"
    tiny.write_rows("rows.jsonl", [{"text": f"the w59x {word}"} for word in tiny.WORDS])
    run = train("model.source=base", "adapter=all_linear", tokens, f"hardware={hardware}")
    scores = cli("eval", run.id, "--json").json[1]
    assert scores["eval_loss"] == pytest.approx(run.summary.eval_loss, abs=1e-4)
