"""The files of predictions that `eval --out` and `generate --out` write."""

import csv
import datetime
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import runner
from runner.data.files.writer import table_cell
from runner.generation import generator

from support import tiny
from support.tickets import table, write_tickets

ROWS = [
    {"id": "007", "text": 'the "old",\nfox', "category": "red", "n": 2**60 + 1, "more": {"a": [1]}},
    {
        "id": "-5",
        "text": "=owl()",
        "category": "blue",
        "n": 1.5,
        "more": None,
        "prediction": "mine",
    },
]


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("tickets")
    write_tickets(folder / "train.csv", 12)
    settings = [
        f"model.source={models('llama')}",
        f"data.train={folder}/train.csv",
        f"output_dir={folder}/out",
    ]
    settings += ["data.columns={prompt:text,completion:category}", "data.choices=[red,blue,'=1+1']"]
    return runner.run(None, [*settings, "train.max_steps=1", "tracker=none", "hardware=cpu"])


@pytest.fixture(params=["eval", "generate"])
def write(request, run, cli):
    flag = "data.eval=" if request.param == "eval" else "--file="
    return lambda file, out: cli(request.param, run.path, f"{flag}{file}", f"--out={out}")


@pytest.mark.parametrize(
    ("value", "cell"),
    [
        *(
            (text, text)
            for text in ["007", "-5", "+1.5e3", "-1,5", "-3 %", "-", "---", "a=b", "'x", " "]
        ),
        *(
            (text, f"'{text}")
            for text in ["=1+1", "+49 30 1", "-a", "- item", "@SUM(A1)", "\t=1", "-1+2"]
        ),
        (-5, "-5"),
        (None, ""),
        (True, "true"),
        ({"é": [1]}, '{"é": [1]}'),
    ],
)
def test_only_a_formula_is_escaped(value, cell):
    assert table_cell(value) == cell


def test_json_rows_come_back_as_they_were(write):
    tiny.write_rows("in.jsonl", ROWS)
    assert "the new one is `prediction_2`" in write("in.jsonl", "out.jsonl").err
    found = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert {row.pop("prediction_2") for row in found} <= {"red", "blue", "=1+1"}
    assert all(0 < row.pop("confidence") <= 1 for row in found)
    assert found == ROWS
    write("in.jsonl", "new/out.csv")
    first, second = table("new/out.csv")
    assert list(first.values())[:6] == [
        "007",
        ROWS[0]["text"],
        "red",
        str(2**60 + 1),
        '{"a": [1]}',
        "",
    ]
    assert list(second.values())[:6] == ["-5", "'=owl()", "blue", "1.5", "", "mine"]
    write("in.jsonl", "out.parquet")
    assert pq.read_table("out.parquet")["n"].to_pylist() == [str(2**60 + 1), "1.5"]


