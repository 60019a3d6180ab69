"""New tokens get initialized and trained rows in the input embedding and in the head."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import tiny
from support.reloading import assert_reloads


@pytest.mark.parametrize("rows", ["new", "all"])
@pytest.mark.parametrize(
    ("kind", "adapter"),
    [("llama", "lora"), ("untied", "dora"), ("phi", "lora"), ("gpt2", "lora"), ("llama", "lokr")],
)
@pytest.mark.sampled(3)
def test_a_new_token_is_trained_in_embedding_and_head_and_can_be_generated(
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


@pytest.mark.parametrize(("kind", "adapter"), [("gpt2", "lora"), ("phi", "lokr")])
def test_whole_embeddings_train_in_bf16_on_a_cpu(train, models, kind, adapter):
    settings = [f"model.source={models(kind)}", f"adapter={adapter}", "vocab.train=all"]
    settings += ["train.max_steps=2", "data.holdout=0"]
    run = train(*settings, "hardware.precision=bf16")
    assert run.summary.exports.keys() == {"adapter", "model"}
    in_float32 = train(*settings)
    assert tiny.losses(run) == pytest.approx(tiny.losses(in_float32), abs=0.05)
    merged = AutoModelForCausalLM.from_pretrained(in_float32.model_dir)
    trained_head = tiny.weights(in_float32)["base_model.model.lm_head.weight"]
    assert torch.equal(merged.lm_head.weight, trained_head)
