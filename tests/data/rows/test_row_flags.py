"""Flags and extra fields in the data are honoured, reported or refused."""

from pathlib import Path

import pytest

from runner.config.sources import Source
from runner.data.rows.builder import read_rows
from runner.data.rows.prompts import read_prompt_rows

from support import tiny
from support.chats import says, trained_answers, user

TOKENIZER = tiny.tokenizer()


@pytest.fixture
def ask(cli, basics):
    def call(command, rows, *settings):
        file = rows if isinstance(rows, str) else tiny.write_rows("given.jsonl", rows)
        recipe = [f"data.train={file}", "data.holdout=0", "data.template=chatml", *settings]
        return cli(command, *basics, *recipe, "--json")

    return call


@pytest.fixture
def trained(ask):
    def call(rows, *settings):
        answers = trained_answers(ask("preview", rows, *settings, "--rows=all").json)
        return [TOKENIZER.decode(ids).removesuffix("<|im_end|>") for _, ids in answers]

    return call


def retried(**flags):
    return [{"messages": [user("2+2?"), says("5") | flags, user("No."), says("4")]}]


def part(text, **flags):
    return {"type": "text", "text": text, **flags}


def ranges(*triples):
    return [{"begin_offset": a, "end_offset": b, "train": on} for a, b, on in triples]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        *(({name: False}, ["4"]) for name in ("train", "training", "loss", "Train")),
        *(({name: 0}, ["4"]) for name in ("weight", "loss_scale", "step_loss_mask")),
        ({"weight": "0.0"}, ["4"]),
        ({"masked": True}, ["4"]),
        ({"content": [part("5", train=False)]}, ["4"]),
        ({"content": [part("5", weight=0)]}, ["4"]),
        ({"train_detail": ranges((0, 0, False))}, ["4"]),
        ({"train_detail": ranges((0, 0, True))}, ["5", "4"]),
        ({"weight": 1, "train": None}, ["5", "4"]),
    ],
)
def test_a_turn_that_is_marked_not_to_train_is_context(trained, flags, expected):
    assert trained(retried(**flags)) == expected


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (retried(weight=0.5), "`weight` is 0.5"),
        (retried(loss_scale=2), "`loss_scale` is 2"),
        (retried(mask=True), "`mask` may mean either"),
        (retried(content=[part("5", train=False), part("6")]), "only a part"),
        (retried(content="five", training_detail=ranges((0, 1, True))), "only a part"),
        (retried(train_detail=[3]), "no list of begin_offset"),
        (retried(train=True, weight=0), "only a part"),
        ([{"messages": [user("a") | {"train": True}, says("b")]}], "a user turn cannot be marked"),
        ([retried()[0] | {"videos": ["lamp.mp4"]}], "only text is trained"),
        ([retried()[0] | {"images": ["lamp.png"]}], "'lamp.png' is missing"),
        ([retried()[0] | {"chosen": "a", "rejected": "b"}], "holds pairs"),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "data.columns.completion=chosen"),
        ([{"query": "a", "response": "b", "rejected_response": "c"}], "holds pairs"),
        ([retried()[0] | {"label": False}], "1 row marked as bad"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, rows, cause):
    answer = ask("check", rows)
    assert (answer.status, cause in answer.err) == (2, True), answer.err


def test_the_choice_of_answers(ask, trained):
    turns = retried()[0]["messages"]
    assert trained([{"prompt": turns[:3], "completion": turns[3:], "system": "Hi"}]) == ["4"]
    assert trained([{"prompt": turns[:1], "completion": turns[1:]}]) == ["5", "4"]
    assert trained(retried(), "data.loss_on=last") == ["4"]
    assert ask("check", retried(train=False), "data.loss_on=all").status == 2
    pair = [{"prompt": "a", "chosen": "b", "rejected": "c"}]
    assert trained(pair, "data.columns.completion=chosen") == ["b"]
    for side in ([says("b")], [user("a"), says("b")]):
        assert trained([pair[0] | {"chosen": side}], "data.columns.completion=chosen") == ["b"]


def test_rows_marked_bad_are_left_out_and_counted(ask, trained):
    Path("kto.csv").write_text("prompt,completion,label\n2+2?,5,FALSE\n2+2?,4,TRUE\n")
    assert trained("kto.csv") == ["4"]
    found = ask("check", "kto.csv").json
    assert (found["rows_read"], found["rows_marked_bad"], found["unused_fields"]) == (2, 1, [])
    assert trained("kto.csv", "data.ignore=label") == ["5", "4"]
    classes = [{"prompt": "a", "completion": "b", "label": 0}]
    assert ask("check", classes).json["unused_fields"] == ["label"]


def test_history_and_context_are_used_in_training_and_in_prompts(ask):
    rows = [{"question": "Why?", "answer": "So.", "context": "A fox.", "history": [["Hi", "Yes"]]}]
    (row,) = read_rows(Source(path=str(tiny.write_rows("qa.jsonl", rows))))
    assert row.messages == [user("Hi"), says("Yes"), user("Why?\n\nA fox."), says("So.")]
    assert read_prompt_rows(Path("qa.jsonl"), {})[0][1].messages == row.messages[:-1]
    other = [{"question": "a", "answer": "b", "history": "smoker", "context": {"c": 1}}]
    assert ask("check", other).json["unused_fields"] == ["history", "context"]


def test_check_and_init_name_every_unused_field(ask, cli):
    rows = [{"text": "a fox"}] * 60 + [{"text": "an owl", "category": "{bird}"}]
    assert ask("check", rows).json["unused_fields"] == ["category"]
    assert "not used: category" in cli("init", "mine", "data.train=given.jsonl").err
    chat = [{"id": 1, "messages": [user("a") | {"lang": "en"}, says("b")]}]
    assert ask("check", chat).json["unused_fields"] == ["id", "lang (of a turn)"]


def test_parts_may_hold_a_value_or_reasoning(trained):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "value": "4"}]
    rows = [{"messages": [user([{"type": "text", "value": "2+2?"}]), says(parts)]}]
    assert trained(rows, "data.reasoning=inline") == ["<think>\nHm.\n</think>\n\n4"]
    assert trained(rows, "data.reasoning=drop") == ["4"]
