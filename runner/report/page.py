"""Renders a ranking as `report.html`, a single file that needs no network and no script."""

from collections import Counter
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from runner.config.private import hide
from runner.report import charts
from runner.report.axis_curves import axis_curves
from runner.scoring.metrics import BITS_PER_BYTE, LOSS, metric_named
from runner.sweeps import formatting
from runner.sweeps.ranking import Ranking
from runner.sweeps.trial_results import Trial
from runner.system.console import count, printable


def _overview(ranking: Ranking) -> str:
    """Returns the line under the title, which counts the runs, their steps and their time."""
    summaries = [trial.summary for trial in ranking.trials]
    statuses = Counter(summary.status for summary in summaries)
    parts = [", ".join(f"{number} {status}" for status, number in statuses.items())]
    if steps := sum(summary.steps for summary in summaries):
        parts.append(count(steps, "step"))
    if seconds := sum(summary.elapsed_seconds for summary in summaries):
        parts.append(f"{formatting.duration(seconds)} of run time")
    return " · ".join([count(len(summaries), "run"), *filter(None, parts)])


def latest_samples(trial: Trial) -> dict[str, Any] | None:
    """Returns the trial's last `metrics.jsonl` record with sample generations, or None."""
    return next((row for row in reversed(trial.metrics) if row.get("samples")), None)


def render(template: str, trials: list[Trial], **values: Any) -> str:
    """Fills an HTML template with these values, masking the secrets in the recipes' `private`."""
    private = {text for trial in trials for text in trial.private}
    environment = jinja2.Environment(
        finalize=lambda value: value if isinstance(value, Markup) else hide(private, value),
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "colour": charts.colour_of,
        "duration": formatting.duration,
        "grouped": lambda number: formatting.ABSENT if number is None else f"{number:,}",
        # This lets a narrow screen break a label after an underscore, and not within a word.
        "breakable": lambda text: escape(text).replace("_", Markup("_<wbr>")),
        "mean": formatting.mean_text,
        "overlap": formatting.overlap_text,
        "score": formatting.score_text,
        "setting": formatting.value_text,
    }
    page = environment.get_template(template).render(values)
    # A model can write control characters, and a path can hold bytes that are not UTF-8.
    return printable(page).encode("utf-8", "replace").decode()


def report_page(ranking: Ranking, title: str) -> str:
    """Returns the HTML page that compares the ranked runs."""
    trials = ranking.trials
    # Only a score that training takes from step 0 on has a curve. For others, the loss is drawn.
    has_curve = any(
        row["step"] == 0 and ranking.metric.name in row for trial in trials for row in trial.metrics
    )
    curve = ranking.metric if has_curve else LOSS
    with charts.chart_style():
        by_setting = [*axis_curves(ranking), charts.heat_map(ranking)]
        plots = [
            charts.loss_curves(ranking, "loss", "training loss"),
            charts.loss_curves(ranking, curve.name, curve.title),
            charts.quality_against(ranking, "trainable_parameters", "trainable parameters"),
            charts.quality_against(ranking, "elapsed_seconds", "time in seconds"),
        ]
    names = dict.fromkeys(name for trial in trials for name in trial.summary.scores)
    other_metrics = [
        metric_named(name)
        for name in names
        if name != ranking.metric.name and not name.endswith(BITS_PER_BYTE.name)
    ]
    samples = [(trial, latest_samples(trial)) for trial in trials]
    return render(
        "page.html",
        trials,
        others=other_metrics,
        title=title,
        ranking=ranking,
        overview=_overview(ranking),
        quality=ranking.metric.title,
        columns=formatting.short_names(ranking.label_keys),
        named=len({trial.summary.name for trial in trials}) > 1 or not ranking.label_keys,
        seeded="seed" in ranking.differing,
        statuses={trial.summary.status for trial in trials},
        by_setting=[chart for chart in by_setting if chart],
        plots=[plot for plot in plots if plot],
        coloured=len(charts.COLOURS),
        faint=charts.FAINT,
        alerts=[(trial, alert) for trial in trials for alert in trial.summary.alerts],
        samples=[(trial, row) for trial, row in samples if row],
    )
