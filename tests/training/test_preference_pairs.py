"""Pairs as people keep them, and runs on them."""

import csv
import json
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from runner.runs.folder import list_runs
from runner.scoring import reference

from support import tiny
from support.interruptions import NOISY, assert_unbroken, stopped
from support.preference_rows import DPO, PAIRS
from support.ranks import STEADY, TWO, assert_matches

TOKENIZER = tiny.tokenizer()


@pytest.fixture(autouse=True)
def pairs(here):
    tiny.write_rows("pairs.jsonl", PAIRS)


@pytest.fixture
def ask(cli, basics):
    def call(command, rows, *settings):
        file = rows if isinstance(rows, str) else tiny.write_rows("given.jsonl", rows)
        recipe = ["objective=dpo", f"data.train={file}", "data.holdout=0", "data.template=chatml"]
        return cli(command, *basics, *recipe, *settings, "--json")

    return call


def turn(role, content):
    return {"role": role, "content": content}


def shown(side):
    """The text before the trained tokens, and those."""
    start = next(n for n, label in enumerate(side["labels"]) if label >= 0)
    trained = [label for label in side["labels"] if label >= 0]
    return TOKENIZER.decode(side["input_ids"][:start]), TOKENIZER.decode(trained)


def chatml(*turns):
    said = "".join(f"<|im_start|>{x['role']}\n{x['content']}<|im_end|>\n" for x in turns)
    return f"<s>{said}<|im_start|>assistant\n"


