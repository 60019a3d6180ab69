"""Draws the report's charts: loss curves, score against cost, and a hyperparameter heat map."""

import base64
import io
import math
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from runner.sweeps import formatting
from runner.sweeps.ranking import Ranking
from runner.sweeps.trial_results import Group, Trial, canonical, is_number
from runner.system.console import count

INK, MUTED, FAINT = "#1c2430", "#5d6877", "#b9c0ca"
_STYLE = {
    "svg.fonttype": "none",  # The browser draws the text, so any alphabet works.
    "svg.hashsalt": "report",  # The same runs give the same bytes.
    "text.parse_math": False,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 10,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceff3",
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "hatch.color": "#dfe3e9",
}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    image: str
    """The SVG as a data URI. In an <img>, it can run no script and its ids clash with no others."""


@contextmanager
def chart_style() -> Iterator[None]:
    """Applies the report's style, and ignores the user's matplotlibrc."""
    with style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_axes(height: float = 3.4) -> Axes:
    """Returns the axes of a new figure, which is small so that its text is legible on a phone."""
    figure = Figure(figsize=(5.2, height))
    # Fixed margins halve the drawing time.
    figure.subplots_adjust(left=0.14, right=0.97, bottom=0.52 / height, top=1 - 0.1 / height)
    return figure.add_subplot()


def as_image(axes: Axes) -> str:
    """Returns the axes' figure as an SVG in a data URI."""
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def score_ceiling(scores: Sequence[float]) -> float:
    """Returns the highest loss that a chart's scale should include, leaving out outliers.

    Otherwise a diverged run would squeeze all others together.
    """
    best = min(scores)
    middle = statistics.median(scores)
    reach = best + max(4 * (middle - best), 0.1 * abs(best))
    return max(score for score in scores if score <= reach)


# These are from Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def colour_of(position: int) -> str:
    """Returns the colour of the trial at this 0-based place in a ranking. Later places are grey."""
    return COLOURS[position] if position < len(COLOURS) else FAINT


def _worst_first(ranking: Ranking) -> Iterator[tuple[int, Group]]:
    """Yields each group of seeds with its 0-based place, worst first, to draw the best on top."""
    return reversed(list(enumerate(ranking.groups)))


def _heading(quantity: str) -> str:
    """Returns a chart's heading: a phrase is capitalized, and a name such as `chrf` is not."""
    return quantity.capitalize() if " " in quantity else quantity


def _series(trial: Trial, name: str) -> tuple[list[int], list[float]]:
    """Returns the steps at which the trial logged a finite value of `name`, and those values."""
    rows = [row for row in trial.metrics if is_number(row.get(name))]
    return [row["step"] for row in rows], [row[name] for row in rows]


def loss_curves(ranking: Ranking, name: str, quantity: str) -> Chart | None:
    """Draws each trial's logged values of `name` by step, on an axis labelled `quantity`.

    Returns None if no trial has logged that value.
    """
    curves = []
    for position, group in _worst_first(ranking):
        for trial in group.trials:
            steps, values = _series(trial, name)
            if steps:
                curves.append((position, group.status, steps, values))
    if not curves:
        return None
    axes = new_axes()
    for position, status, steps, values in curves:
        axes.plot(
            steps,
            values,
            color=colour_of(position),
            linewidth=2 if position == 0 else 1.1,
            marker="x" if status == "failed" else "o",
            markevery=[-1],
            markersize=4.5,
            markerfacecolor=colour_of(position) if status == "finished" else "white",
        )
    axes.set(xlabel="step", ylabel=quantity)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid()

    # The scale holds the best run's curve and the start of each leading one.
    losses = [value for *_, values in curves for value in values]
    starts = [values[0] for position, *_, values in curves if position < len(COLOURS)]
    *_, best_values = curves[-1]
    low = min(losses)
    high = max(best_values + starts)
    top = high + 0.3 * (high - low)
    caption = ""
    if low < high and max(losses) > top:
        axes.set_ylim(low - 0.05 * (top - low), top)
        beyond = sum(max(values) > top for *_, values in curves)
        caption = f"Off the top of the scale: {count(beyond, 'run')}."
    return Chart(_heading(quantity), caption, as_image(axes))


