"""Renders the report on one run: its scores before and after training, curves, and mistakes."""

from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from runner.config.private import hide
from runner.config.schema import Recipe
from runner.config.scores import JSON_F1
from runner.report import charts, mistakes
from runner.report.field_table import MOST_FIELDS, FieldTable, field_table
from runner.report.page import latest_samples, render
from runner.runs.folder import Run
from runner.runs.summary import Summary
from runner.scoring.comparison import Measurement, Obstacle, compare
from runner.scoring.metrics import interval_cell, metric_named, metrics_of
from runner.sweeps.ranking import Ranking
from runner.sweeps.trial_results import Trial


def _score_rows(summary: Summary, scored: mistakes.ScoredRows) -> Iterator[dict[str, Any]]:
    """Yields each score before and after training, and whether the change is significant."""
    stored = scored.row_scores
    scorers = scored.recipe.scorers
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


def _curves(recipe: Recipe, ranking: Ranking) -> list[Any]:
    with charts.chart_style():
        if recipe.rewards:
            plots = [charts.loss_curves(ranking, "train_reward", "training reward")]
        else:
            plots = [charts.loss_curves(ranking, "loss", "training loss")]
        for name in dict.fromkeys([recipe.objective.scores[0], recipe.best_by]):
            plots.append(charts.loss_curves(ranking, name, metric_named(name).title))
    return [plot for plot in plots if plot]


def run_page(run: Run, ranking: Ranking) -> str:
    """Returns the HTML report on a single run. `ranking` must hold that run and no other."""
    (trial,) = ranking.trials
    return _page(
        trial,
        mistakes.ScoredRows.stored_in(run),
        plots=_curves(run.recipe, ranking),
        samples=latest_samples(trial),
        scored_on=None,
    )


def page_on_other_rows(trial: Trial, scored: mistakes.ScoredRows) -> str:
    """Returns the report on a run that was just scored anew. `trial.summary` has those scores."""
    sources = scored.recipe.data.eval or []
    names = [PurePath(hide(scored.recipe.private, source.path)).name for source in sources]
    scored_on = ", ".join(names) or "its held-out rows"
    return _page(trial, scored, plots=[], samples=None, scored_on=scored_on)


def _fields(scored: mistakes.ScoredRows) -> FieldTable | None:
    for metric in metrics_of(scored.recipe.scorers):
        if metric.kind == JSON_F1 and scored.answers:
            return field_table(metric, scored.answers)
    return None


def _page(trial: Trial, scored: mistakes.ScoredRows, **values: Any) -> str:
    recipe = scored.recipe
    worst_by, worst = mistakes.worst_rows(scored)
    if worst and trial.summary.has_images:
        worst = mistakes.with_pictures(scored, worst)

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
        title=f"{trial.summary.name}: {trial.summary.id}",
        summary=trial.summary,
        base=base,
        scores=list(_score_rows(trial.summary, scored)),
        fields=_fields(scored),
        most_fields=MOST_FIELDS,
        confusions=mistakes.confusions(scored),
        most_pairs=mistakes.MOST_PAIRS,
        worst_by=worst_by,
        worst=[row | {"source": file_name(row["source"])} for row in worst],
        has_metrics=bool(recipe.scorers),
        **values,
    )
