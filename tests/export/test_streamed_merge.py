"""The streamed merge against PEFT's own, and the checks that catch a wrong export."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import runner
from runner.errors import RunFailed
from runner.export import weight_shards
from runner.runs.folder import list_runs

from support import tiny

TEXT = tiny.KINDS["gemma3"][1]
# Transformers renames, stacks or splits these families' tensors as it loads and saves.
CONVERTED = {
    "deepseek_v3": {
        **TEXT,
        **{"head_dim": 8, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "sliding_window": None},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        **{"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "vocab_size": 340},
    },
    "gemma3": {
        "text_config": {**TEXT, "vocab_size": 343},
        "vision_config": {
            **{"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
            **{"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        },
        **{"mm_tokens_per_image": 4, "image_token_index": 342},
    },
}
NEW_TOKENS = "vocab.tokens=[wolf,hare,crow,lamb]"
BF16 = "hardware.precision=bf16"


def converted_model(model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(CONVERTED[model_type])))
    AutoModelForCausalLM.from_config(config).save_pretrained(model_type)
    tiny.tokenizer().save_pretrained(model_type)
    return model_type


def stored_tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", ["adapter=all_linear"]),
        ("mixtral", ["adapter=dora", NEW_TOKENS, BF16]),
        ("deepseek_v3", ["adapter=all_linear"]),
        ("deepseek_v3", ["adapter=lokr", "adapter.factor=4", NEW_TOKENS]),
        ("gemma3_mm", ["adapter=all_linear", BF16]),
        ("gemma3_mm", ["adapter=dora", NEW_TOKENS]),
        ("gemma3_mm", ["adapter=lokr", "adapter.factor=4"]),
        ("llama", ["adapter=vocab_extension", NEW_TOKENS, BF16]),
        ("gpt2", ["adapter=all_linear"]),
        ("phi", ["adapter=lora", NEW_TOKENS]),
    ],
)
@pytest.mark.sampled(4)
def test_the_shards_hold_what_pefts_own_merge_saves(train, models, monkeypatch, kind, settings):
    monkeypatch.setattr(weight_shards, "SHARD_BYTES", 100_000)
    base = models(kind) if kind in tiny.KINDS else converted_model(kind.removesuffix("_mm"))
    run = train(f"model.source={base}", "train.max_steps=2", *settings)

    dtype = torch.bfloat16 if BF16 in settings else torch.float32
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    size = len(AutoTokenizer.from_pretrained(run.adapter_dir))
    model.resize_token_embeddings(max(size, len(model.get_input_embeddings().weight)))
    expected = PeftModel.from_pretrained(model, run.adapter_dir).merge_and_unload()
    expected.save_pretrained("plain")
    ours = stored_tensors(run.model_dir)
    torch.testing.assert_close(ours, stored_tensors("plain"), atol=0, rtol=0)
    before = stored_tensors(base)
    assert any(not torch.equal(before[name].to(dtype), ours[name]) for name in before)

    index = json.loads((run.model_dir / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == ours.keys()
    assert len(set(index["weight_map"].values())) > 2
    ids, merged = torch.arange(20, 40)[None], AutoModelForCausalLM.from_pretrained(run.model_dir)
    assert type(merged) is type(expected)
    torch.testing.assert_close(merged(ids).logits, expected.eval()(ids).logits)
    assert not list(run.path.glob(".unfinished*"))


def test_a_base_that_is_stored_in_4_bits_is_merged_unpacked(train, models, cli, basics):
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(models("llama"), quantization_config=four_bits)
    model.save_pretrained("packed")
    tiny.tokenizer().save_pretrained("packed")
    assert "stored quantized" in cli("check", *basics, "model.source=packed", "adapter=none").err
    run, ids = train("model.source=packed"), torch.arange(20, 40)[None]
    merged = AutoModelForCausalLM.from_pretrained(run.model_dir)
    assert not hasattr(merged.config, "quantization_config")
    expected = PeftModel.from_pretrained(model.cpu(), run.adapter_dir)(ids).logits
    torch.testing.assert_close(merged(ids).logits, expected, atol=0.05, rtol=0)


def test_a_failed_merge_leaves_a_usable_run_and_is_tried_again(cli, basics, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("peft.tuners.lora.Linear.merge", lambda *unused, **more: bytearray(1 << 60))
        failed = cli(*basics)
    (run,) = list_runs(Path("outputs"))
    assert (failed.status, run.summary.status, run.model_dir.exists()) == (1, "finished", False)
    assert "MemoryError" in failed.err
    assert f"python -m runner merge {run.path}" in failed.err
    assert "Traceback" not in failed.err
    answer = cli("generate", run.id, "fox", "--max-new-tokens=4", "--json").json
    (run.path / ".unfinished-model-of-a-killed-merge").mkdir()
    assert cli("merge", run.id, "--json").json["exports"].keys() == {"adapter", "model"}
    assert not list(run.path.glob(".unfinished*"))
    assert cli("generate", run.id, "fox", "--max-new-tokens=4", "--json").json == answer


SLIGHT = [BF16, "train.max_steps=1", "train.learning_rate=1e-4"]


def test_an_update_that_is_lost_in_the_merge_is_noticed_in_bf16(train, monkeypatch):
    monkeypatch.setattr("peft.tuners.lora.Linear.merge", lambda *unused, **more: None)
    with pytest.raises(RunFailed, match="q_proj gives other outputs"):
        train(*SLIGHT)
    assert not list_runs(Path("outputs"))[0].model_dir.exists()


@pytest.mark.parametrize(
    ("saver", "file", "part"),
    [
        ("peft.PeftModel", "adapter_model.safetensors", "lora_B"),
        ("transformers.PreTrainedModel", "model.safetensors", "layers.1.self_attn.q_proj"),
    ],
)
def test_a_tensor_that_changes_on_its_way_to_disk_is_noticed_in_bf16(
    train, monkeypatch, saver, file, part
):
    module, name = saver.split(".")
    real = getattr(__import__(module), name).save_pretrained

    def save_pretrained(model, folder, **options):
        real(model, folder, **options)
        tensors = {key: each.clone() for key, each in load_file(folder / file).items()}
        tensors |= {key: each * 0.99 for key, each in tensors.items() if part in key}
        save_file(tensors, folder / file, {"format": "pt"})

    monkeypatch.setattr(f"{saver}.save_pretrained", save_pretrained)
    with pytest.raises(RunFailed, match=f"has other weights.*{part}"):
        train(*SLIGHT)


def test_a_4_bit_run_is_used_in_4_bits_and_scores_as_it_did(train, cli, models):
    shutil.copytree(models("llama"), "base")
    run = train("model.source=base", "hardware=4bit")
    assert runner.load(run)[0].is_loaded_in_4bit
    base, trained = cli("eval", run.id, "--json").json
    assert base["eval_loss"] == pytest.approx(run.summary.initial_eval_loss, abs=1e-4)
    assert trained["eval_loss"] == pytest.approx(run.summary.eval_loss, abs=1e-4)
    shutil.rmtree("base")
    answer = cli("generate", run.id, "fox", "--max-new-tokens=2")
    assert (answer.status, "model/ is rounded to 4 bits" in answer.err) == (0, True)