ASKED, GOOD, BAD = turn("user", "Why?"), turn("assistant", "So."), turn("assistant", "No.")
BEFORE = [turn("user", "Hi"), turn("assistant", "Yes")]
SYSTEM = turn("system", "Be brief")
TEXTS = {"chosen": "So.", "rejected": "No."}
SPELLINGS = {
    "texts": ({"prompt": "Why?", **TEXTS}, []),
    "other case": ({"Prompt": "Why?", "Chosen": "So.", "Rejected": "No."}, []),
    "orca": ({"system": "Be brief", "question": "Why?", **TEXTS}, [SYSTEM]),
    "input": ({"system": "", "input": "Why?", **TEXTS}, []),
    "chats": ({"prompt": [*BEFORE, ASKED], "chosen": [GOOD], "rejected": [BAD]}, BEFORE),
    "whole chats": ({"chosen": [*BEFORE, ASKED, GOOD], "rejected": [*BEFORE, ASKED, BAD]}, BEFORE),
    "whole chats and a system": (
        {"system": "Be brief", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        [SYSTEM],
    ),
    "ultrafeedback": (
        {
            "prompt": "Why?",
            "chosen": [ASKED, GOOD],
            "rejected": [ASKED, BAD],
            "messages": [ASKED, GOOD],
        },
        [],
    ),
    "prompt twice": ({"prompt": "Why?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, []),
    "whole texts": ({"chosen": "Why? So.", "rejected": "Why? No."}, []),
    "transcripts": (
        {
            k: f"\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Why?\n\nAssistant: {x}"
            for k, x in TEXTS.items()
        },
        BEFORE,
    ),
    "a transcript as the prompt": (
        {"prompt": "\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Why?\n\nAssistant:"}
        | {side: f" {text}" for side, text in TEXTS.items()},
        BEFORE,
    ),
    "last question twice": (
        {"prompt": [*BEFORE, ASKED], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        BEFORE,
    ),
    "alpaca": ({"instruction": "Why?", "input": "", "history": [["Hi", "Yes"]], **TEXTS}, BEFORE),
    "sharegpt": (
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            **{side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
        },
        [],
    ),
    "argilla": ({"instruction": "Why?", "chosen_response": "So.", "rejected_response": "No."}, []),
    "swift": ({"messages": [*BEFORE, ASKED, GOOD], "rejected_response": "No."}, BEFORE),
    "old swift": ({"query": "Why?", "response": "So.", "rejected_response": "No."}, []),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.sampled(6)
def test_each_spelling_gives_the_same_pair_in_any_file(ask, name):
    row, before = SPELLINGS[name]
    pq.write_table(pa.Table.from_pylist([row]), "given.parquet")
    with Path("given.csv").open("w", newline="", encoding="utf-8-sig") as file:
        cells = [x if isinstance(x, str) else json.dumps(x) for x in row.values()]
        csv.writer(file).writerows([list(row), cells])
    for given in ([row], "given.parquet", "given.csv"):
        (pair,) = ask("preview", given).json
        assert shown(pair) == (chatml(*before, ASKED), "So.<|im_end|>")
        assert shown(pair["rejected"]) == (chatml(*before, ASKED), "No.<|im_end|>")


def test_own_columns_json_answers_and_sides_of_several_turns(ask):
    columns = "data.columns={prompt:q,chosen:a,rejected:b}"
    (pair,) = ask("preview", [{"q": "Why?", "a": '{"role": 1}', "b": "[1]"}], columns).json
    assert [shown(x)[1] for x in (pair, pair["rejected"])] == [
        '{"role": 1}<|im_end|>',
        "[1]<|im_end|>",
    ]
    longer = [{"chosen": [ASKED, GOOD, *BEFORE], "rejected": [ASKED, BAD]}]
    assert shown(ask("preview", longer).json[0])[1] == "So.<|im_end|>Yes<|im_end|>"
    assert shown(ask("preview", longer, "data.loss_on=last").json[0])[1] == "Yes<|im_end|>"


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        (PAIRS[0], ["objective=sft"], "type objective=dpo"),
        (tiny.CONVERSATIONS[0], [], "type objective=sft"),
        (tiny.TEXTS[0], ["objective=orpo"], "data.columns.chosen=NAME"),
        (PAIRS[0] | {"rejected": " "}, [], "given.jsonl:1: `rejected` is empty"),
        ({"prompt": "a", "rejected": "b"}, [], "chosen is null"),
        ({"chosen": [ASKED, GOOD], "rejected": [BEFORE[0], BAD]}, [], "different prompts"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED]}, [], "`rejected` ends with a user turn"),
        (TEXTS, [], "no common prompt"),
        ({"post": "Which one?", "chosen": "It is A", "rejected": "It is B"}, [], "prompt=post"),
        (tiny.TEXTS[0], ["objective=sft", "metrics=[preference_accuracy]"], "a score of pairs"),
        (tiny.TEXTS[0], ["objective=sft", "data.also_eval.x=pairs.jsonl"], "data.also_eval.x: "),
        ({"messages": [ASKED, BEFORE[1]], **TEXTS}, [], "neither side"),
        (PAIRS[0] | {"videos": ["a.mp4"]}, [], "only text is trained"),
        (PAIRS[0] | {"images": ["a.png"]}, [], "'a.png' is missing"),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, [], "1 had equal sides"),
        (PAIRS[0], ["data.loss_on=all"], "trains only answers"),
        (PAIRS[0], ["objective.gamma=1"], "does not apply to objective=dpo"),
    ],
)
def test_a_mistake_is_named_before_any_weight_loads(ask, row, settings, cause):
    answer = ask("check", [row], *settings)
    assert (answer.status, cause in answer.err) == (2, True), answer.err


@pytest.mark.parametrize(
    ("row", "notice"),
    [
        (SPELLINGS["whole texts"][0], "what both sides start with"),
        ({"prompt": "Why so?", "chosen": "Why so? A", "rejected": "Why so? B"}, "ignore=prompt"),
        (SPELLINGS["prompt twice"][0] | {"prompt": "Hi"}, "used: prompt"),
    ],
)
def test_a_prompt_in_doubt_is_named(ask, row, notice):
    assert notice in ask("check", [row], "metrics=[preference_accuracy]").err


