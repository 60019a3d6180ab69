"""Renders a ranking as a table for the terminal, and as `leaderboard.csv`."""

import csv
import io
from collections.abc import Iterable, Iterator
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from runner.config.private import hide
from runner.data.files.writer import table_cell
from runner.scoring.metrics import LOSS_METRICS, interval_text
from runner.sweeps import formatting
from runner.sweeps.ranking import Ranking
from runner.sweeps.trial_results import is_number
from runner.system.console import printable

_MOST_SETTING_COLUMNS = 3
_STATUS_STYLES = {"paused": "dim", "running": "cyan", "interrupted": "yellow", "failed": "red"}
_CSV_FIELDS = ("train_loss", "steps", "trainable_parameters",
               "elapsed_seconds", "error", "path")  # fmt: skip


def ranking_table(ranking: Ranking) -> Table:
    """Returns the ranking as a terminal table. Trials that differ only in seed share one row.

    Every cell is a `Text`, because rich would interpret markup in a plain string.
    """
    keys = ranking.label_keys
    in_columns = 0 < len(keys) <= _MOST_SETTING_COLUMNS
    table = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
        pad_edge=False,
        caption=Text("\n".join(_footnotes(ranking))) or None,
        caption_justify="left",
    )
    table.add_column("#", justify="right", no_wrap=True)
    table.add_column("run", no_wrap=True)
    setting_names = list(formatting.short_names(keys).values()) if in_columns else ["recipe"]
    for name in setting_names:
        table.add_column(Text(name), overflow="fold")
    metric = ranking.metric
    has_intervals = any(metric.name in trial.summary.intervals for trial in ranking.trials)
    score_names = [metric.title, "95% interval"] if has_intervals else [metric.title]
    for name in (*score_names, "steps", "time"):
        table.add_column(Text(name), justify="right", no_wrap=True)
    table.add_column("status", no_wrap=True)

    for group in ranking.groups:
        best = group.best
        summaries = [trial.summary for trial in group.trials]
        place = str(group.place or "")
        if best is not ranking.winner and ranking.is_tied(best):
            place += "~"
        ids = (printable(summary.id or formatting.ABSENT) for summary in summaries)
        cells = [place, "\n".join(ids)]
        if in_columns:
            values = (formatting.value_text(best.value(key)) for key in keys)
            cells += [formatting.shortened(value, 40) for value in values]
        else:
            cells.append(ranking.label(best))
        cells.append(formatting.mean_text(group))
        if has_intervals:
            intervals = (
                ranking.summary(trial).intervals.get(metric.name) for trial in group.trials
            )
            cells.append("\n".join(map(interval_text, intervals)))
        cells += [
            "\n".join(str(summary.steps) for summary in summaries),
            "\n".join(formatting.duration(summary.elapsed_seconds) for summary in summaries),
            group.status,
        ]
        style = "bold green" if best is ranking.winner else _STATUS_STYLES.get(group.status)
        table.add_row(*map(Text, cells), style=style)
    return table


def _footnotes(ranking: Ranking) -> Iterator[str]:
    """Yields the lines under the table, which explain its symbols and give the trials' errors."""
    if any(group.spread is not None for group in ranking.groups):
        yield "± is the standard deviation over seeds."
    if any(tied for _, tied in ranking.ties):
        yield "~ cannot be told apart from the winner."
    if any(group.is_finalist for group in ranking.groups):
        yield "The finalists, which were trained with further seeds, come first."
    if ranking.is_interval_widened:
        yield "The winner's interval is widened, because it was picked by its score."
    reasons = (
        trial.summary.no_interval_because.get(ranking.metric.name) for trial in ranking.trials
    )
    if reason := next(filter(None, reasons), None):
        yield f"An interval is missing, because {reason}."
    if any(group.status == "paused" for group in ranking.groups):
        yield "A paused run is scored at the step where it stopped."
    for trial in ranking.trials:
        if error := trial.summary.error:
            yield printable(f"{trial.summary.id or ranking.label(trial)} failed: {error}")


def leaderboard_csv(ranking: Ranking) -> str:
    """Returns the ranking as CSV, with one row for each trial.

    Trials that differ only in seed share their place in the `rank` column, which is empty for a
    trial that could not be ranked.
    """
    seeded = any(group.spread is not None for group in ranking.groups)
    names = dict.fromkeys(name for trial in ranking.trials for name in trial.summary.scores)
    further = [name for name in names if name not in LOSS_METRICS]
    ranked_by = ranking.metric.name
    keys = list(dict.fromkeys([*ranking.differing, *ranking.label_keys]))
    header = ["rank", "id", "status", *keys]
    if seeded:
        header += ["seeds_mean", "seeds_spread"]
    header += [*LOSS_METRICS, *_CSV_FIELDS, *further]
    header += [f"{ranked_by}_low", f"{ranked_by}_high", "tied_with_winner", "confirmed"]
    rows: list[list[Any]] = [header]
    rows += [
        [
            group.place,
            trial.summary.id,
            trial.summary.status,
            *(
                trial.settings.get(key) if key in ranking.differing else trial.value(key)
                for key in keys
            ),
            *([group.mean, group.spread] if seeded else []),
            *map(trial.summary.scores.get, LOSS_METRICS),
            *(hide(trial.private, getattr(trial.summary, name)) for name in _CSV_FIELDS),
            *map(trial.summary.scores.get, further),
            *ranking.summary(trial).intervals.get(ranked_by, (None, None)),
            *ranking.standing(trial).values(),
        ]
        for group in ranking.groups
        for trial in group.trials
    ]
    return csv_text(rows)


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    """Returns rows as CSV, in which no cell is a formula to a spreadsheet."""
    text = io.StringIO()
    csv.writer(text).writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> str:
    """Returns a value as a CSV cell. Text that a spreadsheet would run as a formula is escaped."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value
    return "" if isinstance(value, float) and not is_number(value) else table_cell(value)
