"""The report on one run: its scores before and after, its curves, and its mistakes."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from runner.config.private import hide
from runner.report import charts, mistakes
from runner.report.page import latest_samples, render
from runner.runs.folder import Run
from runner.scoring.intervals import SIGNIFICANT, p_value, too_few
from runner.scoring.metrics import metric_named
from runner.sweeps.ranking import Ranking


def _score_rows(run: Run) -> Iterator[dict[str, Any]]:
    summary, stored, entries = run.summary, run.row_scores, run.recipe.scorers
    for name, after in summary.scores.items():
        metric, before, change = metric_named(name, entries), summary.initial_scores.get(name), ""
        if (
            metric.ranks_runs
            and name in stored.rows
            and name in stored.initial_rows
            and before is not None
        ):
            change = "better" if metric.cost(after) < metric.cost(before) else "worse"
            if p_value(metric, [stored.rows[name]], [stored.initial_rows[name]]) >= SIGNIFICANT:
                change = "cannot be told apart" + too_few(len(stored.rows[name]))
        values = [
            (before, summary.initial_intervals.get(name)),
            (after, summary.intervals.get(name)),
        ]
        yield {"metric": metric, "sides": values, "change": change}


def run_page(run: Run, ranking: Ranking) -> str:
    """`ranking` holds this run alone."""
    (trial,), recipe = ranking.trials, run.recipe
    curves = dict.fromkeys([recipe.objective.scores[0], recipe.best_by])
    with charts.chart_style():
        own = ("train_reward", "training reward") if recipe.rewards else ("loss", "training loss")
        plots = [charts.loss_curves(ranking, *own)]
        plots += [charts.loss_curves(ranking, name, metric_named(name).title) for name in curves]
    worst_by, worst = mistakes.worst_rows(run)
    parent = trial.summary.lineage and trial.summary.lineage.base_run

    def name_in(path: str) -> str:
        return PurePath(hide(recipe.private, path)).name

    return render(
        "run.html",
        [trial],
        title=f"{trial.summary.name}: {run.id}",
        summary=trial.summary,
        base=f"run {parent}" if parent else recipe.model.source and name_in(recipe.model.source[0]),
        scores=list(_score_rows(run)),
        plots=[plot for plot in plots if plot],
        confusions=mistakes.confusions(run),
        most_pairs=mistakes.MOST_PAIRS,
        worst_by=worst_by,
        worst=[row | {"source": name_in(row["source"])} for row in worst],
        has_metrics=bool(recipe.scorers),
        samples=latest_samples(trial),
    )