def test_equal_pairs_are_left_out_and_counted(ask):
    long = "the fox " * 30
    rows = [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        {"prompt": "a", "chosen": long + "b", "rejected": long + "c"},
        {"prompt": "a", "chosen": "b", "rejected": long},
        {"prompt": long, "chosen": "b", "rejected": "c"},
    ]
    answer = ask("check", rows, "data.max_length=40")
    names = ("train_examples", "pairs_equal", "rows_cut", "rows_dropped_too_long")
    assert [answer.json[name] for name in names] == [2, 2, 1, 1]
    assert "2 rows left out, as the pair's sides are equal" in answer.err


def test_the_pairs_of_one_prompt_stay_on_one_side_of_the_split(ask):
    rows = [pair | {"rejected": word} for pair in PAIRS for word in tiny.WORDS[:3]]
    found = ask("check", rows, "data.holdout=0.2").json
    assert (found["eval_examples"], found["prompt_overlap"]) == (15, 0)


def test_init_and_preview_know_pairs(cli, models):
    assert (
        cli("init", "mine", "data.train=pairs.jsonl", f"model.source={models('llama')}").status == 0
    )
    assert cli("check", "recipe=mine", "--json").json["objective"] == "dpo"
    assert "pairs.jsonl:1, rejected" in cli("preview", "recipe=mine", "data.holdout=0").out


def plain_scores(cli, run, policy, start):
    """DPO's held-out loss and accuracy, one row at a time through plain transformers."""

    def log_prob(model, side):
        batch = tiny.padded_batch([(side["input_ids"], side["labels"])])
        return -model.eval()(**batch).loss.item() * int((batch["labels"] >= 0).sum())

    held_out = cli("preview", f"recipe={run.path}", "--held-out", "--rows=all", "--json").json
    gains = torch.tensor(
        [[log_prob(policy, x) - log_prob(start, x) for x in (p, p["rejected"])] for p in held_out]
    )
    margins = 0.1 * (gains[:, 0] - gains[:, 1])
    return [
        -torch.nn.functional.logsigmoid(margins).mean().item(),
        float((margins > 0).float().mean()),
    ]


@pytest.mark.parametrize("start", ["base", "whole", "stage", "init_from"])
@pytest.mark.sampled(2)
def test_dpo_is_scored_against_the_model_that_it_starts_from(train, cli, models, start):
    load = AutoModelForCausalLM.from_pretrained
    first = train() if start in ("stage", "init_from") else None
    settings = {"whole": ["adapter=none"], "stage": [f"model.source={first and first.path}"]}
    settings["init_from"] = [f"train.init_from={first and first.path}"]
    run = train(*DPO, "train.learning_rate=2e-3", *settings.get(start, []))
    expected = plain_scores(
        cli, run, load(run.model_dir), load(first.model_dir if first else models("llama"))
    )
    base, again = cli("eval", run.path, "--json").json
    for scores in (run.summary.scores, again):
        assert [scores["eval_loss"], scores["preference_accuracy"]] == pytest.approx(
            expected, abs=1e-4
        )
    for scores in (run.summary.initial_scores, base):
        assert (scores["eval_loss"], scores["preference_accuracy"]) == (
            pytest.approx(math.log(2)),
            0.5,
        )
    assert (expected[1], "perplexity" in again) == (1, False)
    assert tiny.losses(run)[0] == pytest.approx(math.log(2), abs=1e-5)


def test_the_reference_is_taken_once_for_any_adapter_and_leaves_no_trace(train, monkeypatch):
    alone = train(*DPO, "adapter=dora", "output_dir=alone")
    train(*DPO, "adapter.rank=2", "hardware.tokens_per_pass=40", "objective.beta=0.5")
    monkeypatch.setattr(reference, "sums_of", lambda *_: pytest.fail("it was taken again"))
    assert_unbroken(train(*DPO, "adapter=dora"), alone)


