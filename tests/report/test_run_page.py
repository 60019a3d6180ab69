"""The page of one run: its table of fields, and its mistakes on another file."""

import json
import re
from pathlib import Path

import pytest

import runner

from support import tiny

COLOURS = {"fox": "red", "owl": "blue"}
ROWS = [
    {"prompt": f"{word} {animal}", "completion": json.dumps({"a": animal, "c": colour})}
    for word in tiny.WORDS
    for animal, colour in COLOURS.items()
]
OTHER = [
    {"prompt": "old fox runs", "completion": '{"c": "red", "a": "fox"}'},
    {"prompt": "big owl", "completion": '{"a": "owl", "c": "green", "<b>": [1, 2]}'},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("fields")
    tiny.write_rows(folder / "train.jsonl", ROWS)
    settings = [f"model.source={models('llama')}", f"data.train={folder}/train.jsonl"]
    settings += [f"output_dir={folder}/out", "tracker=none", "hardware=cpu", "adapter=none"]
    settings += [
        "train.max_steps=120",
        "train.learning_rate=3e-3",
        f"data.eval={folder}/train.jsonl",
    ]
    return runner.run(None, [*settings, "train.best_by=json_f1", "train.eval_every=60"])


def fields_in(path):
    table = Path(path).read_text().partition('id="fields"')[2].partition("</table>")[0]
    rows = [re.findall("<td.*?>(.*?)</td>", row) for row in table.split("<tbody")[1:]]
    return {name: [re.sub("<.*?>", "", cell) for cell in cells] for name, *cells in rows}


def test_the_runs_own_page_has_the_stored_score_of_its_fields(run):
    assert run.summary.scores["json_f1"] == tiny.losses(run, "json_f1")[-1] > 0.5
    fields = fields_in(runner.api.report(run).path)
    assert fields["all fields"][2] == f"{run.summary.scores['json_f1']:.3f}"


def test_another_file_gets_its_own_page_and_changes_nothing(run, cli):
    def stored():
        return {file: file.read_bytes() for file in run.path.glob("*.*") if file.name != "run.log"}

    before = stored()
    tiny.write_rows("other.jsonl", OTHER)
    result = cli("report", run.path, "data.eval=other.jsonl", "--json").json
    expected = {
        "all fields": ["0.750", "0.500", "0.600", "6", "4", "3"],
        "&lt;b&gt;[]": ["–", "0.000", "0.000", "2", "0", "0"],
        "c": ["0.500", "0.500", "0.500", "2", "2", "1"],
        "a": ["1.000", "1.000", "1.000", "2", "2", "2"],
    }
    assert fields_in(result["path"]) == expected
    assert "json_f1 0.6000" in result["verdict"]
    page = Path(result["path"]).read_text()
    assert re.findall(r"other\.jsonl:\d", page) == ["other.jsonl:2"]
    assert "1 row with a trained prompt" in page
    assert fields_in(runner.api.report(run, data=OTHER, out="page.html").path) == expected
    assert (stored(), result["path"] != str(runner.api.report(run).path)) == (before, True)


def test_plain_text_is_reported_by_its_loss(run, cli):
    tiny.write_rows("texts.jsonl", tiny.TEXTS[:3])
    assert cli("report", run.path, "data.eval=texts.jsonl", "--out=page.html").status == 0
    assert Path("page.html").read_text().count("texts.jsonl:") == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["other.jsonl"], "type data.eval=other.jsonl"),
        (["data.eval=other.jsonl", "--out=other.jsonl"], "an input file"),
        (["data.eval=other.jsonl", "--table=md"], "one run and no --table"),
        (["data.eval=other.jsonl", "--metric=chrf"], "chrf is not scored here"),
        (["data.eval=rows.jsonl"], "rows.jsonl:1: json_f1"),
    ],
)
def test_a_mistake_is_named(run, cli, arguments, cause):
    tiny.write_rows("other.jsonl", OTHER)
    answer = cli("report", run.path, *arguments)
    assert (answer.status, cause in answer.err) == (2, True), answer.err
