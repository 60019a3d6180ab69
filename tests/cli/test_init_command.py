"""The `init` command writes a recipe that runs, and recognises a table of labels."""

import pytest

from runner.config.compose import compose

from support import tiny


def test_init_writes_a_runnable_recipe_and_overwrites_nothing(cli):
    assert (
        cli("init", "mine", "data.train=rows.jsonl", "adapter=dora", "train.max_steps=5").status
        == 0
    )
    recipe = compose(["recipe=mine"]).recipe
    assert (recipe.adapter.dora, recipe.train.max_steps, recipe.data.train[0].path) == (
        True,
        5,
        "rows.jsonl",
    )
    assert "Instruct" in recipe.model.source[0]
    assert "25 rows of prompt_completion" in cli("recipes", "--json").json["recipe"]["mine"]
    assert cli("init", "mine").status == 2
    assert cli("init", "longer", "recipe=mine", "train.epochs=9").status == 0
    assert compose(["recipe=longer"]).recipe.train == recipe.train.model_copy(
        update={"max_steps": None, "epochs": 9}
    )


def rows_with(**columns):
    return [{name: make(n) for name, make in columns.items()} for n in range(30)]


def words(n):
    return f"Ticket number {n} about something"


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        (rows_with(text=words, category=lambda n: "ab"[n % 2]), ("text", "category")),
        (rows_with(id=str, Review=words, Stars=lambda n: n % 5), ("Review", "Stars")),
        (
            rows_with(text=words, label=lambda n: n % 2, label_text=lambda n: "ab"[n % 2]),
            ("text", "label_text"),
        ),
        (
            rows_with(sentence=words, label=lambda n: n % 2 > 0, user_id=lambda n: n % 3),
            ("sentence", "label"),
        ),
        (rows_with(question=words, answer=lambda n: ["yes", "no"][n % 2]), ()),
        (rows_with(text=words, source=lambda n: "ab"[n % 2]), None),
        (rows_with(text=words, category=str), None),
        (rows_with(question=words, answer=lambda n: f"<think>So.</think>{n % 2}"), None),
        (rows_with(question=words, answer=words, category=lambda n: "ab"[n % 2]), None),
    ],
)
def test_init_recognises_labels(cli, rows, columns):
    tiny.write_rows("data.jsonl", rows)
    assert cli("init", "mine", "data.train=data.jsonl").status == 0
    recipe = compose(["recipe=mine"]).recipe
    assert tuple(recipe.data.columns.values()) == (columns or ())
    expected = (
        (None, [], "auto")
        if columns is None
        else ("auto", ["exact_match", "macro_f1"], "exact_match")
    )
    assert (recipe.data.choices, recipe.metrics, recipe.sweep.metric) == expected


def test_init_asks_which_of_two_columns_is_the_label(cli):
    tiny.write_rows(
        "data.jsonl",
        rows_with(text=words, topic=lambda n: "ab"[n % 2], sentiment=lambda n: "xyz"[n % 3]),
    )
    assert (
        "'topic', 'sentiment' could be the label" in cli("init", "a", "data.train=data.jsonl").err
    )
    assert "choices" not in cli("init", "b", "data.train=data.jsonl", "data.format=text").out


@pytest.mark.parametrize("model", ["snip", "snip_llama"])
def test_init_gives_a_model_from_scratch_no_adapter(cli, model):
    answer = cli("init", "mine", "data.train=rows.jsonl", f"model={model}")
    assert answer.status == 0, answer.err
    assert compose(["recipe=mine"]).recipe.adapter.kind == "none"


def label(n):
    return ["damage", "delivery"][n % 2]


def annotations(choices):
    result = {"value": {"choices": choices}, "from_name": "topic", "type": "choices"}
    return [{"result": [result], "completed_by": len(choices[0])}]


LABEL_IN_EXPORT = "annotations.0.result.0.value.choices"


@pytest.mark.parametrize(
    ("rows", "columns", "metric"),
    [
        (
            rows_with(text=words, kind=label, annotator=lambda n: n % 3),
            ("text", "kind"),
            "exact_match",
        ),
        (rows_with(text=words, updated_by=label, labelledBy=label, lead_time=label), (), "auto"),
        (
            rows_with(
                annotations=lambda n: annotations([label(n)]),
                data=lambda n: {"text": words(n)},
                updated_by=lambda n: n % 2,
            ),
            ("data.text", f"{LABEL_IN_EXPORT}.0"),
            "exact_match",
        ),
        (
            rows_with(
                annotations=lambda n: annotations([label(n), "late"][: 1 + n // 29]),
                data=lambda n: {"text": words(n)},
            ),
            ("data.text", LABEL_IN_EXPORT),
            "json_f1",
        ),
        (
            rows_with(text=words, labels=lambda n: ["a", "b"][: n % 3], annotator=label),
            ("text", "labels"),
            "json_f1",
        ),
        (
            rows_with(request=lambda n: {"text": words(n)}, slots=lambda n: {label(n): n}),
            ("request.text", "slots"),
            "json_f1",
        ),
        (rows_with(question=words, answer=lambda n: {"kind": label(n)}), (), "json_f1"),
        (rows_with(question=words, answer=lambda n: f'{{"n": {n}}}'), (), "json_f1"),
        (
            rows_with(text=words, meta=lambda n: {"set": label(n)}, vector=lambda n: [n, 1]),
            (),
            "auto",
        ),
        (
            rows_with(
                premise=words, hypothesis=lambda n: f"So {n}", explanation=words, label=label
            ),
            ("premise: {premise}\nhypothesis: {hypothesis}", "label"),
            "exact_match",
        ),
    ],
)
def test_init_finds_every_text_and_the_answer_and_never_takes_metadata(cli, rows, columns, metric):
    tiny.write_rows("data.jsonl", rows)
    answer = cli("init", "mine", "data.train=data.jsonl")
    assert answer.status == 0, answer.err
    recipe = compose(["recipe=mine"]).recipe
    assert (tuple(recipe.data.columns.values()), recipe.sweep.metric) == (columns, metric)
    is_structured = metric == "json_f1"
    assert (recipe.data.schema == "auto", "json_f1" in recipe.metrics) == (is_structured,) * 2


@pytest.mark.parametrize(
    ("rows", "question"),
    [
        (
            rows_with(text=words, topic=lambda n: label(n) if n else {"choices": ["a", "b"]}),
            "`topic` holds one label in some rows",
        ),
        (
            rows_with(text=words, intent=label, slots=lambda n: {"a": words(n)[:9] + str(n)}),
            "'intent', 'slots' could be the answer",
        ),
        (
            rows_with(
                passage=words, query=lambda n: f"SELECT {n}", tokens=lambda n: ["a", label(n)]
            ),
            "'tokens', 'query' could be the answer",
        ),
        (
            rows_with(wish=words, sql=lambda n: f"SELECT {n}", complexity=label),
            "'complexity', 'sql' could be the answer",
        ),
    ],
)
def test_init_asks_about_answers_of_several_kinds(cli, rows, question):
    tiny.write_rows("data.jsonl", rows)
    assert question in cli("init", "mine", "data.train=data.jsonl").err


def test_init_keeps_the_path_beside_another_key_of_the_source(cli, here):
    (here / "a.tsv").write_text("".join(f"{label(n)}\t{words(n)}\n" for n in range(30)))
    assert cli("init", "mine", "data.train=a.tsv", "data.train.names=[label,text]").status == 0
    data = compose(["recipe=mine"]).recipe.data
    assert (data.train[0].path, data.train[0].names, data.choices) == (
        "a.tsv",
        ["label", "text"],
        "auto",
    )