@pytest.mark.parametrize(
    "settings",
    [NOISY, ["adapter=none", "train.max_steps=9"], ["objective=orpo", "trainer=sft", *NOISY]],
    ids=["lora", "whole", "orpo"],
)
@pytest.mark.sampled(1)
def test_a_stopped_run_ends_as_an_unbroken_one_even_without_its_cache(train, settings, here):
    stopped(train, 7, *DPO, *settings)
    Path("outputs/.cache").rename("lost")
    run = train(*DPO, *settings)
    assert run.summary.resumed_from == 7
    assert_unbroken(run, train(*DPO, *settings, "output_dir=unbroken"))


def test_two_processes_match_one(train):
    assert_matches(train(*DPO, *STEADY, *TWO), train(*DPO, *STEADY))


@pytest.mark.parametrize(
    "settings",
    [
        ["objective=simpo", "adapter=lokr", "hardware.gradient_checkpointing=true"],
        ["hardware=4bit", "merge=false"],
        ["vocab.tokens=[wolf]"],
        ["model.source=mixtral"],
    ],
    ids=lambda each: each[0],
)
@pytest.mark.sampled(1)
def test_other_adapters_hardware_and_models_learn_pairs(train, cli, models, settings):
    settings = [each.replace("mixtral", str(models("mixtral"))) for each in settings]
    run = train(*DPO, *settings)
    assert run.summary.eval_loss < run.summary.initial_eval_loss - 0.05
    found = cli("eval", run.path, "--json").json[-1]
    assert found["eval_loss"] == pytest.approx(run.summary.eval_loss, abs=1e-3)


def test_the_bases_own_dropout_is_off(train):
    model = tiny.new_model("gpt2")
    model.config.update({"resid_pdrop": 0.5, "attn_pdrop": 0.5})
    model.save_pretrained("noisy")
    TOKENIZER.save_pretrained("noisy")
    run = train(*DPO, "model.source=noisy", "train.max_steps=1")
    assert run.summary.train_loss == pytest.approx(math.log(2), abs=1e-5)
    assert json.loads((run.model_dir / "config.json").read_text())["resid_pdrop"] == 0.5


@pytest.mark.slow
def test_further_sets_metrics_and_the_report(train, cli, basics, models):
    tiny.write_rows("more.jsonl", PAIRS[:4])
    sets = "data.also_eval={more:more.jsonl,plain:rows.jsonl}"
    steer = ["train.best_by=more/eval_loss", "train.keep_best=true", "train.eval_every=2"]
    run = train(*DPO, sets, "metrics=[token_f1]", "data.max_new_tokens=4", *steer)
    scores = run.summary.scores
    assert scores["more/eval_loss"] == pytest.approx(
        min(tiny.losses(run, "more/eval_loss")), abs=1e-4
    )
    assert {"token_f1", "more/preference_accuracy", "plain/token_f1"} <= scores.keys()
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(models("llama")), run.adapter_dir
    )
    rows = cli("preview", *basics, "data.holdout=0", "--rows=all", "--json").json
    loss = model(**tiny.padded_batch([(row["input_ids"], row["labels"]) for row in rows])).loss
    assert scores["plain/eval_loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert cli("report", run.path, "--out=page.html").status == 0
    assert "preference_accuracy" in Path("page.html").read_text().replace("<wbr>", "")


@pytest.mark.slow
def test_a_sweep_ranks_by_loss_only_where_the_losses_mean_the_same(sweep, cli):
    short = ["data.train=pairs.jsonl", "train.max_steps=2", "sweep.workers=1"]
    assert "with held-out loss" in sweep(*short, "objective=dpo", "adapter.rank=2,4").err
    assert "with preference_accuracy" in sweep(*short, "objective=dpo,simpo").err
    runs = [run.path for run in list_runs(Path("outputs"))]
    assert "different meanings" in cli("report", *runs, "--metric=eval_loss").out
