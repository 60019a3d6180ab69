"""A classifier on its way through a DPO stage, `eval` and `export`."""

import json
import re
from pathlib import Path

import pytest

from runner.config.compose import compose
from runner.export import gguf
from runner.runs import checksums

from support import tiny

LABELS = ["red", 'a "b" \\', "${oc.env:HOME}"]


TEXTS = [f"the fox {'ran ' * n}home" for n in range(12)]


ROWS = [{"text": text, "category": LABELS[n % 3]} for n, text in enumerate(TEXTS)]


COLUMNS = "data.columns={prompt:text,completion:category}"


@pytest.fixture
def classifier(train):
    tiny.write_rows("tickets.jsonl", ROWS)
    tiny.write_rows("test.jsonl", [row | {"text": f"a {row['text']}"} for row in ROWS[:4]])
    return train("data.train=tickets.jsonl", COLUMNS, "data.choices=auto", "metrics=[exact_match]")


def init_stage(cli, base, name="better", chosen=None):
    pairs = [
        {"prompt": row["text"], "chosen": chosen or row["category"], "rejected": "blue"}
        for row in ROWS
    ]
    tiny.write_rows("pairs.jsonl", pairs)
    own = ["train.max_steps=2", "hardware.device=cpu", "tracker=none"]
    return cli("init", name, "data.train=pairs.jsonl", f"model.source={base}", *own)


@pytest.mark.slow
def test_a_stage_on_a_cleaned_classifier_is_one_and_reads_its_files(classifier, cli):
    assert cli("clean", "--yes").status == 0
    assert not classifier.model_dir.exists()
    init_stage(cli, classifier.id)
    assert compose(["recipe=better"]).recipe.data.choices == sorted(LABELS)
    stage = cli("recipe=better", "--json").json["id"]
    assert cli("generate", stage, "a lamp").out.strip() in LABELS
    command = ["eval", classifier.id, stage, "data.eval=test.jsonl"]
    _, parent, base, child = cli(*command, "--json").json
    for score in ("eval_loss", "exact_match"):  # The stage's base is the classifier.
        assert base[score] == pytest.approx(parent[score], abs=1e-5)
    assert "eval_loss" in child["p_values"][classifier.id]
    shown = cli(*command)
    assert f"base of {stage}" in shown.out
    assert "too few rows: 4" in shown.out
    assert "was trained on" not in shown.err
    page = Path(cli("report", stage, "--json").json["path"]).read_text()
    assert f"from run {classifier.id}" in page


def test_init_says_what_a_stage_does_not_get(classifier, cli):
    assert "are not kept" in init_stage(cli, classifier.id, chosen="green").err
    assert not compose(["recipe=better"]).recipe.data.choices
    assert "RUN is no run or folder" in init_stage(cli, "RUN", "other").err


def test_eval_counts_the_rows_that_were_trained_on(classifier, cli):
    trained = len(ROWS) - classifier.summary.eval_examples
    answer = cli("eval", classifier.id, "data.eval=tickets.jsonl")
    assert f"{trained} rows with a prompt that {classifier.id} was trained on" in answer.err


def test_labels_that_are_read_as_plain_text_are_named(train, cli, basics):
    tiny.write_rows("tickets.jsonl", ROWS)
    advice = r"not used: category\..*data.columns.prompt=NAME data.columns.completion=NAME"
    assert re.search(advice, cli("eval", train().id, "data.eval=tickets.jsonl").err)
    assert re.search(advice, cli(*basics, "data.train=tickets.jsonl").err)


def test_the_grammar_spells_each_choice_and_goes_with_them(classifier, train, cli):
    (folder := classifier.path / "gguf").mkdir()  # As a converter has left it.
    for name in (gguf.WEIGHTS, gguf.MODELFILE):
        (folder / name).write_text(name)
    checksums.seal(folder)
    rule = Path(cli("export", classifier.id, "--json").json["grammar"]).read_text()
    spelt = rule.removeprefix("root ::= ").replace("\\x", "\\u00").split(" | ")
    assert list(map(json.loads, spelt)) == sorted(LABELS)
    assert train("data.train=tickets.jsonl", COLUMNS).id == classifier.id
    assert cli("export", classifier.id, "--json").json["grammar"] is None
    assert not (folder / gguf.GRAMMAR).exists()
