"""A ranking as a table for a paper, in Markdown, LaTeX and CSV."""

import csv
import io
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from runner.report.paper_table import paper_table
from runner.sweeps.ranking import rank

from support.rankings import RANK, seeds, trial

TEXTS = st.text("a_é*`[]()<>|&~$#%{}^\\!-=,'\"", min_size=1)


def two_settings(text):
    return rank([trial("a", 1.0, {"data.system": text}), trial("b", 2.0, {"data.system": "plain"})])


def test_rows_follow_the_axis_and_leave_out_what_is_unfinished():
    paused = trial("p", 0.5, {RANK: 8}, status="paused")
    trials = [*seeds("a", [1.0, 2.0], {RANK: 16}), *seeds("b", [3.0], {RANK: 4}), paused]
    assert paper_table(rank(trials), "md").splitlines() == [
        "| adapter.rank | seeds |       eval_loss |",
        "| ------------ | ----: | --------------: |",
        "| 4            |     1 |          3.0000 |",
        "| 16           |     2 | 1.5000 ± 0.7071 |",
    ]
    assert r"16           &     2 & $1.5000 \pm 0.7071$ \\" in paper_table(rank(trials), "tex")


@given(TEXTS)
def test_markdown_renders_a_users_text_as_that_text(text):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(paper_table(two_settings(text), "md"))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert len(cells) == 9
    assert [(part.type, part.content) for part in cells[3]] == [("text", text)]


@given(TEXTS)
def test_latex_gets_no_command_from_a_users_text(text):
    row = paper_table(two_settings(text), "tex").splitlines()[5]
    cell = row.partition(" & ")[0]
    escapes = r"\\[{}$&#_%]|\\text(backslash|ascii\w+|less|greater|bar)\{\}|\{[*[]?\}"
    assert not set(re.sub(escapes, "", cell)) & set("\\{}$&#_%^~<>|`[*")
    assert "--" not in cell


def test_csv_keeps_a_formula_and_a_comma_as_text():
    rows = list(csv.reader(io.StringIO(paper_table(two_settings("=SUM(1,2)"), "csv"))))
    assert rows[:2] == [
        ["data.system", "seeds", "eval_loss_mean", "eval_loss_std"],
        ["'=SUM(1,2)", "1", "1.0", ""],
    ]
