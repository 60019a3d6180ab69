"""An export reads and writes text as its run did, whatever tokenizer and settings the base has."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from runner.errors import RunFailed
from runner.export import companion_files

from support import families, tiny
from support.family_checks import assert_transformers_4_reads_alike

LEARN = ["adapter=none", "data.holdout=0", "train.max_steps=40", "train.learning_rate=5e-3"]


@pytest.fixture
def base(here):
    return families.save_family("llama", "base")


def greedy(folder, ids, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder)
    for _ in range(tokens):
        ids = [*ids, int(model(torch.tensor([ids])).logits[0, -1].argmax())]
    return ids[-tokens:]


@pytest.mark.parametrize("adapter", ["none", "lora"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.9, "top_p": 0.6},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "no_repeat_ngram_size": 1, "repetition_penalty": 5.0},
        {"suppress_tokens": list(range(2, 300)), "min_new_tokens": 50, "forced_eos_token_id": 309},
    ],
)
@pytest.mark.sampled(3)
def test_the_bases_decoding_settings_are_kept_and_steer_nothing(
    settings, adapter, base, train, cli
):
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": 1} | settings))
    tiny.write_rows("texts.jsonl", tiny.TEXTS)
    run = train("model.source=base", "data.train=texts.jsonl", f"adapter={adapter}")
    assert (
        json.loads((run.model_dir / "generation_config.json").read_text()).items()
        >= settings.items()
    )
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    expected = greedy(run.model_dir, tokenizer("the fox").input_ids, 6)
    expected = expected[: [*expected, 1].index(1)]
    answer = cli("generate", run.id, "the fox", "--temperature=0", "--max-new-tokens=6", "--json")
    assert answer.json["text"] == tokenizer.decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("adapter", ["none", "lora"])
def test_the_export_splits_text_as_training_did(legacy, adapter, base, basics, cli, train):
    families.save_sentencepiece_tokenizer(base, legacy)
    settings = ["model.source=base", "data.template=plain", "data.holdout=0", f"adapter={adapter}"]
    rows, run = cli("preview", *basics, *settings, "--json").json, train(*settings)
    folders = [run.model_dir, run.adapter_dir] if adapter == "lora" else [run.model_dir]
    for folder in folders:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        for row, source in zip(rows, tiny.CONVERSATIONS, strict=False):
            asked = [{"role": "user", "content": source["prompt"]}]
            served = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
            assert row["input_ids"][: row["labels"].count(-100)] == served
            whole = "<s>" + source["prompt"] + source["completion"] + "</s>"
            assert tokenizer.decode(row["input_ids"]).replace("<s> ", "<s>") == whole


def test_a_tokenizer_that_changes_on_its_way_to_disk_is_noticed(base, train, monkeypatch):
    families.save_sentencepiece_tokenizer(base, legacy=True)

    def forget_legacy(tokenizer, folder, origin):
        tokenizer.save_pretrained(folder)
        settings = json.loads((file := folder / "tokenizer_config.json").read_text())
        file.write_text(json.dumps(settings | {"legacy": False}))

    monkeypatch.setattr(companion_files, "save_tokenizer", forget_legacy)
    with pytest.raises(RunFailed, match="another tokenizer: it differs in ids"):
        train("model.source=base")


def only_tokenizer_model(base):
    for file in base.glob("tokenizer*"):
        file.unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(row["text"] for row in tiny.TEXTS),
        model_prefix=str(base / "tokenizer"),
        **{"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "minloglevel": 2},
    )
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return sentencepiece.SentencePieceProcessor(str(base / "tokenizer.model"))


@pytest.mark.parametrize("with_settings", [True, False])
def test_a_base_with_only_tokenizer_model_loads_and_keeps_it(base, train, with_settings):
    reference = only_tokenizer_model(base)
    text = "the red fox sees 2 owls"
    expected = reference.encode(text)
    if not with_settings:  # Transformers then adds no space at the start.
        (base / "tokenizer_config.json").unlink()
        expected = AutoTokenizer.from_pretrained(base)(text, add_special_tokens=False).input_ids
    run = train("model.source=base")
    assert (run.model_dir / "tokenizer.model").read_bytes() == (
        base / "tokenizer.model"
    ).read_bytes()
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    assert tokenizer(text, add_special_tokens=False).input_ids == expected


@pytest.mark.families
@pytest.mark.parametrize("kind", ["legacy", "sentencepiece", "tokenizer.model", "scratch"])
def test_transformers_4_reads_each_kind_of_tokenizer(kind, base, train):
    settings = ["model.source=base", "vocab.tokens=[wolf]"]
    if kind == "tokenizer.model":
        only_tokenizer_model(base)
    elif kind == "scratch":
        settings = ["model.source=null", "model=snip", "adapter=none"]
    else:
        families.save_sentencepiece_tokenizer(base, legacy=kind == "legacy")
    assert_transformers_4_reads_alike("llama", train(*settings).model_dir)


def test_the_config_keeps_the_bases_own_spelling(base, train):
    config = json.loads((base / "config.json").read_text())
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 100000, "rope_scaling": None, "torch_dtype": "bfloat16"}
    (base / "config.json").write_text(json.dumps(config))
    many = ",".join(f"token{n}" for n in range(60))
    run = train("model.source=base", f"vocab.tokens=[{many}]")
    changes = {
        "vocab_size": len(tiny.tokenizer()) + 60,
        "dtype": "float32",
        "torch_dtype": "float32",
    }
    assert json.loads((run.model_dir / "config.json").read_text()) == config | changes


def test_a_token_that_would_decode_to_other_text_is_refused(cli, basics):
    answer = cli(*basics, "vocab.tokens=['café']")
    assert (answer.status, "'café' as 'caf\ufffd'" in answer.err) == (2, True)
    assert not list(Path("outputs").glob("run/*"))
    assert cli("check", *basics, "vocab.tokens=['日本','a b']").status == 0


@pytest.mark.parametrize("legacy", [True, False])
def test_a_space_after_new_tokens_is_warned_of(legacy, base, basics, cli):
    families.save_sentencepiece_tokenizer(base, legacy)
    answer = cli("check", *basics, "model.source=base", "vocab.tokens=[zorb]")
    assert ("will come back as" in answer.err) == legacy


def test_a_continuation_keeps_its_first_space(base, train, cli):
    families.save_sentencepiece_tokenizer(base, legacy=False)
    tiny.write_rows("one.jsonl", [{"text": "the red fox sees the öld owl"}])
    run = train("model.source=base", "data.train=one.jsonl", *LEARN)
    asked = ["generate", run.id, "the red fox", "--temperature=0"]
    assert cli(*asked).out == "the red fox sees the öld owl\n"
    assert cli(*asked, "--json").json["text"] == " sees the öld owl"


def test_chat_tokens_that_the_base_never_learnt_are_trained(models, basics, cli, train):
    shutil.copytree(models("untied"), "base")
    model, marks = AutoModelForCausalLM.from_pretrained("base"), ["<|im_start|>", "<|im_end|>"]
    ids = tiny.tokenizer().convert_tokens_to_ids(tiny.MARKS)
    settings = ["model.source=base", "data.template=chatml"]
    assert cli("check", *basics, *settings, "--json").json["untrained_tokens"] == []
    with torch.no_grad():
        model.lm_head.weight[ids] = model.lm_head.weight[ids[0]].clone()
    model.save_pretrained("base")
    assert cli("check", *basics, *settings, "--json").json["untrained_tokens"] == marks
    frozen = cli(*basics, *settings, "vocab.untrained=freeze", "--json")
    assert "these rows stay frozen" in frozen.err
    merged = AutoModelForCausalLM.from_pretrained(Path(frozen.json["path"], "model"))
    assert torch.equal(merged.lm_head.weight, model.lm_head.weight)
    going_on = train(*settings, f"train.init_from={frozen.json['path']}").summary
    assert going_on.initial_eval_loss == pytest.approx(frozen.json["eval_loss"])
    by_hand = train(*settings, 'vocab.tokens=["<|im_start|>","<|im_end|>"]')
    run = train(*settings)
    tiny.assert_same_weights(run, by_hand)
    shutil.rmtree(run.adapter_dir)
    shutil.rmtree(run.model_dir)
    assert cli("merge", run.id).status == 0
    trained = AutoModelForCausalLM.from_pretrained(run.model_dir).lm_head.weight
    assert (trained != model.lm_head.weight).any(1).nonzero().flatten().tolist() == ids[:2]
    assert AutoTokenizer.from_pretrained(run.model_dir).decode(ids, skip_special_tokens=True) == ""