def scale_x_axis(axes: Axes, values: Sequence[float]) -> None:
    """Gives the x-axis round ticks, on a logarithmic scale if the values span a wide range."""
    span = max(values) / min(values) if min(values) > 0 else 0
    if span >= 8:
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 200 else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if max(values) >= 1000 else "{x:g}")
    axes.tick_params(which="minor", length=0)


def quality_against(ranking: Ranking, name: str, cost: str) -> Chart | None:
    """Draws a scatter plot of each ranked configuration's mean score against what it cost.

    `name` is the run summary's field for the x-axis, such as `elapsed_seconds`, and `cost` is that
    axis's label. Returns None if there would be fewer than two points.
    """
    points = []
    for position, group in _worst_first(ranking):
        costs = [getattr(trial.summary, name) for trial in group.trials]
        if group.place and all(costs):
            points.append((position, group, statistics.fmean(costs)))
    if len(points) < 2:
        return None
    axes = new_axes()
    means = [group.mean for _, group, _ in points]
    ceiling = score_ceiling(means) if ranking.metric.lower_is_better else max(means)
    top = ceiling + 0.1 * (ceiling - min(means) or ceiling)
    for position, group, spent in points:
        colour = colour_of(position)
        beyond = group.mean > top
        axes.errorbar(
            spent,
            min(group.mean, top),
            yerr=None if beyond else group.spread,
            color=colour,
            marker="^" if beyond else "o",
            markersize=7,
            markeredgewidth=1.4,
            markerfacecolor=colour if group.status == "finished" else "white",
        )
    spending = [spent for *_, spent in points]
    scale_x_axis(axes, spending)
    axes.set(xlabel=cost, ylabel=ranking.metric.title)
    axes.grid()
    caption = (
        f"{'Lower' if ranking.metric.lower_is_better else 'Higher'} and further left is better."
    )
    if any(group.mean > top for _, group, _ in points):
        caption += " A triangle's score is off the top of the scale."
    return Chart(f"Quality against {cost}", caption, as_image(axes))


_USUAL_KEYS = ("adapter.rank", "train.learning_rate")
_SHADES = LinearSegmentedColormap.from_list("scores", ["#08467d", "#3f92c7", "#cfe6f5"])
# With more columns or rows than these, a heat map's cells are too small for their text.
_MOST_COLUMNS = 6
_MOST_ROWS = 10


def _axis_keys(ranking: Ranking) -> list[str]:
    """Returns up to two recipe keys for the heat map's axes. The last one is for the columns."""
    usual = [key for key in _USUAL_KEYS if key in ranking.label_keys]
    keys = usual if len(usual) == 2 else ranking.label_keys[:2]
    return sorted(keys, key=lambda key: key == "train.learning_rate")


def _values(ranking: Ranking, groups: list[Group], key: str) -> dict[str, Any]:
    """Returns the trials' distinct values of an axis, in order, keyed by their text."""
    shown = {canonical(group.best.value(key)) for group in groups}
    by_text = {canonical(value): value for value in ranking.values_of(key)}
    return {text: value for text, value in by_text.items() if text in shown}


