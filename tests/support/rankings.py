"""Made-up trials to rank, and a ranking's table and CSV as values to check."""

import csv
import io

from rich.console import Console

from runner.report.tables import leaderboard_csv, ranking_table
from runner.runs.summary import Lineage, RowScores, Summary
from runner.scoring.intervals import interval, score
from runner.scoring.metrics import metric_named
from runner.sweeps.trial_results import Trial

RANK, RATE = "adapter.rank", "train.learning_rate"


def trial(run_id, loss, settings=None, status="finished", steps=300, lineage=None, **fields):
    known = Lineage(**{"held_out_hash": "fables", "tokenizer_hash": "bpe"} | (lineage or {}))
    summary = Summary(
        id=run_id, name="snip", status=status, steps=steps, eval_loss=loss, lineage=known, **fields
    )
    return Trial(summary, settings or {"model.source": run_id}, [])


def unopened(error, settings):
    return Trial(Summary(name="snip", status="failed", error=error), settings, [])


def seeds(name, losses, settings):
    return [trial(f"{name}{n}", loss, settings | {"seed": n}) for n, loss in enumerate(losses)]


def scored(setting, seed, values, name="eval_loss", groups=None):
    """Returns a finished trial that has one of `values` as the score of each held-out row."""
    metric = metric_named(name)
    rows = [[float(value), 1.0] for value in values]
    summary = Summary(
        id=f"{setting}-{seed}",
        name="snip",
        status="finished",
        scores={name: score(metric, rows)},
        intervals={name: interval(metric, rows, groups)},
    )
    made = Trial(summary, {RANK: setting, "seed": seed}, [])
    made.row_scores = RowScores(rows={name: rows}, groups={"": groups} if groups else {})
    return made


def ids(ranking):
    return [each.summary.id for each in ranking.trials]


def shown(ranking, width=80):
    console = Console(file=io.StringIO(), width=width)
    console.print(ranking_table(ranking))
    return console.file.getvalue()


def csv_rows(ranking):
    return list(csv.DictReader(io.StringIO(leaderboard_csv(ranking), newline="")))
