"""A ranking as a terminal table and as CSV."""

import subprocess
import sys

import pytest

from runner.sweeps.ranking import rank

from support.rankings import RANK, RATE, csv_rows, seeds, shown, trial, unopened


def test_the_table_fits_80_columns_with_whole_ids():
    trials = [
        each
        for n in range(12)
        for each in seeds(f"r{n:011x}", [2.0, 2.5], {RANK: 2**n, RATE: 0.0003125 * (n + 1)})
    ]
    trials[0].summary.status, trials[1].summary.elapsed_seconds = "interrupted", 754.0
    text = shown(rank(trials, swept=[RANK, RATE]))
    assert all(each.summary.id in text for each in trials)
    assert "…" not in text


def test_the_table_shows_users_text_as_it_is():
    key, markup = "train.args.[b]", "[/red]\x1b[2J"
    text = shown(rank([trial("a", 1.0, {key: markup}), unopened(markup, {key: "[link=x]"})]))
    assert text.count(r"[/red]\x1b[2J") == 2
    assert "[b]" in text
    assert "[link=x]" in text


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"])
def test_formulas_stay_text_in_the_csv(text):
    trials = [
        trial("a", 1.25, {"data.template": text, "train.args.shift": -0.5}, path=text),
        unopened(text, {"data.template": 'two\rlines, "quoted"', "train.args.shift": -2}),
    ]
    first, failed = csv_rows(rank(trials))
    assert first["data.template"] == first["path"] == failed["error"] == "'" + text
    assert (first["train.args.shift"], failed["train.args.shift"]) == ("-0.5", "-2")
    assert (first["rank"], first["eval_loss"], failed["rank"], failed["id"]) == (
        "1",
        "1.25",
        "",
        "",
    )
    assert failed["data.template"] == 'two\rlines, "quoted"'


def test_ranking_and_tables_import_nothing_slow():
    code = "import sys, runner.report.tables; assert not {'matplotlib', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
