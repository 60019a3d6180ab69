"""Renders the report on one run: its scores before and after training, curves, and mistakes."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from runner.config.private import hide
from runner.report import charts, mistakes
from runner.report.page import latest_samples, render
from runner.runs.folder import Run
from runner.scoring.comparison import Measurement, Obstacle, compare
from runner.scoring.metrics import interval_cell, metric_named
from runner.sweeps.ranking import Ranking


def _score_rows(run: Run) -> Iterator[dict[str, Any]]:
    """Yields each score before and after training, and whether the change is significant."""
    summary = run.summary
    stored = run.row_scores
    scorers = run.recipe.scorers
    for name, after in summary.scores.items():
        metric = metric_named(name, scorers)
        before = summary.initial_scores.get(name)
        change = ""
        if before is not None and name in stored.rows and name in stored.initial_rows:
            trained = Measurement([after], [stored.rows[name]], stored.groups_of(name))
            initial = Measurement([before], [stored.initial_rows[name]])
            comparison = compare(metric, trained, initial)
            if comparison.obstacle is not Obstacle.NO_DIRECTION:
                change = comparison.text
        sides = [
            (before, interval_cell(summary, name, initial=True)),
            (after, interval_cell(summary, name)),
        ]
        yield {"metric": metric, "sides": sides, "change": change}


def run_page(run: Run, ranking: Ranking) -> str:
    """Returns the HTML report on a single run. `ranking` must hold that run and no other."""
    (trial,) = ranking.trials
    recipe = run.recipe
    with charts.chart_style():
        if recipe.rewards:
            plots = [charts.loss_curves(ranking, "train_reward", "training reward")]
        else:
            plots = [charts.loss_curves(ranking, "loss", "training loss")]
        for name in dict.fromkeys([recipe.objective.scores[0], recipe.best_by]):
            plots.append(charts.loss_curves(ranking, name, metric_named(name).title))
    worst_by, worst = mistakes.worst_rows(run)

    def file_name(path: str) -> str:
        return PurePath(hide(recipe.private, path)).name

    lineage = trial.summary.lineage
    base = None
    if lineage and lineage.base_run:
        base = f"run {lineage.base_run}"
    elif recipe.model.source:
        base = file_name(recipe.model.source[0])
    return render(
        "run.html",
        [trial],
        title=f"{trial.summary.name}: {run.id}",
        summary=trial.summary,
        base=base,
        scores=list(_score_rows(run)),
        plots=[plot for plot in plots if plot],
        confusions=mistakes.confusions(run),
        most_pairs=mistakes.MOST_PAIRS,
        worst_by=worst_by,
        worst=[row | {"source": file_name(row["source"])} for row in worst],
        has_metrics=bool(recipe.scorers),
        samples=latest_samples(trial),
    )