def heat_map(ranking: Ranking) -> Chart | None:
    """Draws a heat map of the best score by one or two hyperparameters that vary between trials.

    Returns None if no hyperparameter varies or no trial is ranked.
    """
    keys = _axis_keys(ranking)
    if not keys or not any(group.place for group in ranking.groups):
        return None
    row_key, column_key = keys if len(keys) == 2 else ("", keys[0])
    groups = [
        group for group in ranking.groups if group.place or group.best.value(column_key) is not None
    ]
    rows, columns = _values(ranking, groups, row_key), _values(ranking, groups, column_key)
    cells: dict[tuple[int, int], Group] = {}
    for group in groups:
        column = list(columns).index(canonical(group.best.value(column_key)))
        row = list(rows).index(canonical(group.best.value(row_key)))
        cells.setdefault((column, row), group)

    axes = new_axes(height=min(1.1 + 0.58 * len(rows), 5))
    axes.figure.set_layout_engine("constrained")  # Tick labels are the user's values, of any width.
    cost = ranking.metric.cost
    worst = score_ceiling if ranking.metric.lower_is_better else max
    finals = [
        cost(group.mean) for group in cells.values() if group.place and group.status == "finished"
    ]
    scale = Normalize(min(finals), worst(finals)) if finals else Normalize(0, 1)
    with_text = len(columns) <= _MOST_COLUMNS and len(rows) <= _MOST_ROWS
    for (column, row), group in cells.items():
        shade = float(scale(cost(group.mean))) if cost(group.mean) <= scale.vmax else 1.0
        _draw_cell(axes, column, row, group, shade, with_text)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5), frame_on=False)
    _name_axis(axes.xaxis, column_key, list(columns.values()), _MOST_COLUMNS if with_text else 4)
    _name_axis(axes.yaxis, row_key, list(rows.values()) if row_key else [], _MOST_ROWS)
    if finals and not with_text:
        scores = FuncFormatter(lambda value, _: f"{cost(value):g}")
        bar = axes.figure.colorbar(ScalarMappable(scale, _SHADES), ax=axes, format=scores)
        bar.outline.set_visible(False)
    title = f"{ranking.metric.heading} by {' and '.join(keys)}"
    return Chart(title, " ".join(_caption(ranking, keys, list(cells.values()))), as_image(axes))


def _draw_cell(
    axes: Axes, column: int, row: int, group: Group, shade: float, with_text: bool
) -> None:
    """Draws one cell of the heat map. `shade` runs from 0 for the best score to 1 for the worst."""
    score = formatting.score_text(group.mean)
    remark = ""
    ink = MUTED
    if not group.place:
        failed = group.status == "failed"
        look: dict[str, Any] = {"facecolor": "#fbe4e1" if failed else "#f1f3f6"}
        score = ""
        remark = "no score" if group.status == "finished" else group.status
    elif group.status == "paused":
        # A paused trial gets no colour, as an earlier step's score says little about the final one.
        look = {"facecolor": "#f7f8fa", "hatch": "////"}
        remark = f"at step {group.best.summary.steps}"
    else:
        look = {"facecolor": _SHADES(shade)}
        ink = "white" if shade < 0.5 else INK
        if group.place == 1:
            remark = "best"
    axes.add_patch(Rectangle((column - 0.48, row - 0.47), 0.96, 0.94, linewidth=0, **look))
    if with_text:
        shift = 0.15 if score and remark else 0
        centred = {"ha": "center", "va": "center", "color": ink, "in_layout": False}
        axes.text(column, row + shift, score, weight="bold" if ink != MUTED else None, **centred)
        axes.text(column, row - 1.3 * shift, remark, size=8.5, **centred)


def _name_axis(axis: Axis, key: str, values: list[Any], most: int) -> None:
    """Labels an axis of the heat map with a recipe key and at most `most` of its values."""
    ticks = range(0, len(values), math.ceil(len(values) / most) or 1)
    width = 14 if most == _MOST_ROWS else max(9, 44 // len(ticks))
    axis.set_ticks(
        ticks, [formatting.shortened(formatting.value_text(values[at]), width) for at in ticks]
    )
    axis.set_tick_params(length=0)
    axis.set_label_text(formatting.shortened(formatting.value_text(key), 40))


def _caption(ranking: Ranking, keys: list[str], shown: list[Group]) -> Iterator[str]:
    yield "Darker is better."
    if any(group.status == "paused" for group in shown):
        yield "Hatched cells were paused and scored at an earlier step, so they get no colour."
    if any(group.spread is not None for group in shown):
        yield "Scores are means over seeds."
    if others := [key for key in ranking.label_keys if key not in keys]:
        yield f"Each cell shows its best run over {', '.join(others)}."
