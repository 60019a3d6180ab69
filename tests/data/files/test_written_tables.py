"""A table of predictions that the runner has written reads back with the same cells."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.config.sources import Source
from runner.data.files.writer import write_rows
from runner.data.rows.builder import read_rows


def test_a_file_of_predictions_scores_as_its_input_did(train, cli):
    rows = 'prompt,completion\nred,"- milk\n- eggs"\ngreen,收到，谢谢\n'
    Path("in.csv").write_text(rows, encoding="utf-8-sig")
    run = train()
    first = cli("eval", run.id, "data.eval=in.csv", "--exact-match", "--out=out.csv", "--json").json
    assert Path("out.csv").read_text("utf-8").startswith("\ufeffprompt")
    assert "\"'- milk" in Path("out.csv").read_text("utf-8")
    assert cli("eval", run.id, "data.eval=out.csv", "--exact-match", "--json").json == first


@given(st.lists(st.text("'=+-@ 1a,\"\n\t", min_size=1).map(lambda x: x + "z"), min_size=1))
@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_any_cell_that_we_write_reads_back_as_it_was(tmp_path_factory, suffix, texts):
    file = tmp_path_factory.mktemp("out") / f"out{suffix}"
    write_rows(file, [{"prompt": x, "completion": x} for x in texts], {"prediction": texts}, [])
    rows = read_rows(Source(path=str(file)), note=lambda _: None)
    assert [list(row.fields.values()) for row in rows] == [[text] * 3 for text in texts]


@pytest.mark.parametrize(("title", "answer"), [("note", "'- milk"), (" Prediction", "- milk")])
def test_an_apostrophe_is_text_unless_the_table_has_our_column(here, title, answer):
    Path("rows.csv").write_text(f"prompt,completion,{title}\nred,'- milk,x\n")
    (row,) = read_rows(Source(path="rows.csv"))
    assert row.messages[-1]["content"] == answer
