"""With the default settings, every token of a row is trained, or else the run stops."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support import tiny


@pytest.fixture
def long_context(here, models):
    shutil.copytree(models("llama"), "long")
    config = json.loads((file := Path("long/config.json")).read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return ["model.source=long", "data.holdout=0"]


@pytest.mark.parametrize("piece", ["the old fox ", "狐狸看见猫", "लोमड़ी बिल्ली ", "лиса видит "])
@pytest.mark.parametrize("name", ["book.txt", "book.jsonl"])
@pytest.mark.sampled(3)
def test_every_token_of_a_long_text_is_trained(cli, basics, long_context, piece, name):
    text = piece * 1500
    Path(name).write_text(text if name.endswith("txt") else json.dumps({"text": text}), "utf-8")
    settings = [*basics, *long_context, f"data.train={name}"]
    rows = cli("preview", *settings, "--rows=all", "--json").json
    assert max(len(row["input_ids"]) for row in rows) <= 2048
    trained = [label for row in rows for label in row["labels"][1:]]
    assert AutoTokenizer.from_pretrained("long").decode(trained, skip_special_tokens=True) == text


def chat_of(words):
    turns = [("user", "the fox"), ("assistant", "the" + " owl" * words)]
    tiny.write_rows("chat.jsonl", [{"messages": [{"role": r, "content": c} for r, c in turns]}])
    return "data.train=chat.jsonl"


def test_a_conversation_is_whole_up_to_the_context(cli, basics, long_context, train):
    settings = [*long_context, chat_of(3000), "train.max_steps=1"]
    (row,) = cli("preview", *basics, *settings, "--json").json
    assert (len(row["labels"]) > 3000, row["labels"][-1]) == (True, tiny.tokenizer().eos_token_id)
    assert train(*settings).summary.tokens_seen == len(row["labels"])
    (cut,) = cli("preview", *basics, *settings, "data.max_length=100", "--json").json
    assert cut["input_ids"] == row["input_ids"][:100]


def test_a_conversation_beyond_the_context_stops_the_run(cli, basics, long_context):
    settings = [*basics, *long_context, chat_of(9000)]
    answer = cli(*settings)
    assert answer.status == 2
    assert all(part in answer.err for part in ("chat.jsonl:1", "8,192", "data.too_long"))
    (cut,) = cli("preview", *settings, "data.too_long=cut", "--json").json
    assert len(cut["input_ids"]) == 8192


def test_a_conversation_that_will_not_fit_is_named_before_the_start(
    cli, basics, long_context, monkeypatch
):
    settings = [*basics, *long_context, chat_of(3000), "train.max_steps=1"]
    shorter = cli("check", *settings, "data.max_length=2048", "--json").json
    memory = (shorter["estimated_peak_memory_mb"] + 1) << 20
    monkeypatch.setattr("runner.model.runtime.memory_bytes", lambda device: memory)
    said = cli(*settings).err
    assert said.index("To make it fit") < said.index("step 1/1")


def test_reasoning_is_trained_where_the_template_has_no_form_for_it(cli, basics):
    answer = {"role": "assistant", "content": "owl", "reasoning_content": "the red fox"}
    tiny.write_rows("chat.jsonl", [{"messages": [{"role": "user", "content": "cat"}, answer]}])
    shown = cli("preview", *basics, "data.train=chat.jsonl").out
    assert "[[<think>\nthe red fox\n</think>\n\nowl</s>]]" in shown


def test_a_window_of_a_series_stays_whole_or_stops_the_run(basics, cli):
    Path("series.csv").write_text("value\n" + "\n".join(str(x % 17) for x in range(400)))
    series = ["data.train={path: series.csv, format: series}", "data.series.history=8"]
    counts = cli("check", *basics, *series, "data.series.horizon=2", "--json").json
    assert (counts["rows_split"], counts["rows_cut"]) == (0, 0)
    answer = cli("check", *basics, *series, "data.max_length=12")
    assert (answer.status, "Lower data.series.history" in answer.err) == (2, True)
