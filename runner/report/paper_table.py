"""Writes every metric of a ranking as mean ± standard deviation, in Markdown, LaTeX or CSV."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.config.private import hide
from runner.config.scores import ScoreName
from runner.report.tables import csv_text
from runner.sweeps import formatting
from runner.sweeps.ranking import Ranking
from runner.sweeps.trial_results import MAX_ROWS, Group, is_number

# An underscore inside a word, as in `all_linear`, means nothing in Markdown.
_MARKDOWN_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = {character: f"\\{character}" for character in "{}$&#_%"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, these would be read as arguments of the line break before them.
    "[": "{[}",
    "*": "{*}",
}


class _Score(NamedTuple):
    """One metric's mean over a setting's seeds, and its standard deviation if there are several."""

    mean: float | None
    spread: float | None


class _Row(NamedTuple):
    settings: list[Any]
    seeds: int
    scores: list[_Score]
    overlaps: list[int | str]


@dataclass(frozen=True)
class _Table:
    keys: list[str]
    """The names of the columns that tell the rows apart, such as the sweep's axes."""
    metrics: list[str]
    overlaps: list[str]
    """The names of the last columns, which count the held-out rows with a trained prompt."""
    rows: list[_Row]

    def cells(
        self, escape: Callable[[str], str], score: Callable[[_Score], str]
    ) -> list[list[str]]:
        """Returns the header and the rows as text, with users' text escaped and on one line."""

        def text(value: Any) -> str:
            return escape(" ".join(formatting.value_text(value).split()))

        header = [*map(text, self.keys), "seeds", *map(text, [*self.metrics, *self.overlaps])]
        body = [
            [
                *map(text, row.settings),
                str(row.seeds),
                *map(score, row.scores),
                *map(str, row.overlaps),
            ]
            for row in self.rows
        ]
        return [header, *body]


def _score(group: Group, name: str) -> _Score:
    """Returns a metric over a setting's seeds. If one seed lacks it, there is no mean."""
    values = [trial.summary.scores.get(name) for trial in group.trials]
    numbers = [value for value in values if is_number(value)]
    if len(numbers) < len(values):
        return _Score(None, None)
    spread = statistics.stdev(numbers) if len(numbers) > 1 else None
    return _Score(statistics.fmean(numbers), spread)


def _overlap(group: Group, set_name: str) -> int | str:
    """Returns the most held-out rows whose prompt one of the setting's seeds was trained on."""
    if not all(trial.is_overlap_known for trial in group.trials):
        return "unknown"
    return max(trial.summary.overlap.get(set_name, 0) for trial in group.trials)


def _text_columns(ranking: Ranking, groups: list[Group]) -> dict[str, list[Any]]:
    """Returns the columns before the scores by their titles, with a value for each setting."""
    trials = [group.best for group in groups]
    keys = ranking.label_keys
    columns: dict[str, list[Any]] = {key: [trial.value(key) for trial in trials] for key in keys}
    if MAX_ROWS in keys and any(trial.train_rows != trial.value(MAX_ROWS) for trial in trials):
        columns["train_rows"] = [trial.train_rows for trial in trials]
    columns |= ranking.unlabelled_inputs(trials)
    # Runs can also differ in what no key shows, such as the code of a reward.
    if not keys or len(set(map(ranking.label, trials))) < len(trials):
        columns["name"] = [hide(trial.private, trial.summary.name) for trial in trials]
        columns["run"] = [trial.summary.id for trial in trials]
    return columns


def _table_of(ranking: Ranking) -> _Table:
    """Returns a row for each finished setting, in the order of the axes' values."""
    groups = ranking.in_order_of(ranking.label_keys)
    names = dict.fromkeys(name for group in groups for name in group.best.summary.scores)
    metrics = sorted(names, key=lambda name: name != ranking.metric.name)
    columns = _text_columns(ranking, groups)
    sets = dict.fromkeys(name for trial in ranking.trials for name in trial.summary.overlap)
    rows = []
    for group, *settings in zip(groups, *columns.values(), strict=True):
        scores = [_score(group, name) for name in metrics]
        overlaps = [_overlap(group, name) for name in sets]
        rows.append(_Row(settings, len(group.trials), scores, overlaps))
    overlap_titles = [str(ScoreName(name, "overlap")) for name in sets]
    return _Table(list(columns), metrics, overlap_titles, rows)


def _aligned(rows: list[list[str]], text_columns: int) -> list[list[str]]:
    """Pads each cell to its column's width, with text aligned left and numbers right."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            cell.ljust(width) if number < text_columns else cell.rjust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        for row in rows
    ]


def _markdown(table: _Table) -> str:
    cells = table.cells(
        escape=lambda text: _MARKDOWN_MARKUP.sub(r"\\\g<0>", text),
        score=lambda score: formatting.spread_text(*score),
    )
    header, *body = _aligned(cells, len(table.keys))
    rule = [
        "-" * len(title) if number < len(table.keys) else ":".rjust(len(title), "-")
        for number, title in enumerate(header)
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *body])


def _latex_text(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # LaTeX joins -- and '' into one sign.


def _latex_score(score: _Score) -> str:
    if score.mean is None:
        return "--"
    return "$" + formatting.spread_text(*score).replace("±", r"\pm") + "$"


def _latex(table: _Table) -> str:
    cells = _aligned(table.cells(_latex_text, _latex_score), len(table.keys))
    header, *body = (" & ".join(row) + r" \\" for row in cells)
    columns = "l" * len(table.keys) + "r" * (1 + len(table.metrics) + len(table.overlaps))
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    lines += [header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _csv(table: _Table) -> str:
    """Returns the table with unrounded numbers, and two columns for each metric."""
    titles = [f"{name}_{part}" for name in table.metrics for part in ("mean", "std")]
    rows = [
        [
            *row.settings,
            row.seeds,
            *(number for score in row.scores for number in score),
            *row.overlaps,
        ]
        for row in table.rows
    ]
    return csv_text([[*table.keys, "seeds", *titles, *table.overlaps], *rows])


TABLE_FORMATS: dict[str, Callable[[_Table], str]] = {"md": _markdown, "tex": _latex, "csv": _csv}


def paper_table(ranking: Ranking, table_format: str) -> str:
    """Returns the finished settings' scores as a table in one of `TABLE_FORMATS`."""
    return TABLE_FORMATS[table_format](_table_of(ranking))
