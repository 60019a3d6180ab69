"""A ranking as a table for a paper, in Markdown, LaTeX and CSV."""

import csv
import io
import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from runner.report import axis_curves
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


def columns_of(ranking):
    rows = csv.reader(io.StringIO(paper_table(ranking, "csv")))
    return {title: cells for title, *cells in zip(*rows, strict=True)}


def test_a_limit_above_the_rows_shows_the_rows_that_were_trained():
    key = "data.max_rows"
    sizes = {16: 16, 64: 40, 256: 40, None: 40}
    trials = [
        trial(str(limit), 1 / (limit or 20), {key: limit}, train_rows=rows, train_examples=3 * rows)
        for limit, rows in sizes.items()
    ]
    ranking = rank(trials, swept=[key])
    assert columns_of(ranking)["train_rows"] == ["16", "40", "40", "40"]
    (curve,) = axis_curves._curves(ranking, key, [])
    assert [point.position for point in curve] == [16, 40, 40, 40]
    (note,) = (note for note in ranking.notes if key in note)
    assert "data.max_rows=64,256 is more than" in note


def test_the_overlap_is_shown_even_if_the_runs_cannot_be_ranked():
    leaky = trial("a", 1.0, {RANK: 4}, overlap={"": 7, "more": 2})
    ranking = rank([leaky, trial("b", 2.0, {RANK: 8}, lineage={"held_out_hash": "other"})])
    assert not ranking.winner
    assert "Up to 7 rows of the held-out set" in ranking.notes[0]
    columns = columns_of(ranking)
    assert (columns["overlap"], columns["more/overlap"]) == (["7", "0"], ["2", "0"])


def test_other_data_and_base_models_are_shown_beside_the_key_that_tells_runs_apart():
    def run(size, base, digest):
        lineage = {"base_model": base, "base_revision": base, "data_hashes": {"/x/a.csv": digest}}
        return trial(str(size), 1.0, {RANK: size}, lineage=lineage)

    ranking = rank([run(4, "small", "1"), run(8, "large", "2")])
    columns = columns_of(ranking)
    assert columns["base model"] == ["small", "large"]
    assert len({name for name in columns["data"] if name.startswith("a.csv (")}) == 2
    assert "differ in their data and their base model" in ranking.notes[-1]
    assert list(columns_of(rank([run(4, "small", "1"), run(8, "small", "1")])))[:2] == [
        RANK,
        "seeds",
    ]