def plain_confidences(run, text, choices):
    """Each choice's probability by plain transformers, with a softmax over the allowed tokens."""
    model = AutoModelForCausalLM.from_pretrained(run.model_dir)
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    asked = [{"role": "user", "content": text}]
    start = len(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"])
    chats = [[*asked, {"role": "assistant", "content": choice}] for choice in choices]
    rows = tokenizer.apply_chat_template(chats)["input_ids"]
    shares = dict.fromkeys(choices, 1.0)
    for choice, ids in zip(choices, rows, strict=True):
        logits = model(torch.tensor([ids])).logits[0]
        for place in range(start, len(ids)):
            allowed = list({row[place] for row in rows if row[:place] == ids[:place]})
            shares[choice] *= (
                logits[place - 1, allowed].softmax(0)[allowed.index(ids[place])].item()
            )
    return shares


def test_confidence_is_the_answers_probability_among_the_choices(run, cli):
    write_tickets("in.csv", 3)
    choices = ["red", "red fox", "red owl", "blue", "blue fox", "blue owl"]
    for _ in range(2):  # The second time, the answers come from the cache.
        rows = runner.evaluate(
            run, {"data.choices": choices}, data=Path("in.csv"), predictions=True
        ).predictions
        for row in rows:
            shares = plain_confidences(run, row["text"], choices)
            assert sum(shares.values()) == pytest.approx(1)
            assert row["confidence"] == pytest.approx(shares[row["prediction"]], abs=1e-4)
    cli("generate", run.path, "--file=in.csv", "--out=out.json", "--temperature=5")
    for row in json.loads(Path("out.json").read_text()):
        shares = plain_confidences(run, row["text"], ["red", "blue", "=1+1"])
        assert row["confidence"] == pytest.approx(shares[row["prediction"]], abs=1e-4)
    reply = runner.generate(run, row["text"])
    assert reply.confidence == pytest.approx(shares[reply.text], abs=1e-4)
    assert runner.generate(run, "fox", any_answer=True, max_new_tokens=1).confidence is None


def test_each_row_has_its_scores_and_keeps_its_own_columns(run, cli):
    Path("mine.py").write_text("def size(answer, row):\n    return -len(row['text'])\n")
    own = {"Confidence": "high", "exact_match": "mine"}
    rows = [
        {"text": "fox " * n + "owl", "category": ["red", "blue"][n % 2]} | own for n in range(6)
    ]
    tiny.write_rows("in.jsonl", rows)
    metrics = "metrics=[exact_match,macro_f1,{_target_:mine.size,name:system}]"
    first = cli("eval", run.path, "data.eval=in.jsonl", metrics, "--out=out.jsonl", "--json").json
    found = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    for row, given in zip(found, rows, strict=True):
        is_right = row["prediction"] == row["category"]
        added = {"exact_match_2": is_right, "macro_f1": is_right, "system_score": -len(row["text"])}
        assert row == given | added | {name: row[name] for name in ("prediction", "confidence_2")}
    assert runner.evaluate(run, ["data.eval=in.jsonl", metrics]).predictions == found
    assert cli("eval", run.path, "data.eval=out.jsonl", metrics, "--json").json == first


def test_parquet_keeps_every_column_and_its_type(write):
    day, small = [datetime.date(2020, 1, 2), None], pa.array([1, None], pa.int8())
    given = pa.table({"text": ["fox", "owl"], "category": ["red", "blue"], "day": day, "n": small})
    pq.write_table(given, "in.parquet")
    assert write("in.parquet", "out.parquet").status == 0
    assert pq.read_table("out.parquet").drop_columns(["prediction", "confidence"]) == given


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("in.csv", "an input file"),
        ("out.xlsx", "ends in one of"),
        ("in.csv/out.csv", "not a folder"),
    ],
)
def test_a_bad_destination_is_refused_first(write, out, cause):
    write_tickets("in.csv", 3)
    answer = write("in.csv", out)
    assert (answer.status, cause in answer.err, len(table("in.csv")[0])) == (2, True, 3)


def test_rows_without_a_prompt_keep_their_place(run, cli):
    Path("in.csv").write_text("Nr;Frage\n01;fox\n02;\n03;owl\n")
    cli("generate", run.path, "--file=in.csv", "--column=frage", "--out=out.tsv", "--compare")
    rows = list(csv.reader(Path("out.tsv").read_text().splitlines(), delimiter="\t"))
    assert rows[0] == [
        "Nr",
        "Frage",
        "prediction",
        "confidence",
        "base_prediction",
        "base_confidence",
    ]
    assert [(row[0], any(row[2:4]), any(row[4:])) for row in rows[1:]] == [
        ("01", True, True),
        ("02", False, False),
        ("03", True, True),
    ]
    assert (
        "no field 'ask' among 'Nr', 'Frage'"
        in cli("generate", run.path, "--file=in.csv", "--column=ask").err
    )


def test_a_table_saved_as_text_is_read_by_the_runs_columns(run, cli):
    Path("in.txt").write_text("text\tcategory\nfox\tred\n", encoding="utf-16")
    assert [row["prompt"] for row in cli("generate", run.path, "--file=in.txt", "--json").json] == [
        "fox"
    ]


def test_a_stopped_job_resumes(run, cli, monkeypatch):
    write_tickets("in.csv", 9)
    command = [
        "generate",
        run.path,
        "--file=in.csv",
        "--any-answer",
        "--temperature=1",
        "--max-new-tokens=4",
    ]
    cli(*command, "--out=whole.csv")
    monkeypatch.setattr(generator, "_ROWS_AT_A_TIME", 4)
    with monkeypatch.context() as patch:
        patch.setattr(
            generator.Generator, "reply", lambda *_: (_ for _ in ()).throw(OSError("cut"))
        )
        assert (cli(*command, "--out=out.csv").status, Path("out.csv").exists()) == (1, False)
    assert "9 rows; 4 are kept" in cli(*command, "--out=out.csv").err
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()
    assert not list(Path().glob(".*partial"))
