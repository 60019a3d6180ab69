"""Cells, delimiters and quotes in CSV and TSV files."""

from pathlib import Path

import pandas as pd
import pytest

from support.data_files import contents, read, read_as_dicts


def test_csv_cells_stay_the_strings_they_are(here):
    cells = ["NA", "null", "None", "007", "Hello, world", '"Hi," she said']
    assert [row.text for row in read("a.csv", "\n".join(["text", *cells]))] == cells
    assert contents(read("a.csv", 'prompt, completion\nq, "a, b"\n')) == [["q", "a, b"]]


def test_a_csv_row_with_stray_separators_or_quotes_is_reported(here):
    wide, quoted, good = read("a.csv", 'prompt,completion\nq,a,b\n"q" r,a\nq,a\n')
    assert ("3 cells" in wide.reason, quoted.source, good.source) == (True, "a.csv:3", "a.csv:4")


@pytest.mark.parametrize("separator", ["\t", ","])
def test_lines_that_stray_quotes_join_are_named(cli, basics, separator):
    lines = ["question|answer", 'a|"the fox', "b|the owl", 'c|it is 12"', "d|the cat"]
    Path("t.tsv").write_text("\n".join(lines).replace("|", separator))
    for _ in range(2):  # The second time, from the cache.
        answer = cli("check", *basics, "data.train=t.tsv")
        assert "quotes join lines 2 to 4" in answer.err
        assert "quoting:false" in answer.err
    answers = [row["completion"] for row in read_as_dicts("t.tsv", quoting=False)]
    assert answers == ['"the fox', "the owl", 'it is 12"', "the cat"]
    pd.DataFrame({"prompt": ["a"], "completion": ["b\nc"]}).to_csv("t.csv", sep=separator)
    assert (len(read_as_dicts("t.csv", notes := [])), notes) == (1, [])
