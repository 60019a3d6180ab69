"""Writes every metric of a ranking as mean ± standard deviation, in Markdown, LaTeX or CSV."""

import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from runner.config.private import hide
from runner.report.tables import csv_text
from runner.sweeps import formatting
from runner.sweeps.ranking import Ranking
from runner.sweeps.trial_results import Group, is_number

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


@dataclass(frozen=True)
class _Table:
    keys: list[str]
    """The names of the columns that tell the rows apart, which are the sweep's axes."""
    metrics: list[str]
    rows: list[_Row]

    def cells(
        self, escape: Callable[[str], str], score: Callable[[_Score], str]
    ) -> list[list[str]]:
        """Returns the header and the rows as text, with users' text escaped and on one line."""

        def text(value: Any) -> str:
            return escape(" ".join(formatting.value_text(value).split()))

        header = [*map(text, self.keys), "seeds", *map(text, self.metrics)]
        body = [
            [*map(text, row.settings), str(row.seeds), *map(score, row.scores)] for row in self.rows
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


def _table_of(ranking: Ranking) -> _Table:
    """Returns a row for each finished setting, in the order of the axes' values."""
    keys = ranking.label_keys
    groups = ranking.in_order_of(keys)
    names = dict.fromkeys(name for group in groups for name in group.best.summary.scores)
    metrics = sorted(names, key=lambda name: name != ranking.metric.name)
    # Runs can also differ in what no key shows, such as the contents of a file.
    needs_ids = not keys or len({ranking.label(group.best) for group in groups}) < len(groups)
    rows = []
    for group in groups:
        best = group.best
        settings = [best.value(key) for key in keys]
        if needs_ids:
            settings += [hide(best.private, best.summary.name), best.summary.id]
        rows.append(_Row(settings, len(group.trials), [_score(group, name) for name in metrics]))
    return _Table([*keys, "name", "run"] if needs_ids else keys, metrics, rows)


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
    columns = "l" * len(table.keys) + "r" * (1 + len(table.metrics))
    lines = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    lines += [header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _csv(table: _Table) -> str:
    """Returns the table with unrounded numbers, and two columns for each metric."""
    titles = [f"{name}_{part}" for name in table.metrics for part in ("mean", "std")]
    rows = [
        [*row.settings, row.seeds, *(number for score in row.scores for number in score)]
        for row in table.rows
    ]
    return csv_text([[*table.keys, "seeds", *titles], *rows])


TABLE_FORMATS: dict[str, Callable[[_Table], str]] = {"md": _markdown, "tex": _latex, "csv": _csv}


def paper_table(ranking: Ranking, table_format: str) -> str:
    """Returns the finished settings' scores as a table in one of `TABLE_FORMATS`."""
    return TABLE_FORMATS[table_format](_table_of(ranking))
